//! A GPU's primary context.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute, CUpointer_attribute, CUstreamCaptureMode};
use kvrelay_core::{Result, ensure};

use super::library::{self, BatchCall};

/// Two of `CUdevice_attribute`. The second is from CUDA 12.2, so not every version of `cudarc` has it.
const CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: c_uint = 91;
const HOST_NUMA_ID: c_uint = 134;

thread_local! {
    /// The context in whose [`Context::while_entered`] this thread is, or 0.
    static ENTERED: Cell<usize> = const { Cell::new(0) };
}

pub(crate) struct Context {
    pub(crate) ordinal: u32,
    pub(crate) name: String,
    /// The CUDA driver's version, such as 12080 for 12.8.
    pub(crate) version: c_int,
    pub(crate) max_pitch: u64,
    /// The host's NUMA node that is closest to the GPU, if the driver tells.
    pub(crate) numa_node: Option<u32>,
    /// Whether the GPU knows registered host memory by its host address.
    pub(super) shares_host_addresses: bool,
    pub(super) batch_call: Option<BatchCall>,
    device: sys::CUdevice,
    handle: usize,
}

impl Context {
    pub(crate) fn open(ordinal: u32) -> Result<Arc<Self>> {
        let library = library::load()?;
        let (mut version, mut count) = (0, 0);
        // SAFETY: the library has these functions, and they write to locals.
        unsafe {
            call!(cuInit(0)).map_err(|error| error.context("CUDA has no usable GPU"))?;
            call!(cuDriverGetVersion(&mut version))?;
            call!(cuDeviceGetCount(&mut count))?;
        }
        ensure!(
            i64::from(ordinal) < count.into(),
            Config,
            "there is no GPU {ordinal}: this process sees {count}"
        );
        let (mut device, mut max_pitch, mut name, mut handle) = (0, 0, [0u8; 256], null_mut());
        // SAFETY: they write to locals, and the name's last byte stays 0.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            let pitch = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH;
            call!(cuDeviceGetAttribute(&mut max_pitch, pitch, device))?;
            call!(cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        Ok(Arc::new(Self {
            numa_node: library::attribute(HOST_NUMA_ID, device)
                .and_then(|node| node.try_into().ok()),
            shares_host_addresses: library::attribute(
                CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
                device,
            ) == Some(1),
            ordinal,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            version,
            max_pitch: max_pitch.try_into().unwrap_or(0),
            batch_call: BatchCall::find(library, version),
            device,
            handle: handle as usize,
        }))
    }

    pub(crate) fn has_batches(&self) -> bool {
        self.batch_call.is_some()
    }

    /// Makes this the calling thread's current context, until the guard is dropped.
    pub(crate) fn enter(self: &Arc<Self>) -> Result<Option<Entered>> {
        if ENTERED.get() == self.handle {
            return Ok(None);
        }
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle as sys::CUcontext)) }?;
        let mut entered = Entered { _context: self.clone(), mode: None, _thread: PhantomData };
        // In the default mode, our waits and allocations would fail while another thread captures
        // a graph, and would spoil its capture.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps a local with a setting of this thread.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        entered.mode = Some(mode);
        Ok(Some(entered))
    }

    /// Enters once for all of `work`, which saves four calls to the driver for each that it makes.
    /// `work` must run no code but this crate's, since other code could change the current context.
    pub(crate) fn while_entered<T>(
        self: &Arc<Self>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        struct Restore(usize);
        impl Drop for Restore {
            fn drop(&mut self) {
                ENTERED.set(self.0);
            }
        }
        let _entered = self.enter()?;
        let _restore = Restore(ENTERED.replace(self.handle));
        work()
    }

    /// Frees a handle. That fails only when the context is lost, and the handle with it.
    pub(super) fn release(self: &Arc<Self>, free: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.enter().and_then(|_entered| free()) {
            tracing::debug!(%error, "a CUDA handle was not freed");
        }
    }

    /// The ordinal of the GPU in whose memory `address` lies.
    pub(crate) fn gpu_of(self: &Arc<Self>, address: usize) -> Result<Option<u32>> {
        let _entered = self.enter()?;
        let (mut kind, mut ordinal): (c_uint, c_int) = (0, -1);
        let mut asked = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        ];
        let mut answers: [*mut c_void; 2] = [(&raw mut kind).cast(), (&raw mut ordinal).cast()];
        // SAFETY: each answer has its attribute's type. The address is only looked up, and one that
        // CUDA does not know is no error to this function.
        unsafe {
            call!(cuPointerGetAttributes(
                2,
                asked.as_mut_ptr(),
                answers.as_mut_ptr(),
                address as u64
            ))
        }?;
        let on_gpu = kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint;
        Ok(ordinal.try_into().ok().filter(|_| on_gpu))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it undoes our one retain, and every handle of ours is gone.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

/// Restores the thread's context and capture mode.
pub(crate) struct Entered {
    _context: Arc<Context>,
    mode: Option<CUstreamCaptureMode>,
    _thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: they undo `enter` on the same thread, and write to locals.
        unsafe {
            if let Some(mut mode) = self.mode {
                let _ = call!(cuThreadExchangeStreamCaptureMode(&mut mode));
            }
            let _ = call!(cuCtxPopCurrent_v2(&mut null_mut()));
        }
    }
}
