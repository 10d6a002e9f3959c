//! Real engines on one thread, with paused time and a network in memory: for the unit tests and
//! the fuzz targets.

// The protocol tests use the rest of it.
#[allow(dead_code)]
#[path = "../../tests/protocol/engine.rs"]
pub(crate) mod engine;
mod memory_network;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use engine::{Engine, MODEL, Model, prompt};
use kvrelay::Stack;
use kvrelay_core::config::Json;
use kvrelay_core::connector::{RequestView, Runtime};
use kvrelay_core::registry::Role;
use kvrelay_core::{Key, ManualClock, RequestId, Result, TransferParams};
pub(crate) use memory_network::MemoryNetwork;

use crate::config::Settings;
use crate::handle::{Handle, LeaseRef};
use crate::secret::SECRET_VARIABLE;
use crate::wire::network::{Network, Stream};
use crate::wire::{Address, Connection};
use crate::{HandoffConfig, HandoffConnector, tcp};

/// Room for five requests, and quick to set up.
pub(crate) const SMALL: Model = Model { blocks: 32, ..MODEL };
/// The time that passes whenever an engine waits.
pub(crate) const TICK: Duration = Duration::from_millis(100);

pub(crate) fn local(port: u16) -> Address {
    Address { host: "127.0.0.1".to_owned(), port }
}

/// A `TcpConnector`'s settings that owe nothing to this process's environment.
pub(crate) fn settings(
    config: HandoffConfig,
    role: Role,
    secret: Option<&str>,
    network: Arc<MemoryNetwork>,
) -> Result<Arc<Settings>> {
    let variable = |name: &str| secret.filter(|_| name == SECRET_VARIABLE).map(str::to_owned);
    let mut settings = Settings::resolve(tcp::NAME, config, role, &variable)?;
    settings.network = network;
    Ok(Arc::new(settings))
}

pub(crate) fn connector(settings: Arc<Settings>) -> HandoffConnector {
    HandoffConnector { settings, open: Arc::new(tcp::TcpConnector::transport) }
}

/// The key of what a decoder loads of `prompt(1)`.
pub(crate) fn prefix() -> Key {
    let (id, params) = (RequestId::new(1), TransferParams::default());
    let cache = SMALL.describe().0;
    RequestView::new(id, String::new(), cache.identity(), prompt(1), params).key(39).unwrap()
}

/// Promises 39 tokens of `prompt(1)`.
pub(crate) fn handle(at: LeaseRef) -> Handle {
    Handle {
        transport: tcp::NAME.to_owned(),
        connector: tcp::NAME.to_owned(),
        at,
        tokens: 39,
        prefix: prefix(),
        identity: SMALL.describe().0.identity().fingerprint(),
        placeholders: None,
        digests: Default::default(),
    }
}

pub(crate) fn params(handles: impl Into<String>) -> TransferParams {
    TransferParams::default()
        .with_flag(TransferParams::DO_REMOTE_PREFILL, true)
        .with_text(TransferParams::HANDLES, handles)
}

pub(crate) fn lease_in(params: &TransferParams, settings: &Settings) -> LeaseRef {
    Handle::find(params, tcp::NAME, settings).0.unwrap().at
}

pub(crate) struct Lab {
    pub(crate) network: Arc<MemoryNetwork>,
    runtime: Rc<tokio::runtime::Runtime>,
    clock: ManualClock,
}

impl Lab {
    pub(crate) fn new() -> Self {
        // With no I/O driver, an attempt to use a real socket panics.
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        Self { network: Arc::default(), runtime: Rc::new(runtime), clock: ManualClock::default() }
    }

    pub(crate) fn settings(&self, extra: &str, secret: Option<&str>) -> Arc<Settings> {
        let config = Json::parse(extra).and_then(|json| json.read()).unwrap();
        settings(config, Role::Both, secret, self.network.clone()).unwrap()
    }

    pub(crate) fn engine(&self, settings: &Arc<Settings>) -> Engine {
        self.start(SMALL, Stack::new(connector(settings.clone()))).unwrap()
    }

    pub(crate) fn start(&self, model: Model, stack: Stack) -> Result<Engine> {
        let stack = stack.with_runtime(self.block_on(async { Runtime::current() })?);
        let mut engine = Engine::start(model, &stack, self.clock.clone())?;
        let (runtime, clock) = (self.runtime.clone(), self.clock.clone());
        engine.rest = Box::new(move || pass(&runtime, &clock, TICK));
        Ok(engine)
    }

    pub(crate) fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    pub(crate) fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(future);
    }

    /// Lets the connectors' tasks run for so long. No engine steps.
    pub(crate) fn pass(&self, time: Duration) {
        (0..time.div_duration_f64(TICK).ceil() as u32)
            .for_each(|_| pass(&self.runtime, &self.clock, TICK));
    }

    pub(crate) async fn dial(&self, port: u16) -> Stream {
        self.network.connect(&local(port)).await.unwrap()
    }

    pub(crate) async fn greet(&self, port: u16, settings: &Settings) -> Result<Connection> {
        Connection::as_client(self.dial(port).await, &settings.secrets).await
    }
}

fn pass(runtime: &tokio::runtime::Runtime, clock: &ManualClock, time: Duration) {
    runtime.block_on(async { tokio::time::sleep(time).await });
    clock.advance(time);
}
