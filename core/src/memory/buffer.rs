#![allow(unsafe_code)]

use std::any::Any;

use memmap2::{MmapOptions, MmapRaw};

use crate::{Result, error};

/// Memory of a [`Device`](super::Device) at a fixed address. The host may be unable to address it.
#[derive(Debug)]
pub struct DeviceBuffer {
    address: usize,
    size: u64,
    _owner: Box<dyn Any + Send + Sync>,
}

impl DeviceBuffer {
    /// The `size` bytes at `address`, which dropping `owner` frees.
    ///
    /// # Safety
    /// The bytes are valid, and belong to this buffer alone, for as long as `owner` lives.
    pub unsafe fn from_raw(address: usize, size: u64, owner: impl Any + Send + Sync) -> Self {
        Self { address, size, _owner: Box::new(owner) }
    }

    /// The address of the first byte, as the device knows it.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }
}

/// Host memory at a fixed address.
#[derive(Debug)]
pub struct HostBuffer(pub(super) DeviceBuffer);

impl HostBuffer {
    /// Maps `bytes` of zeros, which take real pages only as they are touched. Running out of
    /// memory is an error, not an abort.
    pub fn new(bytes: u64) -> Result<Self> {
        let map = MmapOptions::new().len(usize::try_from(bytes).unwrap_or(usize::MAX)).map_anon();
        let map = map.map_err(|cause| {
            error!(Unavailable, "cannot allocate {bytes} bytes of host memory: {cause}")
        })?;
        // Huge pages speed up long copies. Where the kernel has none, nothing is lost.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let map = MmapRaw::from(map);
        // SAFETY: the mapping is new, zeroed and of that size.
        Ok(unsafe { Self::from_raw(map.as_mut_ptr() as usize, bytes, map) })
    }

    /// The `size` bytes at `address`, which dropping `owner` frees.
    ///
    /// # Safety
    /// The bytes are initialised host memory, and belong to this buffer alone, for as long as
    /// `owner` lives.
    pub unsafe fn from_raw(address: usize, size: u64, owner: impl Any + Send + Sync) -> Self {
        // SAFETY: our caller promises more than it needs.
        Self(unsafe { DeviceBuffer::from_raw(address, size, owner) })
    }

    /// The address of the first byte, for a network library or a cache that is registered by
    /// address. Nothing may write through it while the bytes are borrowed.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_ptr()
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.0.size
    }

    /// The buffer's bytes.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the memory is ours alone, initialised, and borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.0.size as usize) }
    }
}

impl AsRef<[u8]> for HostBuffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the memory is ours alone and initialised, and writers borrow it exclusively.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.0.size as usize) }
    }
}

impl AsMut<[u8]> for HostBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self.bytes_mut()
    }
}
