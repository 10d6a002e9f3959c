//! Which tokens a rank has under context parallelism, and which it has in common with another.

use std::ops::Range;

use num_integer::Integer;
use serde::{Deserialize, Serialize};

use super::MAX_RANKS;
use crate::cache::span;
use crate::{Error, MAX_TOKENS, Result, ensure};

/// The tokens that one rank has of a group under decode context parallelism (DCP): token `i` is on
/// rank `(i / interleave) % ranks`. A rank keeps its tokens in order, with no gaps between them.
///
/// ```
/// use kvrelay_core::geometry::TokenShare;
///
/// // Rank 1 of 3, with an interleave of 2, has the tokens 2, 3, 8, 9, 14, 15 and so on.
/// let share = TokenShare::new(1, 3, 2)?;
/// assert!(share.contains(9) && !share.contains(10));
/// assert_eq!((share.local(9), share.count(&(3..15))), (3, 4));
/// # Ok::<(), kvrelay_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "[u32; 3]", into = "[u32; 3]")]
pub struct TokenShare {
    ranks: u32,
    interleave: u32,
    rank: u32,
}

/// Evenly spaced tokens that two shares both have. [`TokenShare::steps`] gives the spacing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Common {
    /// The first one's local position in each share.
    pub(crate) first: [u64; 2],
    pub(crate) count: u64,
}

impl TokenShare {
    /// Every token, as a rank has without context parallelism.
    pub const ALL: Self = Self { ranks: 1, interleave: 1, rank: 0 };

    /// The share of `rank` among `ranks`, which take turns with `interleave` tokens each.
    pub fn new(rank: u32, ranks: u32, interleave: u32) -> Result<Self> {
        ensure!(
            (1..=MAX_RANKS).contains(&(ranks as usize)),
            Config,
            "dcp is {ranks}, outside 1 to {MAX_RANKS}"
        );
        ensure!(rank < ranks, Config, "the context rank is {rank}, and dcp is {ranks}");
        let most = MAX_TOKENS / ranks;
        ensure!(
            (1..=most).contains(&interleave),
            Config,
            "the interleave is {interleave}, outside 1 to {most}"
        );
        Ok(if ranks == 1 { Self::ALL } else { Self { ranks, interleave, rank } })
    }

    /// The rank's number among those that divide the tokens.
    pub fn rank(self) -> u32 {
        self.rank
    }

    /// How many ranks divide the tokens.
    pub fn ranks(self) -> u32 {
        self.ranks
    }

    /// How many consecutive tokens a rank has before the next rank's turn.
    pub fn interleave(self) -> u32 {
        self.interleave
    }

    /// Whether the rank has `token`.
    pub fn contains(self, token: u32) -> bool {
        token / self.interleave % self.ranks == self.rank
    }

    /// How many of the rank's tokens come before `token`. For one of its own, that is the token's
    /// position on the rank.
    pub fn local(self, token: u32) -> u32 {
        self.before(token.into()) as u32
    }

    /// How many of `tokens` the rank has.
    pub fn count(self, tokens: &Range<u32>) -> u32 {
        self.local_range(tokens).len() as u32
    }

    /// Whether both ranks have some one of `tokens`.
    pub fn overlaps(self, other: Self, tokens: &Range<u32>) -> bool {
        self.common(other, tokens).next().is_some()
    }

    /// Whether each run of `tokens`, such as a compressed state or an opaque page, is on one rank.
    pub fn keeps_runs_of(self, tokens: u32) -> bool {
        self == Self::ALL || self.interleave.is_multiple_of(tokens)
    }

    /// The same share, counted in runs of `tokens`, which it must [keep](Self::keeps_runs_of).
    pub(crate) fn in_runs_of(self, tokens: u32) -> Self {
        Self { interleave: (self.interleave / tokens).max(1), ..self }
    }

    /// The positions on the rank of those of `tokens` that it has.
    pub(crate) fn local_range(self, tokens: &Range<u32>) -> Range<u32> {
        self.local(tokens.start)..self.local(tokens.end)
    }

    /// The token at position `local` on the rank. It saturates.
    pub(crate) fn token_at(self, local: u32) -> u32 {
        self.nth(local.into()).try_into().unwrap_or(u32::MAX)
    }

    /// The indices on the rank of the pages of `size` that hold its part of `tokens`.
    pub(crate) fn pages(self, tokens: &Range<u32>, size: u32) -> Range<u32> {
        span(&self.local_range(tokens), size)
    }

    /// The shortest range of tokens that includes all of the rank's `pages` of `size`.
    pub(crate) fn tokens_of_pages(self, pages: &Range<u32>, size: u32) -> Range<u32> {
        if pages.is_empty() {
            return 0..0;
        }
        let last = self.token_at(pages.end.saturating_mul(size) - 1);
        self.token_at(pages.start * size)..last.saturating_add(1)
    }

    /// Whether the two shares have any token in common.
    pub(crate) fn meets(self, other: Self) -> bool {
        // The two patterns shift against each other by every multiple of `shift`. They meet if a
        // token of our first turn is such a multiple away from a token of their first turn.
        let shift = self.period().gcd(&other.period()) as i64;
        let apart = self.nth(0) as i64 - other.nth(0) as i64;
        let least = apart - i64::from(other.interleave - 1);
        let most = apart + i64::from(self.interleave - 1);
        most.div_euclid(shift) * shift >= least
    }

    /// For each share, how many local positions apart the tokens of one [`Common`] are.
    pub(crate) fn steps(self, other: Self) -> [u64; 2] {
        let apart = self.spacing().lcm(&other.spacing());
        [apart / self.spacing(), apart / other.spacing()]
    }

    /// Those of `tokens` that both shares have, in order.
    pub(crate) fn common(self, other: Self, tokens: &Range<u32>) -> impl Iterator<Item = Common> {
        let (mut token, end) = (u64::from(tokens.start), u64::from(tokens.end));
        if self != other && !self.meets(other) {
            token = end;
        }
        let apart = self.spacing().lcm(&other.spacing());
        std::iter::from_fn(move || {
            while token < end {
                let next = other.next_from(self.next_from(token));
                if next != token {
                    token = next;
                    continue;
                }
                let first = [self.before(token), other.before(token)];
                let (stop, count) = if self == other {
                    (end, self.before(end) - first[0])
                } else {
                    let stop = end.min(self.evenly_until(token)).min(other.evenly_until(token));
                    (stop, (stop - token).div_ceil(apart))
                };
                token = stop;
                return Some(Common { first, count });
            }
            None
        })
    }

    fn period(self) -> u64 {
        u64::from(self.ranks * self.interleave)
    }

    fn before(self, token: u64) -> u64 {
        let interleave = u64::from(self.interleave);
        let this_turn = (token % self.period()).saturating_sub(u64::from(self.rank) * interleave);
        token / self.period() * interleave + this_turn.min(interleave)
    }

    fn nth(self, local: u64) -> u64 {
        let interleave = u64::from(self.interleave);
        local / interleave * self.period() + u64::from(self.rank) * interleave + local % interleave
    }

    fn next_from(self, token: u64) -> u64 {
        self.nth(self.before(token))
    }

    /// The distance between the rank's tokens where they are evenly spaced. With an interleave of
    /// 1 they are so throughout, and otherwise within each turn.
    fn spacing(self) -> u64 {
        if self.interleave == 1 { self.ranks.into() } else { 1 }
    }

    /// Where the even [spacing](Self::spacing) ends that the rank's `token` is part of.
    fn evenly_until(self, token: u64) -> u64 {
        match u64::from(self.interleave) {
            1 => u64::MAX,
            interleave => (token / interleave + 1) * interleave,
        }
    }
}

impl Default for TokenShare {
    fn default() -> Self {
        Self::ALL
    }
}

impl TryFrom<[u32; 3]> for TokenShare {
    type Error = Error;

    /// From the rank, the ranks and the interleave.
    fn try_from([rank, ranks, interleave]: [u32; 3]) -> Result<Self> {
        Self::new(rank, ranks, interleave)
    }
}

impl From<TokenShare> for [u32; 3] {
    fn from(share: TokenShare) -> Self {
        [share.rank, share.ranks, share.interleave]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_share() -> impl Strategy<Value = TokenShare> {
        (0..12u32, 1..7u32, 1..7u32).prop_map(|(rank, ranks, interleave)| {
            TokenShare::new(rank % ranks, ranks, interleave).unwrap()
        })
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2048))]
        #[test]
        fn common_tokens_are_those_that_a_token_by_token_search_finds(
            (a, b, start, len) in (any_share(), any_share(), 0..100u32, 0..100u32),
        ) {
            let position = |share: TokenShare, token| (0..token).filter(|it| share.contains(*it)).count() as u64;
            let in_both = |token: &u32| a.contains(*token) && b.contains(*token);
            let expected: Vec<_> = (start..start + len).filter(in_both).map(|token| [position(a, token), position(b, token)]).collect();
            let (steps, tokens) = (a.steps(b), start..start + len);
            let found: Vec<_> = a.common(b, &tokens).flat_map(|Common { first, count }| {
                (0..count).map(move |nth| [0, 1].map(|side| first[side] + nth * steps[side]))
            }).collect();
            prop_assert_eq!(found, expected);
            prop_assert_eq!(a.meets(b), (0..36 * 36).any(|token| in_both(&token)));
        }
    }
}
