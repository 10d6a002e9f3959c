//! The [`Transport`] over NIXL. It chooses for each prefill rank whether reads go through NIXL or
//! fall back to TCP.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use kvrelay_core::memory::{DeviceBuffer, DeviceKind, HostBuffer};
use kvrelay_core::plan::Fabric;
use kvrelay_core::{Result, ensure, error, warn_limited};
use kvrelay_handoff::{Channel, RemoteRank, Transport, TransportContext};

use crate::NixlConfig;
use crate::channel::NixlChannel;
use crate::connectivity::ReadPath;
use crate::failed_reads::WriteMechanism;
use crate::local_agent::{AgentDescription, LocalAgent, MemoryLocation, register};
use crate::remote_agent::{ReadFailure, RemoteAgent};
use nixl_sys::RegistrationHandle;

const NO_SHARED_MEMORY: &str = "UCX has neither RDMA nor shared memory to the prefiller";
const PEER_WITHOUT_RDMA: &str =
    "the prefiller has no RDMA device, and UCX may emulate on this decoder";
const GPU_AND_HOST: &str = "without RDMA, UCX reads between a GPU and the host only over TCP";

pub(crate) struct NixlTransport {
    pub(crate) local: Arc<LocalAgent>,
    description: Vec<u8>,
    ucx_tcp_emulation: bool,
}

impl NixlTransport {
    pub(crate) fn open(config: &NixlConfig, context: &TransportContext<'_>) -> Result<Self> {
        let (local, description) = LocalAgent::open(config, context)?;
        let description = rmp_serde::to_vec_named(&description).map_err(|cause| {
            error!(Protocol, "the agent's description cannot be encoded").with_source(cause)
        })?;
        let ucx_tcp_emulation = config.ucx_tcp_emulation;
        Ok(Self { local: Arc::new(local), description, ucx_tcp_emulation })
    }

    /// Connects through NIXL, and tests the connection with a one-byte read into `destination`.
    async fn open_channel(
        &self,
        peer: AgentDescription,
        destination: MemoryLocation,
    ) -> Result<Box<dyn Channel>, ReadFailure> {
        let local = self.local.clone();
        // `caller` is dropped with this future. A blocking thread that is still waiting to connect
        // then gives up.
        let caller = Arc::new(());
        let waiting = Arc::downgrade(&caller);
        let connect = move || {
            let remote = RemoteAgent::new(local, peer)?;
            remote.connect(destination, || waiting.strong_count() > 0)?;
            Ok(Box::new(NixlChannel(Arc::new(remote))) as Box<dyn Channel>)
        };
        tokio::task::spawn_blocking(connect).await.map_err(|cause| {
            error!(Protocol, "the peer's NIXL metadata is malformed").with_source(cause)
        })?
    }

    /// Connects to a peer without RDMA. UCX can then read directly only from host to host and from
    /// GPU to GPU, if at all, so every other read falls back to TCP.
    async fn try_shared_memory(
        &self,
        peer: &RemoteRank,
        described: AgentDescription,
    ) -> Result<Box<dyn Channel>> {
        let LocalAgent { location, pools, write_mechanism, .. } = &*self.local;
        let (destination, over_tcp) = match (described.location, *location) {
            (MemoryLocation::Host, MemoryLocation::Host) => (MemoryLocation::Host, None),
            (MemoryLocation::Host, MemoryLocation::Gpu(_)) => {
                (MemoryLocation::Host, Some(pools.device()))
            }
            (MemoryLocation::Gpu(_), MemoryLocation::Gpu(_)) => (*location, Some(DeviceKind::Host)),
            (MemoryLocation::Gpu(_), MemoryLocation::Host) => {
                return Ok(peer.use_only_tcp(&explain(GPU_AND_HOST)));
            }
        };
        match self.open_channel(described, destination).await {
            Ok(channel) => {
                if let Some(over_tcp) = over_tcp {
                    peer.fall_back_to_tcp(over_tcp, &explain(GPU_AND_HOST));
                }
                Ok(channel)
            }
            // NIXL gives the same error when UCX refuses to emulate as when the peer has died. If
            // the peer has died, the read over TCP fails too, and the next load connects again.
            Err(ReadFailure { posted: Some(_), .. })
                if *write_mechanism == WriteMechanism::ThisProcess =>
            {
                Ok(peer.use_only_tcp(&explain(NO_SHARED_MEMORY)))
            }
            Err(ReadFailure { error, .. }) => Err(error),
        }
    }
}

/// A staging buffer in the GPU's memory. A registration keeps NIXL's agent open, so it must end before
/// `LocalAgent` does.
struct GpuBuffer {
    _registration: RegistrationHandle,
    address: usize,
    local: Arc<LocalAgent>,
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        self.local.gpu_buffers.lock().retain(|(address, _)| *address != self.address);
    }
}

fn explain(reason: &str) -> String {
    format!(
        "{reason}. UCX's emulation of reads over TCP lets a dying decoder abort its prefiller; set \
         ucx_tcp_emulation to use it all the same"
    )
}

#[async_trait]
impl Transport for NixlTransport {
    fn fabric(&self) -> Fabric {
        Fabric::Descriptors
    }

    fn fabric_to(&self, description: &[u8]) -> Fabric {
        let Ok(peer) = rmp_serde::from_slice::<AgentDescription>(description) else {
            return self.fabric();
        };
        let LocalAgent { connectivity, location, may_emulate_over_tcp, .. } = &*self.local;
        let on_gpu = [*location, peer.location].map(|location| location != MemoryLocation::Host);
        let may_be_tcp = self.ucx_tcp_emulation && *may_emulate_over_tcp;
        connectivity.fabric_to(peer.connectivity.as_ref(), on_gpu, may_be_tcp)
    }

    fn description(&self) -> Vec<u8> {
        self.description.clone()
    }

    fn register_buffer(&self, buffer: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        let _device = self.local.pools.enter_device()?;
        let (address, bytes) = (buffer.as_ptr() as usize, buffer.size());
        let registration = register(&self.local.agent, MemoryLocation::Host, address, bytes)?;
        // A registration keeps NIXL's agent open, so it must end before `LocalAgent` does.
        Ok(Box::new((registration, self.local.clone())))
    }

    fn register_device_buffer(&self, buffer: &DeviceBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        let (local, _device) = (self.local.clone(), self.local.pools.enter_device()?);
        let (address, bytes) = (buffer.as_ptr() as usize, buffer.size());
        let registration = register(&local.agent, local.location, address, bytes)?;
        local.gpu_buffers.lock().push((address, bytes));
        Ok(Box::new(GpuBuffer { _registration: registration, address, local }))
    }

    async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>> {
        let described: AgentDescription =
            rmp_serde::from_slice(peer.description()).map_err(|cause| {
                error!(Protocol, "the peer's NIXL description is malformed").with_source(cause)
            })?;
        let (bases, sizes) = (&described.bases, peer.regions());
        ensure!(
            bases.len() == sizes.len(),
            Protocol,
            "the peer gives {} addresses for {} regions",
            bases.len(),
            sizes.len()
        );
        ensure!(
            bases.iter().zip(sizes).all(|(base, size)| base.checked_add(*size).is_some()),
            Protocol,
            "the end of one of the peer's regions overflows"
        );

        let mut path = self.local.connectivity.path_to(described.connectivity.as_ref());
        if self.ucx_tcp_emulation && path != ReadPath::Nixl {
            if ![self.local.location, described.location].contains(&MemoryLocation::Host) {
                warn_limited!(
                    ?peer,
                    "without RDMA, ucx_tcp_emulation lets UCX read another GPU over TCP, which is slow"
                );
            }
            path = ReadPath::Nixl;
        }
        match path {
            ReadPath::Nixl => self
                .open_channel(described, MemoryLocation::Host)
                .await
                .map_err(|failure| failure.error),
            // This agent keeps emulation on for its RDMA peers, so a trial read would succeed even
            // without shared memory.
            ReadPath::SharedMemory if self.local.may_emulate_over_tcp => {
                Ok(peer.use_only_tcp(&explain(PEER_WITHOUT_RDMA)))
            }
            ReadPath::SharedMemory => self.try_shared_memory(peer, described).await,
            ReadPath::Tcp(reason) => Ok(peer.use_only_tcp(&explain(reason))),
        }
    }
}
