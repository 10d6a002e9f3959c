use std::ops::Deref;
use std::sync::Arc;

use super::runtime::LazyRuntime;
use super::{Link, Runtime};
use crate::driver::LinkReceiver;
use crate::events::{EventEmitter, Medium};
use crate::{CacheSpec, Clock, RankId, Result, SourceId};

/// The engine id, cache, clock and runtime that all the connectors of one driver share. The
/// outermost connector's context is built from this.
#[derive(Debug)]
pub struct EngineContext {
    id: String,
    cache: CacheSpec,
    clock: Clock,
    given_runtime: Option<Runtime>,
    own_runtime: LazyRuntime,
}

impl EngineContext {
    /// Without a `given_runtime`, one is started when a connector first asks for it.
    pub fn new(id: String, cache: CacheSpec, clock: Clock, given_runtime: Option<Runtime>) -> Self {
        Self { id, cache, clock, given_runtime, own_runtime: LazyRuntime::default() }
    }

    /// The context of the scheduler connector `name` at the root of the stack.
    pub fn scheduler(self, links: &LinkReceiver, name: &str) -> SchedulerContext {
        SchedulerContext { shared: self.root(links, name), fails_requests: false }
    }

    /// The context of the worker connector `name` at the root of the stack.
    pub fn worker(self, links: &LinkReceiver, name: &str, rank: RankId) -> WorkerContext {
        WorkerContext(self.root(links, name), rank)
    }

    fn root(self, links: &LinkReceiver, name: &str) -> Context {
        let (name, link) = links.add(name, None);
        Context { engine: Arc::new(self), name, link }
    }
}

/// What a connector knows of its engine and of its own place in the stack. [`SchedulerContext`]
/// and [`WorkerContext`] both dereference to this.
#[derive(Debug)]
pub struct Context {
    engine: Arc<EngineContext>,
    name: String,
    link: Link,
}

impl Context {
    /// The config's `engine_id`, which is empty if it gives none.
    pub fn engine_id(&self) -> &str {
        &self.engine.id
    }

    /// The engine's cache.
    pub fn cache(&self) -> &CacheSpec {
        &self.engine.cache
    }

    /// This connector's name, which is unique in its stack.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// This connector's id. Connectors are numbered depth first, so its children's ids follow.
    pub fn source(&self) -> SourceId {
        self.link.source
    }

    /// The engine's tokio runtime, or else the driver's own, which starts when it is first asked for.
    pub fn runtime(&self) -> Result<Runtime> {
        self.engine.given_runtime.clone().map_or_else(|| self.engine.own_runtime.get(), Ok)
    }

    /// The clock to take deadlines from.
    pub fn clock(&self) -> Clock {
        self.engine.clock.clone()
    }

    fn child(&self, name: &str) -> Self {
        let (name, link) = self.link.receiver.add(name, Some(self.source()));
        Self { engine: self.engine.clone(), name, link }
    }
}

/// The argument of [`Connector::scheduler`](super::Connector::scheduler).
#[derive(Debug)]
pub struct SchedulerContext {
    shared: Context,
    pub(crate) fails_requests: bool,
}

impl SchedulerContext {
    /// Whether a failed load ends its request, as under `"kv_load_failure_policy": "fail"`. A
    /// connector should then offer nothing that it only presumes to have.
    pub fn failed_loads_end_requests(&self) -> bool {
        self.fails_requests
    }

    /// The means to reach the driver between calls.
    pub fn link(&self) -> Link {
        self.shared.link.clone()
    }

    /// The means to tell routers what this connector keeps in `medium`, if the engine wants events.
    pub fn event_emitter(&self, medium: Medium) -> Option<EventEmitter> {
        let queue = self.shared.link.receiver.events()?.clone();
        Some(EventEmitter::new(queue, self.name(), medium, self.link()))
    }

    /// The former name of [`event_emitter`](Self::event_emitter).
    #[deprecated(note = "renamed to `event_emitter`")]
    pub fn announcer(&self, medium: Medium) -> Option<EventEmitter> {
        self.event_emitter(medium)
    }

    /// For a composite: the context of its next child. Build that child before asking for another.
    pub fn child(&self, name: &str) -> Self {
        Self { shared: self.shared.child(name), fails_requests: self.fails_requests }
    }
}

/// The argument of [`Connector::worker`](super::Connector::worker).
#[derive(Debug)]
pub struct WorkerContext(Context, RankId);

impl WorkerContext {
    /// The rank that this worker connector runs on.
    pub fn rank(&self) -> RankId {
        self.1
    }

    /// For a composite: the context of its next child, in the same order as on the scheduler.
    pub fn child(&self, name: &str) -> Self {
        Self(self.0.child(name), self.1)
    }
}

impl Deref for SchedulerContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.shared
    }
}

impl Deref for WorkerContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0
    }
}
