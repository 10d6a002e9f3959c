//! Runs an eviction policy safely. The policy only advises: if it names no entry that may go, the
//! least recently used one goes.

use hashlink::LinkedHashMap;
use kvrelay_core::tier::EvictionOrder;

use super::{Candidates, EntryId, Eviction, MAX_SKIPPED, Policy, PolicyContext, Status, Use};

/// A prompt is protected from the policy while it and all later prompts fit `1 / RECENT_SHARE` of
/// the budget. The conformance kit expects a prompt to hit for the same share, though the kit counts
/// only KV and this counts each entry's overhead too.
const RECENT_SHARE: u64 = 8;

#[derive(Clone, Copy)]
struct Record {
    bytes: u64,
    /// The number of the last report that had the entry.
    report: u64,
}

/// Least recently used first.
type Queue = LinkedHashMap<u64, Record>;

/// The eviction order of both the connector and a [`Replay`](super::Replay). Each entry is in one
/// of its three queues.
pub(crate) struct PolicyOrder {
    /// Entries that were pinned when their turn came. They are set aside, so that later searches
    /// need not skip them again.
    skipped: Queue,
    old: Queue,
    /// The protected prompts.
    recent: Queue,
    recent_bytes: u64,
    reports: u64,
    budget: u64,
    policy: Policy,
    eviction: Box<dyn Eviction>,
}

impl PolicyOrder {
    pub(crate) fn new(policy: Policy, budget: u64) -> Self {
        let (skipped, old, recent) = Default::default();
        let eviction = (policy.build)(&PolicyContext { budget });
        Self { skipped, old, recent, recent_bytes: 0, reports: 0, budget, policy, eviction }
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
            let record = self.take(id)?;
            self.skipped.insert(id, record);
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

    /// Takes an entry out of its queue.
    fn take(&mut self, id: u64) -> Option<Record> {
        let recent = || self.recent.remove(&id).inspect(|it| self.recent_bytes -= it.bytes);
        self.old.remove(&id).or_else(recent).or_else(|| self.skipped.remove(&id))
    }

    /// Ends the protection of the oldest prompts, each as a whole, until `bytes` more would fit.
    fn unprotect(&mut self, bytes: u64) {
        let mut ending = None;
        while let Some((&id, &record)) = self.recent.front()
            && (self.recent_bytes + bytes > self.budget / RECENT_SHARE
                || ending == Some(record.report))
        {
            ending = Some(record.report);
            self.recent.pop_front();
            self.recent_bytes -= record.bytes;
            self.old.insert(id, record);
        }
    }

    /// Asks the policy a question about the entries that may be evicted now.
    fn ask<T>(
        &mut self,
        is_pinned: &dyn Fn(u64) -> bool,
        question: impl FnOnce(&mut dyn Eviction, &Candidates<'_>) -> T,
    ) -> T {
        let status = |EntryId(id)| {
            if self.old.contains_key(&id) || self.skipped.contains_key(&id) {
                if is_pinned(id) { Status::PinnedOrAbsent } else { Status::Candidate }
            } else if self.recent.contains_key(&id) {
                Status::Recent
            } else {
                Status::PinnedOrAbsent
            }
        };
        question(&mut *self.eviction, &Candidates(&status))
    }
}

impl EvictionOrder for PolicyOrder {
    fn insert(&mut self, id: u64, bytes: u64) {
        self.old.insert(id, Record { bytes, report: self.reports });
    }

    fn used(&mut self, prefix: &[u64], repeated: usize) {
        let take = |(place, &id): (usize, &u64)| {
            Some(Use { id: EntryId(id), bytes: self.take(id)?.bytes, repeated: place < repeated })
        };
        let uses: Vec<_> = prefix.iter().enumerate().filter_map(take).collect();
        if uses.is_empty() {
            return;
        }
        let bytes = uses.iter().map(|entry| entry.bytes).sum();
        self.unprotect(bytes);
        self.reports += 1;
        let queue = if bytes <= self.budget / RECENT_SHARE {
            self.recent_bytes += bytes;
            &mut self.recent
        } else {
            &mut self.old
        };
        // Tail first, so that the head is the last to be evicted.
        for entry in uses.iter().rev() {
            queue.insert(entry.id.0, Record { bytes: entry.bytes, report: self.reports });
        }
        self.eviction.used(&uses);
    }

    fn room_for(
        &mut self,
        prompt: &[(u64, u64)],
        wanted: u64,
        is_pinned: &dyn Fn(u64) -> bool,
    ) -> u64 {
        if prompt.iter().map(|(_, bytes)| bytes).sum::<u64>() <= self.budget / RECENT_SHARE {
            return wanted;
        }
        let uses =
            prompt.iter().map(|&(id, bytes)| Use { id: EntryId(id), bytes, repeated: false });
        let uses: Vec<_> = uses.collect();
        self.ask(is_pinned, |policy, candidates| policy.room_for(&uses, wanted, candidates))
    }

    fn victim(&mut self, is_pinned: &dyn Fn(u64) -> bool) -> Option<u64> {
        let advice = self.ask(is_pinned, |policy, candidates| {
            policy.victim(candidates).filter(|id| candidates.contains(*id))
        });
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
    fn a_prompt_is_protected_whole_or_not_at_all() {
        let mut order = PolicyOrder::new(Policy::LRU, 10 * RECENT_SHARE);
        let protected = [0..4, 4..10, 10..11, 11..22].map(|ids| {
            ids.clone().for_each(|id| order.insert(id, 1));
            order.used(&Vec::from_iter(ids), 0);
            order.recent.len()
        });
        assert_eq!(protected, [4, 10, 7, 0]);
    }

    #[test]
    fn an_entry_whose_pin_ends_with_no_use_can_still_go() {
        let mut order = full(Policy::LRU);
        assert_eq!(order.victim(&|_| true), None);
        let found = (0..ENTRIES / MAX_SKIPPED as u64 + 1).find_map(|_| order.victim(&|id| id != 7));
        assert_eq!((found, order.len() as u64), (Some(7), ENTRIES));
    }
}
