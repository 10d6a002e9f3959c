//! The entries in which a rank found damage that it could not delete, as in a read-only directory.
//!
//! A lookup does not see damage in a body, so it would offer such an entry again and again.

use std::sync::Arc;

use hashlink::LinkedHashSet;
use parking_lot::Mutex;

use crate::ObjectName;

/// Beyond this many, the oldest is forgotten, which costs one more failed load.
const MAX_ENTRIES: usize = 4096;

/// The heads of the damaged entries. Clones share the set.
#[derive(Clone, Default)]
pub(super) struct DamagedEntries(Arc<Mutex<LinkedHashSet<ObjectName>>>);

impl DamagedEntries {
    pub(super) fn insert(&self, head: ObjectName) {
        let mut heads = self.0.lock();
        heads.insert(head);
        if heads.len() > MAX_ENTRIES {
            heads.pop_front();
        }
    }

    /// A save has written the entry again, or has found it sound.
    pub(super) fn remove(&self, head: ObjectName) {
        self.0.lock().remove(&head);
    }

    pub(super) fn contains(&self, head: ObjectName) -> bool {
        self.0.lock().contains(&head)
    }
}
