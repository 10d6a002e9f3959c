//! Sets of token positions: [`TokenRanges`] for one cache group, and [`Coverage`] for all groups.

use std::ops::Range;

use crate::GroupId;

/// A set of token positions, as sorted ranges that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenRanges(Vec<Range<u32>>);

impl TokenRanges {
    /// Adds `range`, merging it with its neighbours.
    pub fn insert(&mut self, range: Range<u32>) {
        if range.is_empty() {
            return;
        }
        let first = self.0.partition_point(|held| held.end < range.start);
        let last = self.0.partition_point(|held| held.start <= range.end);
        if first == last {
            self.0.insert(first, range);
        } else {
            self.0[first] =
                range.start.min(self.0[first].start)..range.end.max(self.0[last - 1].end);
            self.0.drain(first + 1..last);
        }
    }

    /// Removes the positions in `range`.
    pub fn remove(&mut self, range: Range<u32>) {
        let cut = self.overlapping(&range);
        if !cut.is_empty() {
            let rest = [self.0[cut.start].start..range.start, range.end..self.0[cut.end - 1].end];
            self.0.splice(cut, rest.into_iter().filter(|rest| !rest.is_empty()));
        }
    }

    /// Whether all of `range` is in the set.
    pub fn contains(&self, range: &Range<u32>) -> bool {
        range.is_empty() || self.within(range.clone()).next().as_ref() == Some(range)
    }

    /// The parts of the set that lie in `range`, in order.
    pub fn within(&self, range: Range<u32>) -> impl DoubleEndedIterator<Item = Range<u32>> {
        self.0[self.overlapping(&range)]
            .iter()
            .map(move |held| held.start.max(range.start)..held.end.min(range.end))
    }

    /// The ranges, in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Range<u32>> {
        self.0.iter().cloned()
    }

    /// Whether the set is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The indices of the stored ranges that overlap `range`.
    fn overlapping(&self, range: &Range<u32>) -> Range<usize> {
        if range.is_empty() {
            return 0..0;
        }
        self.0.partition_point(|held| held.end <= range.start)
            ..self.0.partition_point(|held| held.start < range.end)
    }
}

impl FromIterator<Range<u32>> for TokenRanges {
    fn from_iter<I: IntoIterator<Item = Range<u32>>>(ranges: I) -> Self {
        let mut set = Self::default();
        for range in ranges {
            set.insert(range);
        }
        set
    }
}

/// A set of a request's token positions for each cache group. It says, for example, what the
/// engine's own cache has, what a connector offers, or what a job is to load or save.
///
/// A recurrent state is written as its last token, so the state taken after `t` tokens is the range
/// `t - 1..t`.
///
/// ```
/// use kvrelay_core::{Coverage, GroupId};
///
/// let (attention, mamba) = (GroupId::new(0), GroupId::new(1));
/// // The KV of the first 512 tokens, and the recurrent state after them.
/// let mut missing = Coverage::from_iter([(attention, 0..512), (mamba, 511..512)]);
/// let local = Coverage::from_iter([(attention, 0..256)]);
/// missing.subtract(&local);
/// assert_eq!(Vec::from_iter(missing.iter()), [(attention, 256..512), (mamba, 511..512)]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// Sorted by group. A group without tokens has no element.
    groups: Vec<(GroupId, TokenRanges)>,
}

impl Coverage {
    /// An empty coverage.
    pub const fn new() -> Self {
        Self { groups: Vec::new() }
    }

    /// Adds `tokens` to `group`.
    pub fn insert(&mut self, group: GroupId, tokens: Range<u32>) {
        match self.find(group) {
            Ok(at) => self.groups[at].1.insert(tokens),
            Err(_) if tokens.is_empty() => {}
            Err(at) => self.groups.insert(at, (group, TokenRanges(vec![tokens]))),
        }
    }

    /// Removes `tokens` from `group`.
    pub fn remove(&mut self, group: GroupId, tokens: Range<u32>) {
        if let Ok(at) = self.find(group) {
            self.groups[at].1.remove(tokens);
            if self.groups[at].1.is_empty() {
                self.groups.remove(at);
            }
        }
    }

    /// Removes every token that `other` has, group by group.
    pub fn subtract(&mut self, other: &Self) {
        for (group, tokens) in other.iter() {
            self.remove(group, tokens);
        }
    }

    /// The tokens of one group.
    pub fn group(&self, group: GroupId) -> &TokenRanges {
        static NONE: TokenRanges = TokenRanges(Vec::new());
        self.find(group).map_or(&NONE, |at| &self.groups[at].1)
    }

    /// Whether this has every token that `other` has, in each group.
    pub fn covers(&self, other: &Self) -> bool {
        other.iter().all(|(group, tokens)| self.group(group).contains(&tokens))
    }

    /// Every range with its group, in order.
    pub fn iter(&self) -> impl Iterator<Item = (GroupId, Range<u32>)> {
        self.groups.iter().flat_map(|(group, ranges)| ranges.iter().map(|tokens| (*group, tokens)))
    }

    /// Whether no group has a token.
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    fn find(&self, group: GroupId) -> Result<usize, usize> {
        self.groups.binary_search_by_key(&group, |(id, _)| *id)
    }
}

impl Extend<(GroupId, Range<u32>)> for Coverage {
    fn extend<I: IntoIterator<Item = (GroupId, Range<u32>)>>(&mut self, ranges: I) {
        for (group, tokens) in ranges {
            self.insert(group, tokens);
        }
    }
}

impl FromIterator<(GroupId, Range<u32>)> for Coverage {
    fn from_iter<I: IntoIterator<Item = (GroupId, Range<u32>)>>(ranges: I) -> Self {
        let mut coverage = Self::new();
        coverage.extend(ranges);
        coverage
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]
        #[test]
        fn ranges_behave_as_a_set(edits in prop::collection::vec((any::<bool>(), 0..40u32, 0..40u32), 0..24)) {
            let (mut ranges, mut model) = (TokenRanges::default(), BTreeSet::new());
            for (add, start, end) in edits {
                prop_assert_eq!(ranges.contains(&(start..end)), (start..end).all(|token| model.contains(&token)));
                if add {
                    ranges.insert(start..end);
                    model.extend(start..end);
                } else {
                    ranges.remove(start..end);
                    model.retain(|token| !(start..end).contains(token));
                }
                prop_assert!(ranges.iter().flatten().eq(model.iter().copied()));
                prop_assert!(ranges.0.windows(2).all(|pair| pair[0].end < pair[1].start));
            }
        }
    }
}
