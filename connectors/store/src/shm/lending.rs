//! Lends objects' own pages to a GPU's copies, which end after the call to the store. The objects stay
//! locked until the last of those copies has ended.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::objects::{Objects, Pinned, pieces};
use crate::Delivery;
use crate::delivery::Answer;

/// A call's segment and locks. The locks are released only when this is dropped.
struct LockedObjects(Objects);

impl Drop for LockedObjects {
    fn drop(&mut self) {
        // Closing the file is not enough, since a child that the engine has forked may have it open.
        self.0.locks.release_all();
    }
}

/// Some bytes of a locked object.
struct Lent {
    objects: Arc<LockedObjects>,
    /// Where they lie in the segment.
    piece: Range<usize>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        let base = self.objects.0.segment.base();
        // SAFETY: a checked record's pages are within the mapping, which `objects` keeps. Nobody writes
        // them while `objects` has the shared lock.
        unsafe { std::slice::from_raw_parts(base.add(self.piece.start), self.piece.len()) }
    }
}

pub(super) fn deliver(objects: Objects, mut delivery: Delivery) -> io::Result<()> {
    // Locking an object a second time could release its first lock.
    let (objects, mut records) = (Arc::new(LockedObjects(objects)), HashMap::new());
    while let Some(read) = delivery.reads().first() {
        let record = match records.entry(read.name) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(objects.0.pin(read.name)?.map(Pinned::keep_locked)),
        };
        let Some(record) = record else {
            delivery.give(None);
            continue;
        };
        let lend = |piece| Lent { objects: objects.clone(), piece };
        let mut lent =
            Vec::from_iter(pieces(&objects.0.segment, record, read.within(record.size)).map(lend));
        if lent.len() == 1 {
            delivery.give(lent.pop().map(|bytes| Answer::Shared(Arc::new(bytes))));
        } else {
            delivery.answer(Some(&Vec::from_iter(lent.iter().map(Lent::as_ref)).concat()));
        }
    }
    Ok(())
}
