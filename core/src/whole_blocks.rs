//! The tokens before a sliding window that make a load useful to the engine's own prefix cache.
//! [`CacheSpec::with_prefix_cache`] has an example.

use std::ops::Range;

use num_integer::Integer;

use crate::driver::{assign, usable_local};
use crate::{CacheSpec, Coverage, Group, Retention, TokenRanges};

/// A prefiller does not know its decoder's block size. What it keeps serves a decoder whose blocks
/// divide the prefiller's own, or this many tokens.
const DECODER_BLOCK: u32 = 128;

impl CacheSpec {
    /// What a lease for resuming after `t` tokens should hold: all that is [needed](Self::needs),
    /// and what is `available` of the earlier tokens that a decoder's
    /// [prefix cache](Self::with_prefix_cache) can use.
    pub fn worth_handing_off(&self, t: u32, available: &Coverage) -> Coverage {
        let mut leased = self.needs(t);
        for (id, earlier) in for_any_decoder(self, t).iter() {
            leased.extend(last_run(available.group(id), earlier).map(|tokens| (id, tokens)));
        }
        leased
    }

    /// The tokens before its window at `t` that `group` needs for a local hit on the whole blocks of
    /// `t` tokens. The range is empty for a group without a window.
    pub(crate) fn before_window(&self, group: &Group, t: u32) -> Range<u32> {
        let hit_step = self.groups().try_fold(1, |step: u32, (_, other)| match other.retention() {
            // A load brings no snapshot of an earlier block's end, so there is no hit there.
            Retention::Recurrent => None,
            Retention::Ring(_) => Some(step),
            _ => u64::from(step).lcm(&other.block_size().into()).try_into().ok(),
        });
        self.before_window_in_blocks(group, t, hit_step.unwrap_or(1), group.block_size())
    }

    fn before_window_in_blocks(&self, group: &Group, t: u32, step: u32, block: u32) -> Range<u32> {
        let needed = group.needs(t);
        let has_window =
            matches!(group.retention(), Retention::Window(_) | Retention::SinkWindow { .. });
        if !self.has_prefix_cache() || !has_window || needed.is_empty() {
            return needed.start..needed.start;
        }
        // With a drafter, an engine may leave the last block out of a hit.
        let steps = (t / step).saturating_sub((self.identity().lookahead > 0).into());
        group.needs(steps * step).start / block * block..needed.start
    }
}

/// The tokens before each window at `t` that the prefix cache of a decoder may be able to use.
pub fn for_any_decoder(cache: &CacheSpec, t: u32) -> Coverage {
    let ranges = cache.groups().flat_map(|(id, group)| {
        let usual = cache.before_window_in_blocks(group, t, DECODER_BLOCK, DECODER_BLOCK);
        let first = usual.start / group.granule() * group.granule();
        [(id, first..usual.end), (id, cache.before_window(group, t))]
    });
    ranges.collect()
}

/// The tokens before each window at `t` that `offers` can load, and that fill whole blocks together
/// with the window. The blocks that the engine has as `local` are left out.
pub fn for_prefix_cache(
    cache: &CacheSpec,
    t: u32,
    local: &Coverage,
    offers: &[&Coverage],
) -> Coverage {
    let mut earlier = Coverage::new();
    for (id, group) in cache.groups() {
        let wanted = cache.before_window(group, t);
        if wanted.is_empty() {
            continue;
        }
        let offered = offers.iter().flat_map(|offer| offer.group(id).within(wanted.clone()));
        if let Some(run) = last_run(&offered.collect(), wanted.clone()) {
            earlier.insert(id, run.start.next_multiple_of(group.block_size())..run.end);
        }
    }
    if earlier.is_empty() {
        return earlier;
    }
    earlier.subtract(&cache.needs(t));
    earlier.subtract(&usable_local(cache, local, t));
    // Two offers may meet inside an opaque page, which only one of them can load.
    if assign(cache, &earlier, offers).is_some() { earlier } else { Coverage::new() }
}

/// The end of `wanted` that `held` has without a gap.
fn last_run(held: &TokenRanges, wanted: Range<u32>) -> Option<Range<u32>> {
    held.within(wanted.clone()).next_back().filter(|run| run.end == wanted.end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CacheIdentity, Dtype, GroupId};

    const WINDOW: GroupId = GroupId::new(1);

    fn cache() -> CacheSpec {
        let groups = [Retention::Full, Retention::Window(45)].map(|rule| Group::new(rule, 16, 99));
        CacheSpec::new(CacheIdentity::new("m", Dtype::Bf16), groups).unwrap()
    }

    fn window(tokens: Range<u32>) -> Coverage {
        Coverage::from_iter([(WINDOW, tokens)])
    }

    #[test]
    fn a_load_takes_the_whole_blocks_that_are_on_offer_and_not_local() {
        let earlier = |cache: &CacheSpec, t, local, offered| {
            for_prefix_cache(cache, t, &window(local), &[&window(offered)])
        };
        assert_eq!(earlier(&cache(), 699, 0..0, 0..699), Coverage::new());
        let cache = cache().with_prefix_cache();
        assert_eq!(earlier(&cache, 699, 0..0, 0..699), window(640..655));
        assert_eq!(earlier(&cache, 703, 0..0, 0..703), window(640..659));
        assert_eq!(earlier(&cache, 703, 0..0, 641..703), window(656..659));
        assert_eq!(earlier(&cache, 703, 0..0, 657..703), Coverage::new());
        assert_eq!(earlier(&cache, 703, 624..656, 0..703), window(656..659));
    }

    #[test]
    fn a_lease_serves_a_decoder_with_larger_blocks_as_far_as_the_tokens_are_there() {
        let cache = cache().with_prefix_cache();
        let leased = |available| cache.worth_handing_off(699, &window(available));
        assert_eq!(leased(0..700).group(WINDOW), window(512..699).group(WINDOW));
        assert_eq!(leased(640..700).group(WINDOW), window(640..699).group(WINDOW));
    }
}
