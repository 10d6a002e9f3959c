//! Keeps a directory within `max_bytes`, for all the processes that write to it.
//!
//! Writers share a usage file, under a file lock. A write adds its size there before it starts, and
//! an eviction subtracts its size afterwards. So a killed writer or a deleted file leaves the count
//! too high, never too low. When the count reaches the budget, a writer measures the directory, and
//! lists its oldest objects. It evicts from that list as writes need room, and measures again when
//! the list runs out.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::files::{Files, found, with_parent_folder};
use super::obstacles::{Expected, clear_obstacle};
use crate::capped::UseTime;
use crate::{ObjectName, Write};

/// The file system's block size. A file takes whole blocks.
const BLOCK_BYTES: u64 = 4096;
/// Kept free for a folder that grows, which is counted only afterwards.
const HEADROOM: u64 = 4 * BLOCK_BYTES;
/// The list of victims has the oldest `1 / LISTED_SHARE` of the objects.
const LISTED_SHARE: usize = 10;
/// An object that is dated so far ahead comes from a wrong clock, and counts as the oldest.
const CLOCK_SKEW: Duration = Duration::from_secs(600);
/// A process that freezes while it has the lock must not block our threads forever, because reads
/// need them too.
const LONGEST_LOCK_WAIT: Duration = Duration::from_secs(5);
const LOCK_PAUSE: Duration = Duration::from_micros(200);

/// The oldest objects when this process last measured the directory, each with its time then.
#[derive(Debug, Default)]
pub(super) struct Victims(BTreeSet<(UseTime, ObjectName)>);

impl Victims {
    /// Lists a new object if it is older than a listed one, as the tail of a very long prompt is.
    pub(super) fn written(&mut self, name: ObjectName, time: UseTime) {
        if self.0.last().is_some_and(|(newest, _)| time < *newest) {
            self.0.insert((time, name));
        }
    }
}

impl Files {
    /// Makes room for `write`, and creates a temporary file of its size. Returns `None` if the objects
    /// that are older than the write do not make enough room.
    pub(super) fn create_within(
        &self,
        write: &Write,
        budget: u64,
    ) -> io::Result<Option<(PathBuf, File)>> {
        let bytes = write.bytes.len() as u64;
        let charge = bytes.next_multiple_of(BLOCK_BYTES);
        let too_large = || {
            let text = format!("max_bytes is {budget}, and leaves no room for {bytes} more");
            io::Error::new(ErrorKind::StorageFull, text)
        };
        let room = budget.checked_sub(charge + HEADROOM).ok_or_else(too_large)?;
        let usage = self.lock_usage()?;
        let (victims, newest) =
            (&mut *self.victims.lock(), write.used_at.unwrap_or(UseTime(u64::MAX)));
        let mut used = read(&usage).map(|used| self.evict(used, room, newest, victims));
        if used.is_none_or(|used| used > room && victims.0.is_empty()) {
            let measured = self.measure(room, victims)?.ok_or_else(too_large)?;
            if measured > room && victims.0.is_empty() {
                record(&usage, measured)?;
                return Err(too_large());
            }
            used = Some(self.evict(measured, room, newest, victims));
        }
        let used = used.unwrap_or(0);
        if used > room {
            record(&usage, used)?;
            return Ok(None);
        }
        record(&usage, used + charge)?;
        // Set the length now, so that another writer's measurement counts the whole file.
        let (path, temporary) = self.create()?;
        temporary.set_len(bytes).inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok(Some((path, temporary)))
    }

    /// Runs `add`, and counts the space by which that has made the folder of `name` grow.
    pub(super) fn counting_folder_growth(
        &self,
        name: ObjectName,
        add: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let before = self.folder_bytes(&self.folder(name.as_bytes()[0]))?;
        add()?;
        let growth = self.folder_bytes(&self.folder(name.as_bytes()[0]))?.saturating_sub(before);
        if growth == 0 {
            return Ok(());
        }
        let usage = self.lock_usage()?;
        read(&usage).map_or(Ok(()), |used| record(&usage, used.saturating_add(growth)))
    }

    /// A folder that does not exist yet counts as one block.
    fn folder_bytes(&self, folder: &Path) -> io::Result<u64> {
        Ok(found(fs::metadata(folder))?.as_ref().map_or(0, on_disk).max(BLOCK_BYTES))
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

    /// Returns the bytes in use, and lists the oldest objects. Returns `None` if those bytes would
    /// not fit in `room` even with every object gone.
    fn measure(&self, room: u64, victims: &mut Victims) -> io::Result<Option<u64>> {
        // Measure temporary files first. One that is renamed meanwhile is then counted twice, which
        // is safer than not at all.
        let mut others = BLOCK_BYTES + self.live_temporaries()?.iter().map(on_disk).sum::<u64>();
        let mut objects = Vec::new();
        for folder in 0..=u8::MAX {
            for (name, file) in self.objects_in(folder)? {
                objects.push((last_use(&file)?, name, on_disk(&file)));
            }
        }
        let folders = (0..=u8::MAX).map(|folder| self.folder(folder));
        for folder in folders.chain([self.incoming(), self.root.clone()]) {
            others += self.folder_bytes(&folder)?;
        }
        if others > room {
            return Ok(None);
        }
        let used = others + objects.iter().map(|(.., bytes)| bytes).sum::<u64>();
        objects.sort_unstable();
        let (share, mut left) = (objects.len().div_ceil(LISTED_SHARE), used);
        victims.0.clear();
        for (time, name, bytes) in objects {
            if left <= room - room / LISTED_SHARE as u64 && victims.0.len() >= share {
                break;
            }
            if self.is_our_object(name) {
                victims.0.insert((time, name));
                left -= bytes;
            }
        }
        Ok(Some(used))
    }

    /// Evicts the listed objects that are older than `newest`, until `used` fits in `room`. Returns the
    /// bytes still in use.
    fn evict(&self, mut used: u64, room: u64, newest: UseTime, victims: &mut Victims) -> u64 {
        while used > room
            && let Some(&(time, name)) = victims.0.first().filter(|(time, _)| *time < newest)
        {
            victims.0.pop_first();
            // The object may have been used since. And one that cannot be deleted, such as another
            // user's, must not stop every write.
            if let Ok(file) = fs::symlink_metadata(self.path(name))
                && last_use(&file).is_ok_and(|last| last <= time)
                && fs::remove_file(self.path(name)).is_ok()
            {
                used = used.saturating_sub(on_disk(&file));
                self.evictions.add(name);
            }
        }
        used
    }
}

fn last_use(file: &Metadata) -> io::Result<UseTime> {
    let modified = file.modified()?;
    let is_ahead = modified.elapsed().is_err_and(|ahead| ahead.duration() > CLOCK_SKEW);
    Ok(if is_ahead { UseTime(0) } else { modified.into() })
}

fn record(usage: &File, used: u64) -> io::Result<()> {
    usage.write_all_at([used, !used].map(u64::to_le_bytes).as_flattened(), 0)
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

    #[test]
    fn a_write_that_could_never_fit_evicts_nothing() {
        let root = tempfile::tempdir().unwrap();
        let files = Files::new(root.path().to_owned(), Some(4 << 20));
        let write = |name, bytes| Write::new(ObjectName::from_bytes([name; 32]), vec![0; bytes]);
        files.publish(&write(1, 4)).unwrap();
        let _file_of_another_writer = files.create_within(&write(2, 2 << 20), 4 << 20).unwrap();
        let refusal = files.publish(&write(3, 2 << 20));
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::StorageFull);
        assert_eq!(files.objects_in(1).unwrap().count(), 1);
    }
}
