//! Host buffers for staged reads. When the two engines' layouts would make a direct read a list of
//! tiny runs, the transport reads long runs into such a buffer, and a local copy rearranges them
//! into the cache.

use std::sync::Arc;

use kvrelay_core::Result;
use kvrelay_core::memory::{HostBuffer, Pools};
use parking_lot::Mutex;

use crate::blocking::run_blocking;
use crate::transport::{Registered, Transport};

/// The most bytes that one staged read fetches, unless a single page is larger.
pub(super) const STAGE_BYTES: u64 = 4 << 20;
const SMALLEST_BUFFER_BYTES: u64 = 256 << 10;
const MAX_IDLE: usize = 16;

/// Lends out staging buffers. Pinning and registering memory is slow, so buffers are reused.
///
/// Buffers are made and freed off the I/O threads, because both can wait for a copy: NIXL, for
/// example, registers memory under the lock that it also holds while it copies over shared memory.
pub(super) struct StagingPool {
    idle: Mutex<Vec<Registered<HostBuffer>>>,
    pools: Pools,
    transport: Arc<dyn Transport>,
}

impl StagingPool {
    pub(super) fn new(pools: Pools, transport: Arc<dyn Transport>) -> Self {
        Self { idle: Mutex::default(), pools, transport }
    }

    pub(super) async fn take(&self, bytes: u64) -> Result<Registered<HostBuffer>> {
        let idle = self.idle.lock().pop();
        let too_small = match idle {
            Some(buffer) if buffer.size() >= bytes => return Ok(buffer),
            other => other,
        };
        let rounded = if bytes < STAGE_BYTES { bytes.next_power_of_two() } else { bytes };
        let (pools, transport) = (self.pools.clone(), self.transport.clone());
        run_blocking(move || {
            drop(too_small);
            let memory = pools.staging_buffer(rounded.max(SMALLEST_BUFFER_BYTES))?;
            Registered::on_host(memory, &*transport)
        })
        .await
    }

    pub(super) async fn give_back(&self, buffer: Registered<HostBuffer>) {
        if self.idle.lock().len() < MAX_IDLE {
            self.idle.lock().push(buffer);
        } else {
            run_blocking(move || drop(buffer)).await;
        }
    }
}
