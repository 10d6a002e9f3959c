//! Pauses a read half-way, so that a test can kill, freeze or reset an engine at exactly that point.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use kvrelay::Result;
use kvrelay::memory::{DeviceBuffer, HostBuffer};
use kvrelay::plan::{Fabric, Run};
use kvrelay_handoff::{Channel, Read, RemoteRank, StoppedRead, Transport, unstable};
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Pauses one of a decoder's reads when half of its bytes have arrived. Clones control the same trap.
///
/// [`install`](Self::install) it while you build the decoder's stack, [`arm`](Self::arm) it before
/// the read, and [`release`](Self::release) it to let the second half arrive.
#[derive(Clone, Default)]
pub struct ReadTrap(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The read that springs the trap takes this.
    armed: Option<Armed>,
    /// Dropping it resumes that read.
    release: Option<oneshot::Sender<()>>,
}

struct Armed {
    endpoints: Vec<String>,
    on_paused: Box<dyn FnOnce(u64, u64) + Send>,
    released: oneshot::Receiver<()>,
}

impl ReadTrap {
    /// Runs `build`, and wraps the transport of every handoff connector that it creates on this thread.
    pub fn install<T>(&self, build: impl FnOnce() -> T) -> T {
        let trap = self.clone();
        let wrap = move |transport| {
            Box::new(TrappedTransport { transport, trap: trap.clone() }) as Box<dyn Transport>
        };
        unstable::with_transport_wrapper(wrap, build)
    }

    /// Pauses the next read from an engine at one of `endpoints`, or from any engine if there are
    /// none. `on_paused` is given the bytes that have arrived, and the bytes of the whole read.
    ///
    /// A read that was paused earlier goes on. A read that fails before half of its bytes have arrived
    /// leaves the trap armed.
    pub fn arm(&self, endpoints: Vec<String>, on_paused: impl FnOnce(u64, u64) + Send + 'static) {
        let (release, released) = oneshot::channel();
        let armed = Armed { endpoints, on_paused: Box::new(on_paused), released };
        *self.0.lock() = State { armed: Some(armed), release: Some(release) };
    }

    /// Disarms the trap, and lets a paused read go on.
    pub fn release(&self) {
        let mut state = self.0.lock();
        state.armed = None;
        state.release = None;
    }

    /// Undoes a read's taking of `armed`, unless the trap has been released or armed anew since.
    fn put_back(&self, mut armed: Armed) {
        let mut state = self.0.lock();
        if armed.released.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
            state.armed = Some(armed);
        }
    }
}

impl fmt::Debug for ReadTrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadTrap").finish_non_exhaustive()
    }
}

struct TrappedTransport {
    transport: Box<dyn Transport>,
    trap: ReadTrap,
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl Transport for TrappedTransport {
    fn fabric(&self) -> Fabric {
        self.transport.fabric()
    }

    fn fabric_to(&self, description: &[u8]) -> Fabric {
        self.transport.fabric_to(description)
    }

    fn description(&self) -> Vec<u8> {
        self.transport.description()
    }

    fn register_buffer(&self, buffer: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        self.transport.register_buffer(buffer)
    }

    fn register_device_buffer(&self, buffer: &DeviceBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        self.transport.register_device_buffer(buffer)
    }

    async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>> {
        let channel = self.transport.connect(peer).await?;
        let endpoint = unstable::engine_endpoint(peer);
        Ok(Box::new(TrappedChannel { channel, endpoint, trap: self.trap.clone() }))
    }
}

struct TrappedChannel {
    channel: Box<dyn Channel>,
    /// The endpoint of the engine that it reads from.
    endpoint: String,
    trap: ReadTrap,
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl Channel for TrappedChannel {
    async fn read(&self, read: Read) -> StoppedRead {
        let armed = self.trap.0.lock().armed.take_if(|armed| {
            armed.endpoints.is_empty() || armed.endpoints.contains(&self.endpoint)
        });
        let Some(armed) = armed else { return self.channel.read(read).await };

        let total = read.runs().iter().map(|run| run.len).sum::<u64>();
        // SAFETY: the halves divide the runs of `read`, which is ended only after both have stopped.
        let [first, second] = split(read.runs(), total / 2)
            .map(|runs| unsafe { unstable::partial_read(&read, runs) });
        let mut result = unstable::partial_result(self.channel.read(first).await);
        if result.is_ok() {
            (armed.on_paused)(total / 2, total);
            let _sender_dropped = armed.released.await;
            result = unstable::partial_result(self.channel.read(second).await);
        } else {
            self.trap.put_back(armed);
        }
        // SAFETY: the transport has stopped each half that it was given. Had it panicked, `read`
        // would have been dropped, which quarantines its memory.
        unsafe { read.stopped(result) }
    }
}

/// The first `bytes` of `runs`, and the rest.
fn split(runs: &[Run], mut bytes: u64) -> [Vec<Run>; 2] {
    let mut halves = [Vec::new(), Vec::new()];
    for run in runs {
        let (mut head, mut tail) = (*run, *run);
        head.len = run.len.min(bytes);
        tail.len -= head.len;
        tail.offset += head.len;
        tail.local += head.len;
        bytes -= head.len;
        for (half, part) in halves.iter_mut().zip([head, tail]) {
            if part.len > 0 {
                half.push(part);
            }
        }
    }
    halves
}
