//! The worker connector, one for each rank. It serves the engine's leased blocks to peers, and runs
//! the engine's loads.

use std::sync::Arc;

use kvrelay_core::connector::{Background, Runtime, WorkerConnector, WorkerContext};
use kvrelay_core::job::{LoadJob, SaveJob};
use kvrelay_core::memory::Pools;
use kvrelay_core::{Clock, Payload, RankId, Result, SourceId, error};
use tracing::Instrument;

use crate::decode::Puller;
use crate::prefill::RankServer;
use crate::wire::{Address, Listener, RankDescription};
use crate::{HandoffConnector, TransportContext};

pub(crate) struct HandoffWorker {
    connector: HandoffConnector,
    rank: RankId,
    runtime: Runtime,
    clock: Clock,
    rank_server: Arc<RankServer>,
    /// The address that this rank listens on, and the task that serves it. An engine that grants
    /// no leases has neither.
    server: Option<(Address, Background)>,
    /// The puller, and its task that drops idle peers. They exist once the memory is attached.
    puller: Option<(Arc<Puller>, Background)>,
}

impl HandoffWorker {
    pub(crate) fn new(connector: HandoffConnector, context: &WorkerContext) -> Result<Self> {
        let (settings, runtime) = (&connector.settings, context.runtime()?);
        let rank_server = Arc::new(RankServer::new(settings.peer_timeout));
        let mut server = None;
        if settings.grants_leases() {
            let listener = Listener::bind(settings, settings.rank_port(context.rank())?)?;
            server = Some((
                listener.address.clone(),
                runtime.background(listener.serve(rank_server.clone())),
            ));
        }
        Ok(Self {
            connector,
            rank: context.rank(),
            runtime,
            clock: context.clock(),
            rank_server,
            server,
            puller: None,
        })
    }
}

impl WorkerConnector for HandoffWorker {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        let settings = &self.connector.settings;
        let context = TransportContext { pools, loopback_only: !settings.secrets.are_set() };
        let transport = (self.connector.open)(&context)?;
        let fallback = (self.connector.open_fallback)(&context)?;
        let description = self.server.as_ref().map(|(address, _)| RankDescription {
            address: address.clone(),
            transport: transport.description(),
        });
        let puller = Arc::new(Puller::new(
            self.rank,
            pools.clone(),
            transport,
            fallback,
            settings.clone(),
            self.clock.clone(),
        ));
        self.puller = Some((puller.clone(), self.runtime.background(puller.forget_idle_peers())));
        Ok(Payload::encode(&description))
    }

    fn load(&mut self, job: LoadJob) {
        let span = job.span().clone();
        match &self.puller {
            Some((puller, _)) => self.runtime.spawn(puller.clone().run(job).instrument(span)),
            None => job.finish(Err(error!(Misuse, "a load came before the memory was attached"))),
        }
    }

    fn save(&mut self, job: SaveJob) {
        match job.payload().decode() {
            Ok(order) => self.runtime.spawn(self.rank_server.add(order, job)),
            Err(error) => job.finish(Err(error)),
        }
    }

    fn message(&mut self, _: SourceId, notice: &Payload) {
        if let Err(error) = self.rank_server.take_notice(notice) {
            kvrelay_core::error_limited!(%error, "a streamed lease is unknown to this rank");
        }
    }
}
