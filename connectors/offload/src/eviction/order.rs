//! Runs an eviction policy safely. The policy only advises: if it names no entry that may go, the
//! least recently used one goes.

use hashlink::LinkedHashMap;
use kvrelay_core::tier::EvictionOrder;

use super::{Candidates, EntryId, Eviction, MAX_SKIPPED, Policy, PolicyContext, Status, Use};

/// The most recently used `1 / RECENT_SHARE` of the budget is protected from the policy. The
/// conformance kit expects a saved prompt to hit until an eighth of the budget has been saved after
/// it, and twice that allows for padding.
const RECENT_SHARE: u64 = 4;

/// Entries with their sizes in bytes, least recently used first.
type Queue = LinkedHashMap<u64, u64>;

/// The eviction order of both the connector and a [`Replay`](super::Replay). Each entry is in one
/// of its three queues.
pub(crate) struct PolicyOrder {
    /// Entries that were pinned when their turn came. They are set aside, so that later searches
    /// need not skip them again.
    skipped: Queue,
    old: Queue,
    /// The protected share of the budget.
    recent: Queue,
    recent_bytes: u64,
    budget: u64,
    policy: Policy,
    eviction: Box<dyn Eviction>,
}

impl PolicyOrder {
    pub(crate) fn new(policy: Policy, budget: u64) -> Self {
        let (skipped, old, recent) = Default::default();
        let eviction = (policy.build)(&PolicyContext { budget });
        Self { skipped, old, recent, recent_bytes: 0, budget, policy, eviction }
    }

    pub(super) fn len(&self) -> usize {
        self.skipped.len() + self.old.len() + self.recent.len()
    }

    pub(super) fn contains(&self, id: u64) -> bool {
        [&self.old, &self.recent, &self.skipped].iter().any(|queue| queue.contains_key(&id))
    }

    /// The first unpinned entry of a queue. The pinned entries before it move to `skipped`.
    fn first_unpinned(
        &mut self,
        queue: fn(&Self) -> &Queue,
        is_pinned: &dyn Fn(u64) -> bool,
    ) -> Option<u64> {
        loop {
            let id = *queue(self).front()?.0;
            if !is_pinned(id) {
                return Some(id);
            }
            let bytes = self.take(id)?;
            self.skipped.insert(id, bytes);
        }
    }

    /// A skipped entry whose pin has ended without a use, as when an offer is turned down. Each
    /// call checks at most `limit` entries, and continues where the last call stopped.
    fn no_longer_pinned(&mut self, is_pinned: &dyn Fn(u64) -> bool, limit: usize) -> Option<u64> {
        for _ in 0..limit.min(self.skipped.len()) {
            let id = *self.skipped.front()?.0;
            if !is_pinned(id) {
                return Some(id);
            }
            self.skipped.to_back(&id);
        }
        None
    }

    /// Takes an entry out of its queue, and returns its size.
    fn take(&mut self, id: u64) -> Option<u64> {
        let recent = || self.recent.remove(&id).inspect(|bytes| self.recent_bytes -= bytes);
        self.old.remove(&id).or_else(recent).or_else(|| self.skipped.remove(&id))
    }
}

impl EvictionOrder for PolicyOrder {
    fn insert(&mut self, id: u64, bytes: u64) {
        self.old.insert(id, bytes);
    }

    fn used(&mut self, prefix: &[u64], repeated: usize) {
        let mut uses = Vec::new();
        // Tail first, so that the head is the last to be evicted.
        for (place, &id) in prefix.iter().enumerate().rev() {
            let Some(bytes) = self.take(id) else { continue };
            uses.push(Use { id: EntryId(id), bytes, repeated: place < repeated });
            self.recent.insert(id, bytes);
            self.recent_bytes += bytes;
            while self.recent_bytes > self.budget / RECENT_SHARE
                && let Some((id, bytes)) = self.recent.pop_front()
            {
                self.recent_bytes -= bytes;
                self.old.insert(id, bytes);
            }
        }
        uses.reverse();
        if !uses.is_empty() {
            self.eviction.used(&uses);
        }
    }

    fn victim(&mut self, is_pinned: &dyn Fn(u64) -> bool) -> Option<u64> {
        let status = |EntryId(id)| {
            if self.old.contains_key(&id) || self.skipped.contains_key(&id) {
                if is_pinned(id) { Status::PinnedOrAbsent } else { Status::Candidate }
            } else if self.recent.contains_key(&id) {
                Status::Recent
            } else {
                Status::PinnedOrAbsent
            }
        };
        let candidates = Candidates(&status);
        let advice = self.eviction.victim(&candidates).filter(|id| candidates.contains(*id));
        advice
            .map(|EntryId(id)| id)
            .or_else(|| self.no_longer_pinned(is_pinned, 1))
            .or_else(|| self.first_unpinned(|order| &order.old, is_pinned))
            .or_else(|| self.no_longer_pinned(is_pinned, MAX_SKIPPED))
            .or_else(|| self.first_unpinned(|order| &order.recent, is_pinned))
    }

    fn remove(&mut self, id: u64) {
        if self.take(id).is_some() {
            self.eviction.removed(EntryId(id));
        }
    }

    fn clear(&mut self) {
        *self = Self::new(self.policy, self.budget);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const ENTRIES: u64 = 20_000;

    fn full(policy: Policy) -> PolicyOrder {
        let mut order = PolicyOrder::new(policy, ENTRIES);
        for id in 0..ENTRIES {
            order.insert(id, 1);
            order.used(&[id], 0);
        }
        order
    }

    #[test]
    fn a_search_does_not_pass_every_pinned_entry_again() {
        for policy in [Policy::LRU, Policy::ARC, Policy::LEARNED] {
            let (mut order, looks) = (full(policy), Cell::new(0));
            let pinned = |id: u64| {
                looks.set(looks.get() + 1);
                id < ENTRIES / 2
            };
            for next in ENTRIES / 2..ENTRIES / 2 + 100 {
                assert_eq!(order.victim(&pinned), Some(next), "{policy:?}");
                order.remove(next);
            }
            assert!(looks.get() < 4 * ENTRIES, "{policy:?} took {} looks", looks.get());
        }
    }

    #[test]
    fn old_entries_whose_pins_have_ended_go_before_recent_ones() {
        let (mut order, first_recent) = (full(Policy::LRU), ENTRIES - ENTRIES / RECENT_SHARE);
        assert_eq!(order.victim(&|id| id < first_recent), Some(first_recent));
        let victim = order.victim(&|id| id % 100 != 99).unwrap();
        assert!(victim < first_recent, "{victim:?}");
    }

    #[test]
    fn an_entry_whose_pin_ends_with_no_use_can_still_go() {
        let mut order = full(Policy::LRU);
        assert_eq!(order.victim(&|_| true), None);
        let found = (0..ENTRIES / MAX_SKIPPED as u64 + 1).find_map(|_| order.victim(&|id| id != 7));
        assert_eq!((found, order.len() as u64), (Some(7), ENTRIES));
    }
}
