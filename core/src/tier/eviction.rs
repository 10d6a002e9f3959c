//! The order in which entries leave a full tier.

use hashlink::LinkedHashSet;

/// Ranks the entries of a full tier for eviction. It sees ids and sizes, and no KV.
///
/// An id is a hash of the entry's key and group, so an entry that is evicted and saved again has
/// the same id. Every call is on the scheduler's thread and must return at once.
pub trait EvictionOrder: Send {
    /// The tier has added an entry that takes `bytes` of its budget. The entry stays pinned at
    /// least until its prompt is reported as [`used`](Self::used).
    fn insert(&mut self, id: u64, bytes: u64);

    /// A request has loaded or saved the entries of `prefix`, which starts at the prompt's head.
    /// The same request has already reported the first `repeated` of them, so those are not a reuse.
    /// Ignore any id that has been removed.
    fn used(&mut self, prefix: &[u64], repeated: usize);

    /// The entry to evict next. If the answer is `None`, or an entry that is pinned or absent, the
    /// tier evicts nothing and does not save the rest of the prompt that needed the room.
    fn victim(&mut self, is_pinned: &dyn Fn(u64) -> bool) -> Option<u64>;

    /// How many bytes to evict for a prompt that needs `wanted` bytes more than are free. By
    /// default, all of them. `prompt` has the id and the bytes of each whole chunk of attention
    /// that the request may save, from the head, whether or not the tier holds it.
    ///
    /// With fewer, the tier saves only the head that then fits. So that the order still sees the
    /// whole prompt, each entry that is left out is inserted, used and removed when the prompt is
    /// reported.
    fn room_for(
        &mut self,
        prompt: &[(u64, u64)],
        wanted: u64,
        is_pinned: &dyn Fn(u64) -> bool,
    ) -> u64 {
        let _ = (prompt, is_pinned);
        wanted
    }

    /// An entry has left the tier, because it was evicted or because a copy of it failed.
    fn remove(&mut self, id: u64);

    /// The tier has dropped all its entries, because the weights have changed.
    fn clear(&mut self);
}

/// The default order: least recently used first, and a prefix's tail before its head.
#[derive(Default)]
pub(super) struct LeastRecentlyUsed(LinkedHashSet<u64>);

impl EvictionOrder for LeastRecentlyUsed {
    fn insert(&mut self, id: u64, _: u64) {
        self.0.insert(id);
    }

    fn used(&mut self, prefix: &[u64], _: usize) {
        for id in prefix.iter().rev() {
            self.0.to_back(id);
        }
    }

    fn victim(&mut self, is_pinned: &dyn Fn(u64) -> bool) -> Option<u64> {
        for _ in 0..self.0.len() {
            let oldest = *self.0.front()?;
            if !is_pinned(oldest) {
                return Some(oldest);
            }
            // A pinned entry is in use, and the next search should not have to pass it again.
            self.0.to_back(&oldest);
        }
        None
    }

    fn remove(&mut self, id: u64) {
        self.0.remove(&id);
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_of_the_oldest_prefix_goes_first_unless_it_is_pinned() {
        let mut order = LeastRecentlyUsed::default();
        for id in 1..=4 {
            order.insert(id, 1);
        }
        order.used(&[3, 4], 0);
        order.used(&[1, 2, 9], 0);
        assert_eq!(order.victim(&|_| false), Some(4));
        order.remove(4);
        assert_eq!(order.victim(&|id| id == 3), Some(2));
        assert_eq!(order.victim(&|_| true), None);
    }
}
