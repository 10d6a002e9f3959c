//! Where a segment has its header, its tables and its pages. All of that follows from its size.
//!
//! Each table has one word for each page. An object is known by the number of its first page, and has
//! its record at that place in the tables.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

pub(super) const HEADER_BYTES: usize = 4096;
const LEAST_PAGE_BYTES: u64 = 4096;
/// A larger segment gets larger pages, so that its tables are quick to rebuild.
const MOST_PAGES: u64 = 1 << 22;
const TABLES: u64 = Table::FreeCheck as u64 + 1;

/// The tables contradict each other, or name a page that does not exist.
#[derive(Debug)]
pub(super) struct Damaged;

/// The words of the header, in order.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Magic,
    Version,
    Size,
    /// A random number.
    Id,
    /// It is odd while a process changes the tables, and stays odd if that process is killed.
    Changes,
    HeapLen,
    FreePages,
    /// The word of the table `Free` at which the next search for pages starts.
    Cursor,
}

/// The tables, in order. Those up to `Run` are the objects' records. The others can be rebuilt.
#[derive(Clone, Copy)]
pub(super) enum Table {
    State,
    Name0,
    Name1,
    Name2,
    Name3,
    Size,
    /// A hash of the object's place, name, size and runs.
    Check,
    UsedAt,
    /// At the first page of each run of an object's pages: the run's length, and the next run.
    Run,
    /// The first object whose name hashes to this place.
    Bucket,
    NextInBucket,
    HeapTime,
    HeapObject,
    PlaceInHeap,
    /// A bit for each page, so only the first 64th of the table is in use.
    Free,
    /// The same words inverted. Damage to a bit could otherwise give one page to two objects.
    FreeCheck,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub(super) pages: u64,
    pub(super) page_bytes: u64,
}

impl Layout {
    pub(super) fn of(size: u64) -> Self {
        let page_bytes = size.div_ceil(MOST_PAGES).next_power_of_two().max(LEAST_PAGE_BYTES);
        let room = size.saturating_sub(2 * HEADER_BYTES as u64);
        Self { pages: room / (page_bytes + 8 * TABLES), page_bytes }
    }

    /// The bytes of the header and the tables.
    pub(super) fn front_bytes(self) -> usize {
        (HEADER_BYTES + (8 * TABLES * self.pages) as usize).next_multiple_of(HEADER_BYTES)
    }

    pub(super) fn pages_for(self, bytes: u64) -> u64 {
        bytes.div_ceil(self.page_bytes).max(1)
    }

    /// Where `pages` lie in the segment.
    pub(super) fn bytes_of(self, pages: &Range<u64>) -> Range<usize> {
        let offset = |page| self.front_bytes() + (page * self.page_bytes) as usize;
        offset(pages.start)..offset(pages.end)
    }
}

/// A segment's header and tables. Any word may have any value, so every place is checked.
#[derive(Clone, Copy)]
pub(super) struct Tables<'a> {
    pub(super) words: &'a [AtomicU64],
    pub(super) layout: Layout,
}

impl Tables<'_> {
    pub(super) fn field(&self, field: Field) -> u64 {
        self.words[field as usize].load(Ordering::Acquire)
    }

    /// Stores are in program order, which decides what a killed process leaves.
    pub(super) fn set_field(&self, field: Field, value: u64) {
        self.words[field as usize].store(value, Ordering::Release);
    }

    pub(super) fn word(&self, table: Table, place: u64) -> Result<&AtomicU64, Damaged> {
        let start = HEADER_BYTES / 8 + table as usize * self.layout.pages as usize;
        self.words[start..][..self.layout.pages as usize].get(place as usize).ok_or(Damaged)
    }

    pub(super) fn get(&self, table: Table, place: u64) -> Result<u64, Damaged> {
        Ok(self.word(table, place)?.load(Ordering::Acquire))
    }

    pub(super) fn set(&self, table: Table, place: u64, value: u64) -> Result<(), Damaged> {
        self.word(table, place).map(|word| word.store(value, Ordering::Release))
    }
}
