//! Allocations on the GPU and pinned ones on the host.

use std::sync::Arc;

use cudarc::driver::sys;
use kvrelay_core::{Result, ensure};

use super::Context;

pub(crate) struct Vram {
    context: Arc<Context>,
    pub(crate) address: usize,
}

impl Vram {
    pub(crate) fn new(context: &Arc<Context>, bytes: u64) -> Result<Self> {
        let (_entered, mut address) = (context.enter()?, 0);
        // SAFETY: it writes to a local. It refuses 0 bytes.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes.max(1) as usize)) }
            .map_err(|error| error.context(format_args!("cannot allocate {bytes} bytes")))?;
        Ok(Self { context: context.clone(), address: address as usize })
    }
}

impl Drop for Vram {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and is freed once.
        self.context.release(|| unsafe { call!(cuMemFree_v2(self.address as u64)) });
    }
}

/// Pinned host memory that CUDA has allocated. Every GPU knows such memory by its host address, which
/// a batch copy and the copy kernel need.
pub(crate) struct Pinned {
    context: Arc<Context>,
    pub(crate) address: usize,
    pub(crate) bytes: usize,
}

impl Pinned {
    pub(crate) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let (_entered, mut address) = (context.enter()?, std::ptr::null_mut());
        // SAFETY: it writes to a local.
        unsafe { call!(cuMemHostAlloc(&mut address, bytes, sys::CU_MEMHOSTALLOC_PORTABLE)) }
            .map_err(|error| error.context(format_args!("cannot pin {bytes} bytes")))?;
        Ok(Self { context: context.clone(), address: address as usize, bytes })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and is freed once.
        self.context.release(|| unsafe { call!(cuMemFreeHost(self.address as *mut _)) });
    }
}

/// Keeps host memory pinned that somebody else has mapped.
pub(crate) struct Registration {
    context: Arc<Context>,
    address: usize,
}

impl Registration {
    /// # Safety
    /// The memory stays mapped while this lives, and no copy is using it when this is dropped.
    pub(crate) unsafe fn new(context: &Arc<Context>, address: usize, bytes: usize) -> Result<Self> {
        ensure!(
            context.shares_host_addresses,
            Unavailable,
            "the GPU has other addresses for registered memory than the host"
        );
        let _entered = context.enter()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: our caller vouches for the memory, whose bytes stay as they are.
        unsafe { call!(cuMemHostRegister_v2(address as *mut _, bytes, flags)) }
            .map_err(|error| error.context(format_args!("cannot pin {bytes} bytes")))?;
        Ok(Self { context: context.clone(), address })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the registration is ours, and is undone once.
        self.context.release(|| unsafe { call!(cuMemHostUnregister(self.address as *mut _)) });
    }
}
