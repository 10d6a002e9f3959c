//! The memory of a host tier on one rank.
//!
//! A tier's entries differ in size, and are evicted in any order. So a buffer may consist of several
//! *extents*, and no memory is lost in gaps between buffers.

mod free_ranges;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use free_ranges::FreeRanges;
use parking_lot::Mutex;

use super::{CopyBuffer, Device, Direction, Pinning, StridedCopy};
use crate::{Result, error};

/// Other calls to CUDA can wait while a slab is being pinned. For this size that is about 15 ms.
const SLAB_BYTES: usize = 64 << 20;
/// A buffer is rounded up by less than this fraction of its size, or to 64 bytes.
const FRACTION: usize = 64;
/// The multiples to which buffers are rounded. In a full tier, each new buffer is cut from the extents of
/// evicted ones, so without rounding the extents would get ever shorter.
const GRANULE_BYTES: (usize, usize) = (64, 64 << 10);
const PAGE_BYTES: usize = 4 << 10;

/// Host memory for the buffers of a tier. [`Pools::buffer_pool`](super::Pools::buffer_pool) makes one.
///
/// Memory is kept for reuse, because the page faults of new memory cost several times as much as the
/// copy that fills it. The pool grows only when its buffers need more than it has in all.
pub struct BufferPool {
    shared: Arc<Shared>,
    reserving: Mutex<Option<Pinning>>,
}

struct Shared {
    device: Arc<dyn Device>,
    free: Mutex<FreeRanges>,
    /// Locked while the pool grows.
    slabs: Mutex<Slabs>,
}

#[derive(Default)]
struct Slabs {
    all: Vec<CopyBuffer>,
    bytes: usize,
    /// How much of the reservation is still to be pinned.
    unpinned: usize,
}

impl BufferPool {
    pub(super) fn new(device: Arc<dyn Device>) -> Self {
        let shared = Shared { device, free: Mutex::default(), slabs: Mutex::default() };
        Self { shared: Arc::new(shared), reserving: Mutex::default() }
    }

    /// Grows the pool to `bytes` of pinned (page-locked) memory, in the background. A pool pins no other
    /// memory: beyond `bytes`, or if the device pins no more, it grows by plain memory as needed.
    pub fn reserve(&self, bytes: u64) {
        let (shared, bytes) = (self.shared.clone(), usize::try_from(bytes).unwrap_or(usize::MAX));
        let mut slabs = self.shared.slabs.lock();
        slabs.unpinned = bytes.saturating_sub(slabs.bytes) / PAGE_BYTES * PAGE_BYTES;
        drop(slabs);
        let pin_next = move || {
            let mut slabs = shared.slabs.lock();
            let is_pinned = shared.pin_slab(&mut slabs);
            // A save may be waiting for this very slab.
            parking_lot::MutexGuard::unlock_fair(slabs);
            is_pinned.then(|| Box::new(()) as _)
        };
        *self.reserving.lock() = Some(Pinning::start(std::iter::from_fn(pin_next)));
    }

    /// A buffer of `bytes` with any contents. This may block while the pool grows.
    pub fn take(&self, bytes: u64) -> Result<PooledBuffer> {
        let too_large = || error!(Unavailable, "cannot allocate {bytes} bytes of host memory");
        let len = usize::try_from(bytes).map_err(|_| too_large())?;
        let granule = 1 << (len / FRACTION).clamp(GRANULE_BYTES.0, GRANULE_BYTES.1).ilog2();
        let rounded = len.checked_next_multiple_of(granule).ok_or_else(too_large)?;
        loop {
            let taken = self.shared.free.lock().take(rounded);
            match taken {
                Some(extents) => {
                    return Ok(PooledBuffer { pool: self.shared.clone(), extents, len });
                }
                None => self.shared.grow(rounded)?,
            }
        }
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool").finish_non_exhaustive()
    }
}

impl Shared {
    /// Adds a slab, unless a buffer of `bytes` has room by now.
    fn grow(&self, bytes: usize) -> Result<()> {
        let mut slabs = self.slabs.lock();
        let missing = bytes.saturating_sub(self.free.lock().bytes());
        if missing > 0 && !self.pin_slab(&mut slabs) {
            self.add(&mut slabs, CopyBuffer::pageable(missing as u64)?);
        }
        Ok(())
    }

    /// Pins the next slab of the reservation. Returns false if none is left, or the device refuses.
    fn pin_slab(&self, slabs: &mut Slabs) -> bool {
        // A refusal, or a panic, ends the reservation.
        let unpinned = std::mem::take(&mut slabs.unpinned);
        // Slabs are about equal, so that the last is not tiny.
        let bytes = (unpinned / unpinned.div_ceil(SLAB_BYTES).max(1)).next_multiple_of(PAGE_BYTES);
        let slab = if bytes == 0 { None } else { self.device.pinned_buffer(bytes as u64) };
        let Some(slab) = slab else { return false };
        slabs.unpinned = unpinned - bytes;
        self.add(slabs, CopyBuffer::pinned(slab));
        true
    }

    fn add(&self, slabs: &mut Slabs, mut slab: CopyBuffer) {
        let (start, bytes) = (slab.as_mut_ptr() as usize, slab.len());
        self.free.lock().add_slab(start..start + bytes);
        slabs.bytes += bytes;
        slabs.all.push(slab);
    }
}

/// A buffer of a [`BufferPool`], which gets its memory back when this is dropped. The bytes need not be
/// contiguous, so only a job can read or write them.
pub struct PooledBuffer {
    pool: Arc<Shared>,
    /// The addresses of the buffer's bytes, in order.
    extents: Vec<Range<usize>>,
    len: usize,
}

impl PooledBuffer {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The host's end of each of `copies` is an offset, and lies within this buffer. Turns the offsets
    /// into addresses, and cuts each copy that spans two extents.
    pub(crate) fn locate(
        &self,
        direction: Direction,
        mut copies: Vec<StridedCopy>,
    ) -> Vec<StridedCopy> {
        let on_host = |src, dst| if direction == Direction::ToCache { src } else { dst };
        let mut ends = Vec::with_capacity(self.extents.len());
        for extent in &self.extents {
            ends.push(ends.last().unwrap_or(&0) + extent.len() as u64);
        }
        let mut located = Vec::with_capacity(copies.len());
        copies.reverse();
        while let Some(mut copy) = copies.pop() {
            let (offset, (src_span, dst_span)) =
                (on_host(copy.src as u64, copy.dst as u64), copy.spans());
            let index = ends.partition_point(|end| *end <= offset);
            let (room, span) = (ends[index] - offset, on_host(src_span, dst_span));
            if span <= room {
                let address = self.extents[index].end - room as usize;
                *if direction == Direction::ToCache { &mut copy.src } else { &mut copy.dst } =
                    address;
                located.push(copy);
                continue;
            }
            // Cut the loop with the longest stride in the buffer, or else the run itself.
            let strides = copy.loops().iter().map(|it| on_host(it.src_stride, it.dst_stride));
            let longest = strides.zip(0..).filter(|(stride, _)| *stride > 0).max();
            let (stride, level) =
                longest.map_or((1, None), |(stride, level)| (stride, Some(level)));
            let count = level.map_or(copy.run_bytes(), |level: usize| copy.loops()[level].count);
            let span_of_one = span - (count - 1) * stride;
            let fitting = room.saturating_sub(span_of_one) / stride + 1;
            copies.extend([copy.slice(level, fitting..count), copy.slice(level, 0..fitting)]);
        }
        located
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        let mut free = self.pool.free.lock();
        self.extents.drain(..).for_each(|extent| free.give_back(extent));
    }
}

impl fmt::Debug for PooledBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PooledBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}
