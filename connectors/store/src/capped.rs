//! What the built-in stores with a `max_bytes` share: the order of eviction, and its record.
//!
//! Such a store evicts the object with the earliest [`UseTime`]. Engines share it with no daemon, so
//! that time, which is kept with each object, is all that they have in common.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use kvrelay_core::Result;
use kvrelay_core::memory::Pools;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{BlockStore, ObjectName};

/// When a request last used an object, in nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct UseTime(pub(crate) u64);

impl UseTime {
    pub(crate) fn now() -> Self {
        SystemTime::now().into()
    }

    /// The time for a request's objects that end after `position` tokens. It is a nanosecond earlier
    /// for each token, so a prefix loses its tail before its head.
    pub(crate) fn at(self, position: u32) -> Self {
        Self(self.0.saturating_sub(position.into()))
    }

    pub(crate) fn elapsed(self) -> Duration {
        Duration::from_nanos(Self::now().0.saturating_sub(self.0))
    }
}

impl From<SystemTime> for UseTime {
    fn from(time: SystemTime) -> Self {
        let nanoseconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        Self(nanoseconds.try_into().unwrap_or(u64::MAX))
    }
}

impl From<UseTime> for SystemTime {
    fn from(time: UseTime) -> Self {
        UNIX_EPOCH + Duration::from_nanos(time.0)
    }
}

/// A store that evicts. Its `put` evicts only objects that are older than the write's
/// [`used_at`](crate::Write::used_at), and otherwise leaves that write out.
#[async_trait]
pub(crate) trait CappedStore: BlockStore {
    /// Moves the time of each object that exists forward to the given one.
    async fn touch(&self, uses: Vec<(ObjectName, UseTime)>) -> Result<()>;

    fn evictions(&self) -> &Evictions;

    /// A number that tells this store from others at the same URL, if each machine has its own.
    fn id_on_this_machine(&self) -> Option<u64>;

    /// If the store is in host memory, starts to pin it for the device of `pools` and returns true.
    fn pin_for(&self, _pools: &Pools) -> bool {
        false
    }
}

#[derive(Debug, Default)]
pub(crate) struct Evicted {
    pub(crate) count: u64,
    /// Writes that were left out, because all that they could have evicted was newer.
    pub(crate) declined: u64,
    /// The evicted and the declined objects that this rank has not written again since.
    pub(crate) names: HashSet<ObjectName>,
}

/// Collects what a rank's writes have evicted, until the rank reports it to the scheduler.
#[derive(Clone, Debug, Default)]
pub(crate) struct Evictions(Arc<Mutex<Evicted>>);

impl Evictions {
    pub(crate) fn add(&self, name: ObjectName) {
        let mut evicted = self.0.lock();
        evicted.count += 1;
        evicted.names.insert(name);
    }

    pub(crate) fn declined(&self, name: ObjectName) {
        let mut evicted = self.0.lock();
        evicted.declined += 1;
        evicted.names.insert(name);
    }

    pub(crate) fn written(&self, name: ObjectName) {
        self.0.lock().names.remove(&name);
    }

    /// Whether `name` was declined or evicted since the last [`take`](Self::take).
    pub(crate) fn contains(&self, name: ObjectName) -> bool {
        self.0.lock().names.contains(&name)
    }

    pub(crate) fn take(&self) -> Evicted {
        std::mem::take(&mut self.0.lock())
    }
}
