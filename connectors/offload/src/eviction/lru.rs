//! Least recently used.

use super::{Candidates, EntryId, Eviction, Use};

/// The tier keeps this order anyway and follows it when no victim is named, so it is not kept twice.
pub(super) struct Lru;

impl Eviction for Lru {
    fn used(&mut self, _: &[Use]) {}

    fn victim(&mut self, _: &Candidates<'_>) -> Option<EntryId> {
        None
    }

    fn removed(&mut self, _: EntryId) {}
}
