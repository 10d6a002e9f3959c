//! The built-in backend: a file for each object, published by a rename.

mod budget;
mod close;
mod direct;
mod files;
mod obstacles;
mod reader;

use std::fs::Metadata;
use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use files::Files;
use kvrelay_core::{Result, ensure, error};
pub use obstacles::Obstacle;
use reader::Reader;

use crate::blocking::{self, BlockingCalls, START_TIMEOUT};
use crate::capped::{CappedStore, Evictions, UseTime};
use crate::{
    Backend, BlockStore, Delivery, Listing, Location, ObjectInfo, ObjectName, Read, Write,
};

const SCHEME: &str = "file";
pub(crate) const DIRECTORY: Backend = Backend::new(SCHEME, |location| Ok(open(location, None)?));

#[derive(Debug)]
pub(crate) struct Directory {
    files: Arc<Files>,
    calls: BlockingCalls,
    direct_buffers: Arc<direct::IdleBuffers>,
}

pub(crate) fn is_at(location: &Location) -> bool {
    location.scheme() == SCHEME
}

pub(crate) fn open(location: &Location, max_bytes: Option<u64>) -> Result<Arc<dyn CappedStore>> {
    let (path, directory) = (location.rest(), Directory::new(location, max_bytes)?);
    let files = directory.files.clone();
    let prepared = blocking::at_start_up(move || files.prepare()).map_err(|cause| {
        error!(Config, "cannot write to the directory `{path}`").with_source(cause)
    })?;
    if prepared.is_none() {
        tracing::warn!(
            path,
            "the store's directory has not answered for {START_TIMEOUT:?}, and lookups miss until it does"
        );
    }
    Ok(Arc::new(directory))
}

/// Opens a directory that must exist, without creating or changing anything in it.
pub(crate) fn open_existing(location: &Location) -> Result<Directory> {
    let directory = Directory::new(location, None)?;
    ensure!(directory.files.root.is_dir(), Config, "there is no directory `{}`", location.rest());
    Ok(directory)
}

impl Directory {
    fn new(location: &Location, max_bytes: Option<u64>) -> Result<Self> {
        let path = location.rest();
        ensure!(!path.is_empty(), Config, "it names no directory");
        let root = std::path::absolute(path).map_err(|cause| {
            error!(Config, "cannot find the directory `{path}`").with_source(cause)
        })?;
        let (calls, direct_buffers) = Default::default();
        Ok(Self { files: Arc::new(Files::new(root, max_bytes)), calls, direct_buffers })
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
        let files = self.files.clone();
        self.calls.run(move || work(&files)).await.map_err(|cause| {
            error!(Unavailable, "`{}`", self.files.root.display()).with_source(cause)
        })
    }
}

#[async_trait]
impl BlockStore for Directory {
    async fn deliver(&self, delivery: Delivery) -> Result<()> {
        let buffers = self.direct_buffers.clone();
        let deliver = move |files: &Files| match direct::suits(files, delivery.reads()) {
            true => direct::deliver(files, &buffers, delivery),
            false => Reader::new(files).deliver(delivery),
        };
        self.run_blocking(deliver).await
    }

    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let reads = reads.to_vec();
        self.run_blocking(move |files| Reader::new(files).get(&reads)).await
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        self.run_blocking(move |files| writes.iter().try_for_each(|write| files.publish(write)))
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

#[async_trait]
impl CappedStore for Directory {
    async fn touch(&self, uses: Vec<(ObjectName, UseTime)>) -> Result<()> {
        self.run_blocking(move |files| {
            uses.into_iter().try_for_each(|(name, time)| files.touch(name, time))
        })
        .await
    }

    fn evictions(&self) -> &Evictions {
        &self.files.evictions
    }

    fn id_on_this_machine(&self) -> Option<u64> {
        None
    }
}
