//! Puts a model's parts in an order that every engine agrees on, and chooses which rank writes
//! each.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use kvrelay_core::geometry::{CacheLayout, Content, Holding, TokenShare};
use kvrelay_core::{
    GroupId, Key, MAX_TOKENS, RankId, Result, Retention, TokenRanges, ensure, error,
};
use serde::{Deserialize, Serialize};

use super::{Digest, Header, RowRun};
use crate::ObjectName;

/// The classes of an engine. Its scheduler and its ranks number them alike.
pub(crate) type Classes = std::sync::Arc<[Class]>;

/// One part of a layer, such as its keys or its values. It is stored as one row for each shard. An
/// opaque part has one row for each range of shards that a rank holds.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) content: Content,
    /// If it is opaque, the shards in each of its rows.
    pages: Vec<Range<u32>>,
}

impl Part {
    pub(super) fn rows(&self) -> u32 {
        if self.pages.is_empty() { self.content.total_shards } else { self.pages.len() as u32 }
    }

    /// The rows of a rank that holds `shards`.
    fn rows_of(&self, shards: &Range<u32>) -> Range<u32> {
        let page = self.pages.iter().position(|page| page == shards);
        page.map_or(shards.clone(), |page| page as u32..page as u32 + 1)
    }
}

/// Orders layers as a model does, `9` before `10`.
pub(super) fn layer_order(content: &Content) -> (usize, &str) {
    (content.layer.len(), &content.layer)
}

/// Puts the same part of adjacent layers side by side, so that a rank's rows form few runs.
fn part_order(content: &Content) -> (&str, u32, (usize, &str)) {
    (&content.part, content.total_shards, layer_order(content))
}

/// Where one rank has a part in its cache.
#[derive(Clone, Debug)]
pub(crate) struct PartLocation {
    pub(crate) holding: usize,
    pub(crate) group: GroupId,
    pub(crate) rows: Range<u32>,
    pub(crate) tokens: TokenShare,
}

/// The layers that share a retention rule, however an engine has grouped them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Class {
    /// A hash of everything that must be equal for two engines to share this class's entries.
    digest: [u8; 32],
    pub(super) chunk: u32,
    pub(super) granule: u32,
    pub(super) parts: Vec<Part>,
    pub(crate) recurrent: bool,
    /// Whether its layers are full attention.
    pub(crate) full: bool,
    /// Where its attention sinks end, which have an entry of their own. It is 0 if it has none.
    pub(crate) sinks: u32,
    /// This engine's groups that have the layers.
    pub(crate) groups: Vec<GroupId>,
    /// How this engine's ranks divide the rows among an entry's objects.
    pub(super) runs: Vec<RowRun>,
    /// The rank that writes each of those objects.
    pub(crate) writers: Vec<RankId>,
}

impl Class {
    pub(crate) fn all_of(layout: &CacheLayout, chunk: u32) -> Result<Classes> {
        let mut grouped: BTreeMap<_, Vec<_>> = BTreeMap::new();
        // A sliding window of one token needs no KV, so such a group gets no class.
        let needs = layout.spec().needs(1);
        for (id, group) in layout.spec().groups().filter(|(id, _)| !needs.group(*id).is_empty()) {
            let granule = group.granule();
            ensure!(
                chunk.is_multiple_of(granule),
                Incompatible,
                "a chunk of {chunk} tokens would split the cache's opaque pages of {granule}"
            );
            let rule = match group.retention() {
                Retention::Full => "full".to_owned(),
                Retention::Window(tokens) => format!("window {tokens}"),
                Retention::Recurrent => "recurrent".to_owned(),
                Retention::ChunkedLocal(tokens) => format!("chunked {tokens}"),
                Retention::SinkWindow { sinks, window } => format!("sinks {sinks} window {window}"),
                // Hits end where a ring is not needed.
                Retention::Ring(_) => continue,
                other => return Err(error!(Incompatible, "it has no format for {other}")),
            };
            let sinks = group.sinks(MAX_TOKENS).end;
            grouped.entry((rule, granule, group.is_recurrent(), sinks)).or_default().push(id);
        }
        let ranks: Vec<_> = layout.ranks().iter().map(|rank| rank.holdings()).collect();
        let class = |((rule, granule, recurrent, sinks), groups): ((String, _, _, _), Vec<_>)| {
            let parts = parts_of(&ranks, &groups);
            let digest = digest(&rule, granule, chunk, &parts);
            let (runs, writers) = (Vec::new(), Vec::new());
            let full = rule == "full";
            Self { digest, chunk, granule, parts, recurrent, full, sinks, groups, runs, writers }
                .assigned_to(&ranks)
        };
        grouped.into_iter().map(class).collect()
    }

    /// The name of the head of this class's entry under `key`.
    pub(crate) fn head(&self, namespace: u64, key: Key) -> ObjectName {
        Digest::new("kvrelay store head")
            .number(namespace)
            .bytes(self.digest)
            .bytes(key.as_bytes())
            .name()
    }

    pub(super) fn digest(&self) -> &[u8; 32] {
        &self.digest
    }

    /// For each part, where a rank with `holdings` has it.
    pub(crate) fn locations(&self, holdings: &[Holding]) -> Vec<Option<PartLocation>> {
        let mut locations = vec![None; self.parts.len()];
        for (holding, Holding { content, group, shards, tokens, .. }) in holdings.iter().enumerate()
        {
            let order = part_order(content);
            if let Ok(at) =
                self.parts.binary_search_by(|part| part_order(&part.content).cmp(&order))
            {
                let rows = self.parts[at].rows_of(shards);
                locations[at] =
                    Some(PartLocation { holding, group: *group, rows, tokens: *tokens });
            }
        }
        locations
    }

    /// Assigns each row to the first rank that has it, so that replicated KV is stored once. Under
    /// context parallelism, a row is assigned once for each share of the tokens.
    fn assigned_to(mut self, ranks: &[Vec<Holding>]) -> Result<Self> {
        let mut assigned = vec![BTreeMap::<TokenShare, TokenRanges>::new(); self.parts.len()];
        for (rank, holdings) in (0..).map(RankId::new).zip(ranks) {
            let (object, before) = (self.writers.len() as u32, self.runs.len());
            for ((part, place), assigned) in (0..).zip(self.locations(holdings)).zip(&mut assigned)
            {
                let Some(PartLocation { rows, tokens, .. }) = place else { continue };
                let assigned = assigned.entry(tokens).or_default();
                let mut new: TokenRanges = [rows.clone()].into_iter().collect();
                for old in assigned.iter() {
                    new.remove(old);
                }
                assigned.insert(rows);
                for rows in new.iter() {
                    match self.runs[before..].last_mut() {
                        Some(run)
                            if run.parts.end == part
                                && run.rows == rows
                                && run.tokens == tokens =>
                        {
                            run.parts.end += 1
                        }
                        _ => self.runs.push(RowRun { object, parts: part..part + 1, rows, tokens }),
                    }
                }
            }
            if self.runs.len() > before {
                self.writers.push(rank);
            }
        }
        // A group without layers has an empty object, since a hit needs every group.
        if self.writers.is_empty() {
            self.writers.push(RankId::new(0));
        }
        ensure!(
            self.runs.len() <= Header::max_runs(&self.runs),
            Incompatible,
            "the ranks split the model into {} pieces, and the most is {}",
            self.runs.len(),
            Header::max_runs(&self.runs)
        );
        Ok(self)
    }
}

fn parts_of(ranks: &[Vec<Holding>], groups: &[GroupId]) -> Vec<Part> {
    let mut parts = BTreeMap::new();
    for Holding { content, shards, .. } in
        ranks.iter().flatten().filter(|holding| groups.contains(&holding.group))
    {
        let (_, pages) = parts.entry(part_order(content)).or_insert((content, BTreeSet::new()));
        if content.packing.is_some() {
            pages.insert((shards.start, shards.end));
        }
    }
    let part = |(content, pages): (&Content, BTreeSet<_>)| Part {
        content: content.clone(),
        pages: pages.into_iter().map(|(start, end)| start..end).collect(),
    };
    parts.into_values().map(part).collect()
}

fn digest(rule: &str, granule: u32, chunk: u32, parts: &[Part]) -> [u8; 32] {
    let mut digest = Digest::new("kvrelay store class");
    digest.bytes(rule).number(granule).number(chunk);
    for Part { content, pages } in parts {
        digest
            .bytes(&content.layer)
            .bytes(&content.part)
            .bytes(content.dtype.to_string())
            .number(content.total_shards)
            .number(content.channels)
            .number(content.tokens_per_state().unwrap_or(0))
            .bytes(content.packing.as_deref().unwrap_or(""))
            .number(pages.len() as u64);
        for page in pages {
            digest.number(page.start).number(page.end);
        }
    }
    digest.finish()
}
