//! Streams, the copies on them, and events.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUmemorytype, CUstreamCaptureStatus};
use kvrelay_core::memory::Direction;
use kvrelay_core::{Result, ensure};

use super::library::{BatchCall, CopyAttributes};
use super::{Context, check};
use crate::lower::Transfer;

/// The most copies in one batch call. CUDA documents no limit, but a driver has been reported to
/// crash on tens of thousands.
const RUNS_PER_BATCH: usize = 1024;
/// A transfer with fewer rows than this joins a batch, and one with more gets its own 2D copy.
const ROWS_PER_CALL: u64 = 16;
const SOURCE_ACCESS_IN_STREAM_ORDER: u32 = 1;
const PREFER_OVERLAP_WITH_COMPUTE: u32 = 1;

/// Contiguous bytes: their addresses on the GPU and on the host, and their number.
type Run = (u64, u64, usize);

pub(crate) struct Stream {
    context: Arc<Context>,
    pub(crate) handle: usize,
}

impl Stream {
    /// A stream that does not wait for the default stream, on which an engine may compute.
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let (_entered, mut handle) = (context.enter()?, null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes to a local.
        unsafe { call!(cuStreamCreate(&mut handle, flags)) }?;
        Ok(Self { context: context.clone(), handle: handle as usize })
    }

    /// Queues the transfers, in any order.
    ///
    /// # Safety
    /// Their rows are valid, pinned on the host, and not in use until the stream has finished them.
    pub(crate) unsafe fn transfer(
        &self,
        direction: Direction,
        transfers: &[Transfer],
        batches: bool,
    ) -> Result<()> {
        let _entered = self.context.enter()?;
        let batch_call = self.context.batch_call.filter(|_| batches);
        let mut runs = Vec::new();
        for transfer in transfers {
            if transfer.height >= if batch_call.is_some() { ROWS_PER_CALL } else { 2 } {
                // SAFETY: our caller vouches for the rows.
                unsafe { self.copy_rows(direction, transfer) }?;
            } else {
                runs.extend(
                    transfer.rows().map(|(gpu, host)| (gpu, host, transfer.width as usize)),
                );
            }
        }
        // SAFETY: our caller vouches for the runs.
        runs.chunks(RUNS_PER_BATCH).try_for_each(|runs| unsafe {
            match batch_call.filter(|_| runs.len() > 1) {
                Some(batch_call) => self.copy_batch(batch_call, direction, runs),
                None => runs.iter().try_for_each(|run| self.copy_run(direction, *run)),
            }
        })
    }

    /// Makes the stream's later work wait for what `event` has recorded by now.
    ///
    /// # Safety
    /// `event` is a live event.
    pub(crate) unsafe fn follow(&self, event: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is ours, and our caller vouches for the event.
        unsafe { call!(cuStreamWaitEvent(self.raw(), event as sys::CUevent, 0)) }
    }

    /// Waits until the stream is idle. The wait fails only when the context is lost, and then the
    /// stream's work has stopped too.
    pub(crate) fn drain(&self) {
        let _entered = self.context.enter();
        // SAFETY: the stream is ours.
        if let Err(error) = unsafe { call!(cuStreamSynchronize(self.raw())) } {
            kvrelay_core::error_limited!(%error, "the GPU has failed");
        }
    }

    fn raw(&self) -> sys::CUstream {
        self.handle as sys::CUstream
    }

    /// # Safety
    /// As for [`transfer`](Self::transfer), with the context current. The next two methods
    /// require the same.
    unsafe fn copy_run(&self, direction: Direction, (gpu, host, bytes): Run) -> Result<()> {
        let (host, stream) = (host as *mut c_void, self.raw());
        // SAFETY: our caller vouches for both ends.
        unsafe {
            match direction {
                Direction::ToCache => call!(cuMemcpyHtoDAsync_v2(gpu, host, bytes, stream)),
                Direction::FromCache => call!(cuMemcpyDtoHAsync_v2(host, gpu, bytes, stream)),
            }
        }
    }

    unsafe fn copy_rows(&self, direction: Direction, rows: &Transfer) -> Result<()> {
        let gpu = (CUmemorytype::CU_MEMORYTYPE_DEVICE, 0, rows.gpu, rows.gpu_pitch as usize);
        let host = (CUmemorytype::CU_MEMORYTYPE_HOST, rows.host, 0, rows.host_pitch as usize);
        let (src, dst) = if direction == Direction::ToCache { (host, gpu) } else { (gpu, host) };
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: src.0,
            srcHost: src.1 as *const c_void,
            srcDevice: src.2,
            srcArray: null_mut(),
            srcPitch: src.3,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: dst.0,
            dstHost: dst.1 as *mut c_void,
            dstDevice: dst.2,
            dstArray: null_mut(),
            dstPitch: dst.3,
            WidthInBytes: rows.width as usize,
            Height: rows.height as usize,
        };
        // SAFETY: our caller vouches for the rows. The description is read before the call returns.
        unsafe { call!(cuMemcpy2DAsync_v2(&copy, self.raw())) }
    }

    unsafe fn copy_batch(&self, call: BatchCall, direction: Direction, runs: &[Run]) -> Result<()> {
        let (mut gpu, mut host, mut sizes): (Vec<_>, Vec<_>, Vec<_>) =
            runs.iter().copied().collect();
        let (gpu, host, sizes) = (gpu.as_mut_ptr(), host.as_mut_ptr(), sizes.as_mut_ptr());
        let (src, dst) = if direction == Direction::ToCache { (host, gpu) } else { (gpu, host) };
        let attributes = &mut CopyAttributes {
            source_access_order: SOURCE_ACCESS_IN_STREAM_ORDER,
            location_hints: [0; 4],
            flags: PREFER_OVERLAP_WITH_COMPUTE,
        };
        let (count, first, failed, stream) = (runs.len(), &mut 0, &mut 0, self.raw());
        // SAFETY: our caller vouches for the runs. The three lists have `count` entries, and the one
        // set of attributes applies from the first on. The stream is not the default one.
        let code = unsafe {
            match call {
                BatchCall::Cuda12(call) => {
                    call(dst, src, sizes, count, attributes, first, 1, failed, stream)
                }
                BatchCall::Cuda13(call) => {
                    call(dst, src, sizes, count, attributes, first, 1, stream)
                }
            }
        };
        if code == sys::CUresult::CUDA_ERROR_NOT_SUPPORTED as u32 {
            // SAFETY: our caller vouches for the runs.
            return runs.iter().try_for_each(|run| unsafe { self.copy_run(direction, *run) });
        }
        check("cuMemcpyBatchAsync", code)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is destroyed once. The driver lets its work finish.
        self.context.release(|| unsafe { call!(cuStreamDestroy_v2(self.raw())) });
    }
}

pub(crate) struct Event {
    context: Arc<Context>,
    pub(crate) handle: usize,
}

impl Event {
    /// An event whose waiter sleeps. With CUDA's default flags it would spin.
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let (_entered, mut handle) = (context.enter()?, null_mut());
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it writes to a local.
        unsafe { call!(cuEventCreate(&mut handle, flags)) }?;
        Ok(Self { context: context.clone(), handle: handle as usize })
    }

    pub(crate) fn record(&self, stream: &Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: both handles are ours.
        unsafe { call!(cuEventRecord(self.raw(), stream.raw())) }
    }

    /// # Safety
    /// `stream` is 0 or a live stream.
    pub(crate) unsafe fn record_on_foreign(&self, stream: usize) -> Result<()> {
        let (_entered, stream) = (self.context.enter()?, stream as sys::CUstream);
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: our caller vouches for the stream.
        unsafe { call!(cuStreamIsCapturing(stream, &mut status)) }?;
        // The event would become a node of the graph, and waiting for it would spoil the capture.
        ensure!(
            status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
            Misuse,
            "the stream is being captured into a graph, so it has no point to wait for"
        );
        // SAFETY: the event is ours, and our caller vouches for the stream.
        unsafe { call!(cuEventRecord(self.raw(), stream)) }
    }

    /// Sleeps until the work that the event last recorded has ended, if there is any.
    pub(crate) fn wait(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is ours.
        unsafe { call!(cuEventSynchronize(self.raw())) }
    }

    fn raw(&self) -> sys::CUevent {
        self.handle as sys::CUevent
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and is destroyed once, which is allowed while it is pending.
        self.context.release(|| unsafe { call!(cuEventDestroy_v2(self.raw())) });
    }
}
