//! One rank's pool, which the engine shares with its connectors by kvrelay's rules.

#![allow(unsafe_code)]

use std::sync::Arc;

use kvrelay::Result;
use kvrelay::geometry::RankLayout;
use kvrelay::memory::{Device, HostBuffer, RankMemory};

pub(super) struct PoolMemory(Arc<HostBuffer>);

impl PoolMemory {
    /// Allocates the one region of `layout`, and registers it.
    pub(super) fn allocate(
        layout: RankLayout,
        device: impl Device + 'static,
    ) -> Result<(Self, RankMemory)> {
        let buffer = Arc::new(HostBuffer::new(layout.regions().iter().sum())?);
        // SAFETY: the buffer has the region's size and lives with the registration. The engine
        // counts pins as references, touches a loading request's blocks only after its verdict,
        // never writes behind what it has declared final, and ends a step after its writes.
        let registered =
            unsafe { RankMemory::new(layout, device, &[buffer.as_ptr()], buffer.clone()) }?;
        Ok((Self(buffer), registered))
    }

    /// The `len` bytes at `offset`. They must be the engine's to touch: no load may be writing them.
    pub(super) fn bytes(&self, offset: u64, len: usize) -> &[u8] {
        // SAFETY: the range is inside the buffer, and no writer has it.
        unsafe { std::slice::from_raw_parts(self.at(offset, len), len) }
    }

    /// The same for bytes that no job reads either.
    pub(super) fn bytes_mut(&mut self, offset: u64, len: usize) -> &mut [u8] {
        // SAFETY: the range is inside the buffer, and nobody else has it.
        unsafe { std::slice::from_raw_parts_mut(self.at(offset, len), len) }
    }

    fn at(&self, offset: u64, len: usize) -> *mut u8 {
        assert!(
            offset + len as u64 <= self.0.size(),
            "the reference engine's indexing has left its pool"
        );
        self.0.as_ptr().wrapping_add(offset as usize)
    }
}
