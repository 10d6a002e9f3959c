//! The uses of the [hit rule](crate::hit) that only the scheduler has.

use crate::hit::page_start;
use crate::{CacheSpec, Coverage};

/// Where a prefiller stops, and where its decoder resumes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HandoffPoint {
    /// The prefiller computes this many prompt tokens.
    pub stop: u32,
    /// The decoder resumes after this many.
    pub resume: u32,
}

/// How a prompt is handed off, or `None` if it is too short. A recurrent state or a ring cannot
/// be rewound, so a prefiller that hands one off stops where the decoder resumes.
pub fn handoff_point(cache: &CacheSpec, prompt_tokens: u32) -> Option<HandoffPoint> {
    let resume = cache.longest_hit(prompt_tokens) / cache.handoff_step() * cache.handoff_step();
    let needs_state =
        cache.groups().any(|(_, group)| group.is_recurrent() && !group.needs(resume).is_empty());
    let stop = if needs_state { resume } else { prompt_tokens };
    (resume > 0).then_some(HandoffPoint { stop, resume })
}

/// The part of `local` that a request resuming after `t` tokens can share: whole blocks below `t`.
/// The request will write to the block that contains `t`, so that block cannot be shared.
pub fn usable_local(cache: &CacheSpec, local: &Coverage, t: u32) -> Coverage {
    let shared = cache.groups().flat_map(|(id, group)| {
        let size = if group.is_recurrent() { 1 } else { group.block_size() };
        local
            .group(id)
            .within(0..t)
            .map(move |range| (id, range.start.next_multiple_of(size)..range.end / size * size))
    });
    shared.collect()
}

/// Splits `missing` among `offers`: each range goes to the first offer that has it. Returns one
/// coverage for each offer, or `None` if some range is in no offer.
pub fn assign(
    cache: &CacheSpec,
    missing: &Coverage,
    offers: &[&Coverage],
) -> Option<Vec<Coverage>> {
    let mut left = missing.clone();
    let mut shares = Vec::with_capacity(offers.len());
    for offer in offers {
        let mut share = Coverage::new();
        for (id, wanted) in left.iter() {
            let group = cache.group(id)?;
            for range in offer.group(id).within(wanted.clone()) {
                let end = if range.end == wanted.end {
                    range.end
                } else {
                    range.end / group.granule() * group.granule()
                };
                share.insert(id, page_start(group, range.start)..end);
            }
        }
        left.subtract(&share);
        shares.push(share);
    }
    left.is_empty().then_some(shares)
}
