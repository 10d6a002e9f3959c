//! Keeps a directory within `max_bytes`, for all the processes that write to it.
//!
//! A tally under a file lock grows with every write and never falls by itself, so a killed writer
//! or a file that someone deleted leaves it too high, never too low. When it reaches the budget,
//! the directory is measured, and the least recently used objects go.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::files::{Files, found, making_its_folder};
use super::obstacles::{Expected, make_way};

/// A file takes whole blocks, and so may the folder that lists it.
const BLOCK_BYTES: u64 = 4096;
/// Eviction frees one part in so many, which spreads a measurement over many writes.
const SLACK: u64 = 10;
/// A process that freezes with the lock must not tie up the threads that reads need too.
const LONGEST_LOCK_WAIT: Duration = Duration::from_secs(5);
const LOCK_PAUSE: Duration = Duration::from_micros(200);

impl Files {
    /// Creates a draft of `bytes`, once there is room for it.
    pub(super) fn create_within(&self, bytes: u64, budget: u64) -> io::Result<(PathBuf, File)> {
        let charge = bytes.next_multiple_of(BLOCK_BYTES) + 2 * BLOCK_BYTES;
        let too_large = || {
            io::Error::new(
                ErrorKind::StorageFull,
                format!("max_bytes is {budget}, and leaves no room for {bytes} more"),
            )
        };
        let room = budget.checked_sub(charge).ok_or_else(too_large)?;
        let tally = self.lock_tally()?;
        let used = match read(&tally).filter(|used| *used <= room) {
            Some(used) => used,
            None => self.evict_to_fit(room)?,
        };
        if used > room {
            return Err(too_large());
        }
        let used = used + charge;
        tally.write_all_at([used, !used].map(u64::to_le_bytes).as_flattened(), 0)?;
        // With its full length from the start, a measurement counts it in full.
        let (path, draft) = self.create()?;
        draft.set_len(bytes).inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok((path, draft))
    }

    /// A writer without a budget counts nothing, so the next that has one must measure.
    pub(super) fn void_tally(&self) -> io::Result<()> {
        make_way(&self.tally_path(), Expected::File)?;
        found(File::options().write(true).truncate(true).open(self.tally_path())).map(drop)
    }

    fn tally_path(&self) -> PathBuf {
        self.incoming().join("kvrelay.tally")
    }

    fn lock_tally(&self) -> io::Result<File> {
        make_way(&self.tally_path(), Expected::File)?;
        let open = |path: &Path| {
            File::options().read(true).write(true).create(true).truncate(false).open(path)
        };
        let (tally, started) = (making_its_folder(&self.tally_path(), open)?, Instant::now());
        loop {
            match tally.try_lock() {
                Ok(()) => return Ok(tally),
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

    /// Returns the bytes that are left. If no eviction could bring them within `room`, none goes.
    fn evict_to_fit(&self, room: u64) -> io::Result<u64> {
        // Drafts come first, so that one that is published meanwhile counts twice and not never.
        let mut used = BLOCK_BYTES + self.live_drafts()?.iter().map(on_disk).sum::<u64>();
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
            // One that cannot be deleted, such as another user's, must not stop every write.
            if self.holds_ours(name) && self.remove(name).is_ok() {
                used -= bytes;
                self.evictions.add(name);
            }
        }
        Ok(used)
    }
}

/// The second word tells a tally from one that is torn or void.
fn read(tally: &File) -> Option<u64> {
    let mut words = [[0; 8]; 2];
    tally.read_exact_at(words.as_flattened_mut(), 0).ok()?;
    let [used, check] = words.map(u64::from_le_bytes);
    (used == !check).then_some(used)
}

/// A draft has its length before it has its blocks.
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
        let _draft_of_another_writer = files.create_within(2 << 20, 4 << 20).unwrap();
        let refusal = files.publish(ObjectName::from_bytes([2; 32]), &vec![0; 3 << 20]);
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::StorageFull);
        assert_eq!(files.objects_in(1).unwrap().count(), 1);
    }
}
