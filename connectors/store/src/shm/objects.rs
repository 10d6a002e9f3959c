//! Reads, writes and evicts a segment's objects, under their locks.
//!
//! A reader has an object's lock in shared mode. Its writer has the lock exclusively, and so does
//! whoever frees or erases the object. So no page changes while a reader has a slice of it. The index's
//! lock is never held during a copy, and a reader needs it only if it meets a change of the index.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::heap::Heap;
use super::index::{Index, Record};
use super::layout::{Damaged, Field};
use super::locks::{Guard, Locks, Mode};
use super::segment::Segment;
use crate::capped::{Evictions, UseTime};
use crate::{ObjectInfo, ObjectName, Read, Write};

/// The index's lock is held for microseconds, or for a rebuild. A longer wait means that its holder is
/// frozen.
const PATIENCE: Duration = Duration::from_secs(2);

/// Why a change of the index has not ended.
enum Fault {
    Damaged,
    Io(io::Error),
}

impl From<Damaged> for Fault {
    fn from(_: Damaged) -> Self {
        Self::Damaged
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// A segment, for one call to the store. The call must hold at most one [`Pinned`] at a time.
pub(super) struct Objects {
    pub(super) segment: Arc<Segment>,
    pub(super) locks: Locks,
}

/// A published object, which cannot be evicted or overwritten while this lives.
pub(super) struct Pinned<'a> {
    segment: &'a Segment,
    record: Record,
    shared_lock: Guard<'a>,
}

/// A hidden object, whose pages nobody else reads or writes while this lives.
struct Owned<'a> {
    segment: &'a Segment,
    object: u64,
    record: Record,
    _exclusive_lock: Guard<'a>,
}

impl Objects {
    pub(super) fn pin(&self, name: ObjectName) -> io::Result<Option<Pinned<'_>>> {
        let changes = self.changes();
        match self.try_pin(name) {
            Ok(Some(pinned)) => return Ok(Some(pinned)),
            Ok(None) if changes.is_multiple_of(2) && self.changes() == changes => return Ok(None),
            Err(Fault::Io(error)) => return Err(error),
            _ => {}
        }
        let Some(lock) = self.lock_index()? else { return Ok(None) };
        // Counting this as a change would send other readers to the lock as well.
        match self.try_pin(name) {
            Ok(pinned) if self.changes().is_multiple_of(2) => Ok(pinned),
            first_try => {
                drop(first_try);
                self.change_under(&lock, || self.try_pin(name))
            }
        }
    }

    pub(super) fn touch(&self, name: ObjectName, time: UseTime) {
        if let Ok(Some(object)) = self.index().find(name) {
            let _is_in_the_tables = self.index().touch(object, time);
        }
    }

    pub(super) fn write(&self, write: &Write, evictions: &Evictions) -> io::Result<()> {
        let (size, layout) = (write.bytes.len() as u64, self.segment.layout);
        if layout.pages_for(size) > layout.pages {
            let text = format!("max_bytes leaves no room for an object of {size} bytes");
            return Err(io::Error::new(ErrorKind::StorageFull, text));
        }
        let Some(mut owned) = self.change(|| self.allocate(write, evictions))? else {
            evictions.declined(write.name);
            return Ok(());
        };
        let mut bytes = &write.bytes[..];
        owned.overwrite(|piece| {
            piece.copy_from_slice(bytes.split_off(..piece.len()).unwrap_or_default())
        });
        let (object, mut owned) = (owned.object, Some(owned));
        self.change(|| {
            self.index().publish(object, write.used_at.unwrap_or_else(UseTime::now))?;
            // Before the index's lock goes, or a reader that has that lock could not pin the object.
            drop(owned.take());
            Ok(())
        })?;
        evictions.written(write.name);
        Ok(())
    }

    /// Hides the object, and overwrites it with zeros once its readers have finished.
    pub(super) fn delete(&self, name: ObjectName) -> io::Result<()> {
        let index = self.index();
        let hidden = self.change(|| {
            let object = index.find(name)?;
            object.map(|object| index.hide(object)).transpose()?;
            Ok(object)
        })?;
        if let Some(object) = hidden
            && let Some(lock) = self.locks.object(object, PATIENCE)?
            && let Ok(record) = index.record(object)
            && (record.name, record.is_published) == (name, false)
        {
            Owned { segment: &self.segment, object, record, _exclusive_lock: lock }
                .overwrite(|piece| piece.fill(0));
        }
        Ok(())
    }

    pub(super) fn list(&self) -> Vec<ObjectInfo> {
        let index = self.index();
        let info = |object| {
            let record = index.record(object).ok().filter(|record| record.is_published)?;
            Some(
                ObjectInfo::new(record.name, record.size)
                    .written_at(index.used_at(object).ok()?.into()),
            )
        };
        index.objects().filter_map(info).collect()
    }

    /// Rebuilds the index, which gives back any room that damage has hidden.
    pub(super) fn repair(&self) -> io::Result<()> {
        self.change(|| Ok(self.index().rebuild()?))
    }

    fn index(&self) -> Index<'_> {
        Index(self.segment.tables())
    }

    fn changes(&self) -> u64 {
        self.segment.tables().field(Field::Changes)
    }

    fn try_pin(&self, name: ObjectName) -> Result<Option<Pinned<'_>>, Fault> {
        let Some(object) = self.index().find(name)? else { return Ok(None) };
        let Some(lock) = self.locks.try_object(object, Mode::Shared)? else { return Ok(None) };
        let record = self.index().record(object)?;
        let is_wanted = (record.name, record.is_published) == (name, true);
        Ok(is_wanted.then_some(Pinned { segment: &self.segment, record, shared_lock: lock }))
    }

    /// `None` if a frozen process has the lock. After one wait, later calls do not wait for that process
    /// again.
    fn lock_index(&self) -> io::Result<Option<Guard<'_>>> {
        let is_stuck = self.segment.stuck_at.load(Ordering::Relaxed) == self.changes();
        let lock = self.locks.index(if is_stuck { Duration::ZERO } else { PATIENCE })?;
        let stuck_at = if lock.is_none() { self.changes() } else { u64::MAX };
        self.segment.stuck_at.store(stuck_at, Ordering::Relaxed);
        Ok(lock)
    }

    fn change<T>(&self, work: impl FnMut() -> Result<T, Fault>) -> io::Result<T> {
        let frozen =
            || io::Error::new(ErrorKind::TimedOut, "a frozen process has the segment's lock");
        self.change_under(&self.lock_index()?.ok_or_else(frozen)?, work)
    }

    /// Runs `work`. If the lock's last holder was killed in a change, or `work` finds damage, the index is
    /// rebuilt first.
    fn change_under<T>(
        &self,
        _index_lock: &Guard<'_>,
        mut work: impl FnMut() -> Result<T, Fault>,
    ) -> io::Result<T> {
        let tables = self.segment.tables();
        let changes = self.changes();
        tables.set_field(Field::Changes, changes | 1);
        let mut result = if changes.is_multiple_of(2) { work() } else { Err(Fault::Damaged) };
        if matches!(result, Err(Fault::Damaged)) {
            result = self.index().rebuild().map_err(Fault::from).and_then(|()| work());
        }
        // After an error the count stays odd, so the next holder rebuilds the index.
        let value = result.map_err(|fault| match fault {
            Fault::Damaged => {
                io::Error::new(ErrorKind::InvalidData, "the segment's index is damaged")
            }
            Fault::Io(error) => error,
        })?;
        tables.set_field(Field::Changes, (changes | 1).wrapping_add(1));
        Ok(value)
    }

    /// `None` if the objects that are older than `write`, and not in use, do not make enough room.
    fn allocate(&self, write: &Write, evictions: &Evictions) -> Result<Option<Owned<'_>>, Fault> {
        let (index, heap) = (self.index(), Heap(self.segment.tables()));
        let (size, mut in_use) = (write.bytes.len() as u64, Vec::new());
        while !index.has_room_for(size) {
            let oldest = match index.oldest()? {
                Some(oldest) if write.used_at.is_none_or(|time| oldest.time < time.0) => oldest,
                None if in_use.is_empty() => return Err(Fault::Damaged),
                _ => break,
            };
            if let Some(_lock) = self.locks.try_object(oldest.object, Mode::Exclusive)? {
                let record = index.free(oldest.object)?;
                if record.is_published {
                    evictions.add(record.name);
                }
            } else {
                heap.remove(oldest.object)?;
                in_use.push(oldest);
            }
        }
        in_use.into_iter().try_for_each(|item| heap.push(item))?;
        if !index.has_room_for(size) {
            return Ok(None);
        }
        let (object, record) = index.add(write.name, size)?;
        // A reader that has just missed the page's last object may have its lock for a moment.
        let lock = self.locks.object(object, PATIENCE / 100)?;
        Ok(lock.map(|lock| Owned { segment: &self.segment, object, record, _exclusive_lock: lock }))
    }
}

/// Where the bytes `wanted` of an object lie in the segment.
pub(super) fn pieces<'a>(
    segment: &'a Segment,
    record: &'a Record,
    wanted: Range<u64>,
) -> impl Iterator<Item = Range<usize>> + 'a {
    let (wanted, mut next) = (wanted.start as usize..wanted.end as usize, 0);
    record.runs.iter().filter_map(move |run| {
        let (bytes, first) = (segment.layout.bytes_of(run), next);
        next += bytes.len();
        let (start, end) = (wanted.start.max(first), wanted.end.min(next));
        (start < end).then(|| bytes.start + (start - first)..bytes.start + (end - first))
    })
}

impl Pinned<'_> {
    /// Leaves the object locked until [`Locks::release_all`]. The call may then pin another object, but
    /// not this one again.
    pub(super) fn keep_locked(self) -> Record {
        std::mem::forget(self.shared_lock);
        self.record
    }

    /// The answer to `read`. It is the segment's own memory, unless it spans two runs of pages.
    pub(super) fn read<'a>(&'a self, read: &Read, buffer: &'a mut Vec<u8>) -> io::Result<&'a [u8]> {
        let mut slices = self.slices(read);
        if let (first, None) = (slices.next(), slices.next()) {
            return Ok(first.unwrap_or_default());
        }
        *buffer = self.copy(read)?;
        Ok(buffer)
    }

    pub(super) fn copy(&self, read: &Read) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.slices(read).map(<[u8]>::len).sum())?;
        self.slices(read).for_each(|slice| bytes.extend_from_slice(slice));
        Ok(bytes)
    }

    fn slices(&self, read: &Read) -> impl Iterator<Item = &[u8]> + use<'_> {
        pieces(self.segment, &self.record, read.within(self.record.size)).map(|piece| {
            // SAFETY: a checked record's pages are within the mapping, which outlives `self`. Nobody
            // writes them while we have the shared lock.
            unsafe { std::slice::from_raw_parts(self.segment.base().add(piece.start), piece.len()) }
        })
    }
}

impl Owned<'_> {
    /// Gives `fill` the object's bytes, a run at a time.
    fn overwrite(&mut self, mut fill: impl FnMut(&mut [u8])) {
        for piece in pieces(self.segment, &self.record, 0..self.record.size) {
            // SAFETY: a checked record's pages are within the mapping. Nobody else reads or writes them
            // while we have the exclusive lock.
            fill(unsafe {
                std::slice::from_raw_parts_mut(self.segment.base().add(piece.start), piece.len())
            });
        }
    }
}
