//! Buffers on the cache's own device for staged reads. A GPU then reshapes the bytes itself, and none
//! of them passes through the host, which CUDA IPC could not even reach.

#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvrelay_core::job::{LoadJob, PendingCopy};
use kvrelay_core::memory::{DeviceBuffer, Pools};
use kvrelay_core::plan::Route;
use kvrelay_core::{ErrorKind, Result, time, warn_limited};
use parking_lot::Mutex;

use super::staging::STAGE_BYTES;
use crate::blocking::run_blocking;
use crate::transport::{Registered, Transport};

/// The engine has planned for all the rest of the device's memory. This is enough for four reads from
/// each of eight prefill ranks.
const MAX_BYTES: u64 = 128 << 20;
/// After a failed allocation, the engine may free some memory again.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// Lends out the buffers. They are allocated as they are needed and then kept, because freeing a GPU's
/// memory waits for all its work.
pub(super) struct DeviceStagingPool {
    state: Arc<Mutex<State>>,
    pools: Pools,
    transport: Arc<dyn Transport>,
}

struct State {
    idle: Vec<Arc<Registered<DeviceBuffer>>>,
    /// How many more bytes may be allocated.
    room: u64,
    failed_at: Option<Instant>,
}

/// A buffer of a [`DeviceStagingPool`], which gets it back when this is dropped.
pub(crate) struct DeviceStagingBuffer {
    buffer: Arc<Registered<DeviceBuffer>>,
    state: Arc<Mutex<State>>,
}

impl DeviceStagingPool {
    pub(super) fn new(pools: Pools, transport: Arc<dyn Transport>) -> Self {
        let room = if pools.can_stage_on_device() { MAX_BYTES } else { 0 };
        Self {
            state: Arc::new(Mutex::new(State { idle: Vec::new(), room, failed_at: None })),
            pools,
            transport,
        }
    }

    /// `None` if the read must be staged on the host. It never waits for a buffer, since a frozen
    /// prefiller may keep its buffers for long.
    pub(super) async fn take(&self, bytes: u64) -> Option<DeviceStagingBuffer> {
        let (size, now) = (bytes.max(STAGE_BYTES), time::now());
        {
            let mut state = self.state.lock();
            let fitting = state.idle.iter().enumerate().filter(|(_, it)| it.size() >= bytes);
            if let Some((place, _)) = fitting.min_by_key(|(_, it)| it.size()) {
                let buffer = state.idle.swap_remove(place);
                return Some(DeviceStagingBuffer { buffer, state: self.state.clone() });
            }
            if state.failed_at.is_some_and(|then| now < then + RETRY_PAUSE) {
                return None;
            }
            state.room = state.room.checked_sub(size)?;
        }
        let (state, pools, transport) =
            (self.state.clone(), self.pools.clone(), self.transport.clone());
        run_blocking(move || {
            match pools.device_buffer(size).and_then(|it| Registered::on_device(it, &*transport)) {
                Ok(buffer) => Some(DeviceStagingBuffer { buffer: Arc::new(buffer), state }),
                // The transport cannot read into the device.
                Err(error) if error.kind() == ErrorKind::Incompatible => {
                    state.lock().room = 0;
                    None
                }
                Err(error) => {
                    warn_limited!(%error, "the device has no more staging buffers, so some reads will be slower");
                    let mut state = state.lock();
                    (state.room, state.failed_at) = (state.room + size, Some(now));
                    None
                }
            }
        })
        .await
    }
}

impl DeviceStagingBuffer {
    /// Starts to reshape `tokens` into the cache. The read that has filled this buffer has stopped.
    pub(super) fn submit_write(
        self,
        job: &LoadJob,
        route: &Route,
        tokens: Range<u32>,
    ) -> Result<PendingCopy<Self>> {
        // SAFETY: a rank's loads have the pools that allocated this buffer. A read owns its buffer until it
        // has stopped, so none is writing to this one.
        unsafe { job.submit_write_staged_on_device(route, tokens, self) }
    }
}

impl Deref for DeviceStagingBuffer {
    type Target = DeviceBuffer;

    fn deref(&self) -> &DeviceBuffer {
        &self.buffer
    }
}

impl Drop for DeviceStagingBuffer {
    fn drop(&mut self) {
        self.state.lock().idle.push(self.buffer.clone());
    }
}
