//! Host buffers for staged reads. When the two engines' layouts would make a direct read a list of
//! tiny runs, the transport reads long runs into such a buffer, and a local copy rearranges them
//! into the cache.

use kvrelay_core::Result;
use kvrelay_core::memory::Pools;
use parking_lot::Mutex;

use crate::transport::{StagingBuffer, Transport};

/// The most bytes that one staged read fetches, unless a single page is larger.
pub(super) const STAGE_BYTES: u64 = 4 << 20;
const SMALLEST_BUFFER_BYTES: u64 = 256 << 10;
const MAX_IDLE: usize = 16;

/// The idle buffers. Registering memory with a transport is slow, so buffers are reused.
#[derive(Default)]
pub(super) struct StagingPool(Mutex<Vec<StagingBuffer>>);

impl StagingPool {
    pub(super) fn take(
        &self,
        bytes: u64,
        pools: &Pools,
        transport: &dyn Transport,
    ) -> Result<StagingBuffer> {
        // An idle buffer that is too small is dropped, and a larger one replaces it.
        if let Some(idle) = self.0.lock().pop().filter(|idle| idle.memory.size() >= bytes) {
            return Ok(idle);
        }
        let rounded = if bytes < STAGE_BYTES { bytes.next_power_of_two() } else { bytes };
        let memory = pools.staging_buffer(rounded.max(SMALLEST_BUFFER_BYTES))?;
        StagingBuffer::register(memory, transport)
    }

    pub(super) fn give_back(&self, buffer: StagingBuffer) {
        let mut idle = self.0.lock();
        if idle.len() < MAX_IDLE {
            idle.push(buffer);
        }
    }
}
