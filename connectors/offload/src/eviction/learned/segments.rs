//! The records of the entries that a tier holds, and of some that it has evicted.
//!
//! A *segment* is a run of entries that one request used last and that have the same history. A
//! chat's prompt is typically two: the system prompt, and the conversation. A *ghost* is the id of
//! an evicted entry. Without ghosts, what is evicted early could never show that it comes back.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::history::History;
use crate::eviction::{EntryId, Use};

/// What the records may take for each entry in the tier. The rest of the 640 bytes that an entry is
/// charged go to the tier's own queues.
const BYTES_PER_ENTRY: usize = 512;
/// What a segment and an id take, with their places in the maps and the maps' spare room.
const SEGMENT_BYTES: usize = 224;
const ID_BYTES: usize = 64;

/// Numbers the segments in the order of their last use, and each prompt's tail before its head.
pub(super) type Key = u64;

pub(super) struct Segment {
    pub(super) history: History,
    /// How many requests the tier had seen at the last use.
    pub(super) used_at: u64,
    /// The segment with the key before this one's came next in the same prompt.
    pub(super) has_tail: bool,
    /// The entries that no later request has used, evicted ones included.
    pub(super) entries: usize,
    /// The share of the original entries that those are.
    pub(super) share: f32,
    pub(super) mean_entry_bytes: u64,
    /// The ids that the tier holds, from the head, and then the ghosts.
    ids: Vec<EntryId>,
    held: usize,
    evicted: u32,
}

impl Segment {
    pub(super) fn held(&self) -> &[EntryId] {
        &self.ids[..self.held]
    }

    fn free_spare_room(&mut self) {
        if self.ids.len() <= self.ids.capacity() / 2 {
            self.ids.shrink_to_fit();
        }
    }
}

#[derive(Default)]
pub(super) struct Segments {
    pub(super) by_key: BTreeMap<Key, Segment>,
    keys: HashMap<EntryId, Key>,
    /// The segments that have only ghosts.
    evicted: BTreeSet<Key>,
    held: usize,
    last_key: Key,
}

impl Segments {
    pub(super) fn key_of(&self, id: EntryId) -> Option<Key> {
        self.keys.get(&id).copied()
    }

    /// The segment `key`, and those that followed it in its prompt.
    pub(super) fn with_tails(&self, key: Key) -> impl Iterator<Item = (Key, &Segment)> {
        let find = |key| Some((key, self.by_key.get(&key)?));
        std::iter::successors(
            find(key),
            move |(key, segment)| {
                if segment.has_tail { find(key - 1) } else { None }
            },
        )
    }

    /// Makes a segment of `entries`. Each segment that had any of them must then be
    /// [pruned](Self::prune).
    pub(super) fn add(&mut self, entries: &[Use], history: History, used_at: u64, has_tail: bool) {
        self.last_key += 1;
        let ids: Vec<_> = entries.iter().map(|entry| entry.id).collect();
        for id in &ids {
            self.keys.insert(*id, self.last_key);
        }
        self.held += ids.len();
        let bytes = entries.iter().fold(0u64, |sum, entry| sum.saturating_add(entry.bytes));
        let segment = Segment {
            history,
            used_at,
            has_tail,
            entries: ids.len(),
            share: 1.0,
            mean_entry_bytes: bytes / ids.len().max(1) as u64,
            held: ids.len(),
            evicted: 0,
            ids,
        };
        self.by_key.insert(self.last_key, segment);
    }

    /// Drops the ids that have moved to a later segment.
    pub(super) fn prune(&mut self, key: Key) {
        let Some(segment) = self.by_key.get_mut(&key) else { return };
        let (mut place, were_held) = (0, segment.held);
        segment.ids.retain(|id| {
            let stays = self.keys.get(id) == Some(&key);
            segment.held -= usize::from(!stays && place < were_held);
            place += 1;
            stays
        });
        self.held -= were_held - segment.held;
        segment.entries = segment.entries.max(segment.ids.len());
        if segment.ids.is_empty() {
            return self.forget(key);
        }
        segment.free_spare_room();
        if segment.held == 0 {
            self.evicted.insert(key);
        }
    }

    /// Notes that the tier no longer holds `id`. Returns its segment, if that holds nothing now.
    pub(super) fn evict(&mut self, id: EntryId) -> Option<Key> {
        let key = self.key_of(id)?;
        let segment = self.by_key.get_mut(&key)?;
        let place = segment.held().iter().rposition(|held| *held == id)?;
        if place + 1 < segment.held {
            // Eviction takes a segment's last entry. This one has been replaced, as the tail of an
            // earlier turn is, and a prompt without it still continues the whole segment.
            segment.ids.remove(place);
            segment.free_spare_room();
            (segment.held, segment.entries) = (segment.held - 1, segment.entries.saturating_sub(1));
            self.held -= 1;
            self.keys.remove(&id);
            return None;
        }
        segment.held -= 1;
        segment.evicted += 1;
        self.held -= 1;
        // The head, and the 1st, 2nd, 4th, 8th... entry from the end, show well enough how much of
        // a segment a later prompt has. So few ghosts let many more segments be remembered.
        if segment.held > 0 && !segment.evicted.is_power_of_two() {
            segment.ids.remove(segment.held);
            segment.free_spare_room();
            self.keys.remove(&id);
        }
        let emptied = (segment.held == 0).then_some(key);
        self.evicted.extend(emptied);
        while self.by_key.len() * SEGMENT_BYTES + self.keys.len() * ID_BYTES
            > self.held * BYTES_PER_ENTRY
            && let Some(&oldest) = self.evicted.first()
        {
            self.forget(oldest);
        }
        emptied
    }

    fn forget(&mut self, key: Key) {
        self.evicted.remove(&key);
        for id in self.by_key.remove(&key).into_iter().flat_map(|segment| segment.ids) {
            self.keys.remove(&id);
        }
    }
}
