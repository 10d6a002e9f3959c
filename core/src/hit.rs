//! The one hit rule: what a request needs to resume after `t` tokens, and so what is worth saving.
//!
//! | Group | Needs, to resume after 100 tokens |
//! |---|---|
//! | Full attention | The KV of tokens `0..100` |
//! | A sliding window of 32 | The KV of tokens `69..100` |
//! | Recurrent | The state after exactly 100 tokens, written as the range `99..100` |
//!
//! A hit at 100 therefore does not imply a hit at 96, and the longest hit is not the minimum of
//! each group's own longest.

use std::ops::Range;

use crate::driver::usable_local;
use crate::{CacheSpec, Coverage, Group, GroupId, Result, Retention, TokenRanges, ensure};

impl Group {
    /// The tokens that this group must have for a request to resume after `t` tokens.
    pub fn needs(&self, t: u32) -> Range<u32> {
        match self.reach() {
            None => 0..t,
            Some(0) => t..t,
            Some(reach) => t.saturating_sub(reach) / self.granule() * self.granule()..t,
        }
    }

    /// What a tier that stores chunks of `chunk` tokens keeps under the key at `point`, which is
    /// a chunk's end or a state snapshot: the part of [`needs`](Self::needs) in the last chunk.
    /// Together with what it keeps for the earlier chunks, that is a hit at `point`.
    fn kept_at(&self, point: u32, chunk: u32) -> Range<u32> {
        self.needs(point).start.max(chunk_start(point, chunk))..point
    }

    /// How many tokens before the resume point the group needs. `None` means all of them.
    fn reach(&self) -> Option<u32> {
        match self.retention() {
            Retention::Full => None,
            Retention::Window(window) => Some(window.saturating_sub(1)),
            Retention::Recurrent => Some(1),
        }
    }

    /// The positions at which this group can resume if it has the tokens `held`.
    fn resume_points(&self, held: &TokenRanges) -> TokenRanges {
        let points = held.iter().filter_map(|range| {
            let first = match (range.start, self.reach()) {
                (0, _) => 0,
                (start, reach) => start.saturating_add(reach?),
            };
            Some(first..range.end.saturating_add(1))
        });
        let free = if self.reach() == Some(0) { 0..u32::MAX } else { 0..1 };
        points.chain([free]).collect()
    }
}

impl CacheSpec {
    /// What every group must have for a request to resume after `t` tokens.
    pub fn needs(&self, t: u32) -> Coverage {
        self.groups().map(|(id, group)| (id, group.needs(t))).collect()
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
        if self.groups().all(|(_, group)| group.retention() == Retention::Full) {
            1
        } else {
            self.resume_step()
        }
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
    /// A prompt of exactly `point` tokens resumes before `point`, so a sliding window is kept from
    /// a little further back if those tokens are available.
    pub fn worth_keeping(
        &self,
        id: GroupId,
        point: u32,
        chunk: u32,
        available: &Coverage,
    ) -> Option<Range<u32>> {
        let group = self.group(id)?;
        let least = group.kept_at(point, chunk);
        let resume = self.longest_hit(point) / self.resume_step() * self.resume_step();
        let start = if group.is_recurrent() {
            least.start
        } else {
            group.needs(resume).start.max(chunk_start(point, chunk))
        };
        let kept = available.group(id).within(start..point).last()?;
        (!least.is_empty() && kept.start <= least.start && kept.end == point)
            .then(|| page_start(group, kept.start)..point)
    }
}

/// The longest hit of at most `limit` tokens: the largest position at which the engine can resume,
/// and at which `local` and `offers` together have all that every group needs.
pub fn resume_point(cache: &CacheSpec, local: &Coverage, offers: &[&Coverage], limit: u32) -> u32 {
    let step = cache.resume_step();
    let mut limit = limit;
    loop {
        let local = usable_local(cache, local, limit);
        let mut points: TokenRanges = [0..limit.saturating_add(1)].into_iter().collect();
        for (id, group) in cache.groups() {
            let held =
                offers.iter().copied().chain([&local]).flat_map(|source| source.group(id).iter());
            let held = held.map(|range| page_start(group, range.start)..range.end).collect();
            points = points.intersection(&group.resume_points(&held));
        }
        let aligned =
            |range: Range<u32>| Some((range.end - 1) / step * step).filter(|t| *t >= range.start);
        let best = points.iter().rev().find_map(aligned).unwrap_or(0);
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

    fn any_coverage() -> impl Strategy<Value = Coverage> {
        prop::collection::vec((0..3u32, 0..40u32, 1..30u32), 0..10).prop_map(|ranges| {
            let range = |(group, start, len): (u32, u32, u32)| {
                (GroupId::new(group), start.saturating_sub(8)..start + len)
            };
            ranges.into_iter().map(range).collect()
        })
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(1024))]
        #[test]
        fn the_hit_is_the_longest_that_a_token_by_token_search_finds(
            (local, first, second) in (any_coverage(), any_coverage(), any_coverage()),
            (window, limit, step) in (1..12u32, 0..60u32, 1..5u32),
        ) {
            let cache = cache(&[Retention::Full, Retention::Window(window), Retention::Recurrent]).resuming_at_multiples_of(step).unwrap();
            let has = |group: u32, token: u32, t: u32| {
                let id = GroupId::new(group);
                let block = if group == 2 { token..token + 1 } else { token / 4 * 4..token / 4 * 4 + 4 };
                (block.end <= t && local.group(id).contains(&block))
                    || [&first, &second].iter().any(|offer| offer.group(id).contains(&(token..token + 1)))
            };
            let valid = |&t: &u32| {
                t % step == 0
                    && (0..t).all(|token| has(0, token, t))
                    && ((t + 1).saturating_sub(window)..t).all(|token| has(1, token, t))
                    && (t == 0 || has(2, t - 1, t))
            };
            let t = resume_point(&cache, &local, &[&first, &second], limit);
            prop_assert_eq!(Some(t), (0..=limit).rev().find(valid));

            let mut missing = cache.needs(t);
            missing.subtract(&usable_local(&cache, &local, t));
            let shares = assign(&cache, &missing, &[&first, &second]).unwrap();
            prop_assert!(first.covers(&shares[0]) && second.covers(&shares[1]));
            prop_assert!(shares[1].iter().all(|(id, tokens)| first.group(id).within(tokens).next().is_none()));
            prop_assert_eq!(shares.iter().flat_map(Coverage::iter).collect::<Coverage>(), missing);
        }

        #[test]
        fn what_is_kept_is_a_hit(window in 1..40u32, chunk in 1..20u32, point in 1..100u32) {
            let cache = cache(&[Retention::Full, Retention::Window(window), Retention::Recurrent]);
            let points = (1..=point).filter(|at| at % chunk == 0 || *at == point);
            let kept: Coverage = points.flat_map(|at| cache.groups().map(move |(id, group)| (id, group.kept_at(at, chunk)))).collect();
            prop_assert_eq!(resume_point(&cache, &Coverage::new(), &[&kept], point), point);
        }
    }
}
