//! The handoff over plain TCP. The decoder sends a list of runs, and the prefill rank streams back
//! their bytes if the lease covers them.

#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use kvrelay_core::memory::HostBuffer;
use kvrelay_core::plan::Fabric;
use kvrelay_core::registry::{FromConfig, Registration, Role};
use kvrelay_core::{Result, ensure, error};
use serde::Deserialize;

use crate::wire::{Client, RankRequest};
use crate::{
    Channel, HandoffConfig, HandoffConnector, Read, RemoteRank, StoppedRead, Transport,
    TransportContext,
};

pub(crate) const NAME: &str = "TcpConnector";
pub(crate) const RUNS_PER_REQUEST: usize = 32_768;

kvrelay_core::register!(TcpConnector::REGISTRATION);

/// The `kv_connector_extra_config` of a [`TcpConnector`]: the keys of a [`HandoffConfig`].
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct TcpConfig(HandoffConfig);

/// Prefill-to-decode handoff over TCP, which needs no native library. This type is the config name
/// and builds a [`HandoffConnector`].
#[derive(Debug)]
#[non_exhaustive]
pub struct TcpConnector;

impl TcpConnector {
    /// Pass this to [`Registry::register`](kvrelay_core::registry::Registry::register).
    pub const REGISTRATION: Registration = Registration::building::<Self, HandoffConnector>(NAME);

    /// Opens the TCP transport on one rank. Use it to wrap the transport in one of your own, for
    /// [`HandoffConnector::new`].
    pub fn transport(_: &TransportContext<'_>) -> Result<Box<dyn Transport>> {
        Ok(Box::new(TcpTransport))
    }
}

impl FromConfig<HandoffConnector> for TcpConnector {
    type Config = TcpConfig;

    #[cfg(feature = "schemars")]
    fn schema() -> Option<kvrelay_core::config::Json> {
        Some(kvrelay_core::config::Json::schema_of::<HandoffConfig>())
    }

    fn from_config(config: TcpConfig, role: Role) -> Result<HandoffConnector> {
        HandoffConnector::new(NAME, config.0, role, Self::transport)
    }
}

struct TcpTransport;

#[async_trait]
impl Transport for TcpTransport {
    fn fabric(&self) -> Fabric {
        Fabric::Stream
    }

    fn description(&self) -> Vec<u8> {
        Vec::new()
    }

    fn register_buffer(&self, _: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        Ok(Box::new(()))
    }

    async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>> {
        Ok(peer.tcp_channel())
    }
}

pub(crate) struct TcpChannel(pub(crate) Arc<Client>);

impl TcpChannel {
    async fn receive(&self, read: &Read) -> Result<()> {
        let mut received = 0;
        for runs in read.runs().chunks(RUNS_PER_REQUEST) {
            let request = RankRequest::Read {
                lease: read.lease,
                runs: runs.iter().map(|run| (run.region, run.offset, run.len)).collect(),
            };
            let ((), mut exchange) = self.0.begin(&request).await?;
            for run in runs {
                // SAFETY: `read` gives the sole right to write this host memory, and outlives the slice.
                let target = unsafe {
                    std::slice::from_raw_parts_mut(run.local as *mut u8, run.len as usize)
                };
                let filled = exchange.fill(target).await?;
                received += filled;
                ensure!(
                    filled == target.len(),
                    Unavailable,
                    "the peer closed the connection after {received} of {} bytes",
                    read.runs().iter().map(|run| run.len).sum::<u64>()
                );
            }
            exchange.give_back();
        }
        Ok(())
    }
}

#[async_trait]
impl Channel for TcpChannel {
    async fn read(&self, read: Read) -> StoppedRead {
        let result = tokio::select! {
            result = self.receive(&read) => result,
            () = read.until_stop_requested() => Err(error!(Stopped, "the read was cancelled")),
        };
        // SAFETY: only `receive` wrote, and it has ended or been dropped.
        unsafe { read.stopped(result) }
    }
}
