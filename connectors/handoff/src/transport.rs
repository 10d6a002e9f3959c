//! The traits that a network implements. Its one task is to read a list of runs, which are
//! contiguous byte ranges, from a peer's memory.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::{BoxFuture, Shared};
use kvrelay_core::job::InFlight;
use kvrelay_core::memory::{DeviceBuffer, DeviceKind, HostBuffer, Pools};
use kvrelay_core::plan::{Fabric, Run};
use kvrelay_core::{Error, Result, error};

use crate::decode::DeviceStagingBuffer;
use crate::fallback::Fallback;
use crate::secret::Nonce;
use crate::tcp::TcpChannel;
use crate::wire::{Address, Client};

/// What a [`Transport`] is opened with.
#[derive(Debug)]
#[non_exhaustive]
pub struct TransportContext<'a> {
    /// The rank's KV cache. Peers read from it, and this rank's reads write into it.
    pub pools: &'a Pools,
    /// True if no shared secret is set. The transport must then use only the loopback interface.
    pub loopback_only: bool,
}

/// One rank's end of a network. Peers can read the rank's pools for as long as this value lives.
///
/// A transport only moves bytes, and knows nothing of models, sharding or leases. Its methods are
/// called within the connectors' tokio runtime.
#[async_trait]
pub trait Transport: Send + Sync {
    /// The kind of network, which tells the planner how much each run costs. Where short runs are
    /// costly, long ones are read into a staging buffer and rearranged from there.
    ///
    /// Reads over a [`Fabric::Stream`] always write to host memory. Reads over other fabrics may
    /// write straight into the pools, so such a transport must refuse to open on a
    /// [device](Pools::device) that it cannot write to.
    fn fabric(&self) -> Fabric;

    /// The kind of link to the peer with this [`description`](Self::description), which may be malformed.
    /// The planner prices that peer's runs by the answer, and the log and a metric name it.
    fn fabric_to(&self, _description: &[u8]) -> Fabric {
        self.fabric()
    }

    /// The bytes that a peer needs in order to read this rank's pools, such as addresses and access
    /// keys. The peer gets them from [`RemoteRank::description`]. Their size must not grow with the
    /// size of the pools.
    fn description(&self) -> Vec<u8>;

    /// Allows reads to write into `buffer` until the returned value is dropped. The buffer outlives
    /// that value. This call may block.
    fn register_buffer(&self, buffer: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>>;

    /// The same for a buffer on the pools' device, from which that device reshapes the bytes. After an
    /// error, which is the default, reads are staged in host memory.
    fn register_device_buffer(&self, _buffer: &DeviceBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        Err(error!(Incompatible, "the transport cannot read into a buffer on the device"))
    }

    /// Connects to one rank of a peer.
    ///
    /// A cancelled load drops this future, whereas a [`Channel::read`] always runs to its end and
    /// keeps blocks pinned meanwhile. So do here every step of connecting that might hang.
    async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>>;
}

/// A connection to one rank of a peer. It is dropped only when no read is in flight.
#[async_trait]
pub trait Channel: Send + Sync {
    /// Performs `read`. Whether it succeeds or fails, return only when nothing can write to its
    /// addresses any more. Several reads may be in flight at once.
    async fn read(&self, read: Read) -> StoppedRead;
}

/// The rank of a prefiller that a [`Transport`] is asked to connect to.
pub struct RemoteRank {
    /// The address of the scheduler of the engine that this rank belongs to.
    pub(crate) engine: Address,
    pub(crate) description: Vec<u8>,
    pub(crate) regions: Vec<u64>,
    pub(crate) client: Arc<Client>,
    pub(crate) fallback: Fallback,
}

impl RemoteRank {
    /// What [`Transport::description`] returned on that rank. It came over the network, so it may
    /// be malformed.
    pub fn description(&self) -> &[u8] {
        &self.description
    }

    /// The size in bytes of each of its memory regions. Every run lies within one region.
    pub fn regions(&self) -> &[u64] {
        &self.regions
    }

    /// Routes this rank's reads into `destination` memory over kvrelay's own TCP path, which every
    /// prefill rank serves. Call it in [`Transport::connect`] for a kind of memory that the
    /// transport cannot safely read into. `reason` is logged, and the connector's health gets a
    /// remark.
    ///
    /// A read into a device's memory then goes through a host buffer.
    pub fn fall_back_to_tcp(&self, destination: DeviceKind, reason: &str) {
        self.fallback.set(destination, reason);
    }

    /// Like [`fall_back_to_tcp`](Self::fall_back_to_tcp), for all reads from this rank. Return the
    /// channel from [`Transport::connect`].
    pub fn use_only_tcp(&self, reason: &str) -> Box<dyn Channel> {
        self.fall_back_to_tcp(DeviceKind::Host, reason);
        self.fall_back_to_tcp(DeviceKind::Other, reason);
        self.tcp_channel()
    }

    /// A channel over kvrelay's own TCP path. It can only read into host memory.
    pub(crate) fn tcp_channel(&self) -> Box<dyn Channel> {
        Box::new(TcpChannel(self.client.clone()))
    }
}

impl fmt::Debug for RemoteRank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteRank")
            .field("engine", &self.engine)
            .field("address", self.client.address())
            .finish_non_exhaustive()
    }
}

/// Resolves when a load is cancelled.
pub(crate) type StopSignal = Shared<BoxFuture<'static, ()>>;

/// A buffer that is registered with the transport, so that reads may write into it.
pub(crate) struct Registered<B> {
    // Declared first, so that it is deregistered before it is freed.
    _registration: Box<dyn Any + Send + Sync>,
    memory: B,
}

impl Registered<HostBuffer> {
    pub(crate) fn on_host(memory: HostBuffer, transport: &dyn Transport) -> Result<Self> {
        Ok(Self { _registration: transport.register_buffer(&memory)?, memory })
    }
}

impl Registered<DeviceBuffer> {
    pub(crate) fn on_device(memory: DeviceBuffer, transport: &dyn Transport) -> Result<Self> {
        Ok(Self { _registration: transport.register_device_buffer(&memory)?, memory })
    }
}

impl<B> Deref for Registered<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.memory
    }
}

/// The buffer of a staged read.
pub(crate) enum StagingBuffer {
    Host(Registered<HostBuffer>),
    Device(DeviceStagingBuffer),
}

impl StagingBuffer {
    pub(crate) fn address(&self) -> u64 {
        match self {
            Self::Host(buffer) => buffer.as_ptr() as u64,
            Self::Device(buffer) => buffer.as_ptr() as u64,
        }
    }
}

/// The memory that a read writes into.
pub(crate) enum Destination {
    Cache(InFlight),
    Buffer(StagingBuffer, Vec<Run>),
    /// Some of the runs of another read, which owns their memory. Only test tools make these.
    #[cfg_attr(not(feature = "unstable"), expect(dead_code))]
    Part(Vec<Run>),
}

/// A list of runs to read from a peer, and the right to write them to their local addresses.
///
/// End it with [`stopped`](Self::stopped). Dropping it instead quarantines its memory: a device
/// might still be writing there, so the memory is not reused.
#[must_use = "dropping a read quarantines its memory"]
pub struct Read {
    pub(crate) lease: Nonce,
    pub(crate) peer: Arc<Client>,
    destination: Option<Destination>,
    pub(crate) stop: StopSignal,
}

impl Read {
    pub(crate) fn new(
        lease: Nonce,
        peer: Arc<Client>,
        destination: Destination,
        stop: StopSignal,
    ) -> Self {
        Self { lease, peer, destination: Some(destination), stop }
    }

    /// The runs to read. Each [`Run::local`] is an address in the pools or in a registered buffer.
    pub fn runs(&self) -> &[Run] {
        match &self.destination {
            Some(Destination::Cache(in_flight)) => in_flight.runs(),
            Some(Destination::Buffer(_, runs) | Destination::Part(runs)) => runs,
            None => &[],
        }
    }

    /// Resolves when the load has been cancelled. A transport that can cancel a read should then do
    /// so.
    pub fn until_stop_requested(&self) -> impl Future<Output = ()> + Send + use<> {
        self.stop.clone()
    }

    /// Ends the read. `result` says whether every run was written.
    ///
    /// # Safety
    /// Nothing will write to the runs' addresses any more on behalf of this read.
    pub unsafe fn stopped(mut self, result: Result<()>) -> StoppedRead {
        let buffer = match self.destination.take() {
            Some(Destination::Buffer(buffer, _)) => Some(buffer),
            Some(Destination::Cache(in_flight)) => {
                // The job reports the first error that it is given, so this one must already name
                // the peer.
                let with_peer = result.clone().map_err(|error| self.peer.add_peer_to(error));
                // SAFETY: our caller has made the same promise.
                unsafe { in_flight.stopped(with_peer) };
                None
            }
            Some(Destination::Part(_)) | None => None,
        };
        StoppedRead { result, buffer }
    }

    /// Fails a read that may write at any later time. Its memory stays in quarantine for ever, and later
    /// reads from the peer go on.
    pub async fn may_never_stop(self, error: Error) -> StoppedRead {
        if matches!(self.destination, Some(Destination::Part(_))) {
            // The read that this is a part of releases the memory as soon as the part returns.
            return std::future::pending().await;
        }
        StoppedRead { result: Err(error), buffer: None }
    }

    /// Fails a read that may still be writing. Its memory stays in quarantine until the peer's
    /// process has ended. The process counts as ended when its port refuses connections, or when
    /// no connection to it has succeeded for `engine_ttl`.
    ///
    /// # Safety
    /// Nothing will write to the runs' addresses on behalf of this read once that process has ended.
    pub async unsafe fn stopped_with_peer(self, error: Error) -> StoppedRead {
        let (peer, is_part) =
            (self.peer.clone(), matches!(self.destination, Some(Destination::Part(_))));
        let address = peer.address();
        kvrelay_core::warn_limited!(peer = %address, %error, "a failed read keeps its memory until the peer ends");
        let result = Err(error.clone());
        let quarantine = async move {
            peer.until_gone().await;
            // SAFETY: the peer's process has ended, which our caller has promised to be enough.
            unsafe { self.stopped(Err(error)) }
        };
        if is_part {
            // The read that this is a part of releases the memory as soon as the part returns, so
            // wait here.
            return quarantine.await;
        }
        // Return at once, so that this read no longer counts against the limit of reads in flight
        // and later loads from the peer can go on.
        tokio::spawn(quarantine);
        StoppedRead { result, buffer: None }
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        if let Some(Destination::Buffer(buffer, _)) = self.destination.take() {
            std::mem::forget(buffer);
        }
    }
}

impl fmt::Debug for Read {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Read").field("runs", &self.runs().len()).finish_non_exhaustive()
    }
}

/// Proof that a [`Read`] has stopped.
#[must_use]
pub struct StoppedRead {
    pub(crate) result: Result<()>,
    pub(crate) buffer: Option<StagingBuffer>,
}

impl fmt::Debug for StoppedRead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoppedRead").field("result", &self.result).finish_non_exhaustive()
    }
}
