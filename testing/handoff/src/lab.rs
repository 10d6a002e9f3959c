//! Runs real engines on one thread, with paused time and a network in memory. Every run is
//! repeatable, and waiting for a timeout takes no real time.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kvrelay::Stack;
use kvrelay_core::connector::Runtime;
use kvrelay_core::driver::OwnedRequest;
use kvrelay_core::registry::Role;
use kvrelay_core::{Key, ManualClock, RequestId, Result, TransferParams};
use kvrelay_handoff::HandoffConnector;
use kvrelay_handoff::unstable::{Network, Stream, isolated_tcp_connector};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::engine::{Engine, MODEL, Model, prompt};
pub use crate::memory_network::MemoryNetwork;
use crate::wire::{self, Answer, Connection, Handle, LeaseRef, NO_SECRET, TCP_CONNECTOR};

/// A model with room for five requests, whose engine is quick to start.
pub const SMALL: Model = Model { blocks: 32, ..MODEL };
/// The time that passes whenever an engine waits.
pub const TICK: Duration = Duration::from_millis(100);

/// The address of `port` on loopback.
pub fn local(port: u16) -> String {
    format!("127.0.0.1:{port}")
}

/// The key of the 39 tokens that a decoder loads of `prompt(text)`.
pub fn prefix(text: u32) -> Key {
    let (id, params) = (RequestId::new(1), TransferParams::default());
    let cache = SMALL.describe().0;
    OwnedRequest::new(id, String::new(), cache.identity(), prompt(text), params).key(39).unwrap()
}

/// A handle which says that `lease` holds 39 tokens of `prompt(1)`.
pub fn handle(lease: LeaseRef) -> Handle {
    Handle {
        transport: TCP_CONNECTOR.to_owned(),
        connector: TCP_CONNECTOR.to_owned(),
        lease,
        tokens: 39,
        prefix: prefix(1),
        identity: SMALL.describe().0.identity().fingerprint(),
    }
}

/// The runtime, the clock and the network that the engines of one test share.
pub struct Lab {
    /// The network.
    pub network: Arc<MemoryNetwork>,
    runtime: Rc<tokio::runtime::Runtime>,
    clock: ManualClock,
    secret: &'static str,
}

impl Default for Lab {
    fn default() -> Self {
        Self::with_secret(NO_SECRET)
    }
}

impl Lab {
    /// A lab whose engines and fake peers all have the shared secret `secret`.
    pub fn with_secret(secret: &'static str) -> Self {
        // With no I/O driver, an attempt to use a real socket panics.
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = Rc::new(builder.enable_time().start_paused(true).build().unwrap());
        Self { network: Arc::default(), runtime, clock: ManualClock::default(), secret }
    }

    /// A `TcpConnector` on the lab's network, with the config keys in `extra`.
    pub fn connector(&self, mut extra: Value) -> HandoffConnector {
        extra["shared_secret_file"] = self.secret.into();
        let config = serde_json::from_value(extra).unwrap();
        isolated_tcp_connector(config, Role::Both, self.network.clone()).unwrap()
    }

    /// Starts a [`SMALL`] engine with such a [`connector`](Self::connector).
    pub fn engine(&self, extra: Value) -> Engine {
        self.start(SMALL, Stack::new(self.connector(extra))).unwrap()
    }

    /// Starts an engine on the lab's runtime and clock.
    pub fn start(&self, model: Model, stack: Stack) -> Result<Engine> {
        let stack = stack.with_runtime(self.block_on(async { Runtime::current() })?);
        let mut engine = Engine::start(model, &stack, self.clock.clone())?;
        let (runtime, clock) = (self.runtime.clone(), self.clock.clone());
        engine.idle = Box::new(move || tick(&runtime, &clock));
        Ok(engine)
    }

    /// Starts a fake peer on `port`, which answers each request by calling `answer`.
    pub fn serve<Request: DeserializeOwned + Send + 'static>(
        &self,
        port: u16,
        answer: impl Fn(Request) -> Answer + Send + Sync + 'static,
    ) {
        self.serve_bytes(port, move |request| answer(wire::decode_from_engine(request)));
    }

    /// Like [`serve`](Self::serve), but `answer` gets the bytes of each request.
    pub(crate) fn serve_bytes(
        &self,
        port: u16,
        answer: impl Fn(&[u8]) -> Answer + Send + Sync + 'static,
    ) {
        self.spawn(wire::serve(self.network.bind("", port).unwrap(), self.secret, answer));
    }

    /// Runs `future`, and the connectors' tasks meanwhile.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    /// Runs `future` beside the connectors' tasks.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(future);
    }

    /// How many tasks of the connectors and the fake peers have yet to end.
    pub fn tasks(&self) -> usize {
        self.runtime.metrics().num_alive_tasks()
    }

    /// Lets `time` pass. The connectors' tasks run, but no engine steps.
    pub fn pass(&self, time: Duration) {
        for _ in 0..time.div_duration_f64(TICK).ceil() as u32 {
            tick(&self.runtime, &self.clock);
        }
    }

    /// Connects to `port`, and sends nothing.
    pub async fn dial(&self, port: u16) -> Stream {
        self.network.connect("127.0.0.1", port).await.unwrap()
    }

    /// Connects to `port`, and proves the lab's secret.
    pub async fn greet(&self, port: u16) -> io::Result<Connection> {
        Connection::as_client(self.dial(port).await, self.secret).await
    }

    /// Sends one request to `port`, and returns the reply or the message of the refusal.
    pub fn call<Reply: DeserializeOwned>(
        &self,
        port: u16,
        request: &impl serde::Serialize,
    ) -> Result<Reply, String> {
        self.block_on(async { self.greet(port).await.unwrap().call(request).await })
    }
}

fn tick(runtime: &tokio::runtime::Runtime, clock: &ManualClock) {
    runtime.block_on(async { tokio::time::sleep(TICK).await });
    clock.advance(TICK);
}
