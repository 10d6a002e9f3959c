//! The entries that this engine is saving, or has saved lately.
//!
//! A search misses an entry whose save is still running, and its answer is out of date once that save
//! has ended. Many requests for one new prompt would then all compute it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use hashlink::LinkedHashMap;
use kvrelay_core::Key;
use kvrelay_core::connector::RequestView;

use super::search::EntryAddress;

/// Beyond this many entries, the oldest are forgotten, which costs at most a hit.
const MAX_ENTRIES: usize = 1 << 15;

/// A counter of the saves that have started or ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SaveCount(u64);

/// An entry's key and class.
pub(super) type EntryId = (Key, usize);

pub(super) struct OwnEntry {
    pub(super) tokens: Range<u32>,
    /// For an entry that ends inside a chunk: the key of that chunk's start.
    chunk_start: Option<Key>,
    running_saves: u32,
    /// When a save of it last succeeded.
    saved: Option<SaveCount>,
}

impl OwnEntry {
    pub(super) fn is_saved_after(&self, count: SaveCount) -> bool {
        self.saved > Some(count)
    }
}

#[derive(Default)]
pub(super) struct OwnSaves {
    entries: LinkedHashMap<EntryId, OwnEntry>,
    /// For the key of a chunk's start: the positions inside that chunk at which entries end, and how
    /// many end at each.
    inner_ends: HashMap<Key, BTreeMap<u32, usize>>,
    count: SaveCount,
}

impl OwnSaves {
    pub(super) fn count(&self) -> SaveCount {
        self.count
    }

    /// Notes a save of the request's entry of `class` that has `tokens`. Give the id to
    /// [`ended`](Self::ended).
    pub(super) fn started(
        &mut self,
        request: &RequestView,
        class: usize,
        tokens: &Range<u32>,
        chunk: u32,
    ) -> Option<EntryId> {
        let id = (request.key(tokens.end)?, class);
        self.count.0 += 1;
        if let Some(entry) = self.entries.to_back(&id) {
            entry.running_saves += 1;
            return Some(id);
        }
        let into_chunk = tokens.end % chunk;
        let chunk_start = request.key(tokens.end - into_chunk).filter(|_| into_chunk > 0);
        if let Some(key) = chunk_start {
            *self.inner_ends.entry(key).or_default().entry(tokens.end).or_default() += 1;
        }
        self.entries.insert(
            id,
            OwnEntry { tokens: tokens.clone(), chunk_start, running_saves: 1, saved: None },
        );
        if self.entries.len() > MAX_ENTRIES {
            self.forget_oldest();
        }
        Some(id)
    }

    pub(super) fn ended(&mut self, ids: &[EntryId], succeeded: bool) {
        self.count.0 += 1;
        for id in ids {
            if let Some(entry) = self.entries.get_mut(id) {
                entry.running_saves = entry.running_saves.saturating_sub(1);
                entry.saved = succeeded.then_some(self.count).or(entry.saved);
            }
        }
    }

    /// The request's entries that a search which began at `began` may have missed.
    pub(super) fn newer_than(
        &self,
        began: SaveCount,
        request: &RequestView,
        chunk: u32,
        classes: usize,
    ) -> Vec<(EntryAddress, &OwnEntry)> {
        let mut newer = Vec::new();
        for start in (0..request.tokens().len() as u32).step_by(chunk as usize) {
            let Some(chunk_start) = request.key(start) else { break };
            let inner =
                self.inner_ends.get(&chunk_start).into_iter().flat_map(BTreeMap::keys).copied();
            for key in inner.chain([start + chunk]).map_while(|end| request.key(end)) {
                let entries = (0..classes)
                    .filter_map(|class| Some((class, self.entries.get(&(key, class))?)));
                let entries = entries
                    .filter(|(_, entry)| entry.running_saves > 0 || entry.is_saved_after(began));
                newer.extend(entries.map(|(class, entry)| ((entry.tokens.end, class), entry)));
            }
        }
        newer
    }

    fn forget_oldest(&mut self) {
        if let Some((_, OwnEntry { tokens, chunk_start: Some(key), .. })) = self.entries.pop_front()
            && let Some(ends) = self.inner_ends.get_mut(&key)
        {
            ends.entry(tokens.end).and_modify(|entries| *entries -= 1);
            ends.retain(|_, entries| *entries > 0);
            if ends.is_empty() {
                self.inner_ends.remove(&key);
            }
        }
    }
}
