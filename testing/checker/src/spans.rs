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

/// The tokens of one request that lie in one block, or one recurrent state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct BlockSpan {
    pub(super) group: GroupId,
    pub(super) tokens: Range<u32>,
    /// Identifies the span within its group: the first token of its block, or the last token of its
    /// state.
    pub(super) place: u32,
    /// Whether the step that has just been scheduled writes to it.
    pub(super) fresh: bool,
    /// A checksum of the request's tokens up to and including `place`.
    head: u64,
    /// A checksum of the tokens up to the block's end, if the span reaches that far.
    whole: Option<u64>,
}

impl BlockSpan {
    /// Whether one block may hold both spans, as it does for requests that share a prefix.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        (self.place, self.head) == (other.place, other.head)
            && self.whole.zip(other.whole).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

pub(super) fn coverage(spans: &[BlockSpan]) -> Coverage {
    spans.iter().map(|span| (span.group, span.tokens.clone())).collect()
}

/// A checksum of each prefix of a request. kvrelay's keys cannot serve for this: with a drafter
/// they depend on later tokens, which may yet be rewound.
#[derive(Debug, Default)]
pub(super) struct Prefixes(Vec<u64>);

impl Prefixes {
    /// Adds the new tokens. `tokens` must begin with those of the previous call.
    pub(super) fn grow_to(&mut self, tokens: &[u32]) {
        for token in tokens.iter().skip(self.0.len()) {
            self.0.push(checksum((self.0.last(), token)));
        }
    }

    /// Cuts `coverage` at block boundaries. The tokens from `fresh_from` on are new.
    pub(super) fn cut(
        &self,
        cache: &CacheSpec,
        coverage: &Coverage,
        fresh_from: u32,
    ) -> Vec<BlockSpan> {
        let mut spans = Vec::new();
        for (id, range) in coverage.iter() {
            let Some(group) = cache.group(id) else { continue };
            let size = if group.is_recurrent() { 1 } else { group.block_size() };
            for place in (range.start / size * size..range.end).step_by(size as usize) {
                let tokens = range.start.max(place)..range.end.min(place + size);
                spans.push(BlockSpan {
                    group: id,
                    place,
                    fresh: tokens.end > fresh_from,
                    head: self.0[place as usize],
                    whole: (tokens.end == place + size).then(|| self.0[tokens.end as usize - 1]),
                    tokens,
                });
            }
        }
        spans
    }
}

/// `coverage` without partly filled opaque pages. Such a page can only be read whole, and its
/// unfilled part still changes.
pub(super) fn whole_pages(cache: &CacheSpec, coverage: &Coverage) -> Coverage {
    let pages = coverage.iter().filter_map(|(id, tokens)| {
        let page = cache.group(id)?.granule();
        let tokens = tokens.start.next_multiple_of(page)..tokens.end / page * page;
        (!tokens.is_empty()).then_some((id, tokens))
    });
    pages.collect()
}
