//! Wraps a scheduler connector or a worker connector, so that a panic ends that connector and not the engine.

use std::panic::{AssertUnwindSafe, catch_unwind};

use kvrelay_core::connector::{
    Connector, Context, FinishActions, FinishInfo, Intent, Link, Load, Lookup, Outcome, Progress,
    RequestView, Save, SchedulerConnector, SchedulerContext, Status, Task, WorkerConnector,
    WorkerContext,
};
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::job::{LoadJob, SaveJob};
use kvrelay_core::memory::Pools;
use kvrelay_core::{
    CacheIdentity, CacheSpec, Error, ErrorKind, Operation, Payload, Result, SourceId, ensure, error,
};

/// A connector in its place in a stack.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) name: String,
    /// The path of the connector's keys in the config, or empty if there is no config.
    pub(crate) path: String,
    pub(crate) connector: Box<dyn Connector>,
}

impl Member {
    pub(crate) fn new(connector: impl Connector + 'static) -> Self {
        Self {
            name: connector.name().to_owned(),
            path: String::new(),
            connector: Box::new(connector),
        }
    }

    /// Checks that the connector has declared each optional ability that `cache` calls for.
    fn check_serves(&self, cache: &CacheSpec) -> Result<()> {
        let dcp = cache.groups().map(|(_, group)| group.context_parallel().0).max().unwrap_or(1);
        ensure!(
            dcp == 1 || self.connector.capabilities().serves_context_parallel(),
            Incompatible,
            "it does not support context parallelism, and this engine's dcp is {dcp}"
        );
        Ok(())
    }
}

/// Adds the connector's name to an error, and the config path to a config error. Some values
/// turn out wrong only at start-up, after the parser that adds paths has run.
fn locate(error: Error, name: &str, path: &str) -> Error {
    let has_path =
        error.kind() == ErrorKind::Config && error.connector().is_none() && !path.is_empty();
    if has_path { error.context(path) } else { error }.in_connector(name)
}

/// A scheduler connector or a worker connector, or the error of the panic that ended it.
pub(crate) struct Contained<Side: ?Sized> {
    pub(crate) source: SourceId,
    name: String,
    path: String,
    link: Option<Link>,
    side: Result<Box<Side>>,
}

/// What a worker connector's `attach` returned, or the error of its earlier panic.
type Attached = Result<Payload>;

fn catch<T>(name: &str, operation: &str, call: impl FnOnce() -> T) -> Result<T> {
    let _span = tracing::info_span!("connector", name, operation).entered();
    catch_unwind(AssertUnwindSafe(call)).map_err(|panic| {
        let message = panic
            .downcast_ref::<&str>()
            .copied()
            .or(panic.downcast_ref::<String>().map(String::as_str));
        let error =
            error!(Panicked, "it panicked in {operation}: {}", message.unwrap_or("no message"))
                .in_connector(name);
        tracing::error!(%error, "a connector is out of service");
        error
    })
}

impl<Side: ?Sized> Contained<Side> {
    fn build(
        member: &Member,
        context: &Context,
        link: Option<Link>,
        build: impl FnOnce() -> Result<Box<Side>>,
    ) -> Result<Self> {
        let name = context.name().to_owned();
        // The check comes last, so that in a composite the error names the child that fails it.
        let checked =
            || build().and_then(|side| member.check_serves(context.cache()).map(|()| side));
        let side = catch(&name, "start-up", checked)?
            .map_err(|error| locate(error, &name, &member.path).during(Operation::StartUp))?;
        Ok(Self { source: context.source(), name, path: member.path.clone(), link, side: Ok(side) })
    }

    fn call<T>(&mut self, operation: &str, call: impl FnOnce(&mut Side) -> T) -> Result<T> {
        let side = self.side.as_mut().map_err(|error| error.clone())?;
        catch(&self.name, operation, || call(side)).inspect_err(|panic| self.retire(panic.clone()))
    }

    fn retire(&mut self, panic: Error) {
        if let Some(link) = &self.link {
            link.set_status(Status::Unhealthy(panic.clone()));
        }
        // The panic may have left the connector's state inconsistent. Dropping the connector also
        // ends its leases and jobs.
        self.end(panic);
    }

    fn try_call<T>(
        &mut self,
        method: &str,
        operation: Operation,
        call: impl FnOnce(&mut Side) -> Result<T>,
    ) -> Result<T> {
        let result = self.call(method, call).flatten();
        result.map_err(|error| locate(error, &self.name, &self.path).during(operation))
    }

    fn end(&mut self, why: Error) {
        let side = std::mem::replace(&mut self.side, Err(why));
        let _ = catch(&self.name, "drop", || drop(side));
    }
}

impl<Side: ?Sized> Drop for Contained<Side> {
    fn drop(&mut self) {
        self.end(error!(Stopped, "it has shut down"));
    }
}

impl Contained<dyn SchedulerConnector> {
    pub(crate) fn scheduler(member: &Member, context: &SchedulerContext) -> Result<Self> {
        Self::build(member, context, Some(context.link()), || member.connector.scheduler(context))
    }
}

impl Contained<dyn WorkerConnector> {
    pub(crate) fn worker(member: &Member, context: &WorkerContext) -> Result<Self> {
        Self::build(member, context, None, || member.connector.worker(context))
    }
}

#[deny(clippy::missing_trait_methods)]
impl SchedulerConnector for Contained<dyn SchedulerConnector> {
    fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()> {
        let ranks: Vec<Attached> = ranks.iter().map(Payload::decode).collect::<Result<_>>()?;
        // A connector that has panicked stays out of service, and must not keep the others from attaching.
        match ranks.into_iter().collect::<Result<Vec<_>>>() {
            _ if self.side.is_err() => {}
            Ok(ranks) => {
                self.try_call("attach", Operation::Attach, |side| side.attach(layout, &ranks))?
            }
            Err(panic) => self.retire(panic),
        }
        Ok(())
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        self.call("add_request", |side| side.add_request(request)).unwrap_or_default()
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        self.call("lookup", |side| side.lookup(request))
            .unwrap_or_else(|panic| Lookup::miss_because(panic.during(Operation::Lookup)))
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        self.try_call("start_load", Operation::Load, |side| side.start_load(request, load))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        self.call("computed", |side| side.computed(request, progress)).unwrap_or_default()
    }

    fn request_finished(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
    ) -> FinishActions {
        self.call("request_finished", |side| side.request_finished(request, finish))
            .unwrap_or_default()
    }

    fn job_ended(&mut self, outcome: Outcome) {
        let _ = self.call("job_ended", |side| side.job_ended(outcome));
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        let _ = self.call("reset", |side| side.reset(identity));
    }
}

// The scheduler learns of a panic on a rank from the jobs that fail with it, or when memory moves.
#[deny(clippy::missing_trait_methods)]
impl WorkerConnector for Contained<dyn WorkerConnector> {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        let attached: Attached = match &self.side {
            Ok(_) => Ok(self.try_call("attach", Operation::Attach, |side| side.attach(pools))?),
            Err(panic) => Err(panic.clone()),
        };
        Ok(Payload::encode(&attached))
    }

    fn load(&mut self, job: LoadJob) {
        if let Err(panic) = &self.side {
            return job.finish(Err(panic.clone()));
        }
        let _ = self.call("load", |side| side.load(job));
    }

    fn save(&mut self, job: SaveJob) {
        if let Err(panic) = &self.side {
            return job.finish(Err(panic.clone()));
        }
        let _ = self.call("save", |side| side.save(job));
    }

    fn message(&mut self, source: SourceId, message: &Payload) {
        let _ = self.call("message", |side| side.message(source, message));
    }
}
