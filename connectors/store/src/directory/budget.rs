//! Keeps a directory within `max_bytes`, for all the processes that write to it.
//!
//! Writers share a usage file, under a file lock. Every write adds its size there, and nothing
//! subtracts from it. So a killed writer or a deleted file leaves the count too high, never too
//! low. When the count reaches the budget, a writer measures the directory, and evicts the least
//! recently used objects.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::files::{Files, found, with_parent_folder};
use super::obstacles::{Expected, clear_obstacle};

/// The file system's block size. A file takes whole blocks, and may make its folder grow by a block
/// too.
const BLOCK_BYTES: u64 = 4096;
/// Eviction frees an extra `1 / SLACK` of the budget, so that the directory is not measured at
/// every write.
const SLACK: u64 = 10;
/// A process that freezes while it has the lock must not block our threads forever, because reads
/// need them too.
const LONGEST_LOCK_WAIT: Duration = Duration::from_secs(5);
const LOCK_PAUSE: Duration = Duration::from_micros(200);

impl Files {
    /// Makes room for `bytes`, and creates a temporary file of that size.
    pub(super) fn create_within(&self, bytes: u64, budget: u64) -> io::Result<(PathBuf, File)> {
        let charge = bytes.next_multiple_of(BLOCK_BYTES) + 2 * BLOCK_BYTES;
        let too_large = || {
            io::Error::new(
                ErrorKind::StorageFull,
                format!("max_bytes is {budget}, and leaves no room for {bytes} more"),
            )
        };
        let room = budget.checked_sub(charge).ok_or_else(too_large)?;
        let usage = self.lock_usage()?;
        let used = match read(&usage).filter(|used| *used <= room) {
            Some(used) => used,
            None => self.evict_to_fit(room)?,
        };
        if used > room {
            return Err(too_large());
        }
        let used = used + charge;
        usage.write_all_at([used, !used].map(u64::to_le_bytes).as_flattened(), 0)?;
        // Set the length now, so that another writer's measurement counts the whole file.
        let (path, temporary) = self.create()?;
        temporary.set_len(bytes).inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok((path, temporary))
    }

    /// Empties the usage file. A writer without `max_bytes` does not count its writes, so the next
    /// writer that has a budget must measure the directory.
    pub(super) fn invalidate_usage(&self) -> io::Result<()> {
        clear_obstacle(&self.usage_path(), Expected::File)?;
        found(File::options().write(true).truncate(true).open(self.usage_path())).map(drop)
    }

    fn usage_path(&self) -> PathBuf {
        self.incoming().join("kvrelay.tally")
    }

    fn lock_usage(&self) -> io::Result<File> {
        clear_obstacle(&self.usage_path(), Expected::File)?;
        let open = |path: &Path| {
            File::options().read(true).write(true).create(true).truncate(false).open(path)
        };
        let (usage, started) = (with_parent_folder(&self.usage_path(), open)?, Instant::now());
        loop {
            match usage.try_lock() {
                Ok(()) => return Ok(usage),
                Err(TryLockError::Error(cause)) => return Err(cause),
                Err(TryLockError::WouldBlock) if started.elapsed() > LONGEST_LOCK_WAIT => {
                    return Err(io::Error::new(
                        ErrorKind::TimedOut,
                        "another writer keeps its lock",
                    ));
                }
                Err(TryLockError::WouldBlock) => {
                    std::thread::sleep(LOCK_PAUSE.max(started.elapsed() / 16))
                }
            }
        }
    }

    /// Measures the directory, evicts until it fits in `room`, and returns the bytes still in use.
    /// If it could not fit even with every object gone, nothing is evicted.
    fn evict_to_fit(&self, room: u64) -> io::Result<u64> {
        // Measure temporary files first. One that is renamed meanwhile is then counted twice, which
        // is safer than not at all.
        let mut used = BLOCK_BYTES + self.live_temporaries()?.iter().map(on_disk).sum::<u64>();
        let mut objects = Vec::new();
        for folder in 0..=u8::MAX {
            for (name, file) in self.objects_in(folder)? {
                used += on_disk(&file);
                objects.push((file.modified()?, name, on_disk(&file)));
            }
        }
        let folders = (0..=u8::MAX).map(|folder| self.folder(folder));
        for folder in folders.chain([self.incoming(), self.root.clone()]) {
            used += found(fs::metadata(folder))?.as_ref().map_or(0, on_disk);
        }
        if used - objects.iter().map(|(.., bytes)| bytes).sum::<u64>() > room {
            return Ok(used);
        }
        objects.sort_unstable();
        for (_, name, bytes) in objects {
            if used <= room - room / SLACK {
                break;
            }
            // An object that cannot be deleted, such as another user's, must not stop every write.
            if self.is_our_object(name) && self.remove(name).is_ok() {
                used -= bytes;
                self.evictions.add(name);
            }
        }
        Ok(used)
    }
}

/// Reads the usage file. Its second word is the first one inverted, which detects a torn or emptied
/// file.
fn read(usage: &File) -> Option<u64> {
    let mut words = [[0; 8]; 2];
    usage.read_exact_at(words.as_flattened_mut(), 0).ok()?;
    let [used, check] = words.map(u64::from_le_bytes);
    (used == !check).then_some(used)
}

/// The space that a file takes, or will take: a temporary file has its length before it has its
/// blocks.
fn on_disk(file: &Metadata) -> u64 {
    file.len().next_multiple_of(BLOCK_BYTES).max(file.blocks() * 512)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ObjectName;

    #[test]
    fn a_write_that_could_never_fit_evicts_nothing() {
        let root = tempfile::tempdir().unwrap();
        let files = Files {
            root: root.path().to_owned(),
            max_bytes: Some(4 << 20),
            evictions: Default::default(),
        };
        files.publish(ObjectName::from_bytes([1; 32]), b"kept").unwrap();
        let _file_of_another_writer = files.create_within(2 << 20, 4 << 20).unwrap();
        let refusal = files.publish(ObjectName::from_bytes([2; 32]), &vec![0; 3 << 20]);
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::StorageFull);
        assert_eq!(files.objects_in(1).unwrap().count(), 1);
    }
}
