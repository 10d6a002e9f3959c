//! Turns whatever is under test, such as a store or a transport, into a connector.

use std::fmt;
use std::sync::Arc;

use kvrelay::config::Json;
use kvrelay::connector::{
    Capabilities, Connector, SchedulerConnector, SchedulerContext, WorkerConnector, WorkerContext,
};
use kvrelay::registry::{Registry, Role};
use kvrelay::{CacheSpec, Result, Stack};
use kvrelay_handoff::{HandoffConnector, Transport, TransportContext};
use kvrelay_store::{BlockStore, StoreConnector};
use kvrelay_testing_engine::{EngineConfig, Side, is_handoff};
use serde_json::json;

use super::caches;
use crate::faults::{FaultyStore, FaultyTransport, StoreFault, Switch, TransportFault};
use crate::sim::{BackendSwitches, Build, Fault};

/// Small, so that prompts are short and have many objects.
const STORE_CHUNK: u32 = 64;

pub(super) type OpenStore = Arc<dyn Fn(Switch<StoreFault>) -> Result<FaultyStore> + Send + Sync>;

/// What kind of plugin the user gave to the kit.
#[derive(Clone)]
pub(super) enum Origin {
    Connector,
    Config(Box<EngineConfig>, Registry),
    Store(OpenStore),
    Transport,
}

impl Origin {
    /// Whether the kit can run the plugin in push mode. A stack's other handoffs would keep their leases
    /// until those expire.
    pub(super) fn has_push_mode(&self) -> bool {
        let Self::Config(engine, _) = self else { return matches!(self, Self::Transport) };
        let handoffs = engine.connectors().into_iter().filter(|(kind, _)| is_handoff(kind));
        engine.push_connector().is_some() && handoffs.count() == 1
    }

    pub(super) fn is_store_without_listing(&self) -> bool {
        matches!(self, Self::Store(open) if open(Switch::default()).is_ok_and(|store| !store.abilities().lists))
    }

    /// The faults that the kit can inject into this kind of plugin, and that leave no damage once
    /// healed.
    pub(super) fn transient_faults(&self) -> Vec<Fault> {
        use StoreFault::{Down, FlipsBits, Forgets, Full, Hung, Truncates};
        match self {
            Self::Store(_) => {
                [Down, Hung, Full, Forgets, Truncates, FlipsBits].map(Fault::Store).to_vec()
            }
            Self::Transport => {
                [TransportFault::Down, TransportFault::Hung].map(Fault::Transport).to_vec()
            }
            Self::Connector | Self::Config(..) => Vec::new(),
        }
    }
}

#[derive(Clone)]
pub(super) struct Subject {
    pub(super) origin: Origin,
    pub(super) build: Build,
}

/// The one cache that every connector must serve.
pub(super) fn plain_cache() -> Result<CacheSpec> {
    caches::dense().shape(Side::Decode, "any", 1)?.spec()
}

impl Subject {
    pub(super) fn connector(
        build: impl Fn(&CacheSpec) -> Result<Box<dyn Connector>> + Send + Sync + 'static,
    ) -> Self {
        Self { origin: Origin::Connector, build: Arc::new(move |cache, _| build(cache)) }
    }

    pub(super) fn config(json: &str, registry: Registry) -> Result<Self> {
        let mut engine =
            EngineConfig { kv_transfer_config: Json::parse(json)?, ..EngineConfig::default() };
        Stack::from_config(&engine.kv_transfer_config, &registry, &plain_cache()?)?;
        engine.localise()?;
        let (given, known) = (engine.clone(), registry.clone());
        let build = move |cache: &CacheSpec, backends: &BackendSwitches| {
            let Some(peers) = &backends.push_peers else {
                return Ok(
                    Stack::from_config(&given.kv_transfer_config, &known, cache)?.connector()
                );
            };
            let (mut listing, push) = (given.clone(), given.push_connector());
            listing
                .set_extra("peers", |place| (Some(place) == push).then(|| peers.clone().into()))?;
            Ok(Stack::from_config(&listing.kv_transfer_config, &known, cache)?.connector())
        };
        Ok(Self { origin: Origin::Config(Box::new(engine), registry), build: Arc::new(build) })
    }

    pub(super) fn store(
        open: impl Fn() -> Result<Arc<dyn BlockStore>> + Send + Sync + 'static,
    ) -> Self {
        let open: OpenStore = Arc::new(move |switch| Ok(FaultyStore::new(open()?, switch)));
        let origin = Origin::Store(open.clone());
        let build = move |_: &CacheSpec, backends: &BackendSwitches| {
            Ok(Box::new(OverStore { open: open.clone(), switch: backends.store.clone() })
                as Box<dyn Connector>)
        };
        Self { origin, build: Arc::new(build) }
    }

    pub(super) fn transport(
        open: impl Fn(&TransportContext<'_>) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    ) -> Self {
        let open = Arc::new(open);
        let build = move |_: &CacheSpec, backends: &BackendSwitches| {
            let (open, switch) = (open.clone(), backends.transport.clone());
            let open = move |context: &TransportContext<'_>| {
                Ok(Box::new(FaultyTransport::new(open(context)?, switch.clone()))
                    as Box<dyn Transport>)
            };
            let mut config =
                json!({"bind_host": "127.0.0.1", "advertised_host": "127.0.0.1", "port": 0});
            if let Some(peers) = &backends.push_peers {
                (config["transfer_mode"], config["peers"]) = ("push".into(), peers.clone().into());
            }
            let config = Json::parse(&config.to_string())?;
            Ok(Box::new(HandoffConnector::new(
                "HandoffConnector",
                config.read()?,
                Role::Both,
                open,
            )?) as Box<dyn Connector>)
        };
        Self { origin: Origin::Transport, build: Arc::new(build) }
    }

    pub(super) fn capabilities(&self) -> Result<Capabilities> {
        Ok((self.build)(&plain_cache()?, &BackendSwitches::default())?.capabilities())
    }
}

/// A `StoreConnector` that opens the store anew for the scheduler and for each rank, as separate
/// processes would.
#[derive(Clone)]
struct OverStore {
    open: OpenStore,
    switch: Switch<StoreFault>,
}

impl OverStore {
    fn connector(&self) -> Result<StoreConnector> {
        StoreConnector::new(Arc::new((self.open)(self.switch.clone())?)).with_chunks_of(STORE_CHUNK)
    }
}

impl Connector for OverStore {
    fn name(&self) -> &str {
        "StoreConnector"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
            .shares_chunks_of(STORE_CHUNK)
            .context_parallel()
            .chunks_sinks_and_rings()
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        self.connector()?.scheduler(context)
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        self.connector()?.worker(context)
    }
}

impl fmt::Debug for OverStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OverStore").finish_non_exhaustive()
    }
}
