//! The backend `shm://NAME`: one segment of shared memory for all the engines of a machine.
//!
//! There is no daemon, and any process may be killed at any instruction. So every lock is the
//! kernel's, which ends with its process in whichever PID namespace, and the [`index`] can always be
//! rebuilt from the objects' own records.

mod heap;
mod index;
mod layout;
mod lending;
mod locks;
mod objects;
mod pages;
mod segment;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use kvrelay_core::memory::Pools;
use kvrelay_core::{Result, ensure, error};
use objects::Objects;
use segment::{Access, SegmentFile};

use crate::blocking::BlockingCalls;
use crate::capped::{CappedStore, Evictions, UseTime};
use crate::{Backend, BlockStore, Delivery, Listing, Location, ObjectName, Read, Write};

const SCHEME: &str = "shm";
const DEFAULT_MOUNT: &str = "/dev/shm";
/// It opens a segment that an engine has created, since a URL has no size.
pub(crate) const SHARED_MEMORY: Backend = Backend::new(SCHEME, |location| {
    Ok(open(location, if location.for_tools { Access::Tool } else { Access::Existing })?)
});

#[derive(Debug)]
struct SharedMemory {
    file: Arc<SegmentFile>,
    calls: BlockingCalls,
    evictions: Evictions,
}

pub(crate) fn is_at(location: &Location) -> bool {
    location.scheme() == SCHEME
}

/// Opens the segment, and creates it with `max_bytes` if there is none.
pub(crate) fn create(location: &Location, max_bytes: u64) -> Result<Arc<dyn CappedStore>> {
    open(location, Access::Create(max_bytes))
}

fn open(location: &Location, access: Access) -> Result<Arc<dyn CappedStore>> {
    let path = path_of(location)?;
    let file = SegmentFile::open(path.clone(), access).map_err(|cause| {
        error!(Config, "cannot use the segment `{}`", path.display()).with_source(cause)
    })?;
    let (calls, evictions) = Default::default();
    Ok(Arc::new(SharedMemory { file, calls, evictions }))
}

fn path_of(location: &Location) -> Result<PathBuf> {
    let (name, mount) = match location.rest().split_once('?') {
        None => (location.rest(), Some(DEFAULT_MOUNT)),
        Some((name, option)) => (name, option.strip_prefix("mount=")),
    };
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    ensure!(
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(is_allowed),
        Config,
        "write shm://NAME, with a name that has only letters, digits and -_. and starts with a letter or a digit"
    );
    let mount = mount.map(Path::new).filter(|mount| mount.is_absolute());
    let mount = mount.ok_or_else(|| {
        error!(Config, "the only option of shm:// is `mount`, an absolute path, as in shm://kv?mount=/dev/hugepages")
    })?;
    Ok(mount.join(name))
}

impl SharedMemory {
    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Objects) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = self.file.clone();
        let done = self.calls.run(move || work(file.objects()?)).await;
        done.map_err(|cause| {
            error!(Unavailable, "`{}`", self.file.path.display()).with_source(cause)
        })
    }
}

#[async_trait]
impl BlockStore for SharedMemory {
    async fn deliver(&self, mut delivery: Delivery) -> Result<()> {
        self.run_blocking(move |objects| {
            if delivery.pinned.is_some() {
                return lending::deliver(objects, delivery);
            }
            let mut buffer = Vec::new();
            while let Some(name) = delivery.reads().first().map(|read| read.name) {
                let object = objects.pin(name)?;
                while let Some(read) = delivery.reads().first().filter(|read| read.name == name) {
                    let bytes = object.as_ref().map(|object| object.read(read, &mut buffer));
                    delivery.answer(bytes.transpose()?);
                }
            }
            Ok(())
        })
        .await
    }

    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let reads = reads.to_vec();
        self.run_blocking(move |objects| {
            let copy =
                |read: &Read| objects.pin(read.name)?.map(|object| object.copy(read)).transpose();
            reads.iter().map(copy).collect()
        })
        .await
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        let evictions = self.evictions.clone();
        self.run_blocking(move |objects| {
            writes.iter().try_for_each(|write| objects.write(write, &evictions))
        })
        .await
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        let names = names.to_vec();
        self.run_blocking(move |objects| names.iter().try_for_each(|name| objects.delete(*name)))
            .await
    }

    async fn list(&self, page: Option<&str>) -> Result<Listing> {
        ensure!(page.is_none(), Misuse, "no listing of a segment names that page");
        self.run_blocking(|objects| Ok(Listing::new(objects.list(), None))).await
    }
}

#[async_trait]
impl CappedStore for SharedMemory {
    async fn touch(&self, uses: Vec<(ObjectName, UseTime)>) -> Result<()> {
        self.run_blocking(move |objects| {
            uses.into_iter().for_each(|(name, time)| objects.touch(name, time));
            Ok(())
        })
        .await
    }

    fn evictions(&self) -> &Evictions {
        &self.evictions
    }

    fn id_on_this_machine(&self) -> Option<u64> {
        self.file.current_id()
    }

    fn pin_for(&self, pools: &Pools) -> bool {
        self.file.pin_for(pools.clone());
        true
    }
}
