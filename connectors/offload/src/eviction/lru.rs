//! Least recently used.

use super::{Candidates, EntryId, Eviction, Use};

/// Never names a victim. The tier then evicts the least recently used entry by itself.
pub(super) struct Lru;

impl Eviction for Lru {
    fn used(&mut self, _: &[Use]) {}

    fn victim(&mut self, _: &Candidates<'_>) -> Option<EntryId> {
        None
    }

    fn removed(&mut self, _: EntryId) {}
}
