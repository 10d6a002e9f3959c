//! The scheduler's index of the prompts that the ranks keep, so that there is something to load.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kvrelay::connector::{Progress, RequestView};
use kvrelay::{CacheSpec, Coverage, Key, hit};

use super::messages::{Message, MessageSender};

/// Few, because a lookup computes a key for each entry.
const MOST_ENTRIES: usize = 64;

/// One kept prefix: all that a request needs to resume after `tokens`.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) slot: u64,
    pub(super) tokens: u32,
    key: Key,
    bytes: u64,
    ready: AtomicBool,
}

pub(super) struct PrefixIndex {
    budget: u64,
    /// Oldest first. An entry that a job or an offer refers to is not evicted.
    entries: VecDeque<Arc<Entry>>,
    slots_given: u64,
}

/// The longest prefix of the prompt that can be resumed from after this step and not before it, in
/// whole opaque pages.
pub(super) fn point_to_keep(
    cache: &CacheSpec,
    request: &RequestView,
    progress: &Progress<'_>,
) -> Option<u32> {
    let pages = || cache.groups().map(|(_, group)| group.granule());
    let page = pages().max()?;
    let limit = cache.longest_hit(request.prompt_len()).min(progress.tokens().end) / page * page;
    let point = hit::resume_point(cache, &Coverage::new(), &[progress.available()], limit);
    (point > progress.tokens().start && pages().all(|page| point.is_multiple_of(page)))
        .then_some(point)
}

impl PrefixIndex {
    pub(super) fn new(budget: u64) -> Self {
        Self { budget, entries: VecDeque::new(), slots_given: 0 }
    }

    /// Makes room for a prefix, unless it is there already or cannot fit.
    pub(super) fn reserve(
        &mut self,
        key: Key,
        tokens: u32,
        bytes: u64,
        sender: &mut MessageSender,
    ) -> Option<Arc<Entry>> {
        let room = self.budget.checked_sub(bytes.max(1))?;
        if self.entries.iter().any(|entry| entry.key == key) {
            return None;
        }
        while self.entries.len() >= MOST_ENTRIES
            || self.entries.iter().map(|entry| entry.bytes).sum::<u64>() > room
        {
            let idle = self.entries.iter().find(|entry| Arc::strong_count(entry) == 1)?;
            self.remove(idle.slot, sender);
        }
        self.slots_given += 1;
        let entry = Entry { slot: self.slots_given, tokens, key, bytes, ready: false.into() };
        self.entries.push_back(Arc::new(entry));
        self.entries.back().cloned()
    }

    pub(super) fn publish(entry: &Entry) {
        entry.ready.store(true, Ordering::Relaxed);
    }

    pub(super) fn longest(&self, request: &RequestView, limit: u32) -> Option<Arc<Entry>> {
        let serves = |entry: &&Arc<Entry>| {
            entry.ready.load(Ordering::Relaxed)
                && entry.tokens <= limit
                && request.key(entry.tokens) == Some(entry.key)
        };
        self.entries.iter().filter(serves).max_by_key(|entry| entry.tokens).cloned()
    }

    pub(super) fn remove(&mut self, slot: u64, sender: &mut MessageSender) {
        self.entries.retain(|entry| entry.slot != slot);
        sender.send(Message::ForgetSlot(slot));
    }

    pub(super) fn clear(&mut self, sender: &mut MessageSender) {
        for entry in self.entries.drain(..) {
            sender.send(Message::ForgetSlot(entry.slot));
        }
    }
}
