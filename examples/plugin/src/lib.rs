//! A store backend for the URL scheme `memory`. `memory://NAME` is a map that all the engines in
//! one process share, and that lasts as long as the process.
//!
//! A backend only stores byte strings by name. `StoreConnector` adds hybrid models, resharding,
//! checksums and deadlines.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvrelay_core::{Result, ensure};
use kvrelay_store::{
    Backend, BlockStore, Listing, Location, ObjectInfo, ObjectName, Read, Write, async_trait,
};

kvrelay_core::register!(Backend::new("memory", open));

/// The scheduler and each rank open the URL separately, and must all reach the same objects. So the
/// stores are kept in a static map, by name.
fn open(location: &Location) -> Result<Arc<dyn BlockStore>> {
    static STORES: Mutex<BTreeMap<String, Arc<MemoryStore>>> = Mutex::new(BTreeMap::new());
    ensure!(!location.rest().is_empty(), Config, "give the store a name, as in `memory://kv`");
    Ok(lock(&STORES).entry(location.rest().to_owned()).or_default().clone())
}

/// Objects in this process's memory. It never evicts.
#[derive(Default)]
pub struct MemoryStore {
    objects: Mutex<BTreeMap<ObjectName, Vec<u8>>>,
}

#[async_trait]
impl BlockStore for MemoryStore {
    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let objects = lock(&self.objects);
        let answer = |read: &Read| Some(read.slice(objects.get(&read.name)?).to_vec());
        Ok(reads.iter().map(answer).collect())
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        lock(&self.objects).extend(writes.into_iter().map(|write| (write.name, write.bytes)));
        Ok(())
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        let mut objects = lock(&self.objects);
        for name in names {
            objects.remove(name);
        }
        Ok(())
    }

    async fn list(&self, _page: Option<&str>) -> Result<Listing> {
        let objects = lock(&self.objects);
        let all = objects.iter().map(|(name, bytes)| ObjectInfo::new(*name, bytes.len() as u64));
        Ok(Listing::new(all.collect(), None))
    }
}

// A derived `Debug` would print every stored byte.
impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/writing-a-connector.md")]
struct Guide;
