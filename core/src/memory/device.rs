#![allow(unsafe_code)]

use std::any::Any;
use std::fmt::Debug;
use std::ops::Range;

use super::{DeviceBuffer, HostBuffer};
use crate::plan::{Loop, Nest};
use crate::{RegionId, Result, error};

/// What kind of memory a device has, for transports that register it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// Memory that this process can address.
    Host,
    /// The memory of an NVIDIA GPU.
    Cuda {
        /// The GPU's index in this process.
        ordinal: u32,
    },
    /// Memory that only its [`Device`] can reach.
    Other,
}

/// Which end of a copy is the cache. The other end is host memory.
///
/// It is exhaustive, because a device must handle every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The destination is the cache, as in a load.
    ToCache,
    /// The source is the cache, as in a save.
    FromCache,
}

/// A run of bytes, repeated by nested loops, between two addresses.
#[derive(Clone, Debug)]
pub struct StridedCopy {
    pub(crate) region: RegionId,
    pub(crate) src: usize,
    pub(crate) dst: usize,
    pub(crate) nest: Nest,
}

impl StridedCopy {
    /// One run of `bytes` from `src` to `dst`. The one of them that is in the cache lies in `region`.
    pub fn new(region: RegionId, src: usize, dst: usize, bytes: u64) -> Self {
        Self { region, src, dst, nest: Nest::run(bytes) }
    }

    /// Repeats the whole copy `count` times, `src_stride` bytes apart in the source and
    /// `dst_stride` bytes apart in the destination.
    #[must_use]
    pub fn repeated(self, count: u64, src_stride: u64, dst_stride: u64) -> Self {
        let level = Loop { count, src_stride, dst_stride };
        Self { nest: if count == 0 { Nest::run(0) } else { self.nest.repeated([level]) }, ..self }
    }

    /// The same runs at other addresses.
    #[must_use]
    pub fn between(self, src: usize, dst: usize) -> Self {
        Self { src, dst, ..self }
    }

    /// The region of the cache that the copy reads or writes. Two regions may be adjacent and
    /// still be two allocations.
    pub fn region(&self) -> RegionId {
        self.region
    }

    /// The address of the first byte to read.
    pub fn src(&self) -> usize {
        self.src
    }

    /// The address of the first byte to write.
    pub fn dst(&self) -> usize {
        self.dst
    }

    /// The bytes of one run.
    pub fn run_bytes(&self) -> u64 {
        self.nest.run
    }

    /// The bytes from the start of the first run to the end of the last, in the source and in the
    /// destination.
    pub fn spans(&self) -> (u64, u64) {
        self.nest.spans()
    }

    /// The loops around the run, outermost first.
    pub fn loops(&self) -> &[Loop] {
        &self.nest.loops
    }

    /// The iterations `turns` of the loop at `level`. Without a level, those bytes of every run.
    pub(crate) fn slice(&self, level: Option<usize>, turns: Range<u64>) -> Self {
        let (mut slice, count) = (self.clone(), turns.end - turns.start);
        let (src_stride, dst_stride) =
            level.map_or((1, 1), |at| (self.loops()[at].src_stride, self.loops()[at].dst_stride));
        slice.src += (turns.start * src_stride) as usize;
        slice.dst += (turns.start * dst_stride) as usize;
        match level {
            None => slice.nest.run = count,
            Some(at) if count > 1 => slice.nest.loops[at].count = count,
            Some(at) => drop(slice.nest.loops.remove(at)),
        }
        slice
    }
}

/// An accelerator's memory, or the host's.
///
/// The rank's copy executor makes the copies, on any thread and several at once. A copy blocks: it
/// returns only when the device has stopped touching the bytes, even if it fails or panics. It need
/// not wait for the engine's work, because a job starts only after its step's fence.
///
/// # Safety
/// [`kind`](Self::kind) is true of its memory, and each buffer has the size that was asked for.
/// `copy`, `copy_within` and `zero` touch nothing but their runs, and nothing at all once they have
/// returned.
pub unsafe trait Device: Debug + Send + Sync {
    /// What kind of memory the device has.
    fn kind(&self) -> DeviceKind;

    /// Allocates memory for staging, the conformance kit and benchmarks; an engine brings its own
    /// cache. Host memory is zeroed, and other memory has any contents.
    fn allocate(&self, bytes: u64) -> Result<DeviceBuffer>;

    /// Performs the copies, in any order. The host's end need not be pinned.
    ///
    /// # Safety
    /// Every run is valid memory of the kind that `direction` says, no destination is in use,
    /// and no source is being written.
    unsafe fn copy(&self, direction: Direction, copies: &[StridedCopy]) -> Result<()>;

    /// Fills the destinations with zeros, and ignores the sources.
    ///
    /// # Safety
    /// Every destination is valid memory of this device that is not in use.
    unsafe fn zero(&self, copies: &[StridedCopy]) -> Result<()>;

    /// Exactly `bytes` of pinned (page-locked) host memory with any contents, which the device
    /// copies faster than other memory. It is `None` if the device has no such memory, or no more.
    fn pinned_buffer(&self, _bytes: u64) -> Option<HostBuffer> {
        None
    }

    /// Pins (page-locks) `bytes` of the caller's own host memory at `address`, until the returned value
    /// is dropped. It is `None` if the device cannot.
    ///
    /// # Safety
    /// The memory stays mapped while the value lives, and no copy is using it when the value is dropped.
    unsafe fn pin(&self, _address: usize, _bytes: u64) -> Option<Box<dyn Any + Send + Sync>> {
        None
    }

    /// Whether [`copy_within`](Self::copy_within) works. A handoff then reshapes on the device, and
    /// not on the host.
    fn can_copy_within(&self) -> bool {
        false
    }

    /// Performs the copies, in any order. Both their ends are this device's memory.
    ///
    /// # Safety
    /// Every run is valid memory of this device, no destination is in use, and no source is being
    /// written.
    unsafe fn copy_within(&self, _copies: &[StridedCopy]) -> Result<()> {
        Err(error!(Misuse, "the device cannot copy within its own memory"))
    }

    /// How many of the device's fast paths its checks at start-up have turned off. The driver exports
    /// this as a metric.
    fn fast_paths_off(&self) -> u32 {
        0
    }

    /// Refuses a region that an engine registers, if the device can tell that the memory is not
    /// its own.
    fn check_region(&self, _address: usize, _bytes: u64) -> Result<()> {
        Ok(())
    }

    /// Lets other libraries use the device on this thread, until the returned value is dropped.
    fn enter(&self) -> Result<Box<dyn Any>> {
        Ok(Box::new(()))
    }
}

/// The source and the destination of each byte, sorted.
#[cfg(test)]
pub(super) fn byte_moves(copies: &[StridedCopy]) -> Vec<(u64, u64)> {
    let mut moves = Vec::new();
    for StridedCopy { src, dst, nest, .. } in copies {
        nest.for_each_run(*src as u64, *dst as u64, &mut |src, dst| {
            moves.extend((0..nest.run).map(|byte| (src + byte, dst + byte)));
        });
    }
    moves.sort_unstable();
    moves
}
