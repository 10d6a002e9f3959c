//! The adaptive replacement cache (Megiddo and Modha, FAST '03), with sizes in bytes.

use hashlink::LinkedHashMap;

use super::{Candidates, EntryId, Eviction, Use};

/// A ghost is the record of an evicted entry. Each ghost queue has at most this many for each entry
/// in the tier. With only a limit in bytes, a few large entries would allow very many small ghosts.
const GHOSTS_PER_ENTRY: usize = 2;

/// Oldest first.
#[derive(Default)]
struct Queue {
    sizes: LinkedHashMap<EntryId, u64>,
    bytes: u64,
}

impl Queue {
    fn push(&mut self, id: EntryId, bytes: u64) {
        self.take(id);
        self.sizes.insert(id, bytes);
        self.bytes += bytes;
    }

    fn take(&mut self, id: EntryId) -> Option<u64> {
        self.sizes.remove(&id).inspect(|bytes| self.bytes -= bytes)
    }
}

#[derive(Default)]
pub(super) struct AdaptiveReplacement {
    budget: u64,
    /// The bytes that `once` should have.
    target: u64,
    /// Entries that were used once: the paper's T1.
    once: Queue,
    /// Entries that were used again: the paper's T2.
    often: Queue,
    once_ghosts: Queue,
    often_ghosts: Queue,
}

impl AdaptiveReplacement {
    pub(super) fn new(budget: u64) -> Self {
        Self { budget, ..Self::default() }
    }

    /// Whether `id` is a ghost. If so, the queue that evicted it too soon is given more room.
    fn adapt(&mut self, id: EntryId, bytes: u64) -> bool {
        let (once, often) = (self.once_ghosts.bytes as f64, self.often_ghosts.bytes as f64);
        let step = |ratio: f64| (bytes as f64 * ratio.max(1.0)) as u64;
        if self.once_ghosts.take(id).is_some() {
            self.target = self.target.saturating_add(step(often / once)).min(self.budget);
        } else if self.often_ghosts.take(id).is_some() {
            self.target = self.target.saturating_sub(step(once / often));
        } else {
            return false;
        }
        true
    }

    /// Limits each ghost queue to a whole budget of bytes. The paper limits `once` and its ghosts
    /// together, but then `once` has no ghosts when most prompts are new, and `target` cannot adapt.
    fn trim_ghosts(&mut self) {
        let most = GHOSTS_PER_ENTRY * (self.once.sizes.len() + self.often.sizes.len());
        for ghosts in [&mut self.once_ghosts, &mut self.often_ghosts] {
            while (ghosts.bytes > self.budget || ghosts.sizes.len() > most)
                && let Some((_, bytes)) = ghosts.sizes.pop_front()
            {
                ghosts.bytes -= bytes;
            }
        }
    }
}

impl Eviction for AdaptiveReplacement {
    fn used(&mut self, prefix: &[Use]) {
        for &Use { id, bytes, repeated } in prefix.iter().rev() {
            let reused = match self.once.take(id) {
                Some(_) => !repeated,
                None => self.often.sizes.contains_key(&id) || self.adapt(id, bytes),
            };
            let queue = if reused { &mut self.often } else { &mut self.once };
            queue.push(id, bytes);
        }
        self.trim_ghosts();
    }

    fn victim(&mut self, candidates: &Candidates<'_>) -> Option<EntryId> {
        let queues = match self.once.bytes > self.target {
            true => [&self.once, &self.often],
            false => [&self.often, &self.once],
        };
        queues.into_iter().find_map(|queue| candidates.oldest(queue.sizes.keys()))
    }

    fn removed(&mut self, id: EntryId) {
        if let Some(bytes) = self.once.take(id) {
            self.once_ghosts.push(id, bytes);
        } else if let Some(bytes) = self.often.take(id) {
            self.often_ghosts.push(id, bytes);
        }
    }
}
