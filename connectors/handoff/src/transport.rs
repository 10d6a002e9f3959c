//! What a network implements: reading a list of runs from a peer's memory.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::{BoxFuture, Shared};
use kvrelay_core::job::InFlight;
use kvrelay_core::memory::{DeviceKind, HostBuffer, Pools};
use kvrelay_core::plan::{Fabric, Run};
use kvrelay_core::{Error, Result};

use crate::fallback::Fallback;
use crate::secret::Nonce;
use crate::tcp::TcpChannel;
use crate::wire::Client;

/// What a [`Transport`] is opened with.
#[derive(Debug)]
#[non_exhaustive]
pub struct TransportContext<'a> {
    /// The memory that peers read and that reads land in.
    pub pools: &'a Pools,
    /// No shared secret is set, so the transport must stay on loopback.
    pub loopback_only: bool,
}

/// One rank's end of a network. Peers can read the rank's pools for as long as it lives.
///
/// It knows nothing of models, sharding or leases. Its calls run on the connectors' tokio runtime.
#[async_trait]
pub trait Transport: Send + Sync {
    /// What a run costs on it, which decides when short runs are read as long ones.
    ///
    /// Reads over a [`Fabric::Stream`] always land in host memory. Others may land in the pools,
    /// so such a transport must refuse a [device](Pools::device) that it cannot reach.
    fn fabric(&self) -> Fabric;

    /// What a peer needs to read this rank's pools. It must not grow with them.
    fn description(&self) -> Vec<u8>;

    /// Lets reads land in `buffer`, until the returned value is dropped. The buffer outlives it.
    fn register_buffer(&self, buffer: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>>;

    /// Connects to one rank of a peer. The caller may drop this call, and not a read, so whatever
    /// may hang in making a connection belongs here.
    async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>>;
}

/// A connection to one rank of a peer. It is dropped only when no read is in flight.
#[async_trait]
pub trait Channel: Send + Sync {
    /// Performs `read`, and returns when nothing writes for it any more, whether it failed or not.
    /// Several may be in flight at once.
    async fn read(&self, read: Read) -> StoppedRead;
}

/// One rank of a peer.
pub struct RemoteRank {
    pub(crate) description: Vec<u8>,
    pub(crate) regions: Vec<u64>,
    pub(crate) client: Arc<Client>,
    pub(crate) fallback: Fallback,
}

impl RemoteRank {
    /// What its [`Transport::description`] returned. It may be malformed.
    pub fn description(&self) -> &[u8] {
        &self.description
    }

    /// The size of each of its regions. Every run lies within one.
    pub fn regions(&self) -> &[u64] {
        &self.regions
    }

    /// Has this rank's reads into `landing` take kvrelay's own TCP path, which every prefill rank
    /// serves. Call it in [`Transport::connect`], for memory that the transport cannot safely read
    /// into. The log gives `reason`, and the health has a remark.
    ///
    /// Reads that would have landed in a device's memory are staged on the host instead.
    pub fn fall_back_to_tcp(&self, landing: DeviceKind, reason: &str) {
        self.fallback.set(landing, reason);
    }

    /// The same for all of this rank's reads. [`Transport::connect`] returns the channel.
    pub fn use_only_tcp(&self, reason: &str) -> Box<dyn Channel> {
        self.fall_back_to_tcp(DeviceKind::Host, reason);
        self.fall_back_to_tcp(DeviceKind::Other, reason);
        self.tcp_channel()
    }

    /// Its reads must land in host memory.
    pub(crate) fn tcp_channel(&self) -> Box<dyn Channel> {
        Box::new(TcpChannel(self.client.clone()))
    }
}

impl fmt::Debug for RemoteRank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteRank").field("address", self.client.address()).finish_non_exhaustive()
    }
}

pub(crate) type StopSignal = Shared<BoxFuture<'static, ()>>;

/// A buffer that reads may land in.
pub(crate) struct Staging {
    // Declared first, so that it is deregistered before it is unmapped.
    _registration: Box<dyn Any + Send + Sync>,
    pub(crate) memory: HostBuffer,
}

impl Staging {
    pub(crate) fn register(memory: HostBuffer, transport: &dyn Transport) -> Result<Self> {
        Ok(Self { _registration: transport.register_buffer(&memory)?, memory })
    }
}

pub(crate) enum Target {
    Cache(InFlight),
    Buffer(Staging, Vec<Run>),
    /// Some runs of another read, which keeps their memory.
    Part(Vec<Run>),
}

/// Runs to read, with the right to write at their local addresses.
///
/// Only [`stopped`](Self::stopped) gives that right back. Dropping it quarantines the memory.
#[must_use = "dropping a read quarantines its memory"]
pub struct Read {
    pub(crate) lease: Nonce,
    peer: Arc<Client>,
    target: Option<Target>,
    stop: StopSignal,
}

impl Read {
    pub(crate) fn new(lease: Nonce, peer: Arc<Client>, target: Target, stop: StopSignal) -> Self {
        Self { lease, peer, target: Some(target), stop }
    }

    /// A read of some of its runs, which must have stopped before this one does.
    pub(crate) fn part(&self, runs: Vec<Run>) -> Self {
        Self::new(self.lease, self.peer.clone(), Target::Part(runs), self.stop.clone())
    }

    /// The runs. Each [`Run::local`] is an address in the pools or in a registered buffer.
    pub fn runs(&self) -> &[Run] {
        match &self.target {
            Some(Target::Cache(in_flight)) => in_flight.runs(),
            Some(Target::Buffer(_, runs) | Target::Part(runs)) => runs,
            None => &[],
        }
    }

    /// Resolves when its bytes are no longer wanted. A transport that can cancel should.
    pub fn until_stop_requested(&self) -> impl Future<Output = ()> + Send + use<> {
        self.stop.clone()
    }

    /// Ends the read. `result` says whether every run has landed.
    ///
    /// # Safety
    /// Nothing will write to the runs' addresses any more, on behalf of this read.
    pub unsafe fn stopped(mut self, result: Result<()>) -> StoppedRead {
        let buffer = match self.target.take() {
            Some(Target::Buffer(buffer, _)) => Some(buffer),
            Some(Target::Cache(in_flight)) => {
                // The job reports the first error that it is given, which is this one.
                let located = result.clone().map_err(|error| self.peer.locate(error));
                // SAFETY: our caller has made the same promise.
                unsafe { in_flight.stopped(located) };
                None
            }
            Some(Target::Part(_)) | None => None,
        };
        StoppedRead { result, buffer }
    }

    /// Fails a read that may still be writing. Its memory stays in quarantine until the peer's
    /// process has ended: its port refuses connections, or has taken none for `engine_ttl`.
    ///
    /// # Safety
    /// Nothing will write to the runs' addresses on behalf of this read once that process has ended.
    pub async unsafe fn stopped_with_peer(self, error: Error) -> StoppedRead {
        let (peer, is_part) = (self.peer.clone(), matches!(self.target, Some(Target::Part(_))));
        let address = peer.address();
        kvrelay_core::warn_limited!(peer = %address, %error, "a failed read keeps its memory until the peer ends");
        let result = Err(error.clone());
        let quarantine = async move {
            peer.until_gone().await;
            // SAFETY: the peer's process has ended, which our caller has promised to be enough.
            unsafe { self.stopped(Err(error)) }
        };
        if is_part {
            // The whole read gives up the memory as soon as its part returns.
            return quarantine.await;
        }
        // Returning now frees the read's turn, so that later loads from this peer can go on.
        tokio::spawn(quarantine);
        StoppedRead { result, buffer: None }
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        if let Some(Target::Buffer(buffer, _)) = self.target.take() {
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
    pub(crate) buffer: Option<Staging>,
}

impl fmt::Debug for StoppedRead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoppedRead").field("result", &self.result).finish_non_exhaustive()
    }
}
