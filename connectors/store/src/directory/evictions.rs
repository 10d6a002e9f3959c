//! Collects the objects that a rank has evicted from a directory, until it reports them to the
//! scheduler.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::ObjectName;

#[derive(Debug, Default)]
pub(crate) struct Evicted {
    pub(crate) count: u64,
    /// The evicted objects that this rank has not written again since.
    pub(crate) names: HashSet<ObjectName>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Evictions(Arc<Mutex<Evicted>>);

impl Evictions {
    pub(super) fn add(&self, name: ObjectName) {
        let mut evicted = self.0.lock();
        evicted.count += 1;
        evicted.names.insert(name);
    }

    pub(super) fn written(&self, name: ObjectName) {
        self.0.lock().names.remove(&name);
    }

    pub(crate) fn take(&self) -> Evicted {
        std::mem::take(&mut self.0.lock())
    }
}
