//! A wrapper around the real `TcpConnector` that spoils one of its calls or promises.

use std::time::Duration;

use kvrelay::config::Json;
use kvrelay::connector::{
    Capabilities, Connector, FinishActions, FinishInfo, Intent, Load, Lookup, Outcome, Progress,
    RequestView, Save, SchedulerConnector, SchedulerContext, Task, WorkerConnector, WorkerContext,
};
use kvrelay::geometry::CacheLayout;
use kvrelay::registry::{FromConfig, Role};
use kvrelay::{CacheIdentity, Payload, RequestId, Result, TransferParams};
use kvrelay_handoff::{HandoffConnector, TcpConnector};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// vllm#36547: on a hybrid model the finish goes to a method that does nothing.
    DropsTheFinishOfHybridModels,
    NeverReleasesAnUnusedClaim,
    ClaimsOnlyAtTheLookup,
    EndsLeasesSoonerThanPromised,
    EndsLeasesLaterThanPromised,
    RenewsLongerThanPromised,
    PairsOnlyWithEqualBlocks,
    KnowsOnlyItsFirstPeer,
}

#[derive(Clone, Debug)]
pub(crate) struct Wrapper {
    flaw: Option<Flaw>,
    tcp: HandoffConnector,
}

impl Wrapper {
    pub(crate) fn new(flaw: Option<Flaw>) -> Self {
        let config =
            Json::parse(r#"{"bind_host": "127.0.0.1", "port": 0}"#).unwrap().read().unwrap();
        Self { flaw, tcp: TcpConnector::from_config(config, Role::Both).unwrap() }
    }
}

impl Connector for Wrapper {
    fn name(&self) -> &str {
        "Wrapper"
    }

    fn capabilities(&self) -> Capabilities {
        let promise = |lease, longest| {
            Capabilities::default()
                .hands_off(Duration::from_secs(lease), Duration::from_secs(longest))
        };
        match self.flaw {
            Some(Flaw::EndsLeasesSoonerThanPromised) => promise(120, 600),
            Some(Flaw::EndsLeasesLaterThanPromised) => promise(10, 600),
            Some(Flaw::RenewsLongerThanPromised) => promise(30, 90),
            _ => self.tcp.capabilities(),
        }
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        let groups: Vec<_> =
            context.cache().groups().map(|(_, group)| group.block_size()).collect();
        Ok(Box::new(Half {
            flaw: self.flaw,
            tcp: self.tcp.scheduler(context)?,
            is_hybrid: groups.len() > 1,
            block_size: groups[0].to_string(),
            first_peer: None,
            unclaimed: Vec::new(),
        }))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        self.tcp.worker(context)
    }
}

struct Half {
    flaw: Option<Flaw>,
    tcp: Box<dyn SchedulerConnector>,
    is_hybrid: bool,
    block_size: String,
    first_peer: Option<String>,
    unclaimed: Vec<RequestId>,
}

fn decodes(request: &RequestView) -> bool {
    request.params().flag(TransferParams::DO_REMOTE_PREFILL) == Ok(true)
}

impl SchedulerConnector for Half {
    fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()> {
        self.tcp.attach(layout, ranks)
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        if self.flaw == Some(Flaw::ClaimsOnlyAtTheLookup) && decodes(request) {
            self.unclaimed.push(request.id());
            return Intent::default();
        }
        self.tcp.add_request(request)
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        if self.unclaimed.extract_if(.., |id| *id == request.id()).count() > 0 {
            self.tcp.add_request(request);
        }
        let text = |key| request.params().text(key).ok().flatten();
        let refuses = match (self.flaw, text("remote_engine_id")) {
            (Some(Flaw::PairsOnlyWithEqualBlocks), _) => {
                text("block_size") != Some(&self.block_size)
            }
            (Some(Flaw::KnowsOnlyItsFirstPeer), Some(peer)) => {
                self.first_peer.get_or_insert_with(|| peer.to_owned()) != peer
            }
            _ => false,
        };
        if refuses { Lookup::miss() } else { self.tcp.lookup(request) }
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        self.tcp.start_load(request, load)
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        match self.flaw {
            Some(Flaw::NeverReleasesAnUnusedClaim) => Vec::new(),
            _ => self.tcp.computed(request, progress),
        }
    }

    fn request_finished(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
    ) -> FinishActions {
        match self.flaw {
            Some(Flaw::DropsTheFinishOfHybridModels) if self.is_hybrid => FinishActions::default(),
            Some(Flaw::NeverReleasesAnUnusedClaim) if decodes(request) => FinishActions::default(),
            Some(Flaw::PairsOnlyWithEqualBlocks) if finish.handoff().is_some() => {
                let block_size =
                    TransferParams::default().with_text("block_size", &self.block_size);
                self.tcp.request_finished(request, finish).with_params(block_size)
            }
            _ => self.tcp.request_finished(request, finish),
        }
    }

    fn job_ended(&mut self, outcome: Outcome) {
        self.tcp.job_ended(outcome);
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        self.tcp.reset(identity);
    }
}
