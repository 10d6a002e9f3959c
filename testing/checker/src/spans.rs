//! The unit of checking: the tokens of one block.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use kvrelay::{CacheSpec, Coverage, GroupId};
use serde::{Deserialize, Serialize};

pub(super) fn checksum(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Some tokens of one block, or one recurrent state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Cell {
    pub(super) group: GroupId,
    pub(super) tokens: Range<u32>,
    /// The first token of its block, or the last of its state.
    pub(super) place: u32,
    /// The step that it is watched after writes to it.
    pub(super) fresh: bool,
    /// Checksums of the prefix through `place`, and through the block if the cell reaches its end.
    head: u64,
    whole: Option<u64>,
}

impl Cell {
    /// Whether one block can rightly hold both, as it does for requests that share a prefix.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        (self.place, self.head) == (other.place, other.head)
            && self.whole.zip(other.whole).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

pub(super) fn coverage(cells: &[Cell]) -> Coverage {
    cells.iter().map(|cell| (cell.group, cell.tokens.clone())).collect()
}

/// A checksum of each prefix of a request. Keys would not do: with a drafter they depend on later
/// tokens, which may yet be rewound.
#[derive(Debug, Default)]
pub(super) struct Prefixes(Vec<u64>);

impl Prefixes {
    /// `tokens` start with those that it was given before.
    pub(super) fn grow_to(&mut self, tokens: &[u32]) {
        for token in tokens.iter().skip(self.0.len()) {
            self.0.push(checksum((self.0.last(), token)));
        }
    }

    /// Cuts `coverage` at block boundaries. The tokens from `fresh_from` on are new.
    pub(super) fn cut(&self, cache: &CacheSpec, coverage: &Coverage, fresh_from: u32) -> Vec<Cell> {
        let mut cells = Vec::new();
        for (id, range) in coverage.iter() {
            let Some(group) = cache.group(id) else { continue };
            let size = if group.is_recurrent() { 1 } else { group.block_size() };
            for place in (range.start / size * size..range.end).step_by(size as usize) {
                let tokens = range.start.max(place)..range.end.min(place + size);
                cells.push(Cell {
                    group: id,
                    place,
                    fresh: tokens.end > fresh_from,
                    head: self.0[place as usize],
                    whole: (tokens.end == place + size).then(|| self.0[tokens.end as usize - 1]),
                    tokens,
                });
            }
        }
        cells
    }
}

/// `coverage` without partial opaque pages. Those are read whole, and the rest is not final.
pub(super) fn settled(cache: &CacheSpec, coverage: &Coverage) -> Coverage {
    let pages = coverage.iter().filter_map(|(id, tokens)| {
        let page = cache.group(id)?.granule();
        let tokens = tokens.start.next_multiple_of(page)..tokens.end / page * page;
        (!tokens.is_empty()).then_some((id, tokens))
    });
    pages.collect()
}
