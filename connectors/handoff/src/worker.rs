//! The worker half: serves this rank's leases, and pulls its loads.

use std::sync::Arc;

use kvrelay_core::connector::{Background, Runtime, WorkerConnector, WorkerContext};
use kvrelay_core::job::{LoadJob, SaveJob};
use kvrelay_core::memory::Pools;
use kvrelay_core::registry::Role;
use kvrelay_core::{Clock, Payload, RankId, Result, SourceId, error};
use tracing::Instrument;

use crate::HandoffConnector;
use crate::decode::Puller;
use crate::prefill::Exports;
use crate::wire::{Listener, RankDescription};

pub(crate) struct HandoffWorker {
    connector: HandoffConnector,
    rank: RankId,
    runtime: Runtime,
    clock: Clock,
    exports: Arc<Exports>,
    puller: Option<Arc<Puller>>,
    background: Vec<Background>,
}

impl HandoffWorker {
    pub(crate) fn new(connector: HandoffConnector, context: &WorkerContext) -> Result<Self> {
        let exports = Arc::new(Exports::new(connector.settings.peer_timeout));
        Ok(Self {
            connector,
            rank: context.rank(),
            runtime: context.runtime()?,
            clock: context.clock(),
            exports,
            puller: None,
            background: Vec::new(),
        })
    }
}

impl WorkerConnector for HandoffWorker {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        let settings = &self.connector.settings;
        let transport = (self.connector.open)(pools)?;
        self.background.clear();
        let mut description = None;
        if settings.role != Role::Consumer {
            let listener = Listener::bind(settings, 0)?;
            description = Some(RankDescription {
                address: listener.address.clone(),
                transport: transport.description(),
            });
            self.background.push(self.runtime.background(listener.serve(self.exports.clone())));
        }
        let puller = Arc::new(Puller::new(
            self.rank,
            pools.layout().clone(),
            transport,
            settings.clone(),
            self.clock.clone(),
        ));
        self.background.push(self.runtime.background(puller.clone().forget_idle_peers()));
        self.puller = Some(puller);
        Ok(Payload::encode(&description))
    }

    fn load(&mut self, job: LoadJob) {
        let span = job.span().clone();
        match self.puller.clone() {
            Some(puller) => self.runtime.spawn(puller.run(job).instrument(span)),
            None => job.finish(Err(error!(Misuse, "a load came before the memory was attached"))),
        }
    }

    fn save(&mut self, job: SaveJob) {
        match job.payload().decode() {
            Ok(lease) => self.runtime.spawn(self.exports.add(lease, job)),
            Err(error) => job.finish(Err(error)),
        }
    }

    fn message(&mut self, _: SourceId, _: &Payload) {}
}
