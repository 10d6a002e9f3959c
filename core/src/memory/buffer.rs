#![allow(unsafe_code)]

use memmap2::{MmapOptions, MmapRaw};

use crate::{Result, error};

/// Zeroed host memory at a fixed address, which takes real pages only as they are touched.
#[derive(Debug)]
pub struct HostBuffer(MmapRaw);

impl HostBuffer {
    /// Maps `bytes`. Running out of memory is an error, not an abort.
    pub fn new(bytes: u64) -> Result<Self> {
        let map = MmapOptions::new().len(usize::try_from(bytes).unwrap_or(usize::MAX)).map_anon();
        let map = map.map_err(|cause| {
            error!(Unavailable, "cannot allocate {bytes} bytes of host memory: {cause}")
        })?;
        // Huge pages speed up long copies. Where the kernel has none, nothing is lost.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(map.into()))
    }

    /// Its first byte, for those who share it by other rules than Rust's borrows.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// Its size.
    pub fn size(&self) -> u64 {
        self.0.len() as u64
    }

    /// Its bytes.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours alone, initialised, and borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.0.len()) }
    }
}
