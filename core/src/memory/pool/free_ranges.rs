//! The free memory of a [`BufferPool`](super::BufferPool), as ranges of addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub(super) struct FreeRanges {
    /// The end of each range, by its start.
    ends: BTreeMap<usize, usize>,
    /// The length and the start of each range.
    by_length: BTreeSet<(usize, usize)>,
    /// Two slabs may be adjacent, and one copy of a GPU must not span both.
    slab_starts: BTreeSet<usize>,
    bytes: usize,
}

impl FreeRanges {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn add_slab(&mut self, slab: Range<usize>) {
        self.slab_starts.insert(slab.start);
        self.insert(slab);
    }

    /// Takes the shortest range that has `bytes`, or else as few as add up to them. It takes nothing if
    /// too little is free.
    pub(super) fn take(&mut self, mut bytes: usize) -> Option<Vec<Range<usize>>> {
        if bytes > self.bytes {
            return None;
        }
        let mut taken = Vec::with_capacity(1);
        while bytes > 0 {
            let fitting = self.by_length.range((bytes, 0)..).next();
            let &(length, start) = fitting.or(self.by_length.last())?;
            let end = start + length.min(bytes);
            self.remove(start);
            self.insert(end..start + length);
            taken.push(start..end);
            bytes -= end - start;
        }
        Some(taken)
    }

    pub(super) fn give_back(&mut self, Range { mut start, mut end }: Range<usize>) {
        if !self.slab_starts.contains(&end) {
            end = self.remove(end).unwrap_or(end);
        }
        if let Some((&before, &its_end)) = self.ends.range(..start).next_back()
            && its_end == start
            && !self.slab_starts.contains(&start)
        {
            self.remove(before);
            start = before;
        }
        self.insert(start..end);
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_length.insert((range.len(), range.start));
            self.bytes += range.len();
        }
    }

    /// Removes the range at `start`, if there is one, and returns its end.
    fn remove(&mut self, start: usize) -> Option<usize> {
        let end = self.ends.remove(&start)?;
        self.by_length.remove(&(end - start, start));
        self.bytes -= end - start;
        Some(end)
    }
}
