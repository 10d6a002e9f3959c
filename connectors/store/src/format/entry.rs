//! An entry's objects, and the rows in each.

use std::ops::Range;

use kvrelay_core::geometry::TokenShare;
use serde::{Deserialize, Serialize};

use super::class::{Part, layer_order};
use super::{Class, Digest, Header, Object, RowRun};
use crate::ObjectName;

/// One class's KV for a chunk or a snapshot, and how the engine that wrote it divided it into
/// objects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    head: [u8; 32],
    pub(crate) tokens: Range<u32>,
    runs: Vec<RowRun>,
}

/// One row in an object's body.
pub(crate) struct StoredRow {
    /// The index of its part in the class.
    pub(crate) part: usize,
    pub(crate) row: u32,
    /// Those of the entry's tokens that it has.
    pub(crate) tokens: TokenShare,
    pub(crate) bytes: Range<u64>,
}

impl Entry {
    /// The entry as this engine writes it.
    pub(crate) fn ours(class: &Class, head: ObjectName, tokens: Range<u32>) -> Self {
        Self { head: *head.as_bytes(), tokens, runs: class.runs.clone() }
    }

    /// The entry that the `header` of the object `head` describes, if it is complete and ends at
    /// `point`.
    pub(crate) fn read(
        class: &Class,
        head: ObjectName,
        point: u32,
        header: Header,
    ) -> Option<Self> {
        let Header { index, tokens, body_bytes, runs } = header;
        let entry = Self { head: *head.as_bytes(), tokens, runs };
        let Range { start, end } = entry.tokens;
        let fits = index == 0
            && (start < end && end == point)
            && end - start <= if class.recurrent { 1 } else { class.chunk }
            && start.is_multiple_of(class.granule)
            && entry.has_each_row_once(class)
            && entry.body_bytes(class, 0) == body_bytes;
        fits.then_some(entry)
    }

    /// Another entry, as it would be if this entry's writer had written it.
    pub(crate) fn like_this(&self, head: ObjectName, tokens: Range<u32>) -> Self {
        Self { head: *head.as_bytes(), tokens, runs: self.runs.clone() }
    }

    pub(crate) fn head(&self) -> ObjectName {
        ObjectName::from_bytes(self.head)
    }

    pub(crate) fn objects(&self, class: &Class) -> impl Iterator<Item = Object> {
        let last = self.runs.last().map_or(0, |run| run.object);
        (0..=last).map(|index| self.object(class, index))
    }

    /// The entry's object number `index`. Except for the head, an object's name covers its header,
    /// so the objects of writers with different ranks never mix.
    pub(crate) fn object(&self, class: &Class, index: u32) -> Object {
        let (tokens, runs) = (self.tokens.clone(), self.runs.clone());
        let header = Header { index, tokens, body_bytes: self.body_bytes(class, index), runs };
        let name = match index {
            0 => self.head(),
            _ => Digest::new("kvrelay store shard").bytes(self.head).bytes(header.fields()).name(),
        };
        Object::new(name, &header)
    }

    /// The rows of one object, ordered by their position on the shard axis and then by layer. A
    /// rank of an engine with another TP then finds its rows in few byte ranges.
    pub(crate) fn rows(&self, class: &Class, index: u32) -> Vec<StoredRow> {
        let mut rows: Vec<_> = self
            .rows_by_part(index)
            .flat_map(|(part, run)| run.rows.clone().map(move |row| (part, row, run.tokens)))
            .collect();
        rows.sort_by_cached_key(|&(at, row, _)| {
            let part = &class.parts[at];
            ((u64::from(row) << 32) / u64::from(part.rows()), layer_order(&part.content), at)
        });
        let mut end = 0u64;
        let stored = rows.into_iter().map(|(part, row, tokens)| {
            let start = end;
            end = end.saturating_add(class.parts[part].content.row_bytes_of(&self.tokens, tokens));
            StoredRow { part, row, tokens, bytes: start..end }
        });
        stored.collect()
    }

    fn rows_by_part(&self, index: u32) -> impl Iterator<Item = (usize, &RowRun)> {
        let runs = self.runs.iter().filter(move |run| run.object == index);
        runs.flat_map(|run| run.parts.clone().map(move |part| (part as usize, run)))
    }

    fn body_bytes(&self, class: &Class, index: u32) -> u64 {
        let bytes = self.rows_by_part(index).map(|(part, run)| {
            let row = class.parts[part].content.row_bytes_of(&self.tokens, run.tokens);
            row.saturating_mul(run.rows.len() as u64)
        });
        bytes.fold(0, u64::saturating_add)
    }

    /// Whether the runs cover every token of every row exactly once. It also checks that the objects
    /// are numbered in order from 0, which bounds their count.
    fn has_each_row_once(&self, class: &Class) -> bool {
        let mut held = vec![Vec::new(); class.parts.len()];
        let mut allowed = 0..=0;
        for RowRun { object, parts, rows, tokens } in &self.runs {
            match held.get_mut(parts.start as usize..parts.end as usize) {
                Some(parts)
                    if allowed.contains(object) && !parts.is_empty() && !rows.is_empty() =>
                {
                    for part in parts {
                        part.push((*tokens, rows.start, rows.end));
                    }
                }
                _ => return false,
            }
            allowed = *object..=object + 1;
        }
        held.into_iter().zip(&class.parts).all(|(rows, part)| is_whole(part, rows))
    }
}

/// Whether `rows`, each a share of the tokens with a first and an end row, make up `part` exactly.
fn is_whole(part: &Part, mut rows: Vec<(TokenShare, u32, u32)>) -> bool {
    rows.sort_unstable();
    let Some(&(first, ..)) = rows.first() else { return false };
    let each_row_once = |of_share: &[(TokenShare, u32, u32)]| {
        let end =
            of_share.iter().try_fold(0, |next, (_, start, end)| (*start == next).then_some(*end));
        end == Some(part.rows())
    };
    let by_share = || rows.chunk_by(|a, b| a.0 == b.0);
    let all_shares = (0..first.ranks())
        .flat_map(|rank| TokenShare::new(rank, first.ranks(), first.interleave()));
    let keeps_states = part
        .content
        .tokens_per_state()
        .map_or(first == TokenShare::ALL, |each| first.keeps_runs_of(each));
    keeps_states && by_share().map(|rows| rows[0].0).eq(all_shares) && by_share().all(each_row_once)
}
