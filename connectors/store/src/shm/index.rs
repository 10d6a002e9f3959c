//! The records of a segment's objects, and the tables that find them by name and by age.
//!
//! The records are the truth. Each changes its state by one store, after all its other words are in
//! place. If a process is killed while it changes the other tables, or they are damaged, the next
//! process [rebuilds](Index::rebuild) them from the records.
//!
//! Any process may read the index at any time. Only the one that has the index's lock changes it.

use std::sync::atomic::Ordering;

use twox_hash::XxHash3_128;

use super::heap::{Heap, HeapItem};
use super::layout::{Damaged, Table, Tables};
use super::pages::{FreePages, Runs};
use crate::ObjectName;
use crate::capped::UseTime;

/// The states of a record. With any other value, no object starts at that page.
const NO_OBJECT: u64 = 0;
/// The object has pages, but no reader finds it: it is being written, its writer was killed, or it was
/// deleted or replaced. It is the first to be evicted, as soon as no process has its lock.
const HIDDEN: u64 = 1;
const PUBLISHED: u64 = 2;

/// In a chain, an object's number is stored plus one, and this ends the chain.
const END: u64 = 0;
/// There is a bucket for each page, so only damage makes a longer chain.
const LONGEST_CHAIN: usize = 1024;
const NAME: [Table; 4] = [Table::Name0, Table::Name1, Table::Name2, Table::Name3];

/// A record whose check is right.
pub(super) struct Record {
    pub(super) name: ObjectName,
    pub(super) size: u64,
    pub(super) runs: Runs,
    pub(super) is_published: bool,
}

impl Record {
    fn check(&self) -> u64 {
        let runs = self.runs.iter().flat_map(|run| [run.start, run.end]);
        let numbers = runs.chain([self.size]).flat_map(u64::to_le_bytes);
        XxHash3_128::oneshot(&Vec::from_iter(numbers.chain(*self.name.as_bytes()))) as u64
    }
}

#[derive(Clone, Copy)]
pub(super) struct Index<'a>(pub(super) Tables<'a>);

// What any process may do.
impl Index<'_> {
    /// The object that is published as `name`. Without the lock, the answer may be wrong if another
    /// process changes the index meanwhile.
    pub(super) fn find(&self, name: ObjectName) -> Result<Option<u64>, Damaged> {
        let mut next = self.0.get(Table::Bucket, self.bucket(name))?;
        for _ in 0..LONGEST_CHAIN {
            if next == END || self.name(next - 1)? == name {
                return Ok(next.checked_sub(1));
            }
            next = self.0.get(Table::NextInBucket, next - 1)?;
        }
        Err(Damaged)
    }

    pub(super) fn record(&self, object: u64) -> Result<Record, Damaged> {
        let (state, layout) = (self.0.get(Table::State, object)?, self.0.layout);
        let (size, mut runs) = (self.0.get(Table::Size, object)?, Runs::new());
        let (mut start, mut left) = (object, layout.pages_for(size));
        if ![HIDDEN, PUBLISHED].contains(&state) || left > layout.pages {
            return Err(Damaged);
        }
        while left > 0 {
            let run = self.0.get(Table::Run, start)?;
            let len = run >> 32;
            if !(1..=left).contains(&len) || start + len > layout.pages {
                return Err(Damaged);
            }
            runs.push(start..start + len);
            (start, left) = (u64::from(run as u32), left - len);
        }
        let record =
            Record { name: self.name(object)?, size, runs, is_published: state == PUBLISHED };
        if record.check() == self.0.get(Table::Check, object)? { Ok(record) } else { Err(Damaged) }
    }

    /// Each page at which a record starts, which may be damaged.
    pub(super) fn objects(&self) -> impl Iterator<Item = u64> {
        (0..self.0.layout.pages)
            .filter(|page| self.0.get(Table::State, *page).is_ok_and(|it| it != NO_OBJECT))
    }

    pub(super) fn used_at(&self, object: u64) -> Result<UseTime, Damaged> {
        self.0.get(Table::UsedAt, object).map(UseTime)
    }

    /// The heap learns of the new time only when the object comes first in it.
    pub(super) fn touch(&self, object: u64, time: UseTime) -> Result<(), Damaged> {
        self.0.word(Table::UsedAt, object)?.fetch_max(time.0, Ordering::Relaxed);
        Ok(())
    }

    fn bucket(&self, name: ObjectName) -> u64 {
        XxHash3_128::oneshot(name.as_bytes()) as u64 % self.0.layout.pages
    }

    fn name(&self, object: u64) -> Result<ObjectName, Damaged> {
        let mut name = [0; 32];
        for (bytes, table) in name.as_chunks_mut().0.iter_mut().zip(NAME) {
            *bytes = self.0.get(table, object)?.to_le_bytes();
        }
        Ok(ObjectName::from_bytes(name))
    }
}

// What only the process with the index's lock may do.
impl Index<'_> {
    pub(super) fn has_room_for(&self, size: u64) -> bool {
        FreePages(self.0).count() >= self.0.layout.pages_for(size)
    }

    /// Gives a new object its pages, and leaves it hidden.
    pub(super) fn add(&self, name: ObjectName, size: u64) -> Result<(u64, Record), Damaged> {
        let runs = FreePages(self.0).take_any(self.0.layout.pages_for(size))?;
        let (object, record) = (runs[0].start, Record { name, size, runs, is_published: false });
        for (place, run) in record.runs.iter().enumerate() {
            let next = record.runs.get(place + 1).map_or(0, |next| next.start);
            self.0.set(Table::Run, run.start, (run.end - run.start) << 32 | next)?;
        }
        for (bytes, table) in name.as_bytes().as_chunks().0.iter().zip(NAME) {
            self.0.set(table, object, u64::from_le_bytes(*bytes))?;
        }
        self.0.set(Table::Size, object, size)?;
        self.0.set(Table::Check, object, record.check())?;
        self.0.set(Table::State, object, HIDDEN)?;
        Heap(self.0).push(HeapItem { time: 0, object })?;
        Ok((object, record))
    }

    /// Lets readers find a hidden object, in the place of any other of its name.
    pub(super) fn publish(&self, object: u64, time: UseTime) -> Result<(), Damaged> {
        let record = self.record(object)?;
        if record.is_published {
            return Ok(());
        }
        let replaced = self.find(record.name)?;
        self.0.set(Table::UsedAt, object, time.0)?;
        self.0.set(Table::State, object, PUBLISHED)?;
        self.link(object, record.name)?;
        Heap(self.0).set_time(object, time.0)?;
        replaced.map_or(Ok(()), |replaced| self.hide(replaced))
    }

    pub(super) fn hide(&self, object: u64) -> Result<(), Damaged> {
        self.0.set(Table::State, object, HIDDEN)?;
        self.unlink(object)?;
        Heap(self.0).set_time(object, 0)
    }

    /// The first object in the order of eviction, with the time of its last use. That time is 0 for a
    /// hidden object.
    pub(super) fn oldest(&self) -> Result<Option<HeapItem>, Damaged> {
        while let Some(first) = Heap(self.0).first()? {
            let is_published = self.0.get(Table::State, first.object)? == PUBLISHED;
            match if is_published { self.used_at(first.object)?.0 } else { 0 } {
                time if time > first.time => Heap(self.0).set_time(first.object, time)?,
                _ => return Ok(Some(first)),
            }
        }
        Ok(None)
    }

    /// Frees an object's pages, and returns what its record was. The caller has the object's lock.
    pub(super) fn free(&self, object: u64) -> Result<Record, Damaged> {
        let record = self.record(object)?;
        self.0.set(Table::State, object, NO_OBJECT)?;
        if record.is_published {
            self.unlink(object)?;
        }
        Heap(self.0).remove(object)?;
        FreePages(self.0).give_back(&record.runs)?;
        Ok(record)
    }

    /// Makes all other tables agree with the records, and drops the records that are damaged.
    pub(super) fn rebuild(&self) -> Result<(), Damaged> {
        let (heap, free_pages, now) = (Heap(self.0), FreePages(self.0), UseTime::now());
        heap.clear();
        free_pages.reset()?;
        (0..self.0.layout.pages).try_for_each(|bucket| self.0.set(Table::Bucket, bucket, END))?;
        for object in self.objects() {
            let record = self.record(object).and_then(|it| free_pages.take(&it.runs).map(|()| it));
            let Ok(record) = record else {
                self.0.set(Table::State, object, NO_OBJECT)?;
                continue;
            };
            // A writer that was killed while it replaced an object has left both published.
            if record.is_published && self.find(record.name)?.is_none() {
                let time = self.used_at(object)?.min(now).0;
                self.0.set(Table::UsedAt, object, time)?;
                self.link(object, record.name)?;
                heap.push(HeapItem { time, object })?;
            } else {
                self.0.set(Table::State, object, HIDDEN)?;
                heap.push(HeapItem { time: 0, object })?;
            }
        }
        Ok(())
    }

    fn link(&self, object: u64, name: ObjectName) -> Result<(), Damaged> {
        let bucket = self.bucket(name);
        self.0.set(Table::NextInBucket, object, self.0.get(Table::Bucket, bucket)?)?;
        self.0.set(Table::Bucket, bucket, object + 1)
    }

    fn unlink(&self, object: u64) -> Result<(), Damaged> {
        let (mut table, mut place) = (Table::Bucket, self.bucket(self.name(object)?));
        for _ in 0..LONGEST_CHAIN {
            let next = self.0.get(table, place)?.checked_sub(1).ok_or(Damaged)?;
            if next == object {
                return self.0.set(table, place, self.0.get(Table::NextInBucket, object)?);
            }
            (table, place) = (Table::NextInBucket, next);
        }
        Err(Damaged)
    }
}
