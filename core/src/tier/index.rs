//! The entries that a tier holds, their pins, and the bytes that they take.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use super::eviction::LeastRecentlyUsed;
use super::{BufferId, EntryCopy, EvictionOrder};
use crate::connector::{Gauge, Link};
use crate::events::{Announcement, PendingAnnouncement};
use crate::{GroupId, Key, Payload};

/// The key of the position where an entry ends, and the entry's group.
pub(super) type EntryKey = (Key, GroupId);

/// A hash of a request's cache salt, or 0 for none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SaltId(u64);

impl SaltId {
    pub(super) fn of(salt: Option<&str>) -> Self {
        let hash =
            salt.and_then(|salt| blake3::hash(salt.as_bytes()).as_bytes().first_chunk().copied());
        Self(hash.map_or(0, |bytes| u64::from_le_bytes(bytes) | 1))
    }
}

/// Ids are short because eviction policies remember many of them. If two keys have the same id,
/// only the first is kept.
pub(super) fn id_of((key, group): EntryKey) -> u64 {
    let head = key.as_bytes().first_chunk().copied().unwrap_or_default();
    u64::from_le_bytes(head) ^ group.index() as u64
}

/// The bytes in use. Entries share it, because each gives its bytes back when it is dropped.
struct Usage {
    bytes: AtomicU64,
    gauge: OnceLock<Gauge>,
    link: Link,
}

impl Usage {
    fn update_gauge(&self) {
        if let Some(gauge) = self.gauge.get() {
            gauge.set(self.bytes.load(Ordering::Relaxed));
        }
    }
}

/// One group's KV for some tokens. Every clone of its `Arc` outside the index is a pin, and the
/// ranks free its buffer when the last clone is dropped.
pub(super) struct Entry {
    pub(super) key: EntryKey,
    pub(super) tokens: Range<u32>,
    /// For an entry that ends inside a chunk: the key of that chunk's start.
    chunk_start: Option<Key>,
    /// See [`SavePoint::is_tail`](super::SavePoint::is_tail).
    pub(super) is_tail: bool,
    salt: SaltId,
    buffer: BufferId,
    bytes: u64,
    /// Every rank has saved it.
    ready: AtomicBool,
    usage: Arc<Usage>,
}

impl Entry {
    pub(super) fn group(&self) -> GroupId {
        self.key.1
    }

    pub(super) fn copy(&self, tokens: Range<u32>) -> EntryCopy {
        EntryCopy { buffer: self.buffer, group: self.group(), tokens }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.usage.bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        self.usage.update_gauge();
        self.usage.link.tell_workers(Payload::encode(&self.buffer));
    }
}

pub(super) struct Index {
    entries: HashMap<u64, Arc<Entry>>,
    pub(super) order: Box<dyn EvictionOrder>,
    /// For the key of a chunk's start: the positions inside that chunk at which entries end, and how
    /// many end at each. Without it, a lookup would have to compute the key of every token to find
    /// a snapshot or a tail.
    inner_ends: HashMap<Key, BTreeMap<u32, usize>>,
    /// Kept apart from the entries, because a pin may keep an entry alive after its removal.
    announced: HashMap<BufferId, Announcement>,
    usage: Arc<Usage>,
    pub(super) budget: u64,
    last_buffer: u64,
}

impl Index {
    pub(super) fn new(budget: u64, link: Link) -> Self {
        Self {
            entries: HashMap::default(),
            order: Box::<LeastRecentlyUsed>::default(),
            inner_ends: HashMap::default(),
            announced: HashMap::default(),
            usage: Arc::new(Usage { bytes: AtomicU64::new(0), gauge: OnceLock::new(), link }),
            budget,
            last_buffer: 0,
        }
    }

    pub(super) fn report_usage_to(&self, gauge: Gauge) {
        self.usage.gauge.get_or_init(|| gauge);
    }

    pub(super) fn get(&self, key: EntryKey) -> Option<&Arc<Entry>> {
        self.entries.get(&id_of(key)).filter(|entry| entry.key == key)
    }

    /// The positions inside the chunk that starts at `chunk_start` at which some prompt has entries.
    pub(super) fn inner_ends(&self, chunk_start: Key) -> impl Iterator<Item = u32> {
        self.inner_ends.get(&chunk_start).into_iter().flat_map(BTreeMap::keys).copied()
    }

    /// How many bytes of new entries the eviction order lets a prompt save. `prompt` has the id and
    /// the bytes of each of its entries.
    pub(super) fn allowance(&mut self, prompt: &[(u64, u64)]) -> u64 {
        let missing = prompt.iter().filter(|(id, _)| !self.entries.contains_key(id));
        let missing = missing.fold(0u64, |sum, (_, bytes)| sum.saturating_add(*bytes));
        let free = self.budget.saturating_sub(self.usage.bytes.load(Ordering::Relaxed));
        if missing <= free {
            return u64::MAX;
        }
        let is_pinned = |id| self.entries.get(&id).is_none_or(|it| Arc::strong_count(it) > 1);
        let room = self.order.room_for(prompt, missing - free, &is_pinned);
        if room >= missing - free { u64::MAX } else { free + room }
    }

    /// Tells the eviction order that a request has used `prefix`, of which the tier has not saved
    /// the `declined` entries. They are given by id and bytes.
    pub(super) fn report(
        &mut self,
        prefix: &[u64],
        repeated: usize,
        mut declined: Vec<(u64, u64)>,
    ) {
        // Another request may have saved some of them since.
        declined.retain(|(id, _)| !self.entries.contains_key(id));
        declined.iter().for_each(|(id, bytes)| self.order.insert(*id, *bytes));
        self.order.used(prefix, repeated);
        declined.iter().rev().for_each(|(id, _)| self.order.remove(*id));
    }

    /// Adds an entry that is yet to be saved, and evicts to make room for it. Returns `None` if too
    /// much is pinned.
    pub(super) fn reserve(
        &mut self,
        key: EntryKey,
        tokens: Range<u32>,
        chunk_start: Option<Key>,
        is_tail: bool,
        salt: SaltId,
        bytes: u64,
    ) -> Option<Arc<Entry>> {
        if bytes > self.budget || self.entries.contains_key(&id_of(key)) {
            return None;
        }
        while self.usage.bytes.load(Ordering::Relaxed) > self.budget - bytes {
            let unpinned = |id| self.entries.get(&id).filter(|entry| Arc::strong_count(entry) == 1);
            let victim = self.order.victim(&|id| unpinned(id).is_none())?;
            self.remove(&unpinned(victim)?.clone());
            self.usage.link.count("evictions", 1);
        }

        self.last_buffer += 1;
        self.usage.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.usage.update_gauge();
        if let Some(chunk_start) = chunk_start {
            *self.inner_ends.entry(chunk_start).or_default().entry(tokens.end).or_default() += 1;
        }
        let (buffer, ready) = (BufferId(self.last_buffer), AtomicBool::new(false));
        let usage = self.usage.clone();
        let entry = Arc::new(Entry {
            key,
            tokens,
            chunk_start,
            is_tail,
            salt,
            buffer,
            bytes,
            ready,
            usage,
        });
        self.entries.insert(id_of(key), entry.clone());
        self.order.insert(id_of(key), bytes);
        Some(entry)
    }

    /// Lets lookups find an entry that every rank has saved, and publishes its cache event.
    pub(super) fn mark_ready(&mut self, entry: &Arc<Entry>, event: Option<PendingAnnouncement>) {
        entry.ready.store(true, Ordering::Relaxed);
        if let Some(announced) =
            event.filter(|_| self.has(entry)).and_then(PendingAnnouncement::announce)
        {
            self.announced.insert(entry.buffer, announced);
        }
    }

    fn has(&self, entry: &Arc<Entry>) -> bool {
        self.get(entry.key).is_some_and(|current| Arc::ptr_eq(current, entry))
    }

    /// Removes `entry`, but not a newer entry that has the same key.
    pub(super) fn remove(&mut self, entry: &Arc<Entry>) {
        if !self.has(entry) {
            return;
        }
        self.announced.remove(&entry.buffer);
        self.entries.remove(&id_of(entry.key));
        self.order.remove(id_of(entry.key));
        if let Some(chunk_start) = entry.chunk_start
            && let Some(positions) = self.inner_ends.get_mut(&chunk_start)
            && let Some(entries) = positions.get_mut(&entry.tokens.end)
        {
            *entries -= 1;
            if *entries == 0 {
                positions.remove(&entry.tokens.end);
            }
            if positions.is_empty() {
                self.inner_ends.remove(&chunk_start);
            }
        }
    }

    /// Removes every entry that was saved under `salt`, and returns their number.
    pub(super) fn remove_salt(&mut self, salt: SaltId) -> usize {
        let mut entries =
            Vec::from_iter(self.entries.values().filter(|it| it.salt == salt).cloned());
        // An eviction order expects a prompt to lose its tail first.
        entries.sort_unstable_by_key(|entry| std::cmp::Reverse((entry.tokens.end, entry.buffer.0)));
        entries.iter().for_each(|entry| self.remove(entry));
        entries.len()
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.order.clear();
        self.inner_ends.clear();
        self.announced.clear();
    }
}
