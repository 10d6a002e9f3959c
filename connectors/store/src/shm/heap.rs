//! The order of eviction: a binary heap of the objects in the segment's tables, earliest time first.

use super::layout::{Damaged, Field, Table, Tables};

/// An object, and its time when it last took its place in the heap.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HeapItem {
    pub(super) time: u64,
    pub(super) object: u64,
}

pub(super) struct Heap<'a>(pub(super) Tables<'a>);

impl Heap<'_> {
    pub(super) fn clear(&self) {
        self.0.set_field(Field::HeapLen, 0);
    }

    pub(super) fn first(&self) -> Result<Option<HeapItem>, Damaged> {
        (self.len()? > 0).then(|| self.item(0)).transpose()
    }

    pub(super) fn push(&self, item: HeapItem) -> Result<(), Damaged> {
        let len = self.len()?;
        self.0.set_field(Field::HeapLen, len + 1);
        self.settle(len, item)
    }

    pub(super) fn set_time(&self, object: u64, time: u64) -> Result<(), Damaged> {
        self.settle(self.place_of(object)?, HeapItem { time, object })
    }

    pub(super) fn remove(&self, object: u64) -> Result<(), Damaged> {
        let (place, last) = (self.place_of(object)?, self.len()? - 1);
        self.0.set_field(Field::HeapLen, last);
        if place < last { self.settle(place, self.item(last)?) } else { Ok(()) }
    }

    fn len(&self) -> Result<u64, Damaged> {
        Some(self.0.field(Field::HeapLen)).filter(|len| *len <= self.0.layout.pages).ok_or(Damaged)
    }

    fn place_of(&self, object: u64) -> Result<u64, Damaged> {
        let place = self.0.get(Table::PlaceInHeap, object)?;
        if place < self.len()? && self.item(place)?.object == object {
            Ok(place)
        } else {
            Err(Damaged)
        }
    }

    fn item(&self, place: u64) -> Result<HeapItem, Damaged> {
        Ok(HeapItem {
            time: self.0.get(Table::HeapTime, place)?,
            object: self.0.get(Table::HeapObject, place)?,
        })
    }

    fn put(&self, place: u64, item: HeapItem) -> Result<(), Damaged> {
        self.0.set(Table::HeapTime, place, item.time)?;
        self.0.set(Table::HeapObject, place, item.object)?;
        self.0.set(Table::PlaceInHeap, item.object, place)
    }

    /// Puts `item` in the vacant `place`, or as far up or down from there as the order needs.
    fn settle(&self, mut place: u64, item: HeapItem) -> Result<(), Damaged> {
        while place > 0
            && let parent = self.item((place - 1) / 2)?
            && parent > item
        {
            self.put(place, parent)?;
            place = (place - 1) / 2;
        }
        loop {
            let mut earliest = (item, place);
            for child in 2 * place + 1..self.len()?.min(2 * place + 3) {
                earliest = earliest.min((self.item(child)?, child));
            }
            self.put(place, earliest.0)?;
            if earliest.1 == place {
                return Ok(());
            }
            place = earliest.1;
        }
    }
}
