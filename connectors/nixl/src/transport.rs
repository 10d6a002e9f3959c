//! The handoff's transport, over one agent.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use kvrelay_core::memory::{DeviceKind, HostBuffer};
use kvrelay_core::plan::Fabric;
use kvrelay_core::{Result, ensure, error};
use kvrelay_handoff::{Channel, RemoteRank, Transport, TransportContext};

use crate::NixlConfig;
use crate::agent::{Description, Place, Registered, register};
use crate::channel::NixlChannel;
use crate::reach::Way;
use crate::remote::{Failure, Remote};
use crate::stop::Writer;

const NO_SHARED_MEMORY: &str = "UCX has neither RDMA nor shared memory to the prefiller";
const PEER_WITHOUT_RDMA: &str =
    "the prefiller has no RDMA device, and UCX may emulate on this decoder";
const UNLIKE_MEMORIES: &str = "without RDMA, UCX reads between a GPU and the host only over TCP";

pub(crate) struct NixlTransport {
    pub(crate) registered: Arc<Registered>,
    description: Vec<u8>,
    ucx_tcp_emulation: bool,
}

impl NixlTransport {
    pub(crate) fn open(config: &NixlConfig, context: &TransportContext<'_>) -> Result<Self> {
        let (registered, description) = Registered::open(config, context)?;
        let description = rmp_serde::to_vec_named(&description).map_err(|cause| {
            error!(Protocol, "the agent's description cannot be encoded: {cause}")
        })?;
        let ucx_tcp_emulation = config.ucx_tcp_emulation;
        Ok(Self { registered: Arc::new(registered), description, ucx_tcp_emulation })
    }

    /// Connects through NIXL, with a first read into `landing`.
    async fn open_channel(
        &self,
        peer: Description,
        landing: Place,
    ) -> Result<Box<dyn Channel>, Failure> {
        let registered = self.registered.clone();
        // It goes with this future, which tells a thread that has posted nothing to give up.
        let caller = Arc::new(());
        let waiting = Arc::downgrade(&caller);
        let connect = move || {
            let remote = Remote::new(registered, peer)?;
            remote.connect(landing, || waiting.strong_count() > 0)?;
            Ok(Box::new(NixlChannel(Arc::new(remote))) as Box<dyn Channel>)
        };
        tokio::task::spawn_blocking(connect)
            .await
            .map_err(|cause| error!(Protocol, "the peer's NIXL metadata is malformed: {cause}"))?
    }

    /// Without RDMA, UCX reads directly only from host to host and from GPU to GPU, if at all.
    async fn try_shared_memory(
        &self,
        peer: &RemoteRank,
        described: Description,
    ) -> Result<Box<dyn Channel>> {
        let Registered { place, pools, writer, .. } = &*self.registered;
        let (landing, unlike) = match (described.place, *place) {
            (Place::Host, Place::Host) => (Place::Host, None),
            (Place::Host, Place::Gpu(_)) => (Place::Host, Some(pools.device())),
            (Place::Gpu(_), Place::Gpu(_)) => (*place, Some(DeviceKind::Host)),
            (Place::Gpu(_), Place::Host) => return Ok(peer.use_only_tcp(&explain(UNLIKE_MEMORIES))),
        };
        match self.open_channel(described, landing).await {
            Ok(channel) => {
                if let Some(unlike) = unlike {
                    peer.fall_back_to_tcp(unlike, &explain(UNLIKE_MEMORIES));
                }
                Ok(channel)
            }
            // NIXL reports UCX's refusal to emulate as it does the peer's death. If the peer has
            // died, the read over TCP fails too, and the next load connects afresh.
            Err(Failure { posted: Some(_), .. }) if *writer == Writer::ThisProcess => {
                Ok(peer.use_only_tcp(&explain(NO_SHARED_MEMORY)))
            }
            Err(Failure { error, .. }) => Err(error),
        }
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

    fn description(&self) -> Vec<u8> {
        self.description.clone()
    }

    fn register_buffer(&self, buffer: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        let _device = self.registered.pools.enter_device()?;
        let (address, bytes) = (buffer.as_ptr() as usize, buffer.size());
        Ok(Box::new(register(&self.registered.agent, Place::Host, address, bytes)?))
    }

    async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>> {
        let described: Description =
            rmp_serde::from_slice(peer.description()).map_err(|cause| {
                error!(Protocol, "the peer's NIXL description is malformed: {cause}")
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

        let way = if self.ucx_tcp_emulation {
            Way::Nixl
        } else {
            self.registered.reach.way_to(described.reach.as_ref())
        };
        match way {
            Way::Nixl => {
                self.open_channel(described, Place::Host).await.map_err(|failure| failure.error)
            }
            // A trial read would succeed by emulation, which this agent keeps for its RDMA peers.
            Way::SharedMemory if self.registered.may_emulate_over_tcp => {
                Ok(peer.use_only_tcp(&explain(PEER_WITHOUT_RDMA)))
            }
            Way::SharedMemory => self.try_shared_memory(peer, described).await,
            Way::Tcp(reason) => Ok(peer.use_only_tcp(&explain(reason))),
        }
    }
}
