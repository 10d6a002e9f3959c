//! One rank's pool, which the engine shares with its connectors by kvrelay's rules.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use kvrelay::geometry::RankLayout;
use kvrelay::memory::{
    Device, DeviceBuffer, DeviceKind, Direction, HostBuffer, RankMemory, StridedCopy,
};
use kvrelay::{RegionId, Result, ensure};

pub(super) struct PoolMemory {
    pool: Arc<DeviceBuffer>,
    mirror: Option<Mirror>,
}

/// A host copy of a pool on a device. The engine reads and writes the copy, and moves the ranges
/// that it touches.
struct Mirror {
    device: Arc<dyn Device>,
    bytes: HostBuffer,
    written: Vec<Range<u64>>,
}

impl PoolMemory {
    /// Allocates the one region of `layout` on `device`. Connectors reach that memory through
    /// `for_connectors`, which may be a wrapper of `device` that injects faults.
    pub(super) fn allocate(
        layout: RankLayout,
        device: Arc<dyn Device>,
        for_connectors: impl Device + 'static,
    ) -> Result<(Self, RankMemory)> {
        let bytes = layout.regions().iter().sum();
        let pool = Arc::new(device.allocate(bytes)?);
        ensure!(pool.size() >= bytes, Misuse, "the device gave {} of {bytes} bytes", pool.size());
        let mut mirror = None;
        if device.kind() != DeviceKind::Host {
            let (region, base) = (RegionId::new(0), pool.as_ptr() as usize);
            // SAFETY: the run is the pool, which nobody else has yet.
            unsafe { device.zero(&[StridedCopy::new(region, base, base, pool.size())]) }?;
            let bytes = HostBuffer::new(pool.size())?;
            mirror = Some(Mirror { device, bytes, written: Vec::new() });
        }
        // SAFETY: the buffer has the region's size and lives with the registration. The engine
        // counts pins as references, touches a loading request's blocks only after its verdict,
        // never writes behind what it has declared final, and ends a step after its writes.
        let registered =
            unsafe { RankMemory::new(layout, for_connectors, &[pool.as_ptr()], pool.clone()) }?;
        Ok((Self { pool, mirror }, registered))
    }

    pub(super) fn is_on_host(&self) -> bool {
        self.mirror.is_none()
    }

    /// The `len` bytes at `offset`, as last [fetched](Self::fetch). No load may be writing them.
    pub(super) fn bytes(&self, offset: u64, len: usize) -> &[u8] {
        // SAFETY: the range is inside the buffer, and no writer has it.
        unsafe { std::slice::from_raw_parts(self.at(offset, len), len) }
    }

    /// The `len` bytes at `offset`, which no job may be reading or writing. Write all of them, then
    /// [`flush`](Self::flush).
    pub(super) fn bytes_mut(&mut self, offset: u64, len: usize) -> &mut [u8] {
        if let Some(mirror) = &mut self.mirror {
            mirror.written.push(offset..offset + len as u64);
        }
        // SAFETY: the range is inside the buffer, and nobody else has it.
        unsafe { std::slice::from_raw_parts_mut(self.at(offset, len), len) }
    }

    /// Brings what has been written to the device.
    pub(super) fn flush(&mut self) -> Result<()> {
        let written = self.mirror.as_mut().map(|mirror| std::mem::take(&mut mirror.written));
        self.copy(Direction::ToCache, written.into_iter().flatten())
    }

    /// Brings ranges of the pool from the device, to be read.
    pub(super) fn fetch(&mut self, ranges: impl Iterator<Item = Range<u64>>) -> Result<()> {
        self.flush()?;
        self.copy(Direction::FromCache, ranges)
    }

    /// Uses only contiguous copies, so that a bug in the device's strided copies cannot hide
    /// itself.
    fn copy(&self, direction: Direction, ranges: impl Iterator<Item = Range<u64>>) -> Result<()> {
        let Some(mirror) = &self.mirror else { return Ok(()) };
        let mut ranges: Vec<_> = ranges.collect();
        if ranges.is_empty() {
            return Ok(());
        }
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, range| {
            let touches = next.start <= range.end;
            if touches {
                range.end = range.end.max(next.end);
            }
            touches
        });
        let run = |Range { start, end }| {
            let host = self.at(start, (end - start) as usize) as usize;
            let pool = self.pool.as_ptr() as usize + start as usize;
            let (src, dst) =
                if direction == Direction::ToCache { (host, pool) } else { (pool, host) };
            StridedCopy::new(RegionId::new(0), src, dst, end - start)
        };
        // SAFETY: each range lies in both buffers, and is the engine's to touch.
        unsafe { mirror.device.copy(direction, &Vec::from_iter(ranges.into_iter().map(run))) }
    }

    fn at(&self, offset: u64, len: usize) -> *mut u8 {
        assert!(
            offset + len as u64 <= self.pool.size(),
            "the reference engine's indexing has left its pool"
        );
        let base = self.mirror.as_ref().map_or(self.pool.as_ptr(), |mirror| mirror.bytes.as_ptr());
        base.wrapping_add(offset as usize)
    }
}
