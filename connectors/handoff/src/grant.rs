//! Chooses what a lease holds, and which prefixes of its request a peer may read.

use kvrelay_core::connector::RequestView;
use kvrelay_core::{CacheSpec, Coverage, Key, Result, Retention, error};

use crate::handle::Extent;

/// Which way a lease hands a request's KV.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    ToDecoder,
    /// From a decoder to the prefiller of the conversation's next turn.
    ToNextTurn,
}

/// The contents of a lease that is about to be granted.
pub(crate) struct Grant {
    pub(crate) direction: Direction,
    pub(crate) coverage: Coverage,
    /// The reader resumes after this many tokens, whose key is `prefix`.
    pub(crate) tokens: u32,
    pub(crate) prefix: Key,
    pub(crate) extent: Extent,
}

impl Grant {
    /// A lease for resuming after `tokens`. `available` must have all that is needed there.
    pub(crate) fn new(
        direction: Direction,
        request: &RequestView,
        tokens: u32,
        available: &Coverage,
        cache: &CacheSpec,
    ) -> Result<Self> {
        let prefix = request
            .key_without_digests(tokens)
            .ok_or_else(|| error!(Misuse, "the request has no key at token {tokens}"))?;
        let coverage = cache.worth_handing_off(tokens, available);
        let mut extent =
            Extent { windows: window_starts(&coverage, tokens, cache), ..Extent::default() };
        if direction == Direction::ToNextTurn {
            let is_leased = |end: &u32| coverage.covers(&cache.needs(*end));
            let ends = likely_ends(request.prompt_len(), tokens).filter(is_leased);
            extent.shorter =
                ends.filter_map(|end| Some((end, request.key_without_digests(end)?))).collect();
        }
        Ok(Self { direction, coverage, tokens, prefix, extent })
    }

    /// The keys with which a reader may claim and open the lease.
    pub(crate) fn prefixes(&self) -> Vec<Key> {
        [self.prefix].into_iter().chain(self.extent.shorter.iter().map(|(_, key)| *key)).collect()
    }
}

/// For each kind of window that is `leased` from before its start, the first token that all its
/// groups have. Two engines may group their layers differently, but agree on the kinds.
fn window_starts(leased: &Coverage, tokens: u32, cache: &CacheSpec) -> Vec<(Retention, u32)> {
    let mut starts = Vec::new();
    for (_, group) in cache.groups() {
        let (rule, needed) = (group.retention(), group.needs(tokens).start);
        let alike = cache.groups().filter(|(_, other)| other.retention() == rule);
        let firsts = alike
            .map(|(id, _)| leased.group(id).iter().next_back().map_or(tokens, |run| run.start));
        if let Some(first) = firsts.max().filter(|first| *first < needed)
            && !starts.contains(&(rule, first))
        {
            starts.push((rule, first));
        }
    }
    starts
}

/// Where the next turn may stop agreeing with a request of `tokens` tokens, longest first: 1, 2, 4
/// and so on tokens before the reply's end, and at the prompt's end. The key at the prompt's end
/// covers a token of the reply if there is a drafter, so the position before it is listed too.
fn likely_ends(prompt: u32, tokens: u32) -> impl Iterator<Item = u32> {
    let in_reply = (0..u32::BITS).map_while(move |power| tokens.checked_sub(1 << power));
    let ends = in_reply.filter(move |end| *end > prompt).chain([prompt, prompt - 1]);
    ends.filter(move |end| (1..tokens).contains(end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_costs_at_most_twice_its_tokens_and_never_the_prompt() {
        assert_eq!(Vec::from_iter(likely_ends(200, 220)), [219, 218, 216, 212, 204, 200, 199]);
        assert_eq!(Vec::from_iter(likely_ends(200, 200)), [199]);
        assert_eq!(Vec::from_iter(likely_ends(1, 1)), [0u32; 0]);
    }
}
