//! The built-in backend: a file for each object, published by a rename.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read as _, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use kvrelay_core::{Result, ensure, error};
use tokio::sync::Semaphore;

use crate::{Backend, BlockStore, Listing, Location, ObjectInfo, ObjectName, Read};

pub(crate) const DIRECTORY: Backend = Backend::new("file", open);

/// The folder of files that are being written.
const INCOMING: &str = "incoming";
/// A file that has not been published for this long has lost its writer.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// A thread in a hung mount cannot be called back, so only this many are risked.
const THREADS: usize = 16;

#[derive(Debug)]
struct Directory {
    files: Arc<Files>,
    threads: Arc<Semaphore>,
}

fn open(location: &Location) -> Result<Arc<dyn BlockStore>> {
    let path = location.rest();
    ensure!(!path.is_empty(), Config, "it names no directory");
    let files = std::path::absolute(path).map(|root| Files { root });
    let files = files
        .and_then(|files| files.prepare().map(|()| files))
        .map_err(|cause| error!(Config, "cannot write to the directory `{path}`: {cause}"))?;
    Ok(Arc::new(Directory { files: Arc::new(files), threads: Arc::new(Semaphore::new(THREADS)) }))
}

impl Directory {
    async fn on_a_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Files) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (files, permit) = (self.files.clone(), self.threads.clone().acquire_owned().await);
        let done = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work(&files)
        });
        done.await
            .unwrap_or_else(|cause| Err(cause.into()))
            .map_err(|cause| error!(Unavailable, "`{}`: {cause}", self.files.root.display()))
    }
}

#[async_trait]
impl BlockStore for Directory {
    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let reads = reads.to_vec();
        self.on_a_thread(move |files| reads.iter().map(|read| files.read(read)).collect()).await
    }

    async fn put(&self, objects: Vec<(ObjectName, Vec<u8>)>) -> Result<()> {
        self.on_a_thread(move |files| {
            objects.into_iter().try_for_each(|(name, bytes)| files.publish(name, &bytes))
        })
        .await
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        let names = names.to_vec();
        self.on_a_thread(move |files| {
            names.iter().try_for_each(|name| found(fs::remove_file(files.path(*name))).map(drop))
        })
        .await
    }

    async fn list(&self, page: Option<&str>) -> Result<Listing> {
        let folder = u8::from_str_radix(page.unwrap_or("00"), 16)
            .map_err(|_| error!(Misuse, "no listing of a directory names that page"))?;
        let objects = self.on_a_thread(move |files| files.list(folder)).await?;
        Ok(Listing::new(objects, folder.checked_add(1).map(|next| format!("{next:02x}"))))
    }
}

/// The blocking calls.
#[derive(Debug)]
struct Files {
    root: PathBuf,
}

impl Files {
    fn folder(&self, first_byte: u8) -> PathBuf {
        self.root.join(format!("{first_byte:02x}"))
    }

    fn path(&self, name: ObjectName) -> PathBuf {
        self.folder(name.as_bytes()[0]).join(format!("{name}.kv"))
    }

    /// Proves that the directory is writable, and clears what killed writers have left.
    fn prepare(&self) -> io::Result<()> {
        match self.create() {
            Ok((path, _)) => fs::remove_file(path)?,
            // A full disk still serves what it has.
            Err(cause) if cause.kind() == ErrorKind::StorageFull => {}
            Err(cause) => return Err(cause),
        }
        for file in fs::read_dir(self.root.join(INCOMING))?.flatten() {
            let age = file.metadata().and_then(|file| file.modified()).map(|at| at.elapsed());
            if name_of(&file.path(), ".part").is_some()
                && matches!(age, Ok(Ok(age)) if age > ABANDONED_AFTER)
            {
                // Another process may have been quicker.
                let _ = fs::remove_file(file.path());
            }
        }
        Ok(())
    }

    fn read(&self, read: &Read) -> io::Result<Option<Vec<u8>>> {
        let Some(mut file) = found(File::open(self.path(read.name)))? else { return Ok(None) };
        let range = read.within(file.metadata()?.len());
        let (mut bytes, len) = (Vec::new(), range.end - range.start);
        bytes.try_reserve_exact(usize::try_from(len).unwrap_or(usize::MAX))?;
        file.seek(SeekFrom::Start(range.start))?;
        file.take(len).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// Nothing is synced: what a power cut tears fails its checksum, and is written again.
    fn publish(&self, name: ObjectName, bytes: &[u8]) -> io::Result<()> {
        let (draft, mut file) = self.create()?;
        let written = file.write_all(bytes);
        // A network file system sends the bytes when the file is closed.
        drop(file);
        written
            .and_then(|()| making_its_folder(&self.path(name), |path| fs::rename(&draft, path)))
            .inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// A new file, whose random name no other process on any machine has.
    fn create(&self) -> io::Result<(PathBuf, File)> {
        let mut name = [0; 32];
        getrandom::fill(&mut name).map_err(|cause| io::Error::other(cause.to_string()))?;
        let path = self.root.join(INCOMING).join(format!("{}.part", ObjectName::from_bytes(name)));
        let file = making_its_folder(&path, |path| File::create_new(path))?;
        Ok((path, file))
    }

    fn list(&self, folder: u8) -> io::Result<Vec<ObjectInfo>> {
        let mut objects = Vec::new();
        for file in found(fs::read_dir(self.folder(folder)))?.into_iter().flatten() {
            let file = file?;
            if let Some(name) = name_of(&file.path(), ".kv")
                && name.as_bytes()[0] == folder
                && let Some(metadata) = found(file.metadata())?.filter(fs::Metadata::is_file)
            {
                objects
                    .push(ObjectInfo::new(name, metadata.len()).written_at(metadata.modified()?));
            }
        }
        Ok(objects)
    }
}

fn name_of(path: &Path, suffix: &str) -> Option<ObjectName> {
    path.file_name()?.to_str()?.strip_suffix(suffix)?.parse().ok()
}

fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Folders are made on demand, so that a store may be wiped while engines run.
fn making_its_folder<T>(path: &Path, make: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
    match found(make(path))? {
        Some(made) => Ok(made),
        None => path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)),
    }
}
