#![allow(unsafe_code)]

use std::any::Any;
use std::fmt::Debug;

use super::{DeviceBuffer, HostBuffer};
use crate::plan::{Loop, Nest};
use crate::{RegionId, Result};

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
}

/// An accelerator's memory, or the host's.
///
/// The rank's copy executor makes the copies, on any thread and several at once. A copy blocks: it
/// returns only when the device has stopped touching the bytes, even if it fails or panics. It need
/// not wait for the engine's work, because a job starts only after its step's fence.
///
/// # Safety
/// [`kind`](Self::kind) is true of its memory, and each buffer has the size that was asked for.
/// `copy` and `zero` touch nothing but their runs, and nothing at all once they have returned.
pub unsafe trait Device: Debug + Send + Sync {
    /// What kind of memory the device has.
    fn kind(&self) -> DeviceKind;

    /// Allocates memory for the conformance kit and for benchmarks; an engine brings its own. Host
    /// memory is zeroed, and other memory has any contents.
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
