#![allow(unsafe_code)]

use std::ptr;

use super::{Device, DeviceBuffer, DeviceKind, Direction, HostBuffer, StridedCopy};
use crate::Result;

/// The host's own memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host;

/// Copies runs of `RUN` bytes, or of the copy's own length if `RUN` is 0. A constant length
/// becomes a single move where a variable one is a call.
///
/// # Safety
/// As for [`Device::copy`].
unsafe fn copy_runs<const RUN: usize>(copy: &StridedCopy) {
    let len = if RUN == 0 { copy.nest.run as usize } else { RUN };
    copy.nest.for_each_run(copy.src as u64, copy.dst as u64, &mut |src, dst| {
        // SAFETY: the caller vouches for every run, and a cache never overlaps a buffer.
        unsafe { ptr::copy_nonoverlapping(src as *const u8, dst as *mut u8, len) };
    });
}

/// Performs one copy with ordinary stores, which leave the bytes in the processor's caches.
///
/// # Safety
/// As for [`Device::copy`].
pub(super) unsafe fn copy_through_caches(copy: &StridedCopy) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: our caller's promise is the one that it needs.
    if unsafe { super::x86::try_copy(copy) } {
        return;
    }
    let copy_runs = match copy.nest.run {
        1 => copy_runs::<1>,
        2 => copy_runs::<2>,
        4 => copy_runs::<4>,
        8 => copy_runs::<8>,
        16 => copy_runs::<16>,
        32 => copy_runs::<32>,
        _ => copy_runs::<0>,
    };
    // SAFETY: our caller's promise is the one that it needs.
    unsafe { copy_runs(copy) };
}

// SAFETY: its buffers are host mappings of the size asked for, and it copies on the caller's thread.
unsafe impl Device for Host {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Host
    }

    fn allocate(&self, bytes: u64) -> Result<DeviceBuffer> {
        HostBuffer::new(bytes).map(|buffer| buffer.0)
    }

    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    unsafe fn copy(&self, direction: Direction, copies: &[StridedCopy]) -> Result<()> {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: our caller's promise is the one that each needs.
        if unsafe {
            direction == Direction::ToCache && super::x86::try_reshape(copies)
                || super::x86::try_stream(direction, copies)
        } {
            return Ok(());
        }
        for copy in copies {
            // SAFETY: our caller's promise is the one that it needs.
            unsafe { copy_through_caches(copy) };
        }
        Ok(())
    }

    unsafe fn zero(&self, copies: &[StridedCopy]) -> Result<()> {
        for copy in copies {
            copy.nest.for_each_run(0, copy.dst as u64, &mut |_, dst| {
                // SAFETY: the caller vouches for every destination.
                unsafe { ptr::write_bytes(dst as *mut u8, 0, copy.nest.run as usize) };
            });
        }
        Ok(())
    }
}
