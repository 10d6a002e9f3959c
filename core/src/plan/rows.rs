//! Copies between a cache and a buffer whose order does not depend on the cache's layout.

use std::ops::Range;
use std::sync::Arc;

use super::Moves;
use crate::geometry::{Dim, Part, RankLayout, TokenShare};
use crate::{Group, GroupId, RegionId, Result, ensure, error};

/// One shard of one part in a buffer, such as the K of one head of one layer: token after token,
/// each with its channels in order.
///
/// Every engine reads a row alike, whatever its TP, block size and layout. An opaque part has one
/// row, of whole pages, for all the shards on its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    holding: usize,
    nth: u32,
    offset: u64,
    tokens: TokenShare,
}

impl Row {
    /// The `nth` shard that the rank has of one of its [holdings](RankLayout::holdings), starting
    /// `offset` bytes into the buffer.
    ///
    /// The row has room for every token. Under context parallelism, a rank copies only its own.
    pub fn new(holding: usize, nth: u32, offset: u64) -> Self {
        Self { holding, nth, offset, tokens: TokenShare::ALL }
    }

    /// Says that the row has only the tokens of `share`, with no gaps between them. A rank copies
    /// those that it has too.
    #[must_use]
    pub fn with_tokens(self, share: TokenShare) -> Self {
        Self { tokens: share, ..self }
    }

    /// The rows of the cache that `rows` stand for. They must have passed [`Rows::new`].
    pub(crate) fn set_of(rows: &[Self]) -> RowSet {
        let mut set =
            Vec::from_iter(rows.iter().map(|row| (row.holding, row.nth..row.nth + 1, row.tokens)));
        set.sort_unstable_by_key(|(holding, ..)| *holding);
        set.into()
    }
}

/// Some [rows](Row) of a rank's cache: holdings, in ascending order, each with a range of shards
/// and with the tokens that the source of a copy has.
pub(crate) type RowSet = Arc<[(usize, Range<u32>, TokenShare)]>;

/// Rows that fit their rank and their buffer, each with its part in the cache and in the buffer.
pub(crate) struct Rows<'a> {
    group: &'a Group,
    pairs: Vec<(&'a Part, Part)>,
}

impl<'a> Rows<'a> {
    /// Checks `rows` of `group`, which hold `stored`, against a buffer of `buffer_bytes`.
    pub(crate) fn new(
        layout: &'a RankLayout,
        group: GroupId,
        rows: &[Row],
        stored: &Range<u32>,
        buffer_bytes: u64,
    ) -> Result<Self> {
        let parts: Vec<_> = layout.parts().collect();
        let mut rows = rows.to_vec();
        // In the cache's order, neighbours fuse into one loop.
        rows.sort_unstable();
        let pair = |row: Row| {
            let held = parts.get(row.holding).filter(|(layer, _, part)| {
                layer.group == group && u64::from(row.nth) < Dim::count(&part.shard)
            });
            let &(_, rules, part) =
                held.ok_or_else(|| error!(Misuse, "{row:?} is not in this rank's group {group}"))?;
            let stepping = part.stepping(rules);
            stepping.check_share(row.tokens).map_err(|error| error!(Misuse, "{row:?}: {error}"))?;
            let states = stepping.count(stored, [row.tokens, TokenShare::ALL]);
            let end = state_bytes(part).saturating_mul(states).saturating_add(row.offset);
            ensure!(
                end <= buffer_bytes,
                Misuse,
                "the buffer has {buffer_bytes} bytes, and a row ends at {end}"
            );
            Ok((part, in_buffer(part, row, buffer_bytes)))
        };
        let pairs = rows.into_iter().map(pair).collect::<Result<_>>()?;
        Ok(Self { group: layout.group(group)?, pairs })
    }

    pub(crate) fn pack(&self) -> Result<Moves> {
        let pairs = self.pairs.iter().map(|(part, row)| (*part, row, row.shards.clone()));
        Moves::compile(self.group, pairs)
    }

    pub(crate) fn unpack(&self) -> Result<Moves> {
        let pairs = self.pairs.iter().map(|(part, row)| (row, *part, row.shards.clone()));
        Moves::compile(self.group, pairs)
    }
}

/// The bytes of one state in one row of `part`.
fn state_bytes(part: &Part) -> u64 {
    Dim::count(&part.channel) * part.dtype.bytes()
}

/// The row as a part whose one block is the whole buffer.
fn in_buffer(part: &Part, row: Row, buffer_bytes: u64) -> Part {
    let shard = part.shards.start + row.nth;
    Part {
        shards: if part.packing.is_some() { part.shards.clone() } else { shard..shard + 1 },
        packing: part.packing.clone(),
        tokens_per_state: part.tokens_per_state,
        tokens: row.tokens,
        token: vec![Dim { extent: u32::MAX.into(), stride: state_bytes(part) }],
        channel: vec![Dim { extent: Dim::count(&part.channel), stride: part.dtype.bytes() }],
        ..Part::new(&part.name, part.dtype, RegionId::new(0), row.offset, buffer_bytes)
    }
}
