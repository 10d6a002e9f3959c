//! Loads the driver before `cudarc` does, because `cudarc` panics if the driver or a symbol is
//! missing.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::OnceLock;

use cudarc::driver::sys::{CUdeviceptr, CUstream};
use kvrelay_core::{Result, error};
use libloading::Library;

/// The driver's file names, in the order in which `cudarc` tries them, so that both find the same file.
const FILE_NAMES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];

/// Every function that this crate reaches through `cudarc`.
const FUNCTIONS: &str = "cuInit cuDriverGetVersion cuDeviceGetCount cuDeviceGet \
    cuDeviceGetName cuDeviceGetAttribute cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 \
    cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuThreadExchangeStreamCaptureMode \
    cuPointerGetAttributes cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost cuStreamCreate \
    cuMemHostRegister_v2 cuMemHostUnregister \
    cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent cuStreamIsCapturing cuEventCreate \
    cuEventDestroy_v2 cuEventRecord cuEventSynchronize cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 \
    cuMemcpy2DAsync_v2 cuModuleLoadData cuModuleGetFunction cuModuleUnload cuLaunchKernel";

/// `CUmemcpyAttributes`. `cudarc` has it, and one of the two batch calls, only in some versions.
#[repr(C)]
pub(super) struct CopyAttributes {
    pub(super) source_access_order: c_uint,
    pub(super) location_hints: [c_int; 4],
    pub(super) flags: c_uint,
}

type Addresses = *mut CUdeviceptr;
type Sizes = *mut usize;
type Attributes = *mut CopyAttributes;

/// `cuMemcpyBatchAsync`. Its arguments are the destinations, the sources, the sizes, the number of
/// copies, the attributes, the first copy to which each attribute applies, the number of
/// attributes, the index of a failure, and the stream.
type Batch12 = unsafe extern "C" fn(
    Addresses,
    Addresses,
    Sizes,
    usize,
    Attributes,
    Sizes,
    usize,
    Sizes,
    CUstream,
) -> c_uint;
/// The newer form of that call, which has no index of a failure.
type Batch13 = unsafe extern "C" fn(
    Addresses,
    Addresses,
    Sizes,
    usize,
    Attributes,
    Sizes,
    usize,
    CUstream,
) -> c_uint;

#[derive(Clone, Copy)]
pub(super) enum BatchCall {
    Cuda12(Batch12),
    Cuda13(Batch13),
}

impl BatchCall {
    /// The newest batch call that a driver of `version` has.
    pub(super) fn find(library: &'static Library, version: c_int) -> Option<Self> {
        // SAFETY: the types are those of `cudaTypedefs.h`, and the library is never unloaded.
        unsafe {
            match version {
                13000.. => {
                    library.get(b"cuMemcpyBatchAsync_v2").ok().map(|call| Self::Cuda13(*call))
                }
                12080.. => library.get(b"cuMemcpyBatchAsync").ok().map(|call| Self::Cuda12(*call)),
                _ => None,
            }
        }
    }
}

pub(super) fn load() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    LIBRARY.get_or_init(open).as_ref().map_err(Clone::clone)
}

fn open() -> Result<Library> {
    // SAFETY: loading runs the library's initialisers, and the system has it under CUDA's name.
    let open = |name| unsafe { Library::new(name) };
    let library = open(FILE_NAMES[0]).or_else(|_| open(FILE_NAMES[1])).map_err(|cause| {
        error!(
            Unavailable,
            "cannot load CUDA's driver: {cause}. Install NVIDIA's driver, or give the container a GPU"
        )
    })?;
    for function in FUNCTIONS.split_whitespace() {
        // SAFETY: the symbol is only looked for, and never called under this type.
        unsafe { library.get::<*const ()>(function.as_bytes()) }
            .map_err(|cause| error!(Unavailable, "CUDA's driver is too old: {cause}"))?;
    }
    Ok(library)
}

/// An attribute of a GPU, or `None` if the driver does not know that attribute.
pub(super) fn attribute(attribute: c_uint, device: c_int) -> Option<c_int> {
    type Get = unsafe extern "C" fn(*mut c_int, c_uint, c_int) -> c_uint;
    let mut value = 0;
    // SAFETY: that is the function's type, and it writes to a local.
    let code = unsafe {
        load().ok()?.get::<Get>(b"cuDeviceGetAttribute").ok()?(&mut value, attribute, device)
    };
    (code == 0).then_some(value)
}

/// The name of an error code, such as `CUDA_ERROR_NO_DEVICE`.
pub(super) fn error_name(code: c_uint) -> Option<String> {
    type Name = unsafe extern "C" fn(c_uint, *mut *const c_char) -> c_uint;
    let mut name = std::ptr::null();
    // SAFETY: that is the function's type. It gives a static string, or null for an unknown code.
    unsafe {
        load().ok()?.get::<Name>(b"cuGetErrorName").ok()?(code, &mut name);
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}
