//! The built-in backend: a file for each object, published by a rename.

mod budget;
mod close;
mod evictions;
mod files;
mod obstacles;
mod reader;

use std::fs::Metadata;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use async_trait::async_trait;
pub(crate) use evictions::Evictions;
use files::Files;
use kvrelay_core::{Result, ensure, error};
pub use obstacles::Obstacle;
use reader::Reader;
use tokio::sync::Semaphore;

use crate::{
    Backend, BlockStore, Delivery, Listing, Location, ObjectInfo, ObjectName, Read, Write,
};

const SCHEME: &str = "file";
pub(crate) const DIRECTORY: Backend =
    Backend::new(SCHEME, |location| open(location, None, Evictions::default()));

/// The most blocking threads that one store uses. A thread that is stuck in a hung mount cannot be
/// cancelled.
const THREADS: usize = 16;
/// The longest that a hung mount delays start-up.
const START_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Directory {
    files: Arc<Files>,
    threads: Arc<Semaphore>,
}

pub(crate) fn is_at(location: &Location) -> bool {
    location.scheme() == SCHEME
}

pub(crate) fn open(
    location: &Location,
    max_bytes: Option<u64>,
    evictions: Evictions,
) -> Result<Arc<dyn BlockStore>> {
    let (path, directory) = (location.rest(), Directory::new(location, max_bytes, evictions)?);
    let (files, (prepared, outcome)) = (directory.files.clone(), mpsc::channel());
    std::thread::Builder::new().spawn(move || drop(prepared.send(files.prepare()))).map_err(
        |cause| error!(Unavailable, "cannot try the directory `{path}`").with_source(cause),
    )?;
    match outcome.recv_timeout(START_TIMEOUT) {
        Ok(outcome) => outcome.map_err(|cause| {
            error!(Config, "cannot write to the directory `{path}`").with_source(cause)
        })?,
        Err(_) => tracing::warn!(
            path,
            "the store's directory has not answered for {START_TIMEOUT:?}, and lookups miss until it does"
        ),
    }
    Ok(Arc::new(directory))
}

/// Opens a directory that must exist, without creating or changing anything in it.
pub(crate) fn open_existing(location: &Location) -> Result<Directory> {
    let directory = Directory::new(location, None, Evictions::default())?;
    ensure!(directory.files.root.is_dir(), Config, "there is no directory `{}`", location.rest());
    Ok(directory)
}

impl Directory {
    fn new(location: &Location, max_bytes: Option<u64>, evictions: Evictions) -> Result<Self> {
        let path = location.rest();
        ensure!(!path.is_empty(), Config, "it names no directory");
        let root = std::path::absolute(path).map_err(|cause| {
            error!(Config, "cannot find the directory `{path}`").with_source(cause)
        })?;
        Ok(Self {
            files: Arc::new(Files { root, max_bytes, evictions }),
            threads: Arc::new(Semaphore::new(THREADS)),
        })
    }

    pub(crate) async fn obstacles(&self) -> Result<Vec<Obstacle>> {
        self.run_blocking(Files::obstacles).await
    }

    pub(crate) async fn clear(&self, obstacle: Obstacle) -> Result<()> {
        self.run_blocking(move |_| obstacle.clear()).await
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Files) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (files, permit) = (self.files.clone(), self.threads.clone().acquire_owned().await);
        let done = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work(&files)
        });
        done.await.unwrap_or_else(|cause| Err(cause.into())).map_err(|cause| {
            error!(Unavailable, "`{}`", self.files.root.display()).with_source(cause)
        })
    }
}

#[async_trait]
impl BlockStore for Directory {
    async fn deliver(&self, delivery: Delivery) -> Result<()> {
        self.run_blocking(move |files| Reader::new(files).deliver(delivery)).await
    }

    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let reads = reads.to_vec();
        self.run_blocking(move |files| Reader::new(files).get(&reads)).await
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        self.run_blocking(move |files| {
            writes.into_iter().try_for_each(|write| files.publish(write.name, &write.bytes))
        })
        .await
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        let names = names.to_vec();
        self.run_blocking(move |files| names.iter().try_for_each(|name| files.remove(*name))).await
    }

    async fn list(&self, page: Option<&str>) -> Result<Listing> {
        let folder = u8::from_str_radix(page.unwrap_or("00"), 16)
            .map_err(|_| error!(Misuse, "no listing of a directory names that page"))?;
        let info = |(name, file): (ObjectName, Metadata)| {
            Ok(ObjectInfo::new(name, file.len()).written_at(file.modified()?))
        };
        let objects =
            self.run_blocking(move |files| files.objects_in(folder)?.map(info).collect()).await?;
        Ok(Listing::new(objects, folder.checked_add(1).map(|next| format!("{next:02x}"))))
    }
}
