//! The one hit rule: what a request needs to resume after `t` tokens, and so what is worth saving.
//!
//! | Group | Needs, to resume after 100 tokens |
//! |---|---|
//! | Full attention | The KV of tokens `0..100` |
//! | A sliding window of 32 | The KV of tokens `69..100` |
//! | Recurrent | The state after exactly 100 tokens, written as the range `99..100` |
//! | Local attention in chunks of 64 | The KV of tokens `64..100` |
//! | 4 sinks and a window of 32 | The KV of tokens `0..4` and `69..100` |
//! | A ring for runs of 8 | The ring after exactly 100 tokens, written as `99..100`. After 96 it needs nothing |
//!
//! A hit at 100 therefore does not imply a hit at 96, and the longest hit is not the minimum of
//! each group's own longest.

use std::ops::Range;

use num_integer::Integer;

use crate::driver::usable_local;
use crate::{
    CacheSpec, Coverage, Group, GroupId, MAX_TOKENS, Result, Retention, TokenRanges, ensure,
};

impl Group {
    /// The tokens up to `t` that this group must have for a request to resume after `t` tokens. A
    /// group with [`sinks`](Self::sinks) needs those as well.
    pub fn needs(&self, t: u32) -> Range<u32> {
        match self.retention().first_needed(t) {
            first if first == t => t..t,
            first => first / self.granule() * self.granule()..t,
        }
    }

    /// The request's first tokens that this group needs as attention sinks after `t` tokens. The
    /// range is empty unless the rule is [`Retention::SinkWindow`].
    pub fn sinks(&self, t: u32) -> Range<u32> {
        match self.retention() {
            Retention::SinkWindow { sinks, .. } => 0..page_start(self, sinks).min(t),
            _ => 0..0,
        }
    }

    /// What a tier that stores chunks of `chunk` tokens keeps under the key at `point`, which is
    /// a chunk's end, a state snapshot or the end of the sinks: the part of what is needed there
    /// that lies in the last chunk. Together with what it keeps for earlier points, that is a hit.
    fn kept_at(&self, point: u32, chunk: u32) -> Range<u32> {
        let first = if self.sinks(point).end == point { 0 } else { self.needs(point).start };
        first.max(chunk_start(point, chunk))..point
    }

    /// The last position up to `t` at which this group can resume if it has the tokens `held`.
    fn last_resume_point(&self, held: &TokenRanges, mut t: u32) -> u32 {
        let first_missing = |needed: Range<u32>| {
            let run = held.within(needed.clone()).next().filter(|run| run.start == needed.start);
            Some(run.map_or(needed.start, |run| run.end)).filter(|token| *token < needed.end)
        };
        // Every position from the missing token up to `t` needs that token too.
        while let Some(missing) = first_missing(self.sinks(t)).or(first_missing(self.needs(t))) {
            let after_held = held.within(0..missing).next_back().map_or(0, |run| run.end);
            t = after_held.max(self.retention().last_fresh_start(missing));
        }
        t
    }
}

impl CacheSpec {
    /// What every group must have for a request to resume after `t` tokens.
    pub fn needs(&self, t: u32) -> Coverage {
        self.groups().flat_map(|(id, group)| [(id, group.sinks(t)), (id, group.needs(t))]).collect()
    }

    /// The longest possible hit on a request of `tokens` tokens. The engine must compute the last
    /// token itself to get logits, and a drafter may need more.
    pub fn longest_hit(&self, tokens: u32) -> u32 {
        let identity = self.identity();
        tokens.saturating_sub(identity.holdback.saturating_add(1).max(identity.lookahead))
    }

    /// Handoffs come at multiples of this. Full attention serves every shorter hit as well, but a
    /// window or a state serves only the one that it was kept for.
    pub(crate) fn handoff_step(&self) -> u32 {
        let serves_all =
            |group: &Group| matches!(group.retention(), Retention::Full | Retention::Window(1));
        if self.groups().all(|(_, group)| serves_all(group)) { 1 } else { self.resume_step() }
    }

    /// Checks that `decoder` can resume wherever this cache hands off.
    pub(crate) fn check_hands_off_to(&self, decoder: &Self) -> Result<()> {
        let (ours, theirs) = (self.handoff_step(), decoder.handoff_step());
        ensure!(
            ours.is_multiple_of(theirs),
            Incompatible,
            "the resume step is {ours} on the prefiller, which is no multiple of {theirs} on the decoder"
        );
        Ok(())
    }

    /// The tokens of group `id` that a tier should save under the key at `point`, or `None` if
    /// they are not all `available`. They are what the group [needs](Self::needs) at `point`, cut
    /// to the last chunk, since earlier chunks are saved under their own keys.
    ///
    /// A prompt of exactly `point` tokens resumes before `point`, so a sliding window or a chunk of
    /// local attention is kept from further back if those tokens are available. So are the tokens
    /// that a [prefix cache](Self::with_prefix_cache) can use. A ring is never kept.
    pub fn worth_keeping(
        &self,
        id: GroupId,
        point: u32,
        chunk: u32,
        available: &Coverage,
    ) -> Option<Range<u32>> {
        let group = self.group(id).filter(|it| !matches!(it.retention(), Retention::Ring(_)))?;
        if group.sinks(point).end < point && self.is_for_sinks_only(point, chunk, available) {
            return None;
        }
        let least = group.kept_at(point, chunk);
        let repeated_hit = self.last_tier_hit(self.longest_hit(point));
        let earlier = group.needs(repeated_hit);
        // Few prompts end exactly with a chunk, and those do not justify a block more in every chunk.
        let likely_hit = if point.is_multiple_of(chunk) { point } else { repeated_hit };
        let start = if group.is_recurrent() || (earlier.is_empty() && least.is_empty()) {
            least.start
        } else {
            let first = earlier.start.min(self.before_window(group, likely_hit).start);
            first.clamp(chunk_start(point, chunk), least.start)
        };
        let kept = available.group(id).within(start..point).next_back()?;
        let latest_start = if least.is_empty() { start } else { least.start };
        let may_start_late =
            self.keeps_partial_windows && matches!(group.retention(), Retention::Window(_));
        ((kept.start <= latest_start || may_start_late) && kept.end == point)
            .then(|| page_start(group, kept.start)..point)
    }

    /// Where each group's sinks end. A window may have moved on by the end of that chunk, so a tier
    /// keeps the sinks under a key of their own.
    pub(crate) fn sink_ends(&self) -> impl Iterator<Item = u32> {
        self.groups().map(|(_, group)| group.sinks(MAX_TOKENS).end).filter(|end| *end > 0)
    }

    /// Whether a tier saves at `point` only because some group's sinks end there.
    fn is_for_sinks_only(&self, point: u32, chunk: u32, available: &Coverage) -> bool {
        let has_snapshot = |(id, group): (GroupId, &Group)| {
            group.is_recurrent() && available.group(id).contains(&(point - 1..point))
        };
        // Otherwise the prompt or the reply may end there too.
        let goes_on = available.iter().any(|(_, tokens)| tokens.end > point);
        self.sink_ends().any(|end| end == point)
            && goes_on
            && !point.is_multiple_of(chunk)
            && !self.groups().any(has_snapshot)
    }

    /// The last position up to `t` at which the engine can resume without a ring.
    pub(crate) fn last_tier_hit(&self, t: u32) -> u32 {
        let step = self.groups().try_fold(self.resume_step(), |step, (_, group)| {
            match group.retention() {
                Retention::Ring(run) => u64::from(step).lcm(&run.into()).try_into().ok(),
                _ => Some(step),
            }
        });
        step.map_or(0, |step| t / step * step)
    }
}

/// The longest hit of at most `limit` tokens: the largest position at which the engine can resume,
/// and at which `local` and `offers` together have all that every group needs.
pub fn resume_point(cache: &CacheSpec, local: &Coverage, offers: &[&Coverage], limit: u32) -> u32 {
    let step = cache.resume_step();
    let mut limit = limit;
    loop {
        let local = usable_local(cache, local, limit);
        let held_by = |(id, group): (GroupId, &Group)| -> TokenRanges {
            let held =
                offers.iter().copied().chain([&local]).flat_map(|source| source.group(id).iter());
            held.map(|range| page_start(group, range.start)..range.end).collect()
        };
        let held: Vec<_> = cache.groups().map(held_by).collect();
        // Each group shortens the hit to one that it can serve, until none has to.
        let mut best = limit;
        loop {
            let groups = cache.group_list().iter().zip(&held);
            let agreed = groups
                .fold(best / step * step, |t, (group, held)| group.last_resume_point(held, t));
            if agreed == best {
                break;
            }
            best = agreed;
        }
        // A shorter hit may end inside a local block, which then cannot be shared. So check again.
        if best == limit {
            return best;
        }
        limit = best;
    }
}

/// The start of the chunk that has the last of `point` tokens.
fn chunk_start(point: u32, chunk: u32) -> u32 {
    point.saturating_sub(1) / chunk.max(1) * chunk
}

/// The first token from `token` on at which a source can take over.
pub(crate) fn page_start(group: &Group, token: u32) -> u32 {
    token.checked_next_multiple_of(group.granule()).unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use pretty_assertions::assert_eq;
    use proptest::prelude::*;

    use super::*;
    use crate::driver::{HandoffPoint, assign, handoff_point};
    use crate::{CacheIdentity, Dtype};

    fn cache(rules: &[Retention]) -> CacheSpec {
        let groups: Vec<_> = rules.iter().map(|rule| Group::new(*rule, 4, 100)).collect();
        CacheSpec::new(CacheIdentity::new("m", Dtype::Bf16), groups).unwrap()
    }

    fn coverage(ranges: &[(u32, Range<u32>)]) -> Coverage {
        ranges.iter().map(|(group, tokens)| (GroupId::new(*group), tokens.clone())).collect()
    }

    #[test]
    fn the_minimum_over_groups_is_not_the_hit() {
        let cache = cache(&[Retention::Full, Retention::Recurrent]);
        let offer = coverage(&[(0, 0..20), (1, 7..8), (1, 31..32)]);
        assert_eq!(resume_point(&cache, &Coverage::new(), &[&offer], 99), 8);
    }

    #[test]
    fn a_prefiller_with_state_stops_where_the_decoder_resumes() {
        let (dense, hybrid) = (cache(&[Retention::Full]), cache(&[Retention::Recurrent]));
        assert_eq!(handoff_point(&dense, 38), Some(HandoffPoint { stop: 38, resume: 37 }));
        assert_eq!(handoff_point(&hybrid, 38), Some(HandoffPoint { stop: 37, resume: 37 }));
        assert_eq!(handoff_point(&hybrid, 1), None);
        let drafted = hybrid.with_identity(hybrid.identity().clone().drafter("mtp", 1, 2));
        assert_eq!(handoff_point(&drafted, 38), Some(HandoffPoint { stop: 35, resume: 35 }));
    }

    #[test]
    fn a_window_is_handed_off_where_the_decoder_can_resume() {
        let stepping = |rule, step| cache(&[rule]).resuming_at_multiples_of(step).unwrap();
        let window = |step| stepping(Retention::Window(128), step);
        assert_eq!(
            handoff_point(&window(16), 1000),
            Some(HandoffPoint { stop: 1000, resume: 992 })
        );
        assert_eq!(window(32).check_hands_off_to(&window(16)), Ok(()));
        assert_eq!(
            window(1).check_hands_off_to(&window(16)).unwrap_err().to_string(),
            "the resume step is 1 on the prefiller, which is no multiple of 16 on the decoder"
        );
        assert_eq!(
            stepping(Retention::Full, 1).check_hands_off_to(&stepping(Retention::Full, 16)),
            Ok(())
        );
    }

    #[test]
    fn sources_share_opaque_pages_only_whole() {
        let group = Group::new(Retention::Full, 8, 100).with_opaque_pages();
        let cache = CacheSpec::new(CacheIdentity::new("m", Dtype::Bf16), [group]).unwrap();
        let (head, all, tail) =
            (coverage(&[(0, 0..12)]), coverage(&[(0, 0..21)]), coverage(&[(0, 12..21)]));
        assert_eq!(
            assign(&cache, &all, &[&head, &all]),
            Some(vec![coverage(&[(0, 0..8)]), coverage(&[(0, 8..21)])])
        );
        assert_eq!(resume_point(&cache, &Coverage::new(), &[&head, &tail], 99), 12);
    }

    #[test]
    fn a_prefiller_stops_early_only_for_a_ring_that_is_needed() {
        let cache = cache(&[Retention::Full, Retention::Ring(4)]);
        assert_eq!(handoff_point(&cache, 38), Some(HandoffPoint { stop: 37, resume: 37 }));
        assert_eq!(handoff_point(&cache, 37), Some(HandoffPoint { stop: 37, resume: 36 }));
        assert_eq!(cache.needs(37), coverage(&[(0, 0..37), (1, 36..37)]));
        assert_eq!(cache.needs(36), coverage(&[(0, 0..36)]));
    }

    fn any_coverage() -> impl Strategy<Value = Coverage> {
        prop::collection::vec((0..3u32, 0..40u32, 1..30u32), 0..10).prop_map(|ranges| {
            let range = |(group, start, len): (u32, u32, u32)| {
                (GroupId::new(group), start.saturating_sub(8)..start + len)
            };
            ranges.into_iter().map(range).collect()
        })
    }

    fn any_rules() -> impl Strategy<Value = Vec<Retention>> {
        let rule = prop_oneof![
            Just(Retention::Full),
            Just(Retention::Recurrent),
            (1..24u32).prop_map(Retention::Window),
            (1..24u32).prop_map(Retention::ChunkedLocal),
            (1..6u32).prop_map(Retention::Ring),
            (1..24u32, 1..12u32)
                .prop_map(|(sinks, window)| Retention::SinkWindow { sinks, window }),
        ];
        prop::collection::vec(rule, 3)
    }

    /// Whether computing the token at `t` reads what the group has for the earlier `token`.
    fn reads(rule: Retention, t: u32, token: u32) -> bool {
        match rule {
            Retention::Full => true,
            Retention::Window(window) => t - token < window,
            Retention::Recurrent => token + 1 == t,
            Retention::ChunkedLocal(run) => token / run == t / run,
            Retention::SinkWindow { sinks, window } => token < sinks || t - token < window,
            Retention::Ring(run) => token + 1 == t && token / run == t / run,
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(4096))]
        #[test]
        fn the_hit_is_the_longest_that_a_token_by_token_search_finds(
            (local, first, second) in (any_coverage(), any_coverage(), any_coverage()),
            (rules, limit, step) in (any_rules(), 0..60u32, 1..5u32),
        ) {
            let cache = cache(&rules).resuming_at_multiples_of(step).unwrap();
            let has = |id: GroupId, group: &Group, token: u32, t: u32| {
                let block = if group.is_recurrent() { token..token + 1 } else { token / 4 * 4..token / 4 * 4 + 4 };
                (block.end <= t && local.group(id).contains(&block))
                    || [&first, &second].iter().any(|offer| offer.group(id).contains(&(token..token + 1)))
            };
            let valid = |&t: &u32| {
                t % step == 0 && cache.groups().all(|(id, group)| {
                    (0..t).all(|token| !reads(group.retention(), t, token) || has(id, group, token, t))
                })
            };
            let t = resume_point(&cache, &local, &[&first, &second], limit);
            prop_assert_eq!(Some(t), (0..=limit).rev().find(valid));
            let read = cache.groups().flat_map(|(id, group)| {
                (0..t).filter(move |token| reads(group.retention(), t, *token)).map(move |token| (id, token..token + 1))
            });
            prop_assert_eq!(cache.needs(t), read.collect::<Coverage>());

            let mut missing = cache.needs(t);
            missing.subtract(&usable_local(&cache, &local, t));
            let shares = assign(&cache, &missing, &[&first, &second]).unwrap();
            prop_assert!(first.covers(&shares[0]) && second.covers(&shares[1]));
            prop_assert!(shares[1].iter().all(|(id, tokens)| first.group(id).within(tokens).next().is_none()));
            prop_assert_eq!(shares.iter().flat_map(Coverage::iter).collect::<Coverage>(), missing);
        }

        #[test]
        fn what_is_kept_is_a_hit(rules in any_rules(), chunk in 1..20u32, point in 1..100u32) {
            let cache = cache(&rules);
            let points = (1..=point).filter(|at| at % chunk == 0 || *at == point || cache.sink_ends().any(|end| end == *at));
            let mut kept = Coverage::new();
            for at in points {
                // An engine that computes one token a step has no more than this.
                let mut available = cache.needs(at - 1);
                available.extend(cache.groups().map(|(id, _)| (id, at - 1..at)));
                kept.extend(cache.groups().filter_map(|(id, _)| Some((id, cache.worth_keeping(id, at, chunk, &available)?))));
            }
            let rings = || rules.iter().zip(0..).filter(|(rule, _)| matches!(rule, Retention::Ring(_)));
            prop_assert!(rings().all(|(_, id)| kept.group(GroupId::new(id)).is_empty()));
            let is_hit = |t| resume_point(&cache, &Coverage::new(), &[&kept], t) == t;
            let is_chunk_end = point % chunk == 0;
            if is_chunk_end || rules.contains(&Retention::Recurrent) {
                prop_assert_eq!(is_hit(point), !rings().any(|(rule, _)| reads(*rule, point, point - 1)));
            }
            // A prompt of exactly `point` tokens resumes one before.
            if is_chunk_end && chunk > 1 && cache.groups().all(|(_, group)| !group.is_recurrent()) {
                prop_assert!(is_hit(point - 1));
            }
        }
    }
}
