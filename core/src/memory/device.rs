#![allow(unsafe_code)]

use std::fmt::Debug;

use crate::Result;
use crate::plan::{Loop, Nest};

/// What kind of memory a device has, for transports that register it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// Memory that this process can address.
    Host,
    /// Memory that only its [`Device`] can reach.
    Other,
}

/// Which end of a copy is the cache. The other end is host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The destination is.
    ToCache,
    /// The source is.
    FromCache,
}

/// A run of bytes, repeated by nested loops, between two addresses.
#[derive(Clone, Debug)]
pub struct StridedCopy {
    pub(crate) src: usize,
    pub(crate) dst: usize,
    pub(crate) nest: Nest,
}

impl StridedCopy {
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

    /// The loops around the run, outermost first.
    pub fn loops(&self) -> &[Loop] {
        &self.nest.loops
    }
}

/// An accelerator's memory, or the host's.
///
/// Both calls come on a connector's thread, and return only when the device has stopped touching
/// the bytes, also when they fail.
pub trait Device: Debug + Send + Sync {
    /// What kind of memory it has.
    fn kind(&self) -> DeviceKind;

    /// Performs the copies.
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
}
