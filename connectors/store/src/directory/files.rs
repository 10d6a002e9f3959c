//! The directory's blocking file operations.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write as _};
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

use super::budget::Victims;
use super::close::close;
use super::obstacles::{Expected, Obstacle, clear_obstacle};
use crate::capped::{Evictions, UseTime};
use crate::format::{PREAMBLE_BYTES, is_ours};
use crate::{ObjectName, Write};

/// A temporary file that is this old was left by a writer that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub(super) struct Files {
    pub(super) root: PathBuf,
    pub(super) max_bytes: Option<u64>,
    pub(super) evictions: Evictions,
    pub(super) victims: Mutex<Victims>,
}

pub(super) enum Opened {
    File {
        file: File,
        size: u64,
    },
    /// Permission is denied, or the path is not a regular file.
    Unreadable,
    Missing,
}

impl Files {
    pub(super) fn new(root: PathBuf, max_bytes: Option<u64>) -> Self {
        Self { root, max_bytes, evictions: Evictions::default(), victims: Mutex::default() }
    }

    pub(super) fn folder(&self, first_byte: u8) -> PathBuf {
        self.root.join(format!("{first_byte:02x}"))
    }

    /// The folder of files that are being written.
    pub(super) fn incoming(&self) -> PathBuf {
        self.root.join("incoming")
    }

    pub(super) fn path(&self, name: ObjectName) -> PathBuf {
        self.folder(name.as_bytes()[0]).join(format!("{name}.kv"))
    }

    /// Proves that the directory is writable, and clears what killed writers have left.
    pub(super) fn prepare(&self) -> io::Result<()> {
        match self.create() {
            Ok((path, _)) => fs::remove_file(path)?,
            // A full disk still serves what it has.
            Err(cause)
                if matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {}
            Err(cause) => return Err(cause),
        }
        if self.max_bytes.is_none() {
            self.invalidate_usage()?;
        }
        self.live_temporaries().map(drop)
    }

    /// The temporary files that are being written. Abandoned ones are deleted.
    pub(super) fn live_temporaries(&self) -> io::Result<Vec<Metadata>> {
        let mut live = Vec::new();
        for (path, _, file) in named_files(&self.incoming(), ".part")? {
            // Another process may be quicker to delete it.
            if !is_older(&file, ABANDONED_AFTER) || found(fs::remove_file(path)).is_err() {
                live.push(file);
            }
        }
        Ok(live)
    }

    pub(super) fn open(&self, name: ObjectName) -> io::Result<Opened> {
        let path = self.path(name);
        // Check the type first: opening a FIFO would wait for a writer, and opening a device may
        // have side effects.
        let entry = fs::metadata(&path);
        // If the root is stale too, the mount is broken and the object is not merely gone.
        if entry.as_ref().is_err_and(is_stale)
            && let Err(cause) = fs::metadata(&self.root)
            && is_stale(&cause)
        {
            return Err(cause);
        }
        match found(entry)? {
            None => return Ok(Opened::Missing),
            Some(entry) if !entry.is_file() => return Ok(Opened::Unreadable),
            Some(_) => {}
        }
        let opened = match found(File::open(&path)) {
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                return Ok(Opened::Unreadable);
            }
            opened => opened?,
        };
        let Some(file) = opened else { return Ok(Opened::Missing) };
        let Some(metadata) = found(file.metadata())? else { return Ok(Opened::Missing) };
        Ok(Opened::File { file, size: metadata.len() })
    }

    /// Moves an object's modification time forward, which is the time of its last use.
    pub(super) fn touch(&self, name: ObjectName, time: UseTime) -> io::Result<()> {
        if let Opened::File { file, .. } = self.open(name)?
            && file.metadata().and_then(|file| file.modified()).is_ok_and(|last| time > last.into())
        {
            // Only a file's owner may set its time. Another user's object ages as if it were not
            // used.
            let _ = file.set_modified(time.into());
        }
        Ok(())
    }

    /// Writes an object to a temporary file, and renames that into place. Nothing is synced: an
    /// object that a power cut damages fails its checksum, and is written again.
    pub(super) fn publish(&self, write: &Write) -> io::Result<()> {
        let Some(budget) = self.max_bytes else {
            return self.fill_and_rename(self.create()?, write);
        };
        let Some(temporary) = self.create_within(write, budget)? else {
            self.evictions.declined(write.name);
            return Ok(());
        };
        self.counting_folder_growth(write.name, || self.fill_and_rename(temporary, write))?;
        self.evictions.written(write.name);
        // Not before the file is closed, since NFS sets the time when it gets the bytes.
        if let Some(time) = write.used_at
            && let Opened::File { file, .. } = self.open(write.name)?
            && file.set_modified(time.into()).is_ok()
        {
            self.victims.lock().written(write.name, time);
        }
        Ok(())
    }

    fn fill_and_rename(
        &self,
        (temporary, mut file): (PathBuf, File),
        write: &Write,
    ) -> io::Result<()> {
        let written = file.write_all(&write.bytes);
        written
            .and(close(file))
            .and_then(|()| self.move_into_place(&temporary, write.name))
            .inspect_err(|_| drop(fs::remove_file(&temporary)))
    }

    fn move_into_place(&self, temporary: &Path, name: ObjectName) -> io::Result<()> {
        let path = self.path(name);
        let rename = || with_parent_folder(&path, |path| fs::rename(temporary, path));
        rename().or_else(|_| {
            clear_obstacle(&self.folder(name.as_bytes()[0]), Expected::Folder)?;
            clear_obstacle(&path, Expected::File)?;
            rename()
        })
    }

    pub(super) fn is_our_object(&self, name: ObjectName) -> bool {
        let mut start = Vec::new();
        let read = |file: File| file.take(PREAMBLE_BYTES as u64).read_to_end(&mut start);
        File::open(self.path(name)).and_then(read).is_ok() && is_ours(&start)
    }

    pub(super) fn remove(&self, name: ObjectName) -> io::Result<()> {
        let path = self.path(name);
        found(fs::remove_file(&path)).map(drop).or_else(|cause| {
            Obstacle::at(&path, Expected::File)?.map_or(Err(cause), |obstacle| obstacle.clear())
        })
    }

    /// A new file, whose random name no other process on any machine has.
    pub(super) fn create(&self) -> io::Result<(PathBuf, File)> {
        let path = self.incoming().join(format!("{}.part", random_name()?));
        let file = with_parent_folder(&path, |path| File::create_new(path))?;
        Ok((path, file))
    }

    pub(super) fn objects_in(
        &self,
        folder: u8,
    ) -> io::Result<impl Iterator<Item = (ObjectName, Metadata)>> {
        let files = named_files(&self.folder(folder), ".kv")?.into_iter();
        Ok(files
            .map(|(_, name, file)| (name, file))
            .filter(move |(name, _)| name.as_bytes()[0] == folder))
    }
}

pub(super) fn random_name() -> io::Result<ObjectName> {
    let mut name = [0; 32];
    getrandom::fill(&mut name).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(ObjectName::from_bytes(name))
}

/// The regular files in `folder` whose names are an object's name plus `suffix`. Other files are
/// not kvrelay's.
fn named_files(folder: &Path, suffix: &str) -> io::Result<Vec<(PathBuf, ObjectName, Metadata)>> {
    let mut files = named_entries(folder, suffix)?;
    files.retain(|(.., entry)| entry.is_file());
    Ok(files)
}

/// Whatever has an object's name and `suffix` in `folder`. Links are not followed.
pub(super) fn named_entries(
    folder: &Path,
    suffix: &str,
) -> io::Result<Vec<(PathBuf, ObjectName, Metadata)>> {
    let mut entries = Vec::new();
    for entry in found(fs::read_dir(folder))?.into_iter().flatten() {
        // The folder itself may be deleted meanwhile.
        let Some(entry) = found(entry)? else { break };
        let name =
            entry.file_name().to_str().and_then(|name| name.strip_suffix(suffix)?.parse().ok());
        if let Some(name) = name
            && let Some(metadata) = found(entry.metadata())?
        {
            entries.push((entry.path(), name, metadata));
        }
    }
    Ok(entries)
}

fn is_stale(cause: &io::Error) -> bool {
    cause.kind() == ErrorKind::StaleNetworkFileHandle
}

fn is_older(file: &Metadata, than: Duration) -> bool {
    matches!(file.modified().map(|at| at.elapsed()), Ok(Ok(age)) if age > than)
}

/// Turns the errors that mean "there is no such file" into `None`.
pub(super) fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    let is_absence = |cause: &io::Error| match cause.kind() {
        ErrorKind::NotFound => true,
        // Another program's file may have the name of one of our folders.
        ErrorKind::NotADirectory => true,
        // Another client of a network file system has deleted it.
        ErrorKind::StaleNetworkFileHandle => true,
        // A link leads to itself.
        _ => cause.raw_os_error() == Some(libc::ELOOP),
    };
    match result {
        Err(cause) if is_absence(&cause) => Ok(None),
        result => result.map(Some),
    }
}

/// Runs `make`, and if the folder of `path` is missing, creates it and tries again. So a store may
/// be wiped while engines run.
pub(super) fn with_parent_folder<T>(
    path: &Path,
    make: impl Fn(&Path) -> io::Result<T>,
) -> io::Result<T> {
    match found(make(path))? {
        Some(made) => Ok(made),
        None => path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)),
    }
}
