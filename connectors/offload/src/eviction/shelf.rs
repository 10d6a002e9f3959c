//! Entries in order of use, under a policy that is asked but not trusted.

use hashlink::LinkedHashMap;

use super::{Candidates, EntryId, Eviction, Policy, Standing, Use};

/// A saved prompt must hit for an eighth of the budget in traffic. Twice that allows for padding.
const RECENT_SHARE: u64 = 4;

/// What the connector and a replay have in common. Both maps have the least recently used first.
pub(crate) struct Shelf<T> {
    older: LinkedHashMap<EntryId, (u64, T)>,
    recent: LinkedHashMap<EntryId, (u64, T)>,
    recent_bytes: u64,
    budget: u64,
    policy: Policy,
    eviction: Box<dyn Eviction>,
}

impl<T> Shelf<T> {
    pub(crate) fn new(policy: Policy, budget: u64) -> Self {
        let (older, recent, eviction) =
            (LinkedHashMap::new(), LinkedHashMap::new(), (policy.build)(budget));
        Self { older, recent, recent_bytes: 0, budget, policy, eviction }
    }

    pub(crate) fn len(&self) -> usize {
        self.older.len() + self.recent.len()
    }

    pub(crate) fn get(&self, id: EntryId) -> Option<&T> {
        self.older.get(&id).or_else(|| self.recent.get(&id)).map(|(_, value)| value)
    }

    /// Adds an entry that is not here. The caller pins it until it reports it as [`used`](Self::used).
    pub(crate) fn insert(&mut self, id: EntryId, bytes: u64, value: T) {
        self.older.insert(id, (bytes, value));
    }

    /// Marks a prefix as just used, so that its head is the last to go. With each id comes whether
    /// this request has reported it before.
    pub(crate) fn used(&mut self, prefix: impl DoubleEndedIterator<Item = (EntryId, bool)>) {
        let mut uses = Vec::new();
        for (id, repeated) in prefix.rev() {
            let Some((bytes, value)) = self.take(id) else { continue };
            uses.push(Use { id, bytes, repeated });
            self.recent.insert(id, (bytes, value));
            self.recent_bytes += bytes;
            while self.recent_bytes > self.budget / RECENT_SHARE
                && let Some((id, entry)) = self.recent.pop_front()
            {
                self.recent_bytes -= entry.0;
                self.older.insert(id, entry);
            }
        }
        uses.reverse();
        if !uses.is_empty() {
            self.eviction.used(&uses);
        }
    }

    /// The entry to remove next, unless all are pinned.
    pub(crate) fn victim(&mut self, pinned: impl Fn(EntryId, &T) -> bool) -> Option<EntryId> {
        let standing = |id| match self.older.get(&id) {
            Some((_, value)) if !pinned(id, value) => Standing::Candidate,
            None if self.recent.contains_key(&id) => Standing::Recent,
            _ => Standing::PinnedOrAbsent,
        };
        let candidates = Candidates(&standing);
        self.eviction.victim(&candidates).filter(|id| candidates.contains(*id)).or_else(|| {
            let mut all = self.older.iter().chain(&self.recent);
            all.find(|(id, (_, value))| !pinned(**id, value)).map(|(id, _)| *id)
        })
    }

    pub(crate) fn remove(&mut self, id: EntryId) {
        if self.take(id).is_some() {
            self.eviction.removed(id);
        }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.policy, self.budget);
    }

    fn take(&mut self, id: EntryId) -> Option<(u64, T)> {
        let recent = || self.recent.remove(&id).inspect(|(bytes, _)| self.recent_bytes -= bytes);
        self.older.remove(&id).or_else(recent)
    }
}
