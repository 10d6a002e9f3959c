//! Allocations on the GPU and pinned ones on the host.

use std::sync::Arc;

use cudarc::driver::sys;
use kvrelay_core::Result;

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

/// Pinned host memory. CUDA allocates it, where it could also register memory of ours: only then
/// does every GPU know the memory by its host address, which a batch copy needs.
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
