//! Runs a connector's halves so that a panic ends that connector and not the engine.

use std::panic::{AssertUnwindSafe, catch_unwind};

use kvrelay_core::connector::{
    Connector, Context, Finish, Intent, Link, Load, Lookup, Outcome, Parting, Progress,
    RequestView, Save, SchedulerConnector, SchedulerContext, Status, Task, WorkerConnector,
    WorkerContext,
};
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::job::{LoadJob, SaveJob};
use kvrelay_core::memory::Pools;
use kvrelay_core::{CacheIdentity, Error, ErrorKind, Payload, Result, SourceId, error};

/// A connector in its place in a stack.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) name: String,
    /// Where its keys stand in the config, if it came from one.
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
}

/// Some values turn out wrong only at start-up, and their errors need the path all the same.
fn locate(error: Error, name: &str, path: &str) -> Error {
    let has_path =
        error.kind() == ErrorKind::Config && error.connector().is_none() && !path.is_empty();
    if has_path { error.context(path) } else { error }.in_connector(name)
}

/// One half of a connector, or the error of the panic that ended it.
pub(crate) struct Contained<Half: ?Sized> {
    pub(crate) source: SourceId,
    name: String,
    path: String,
    link: Option<Link>,
    half: Result<Box<Half>>,
}

/// What a worker half said of its rank, or the earlier panic that keeps it from saying.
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

impl<Half: ?Sized> Contained<Half> {
    fn build(
        member: &Member,
        context: &Context,
        link: Option<Link>,
        build: impl FnOnce() -> Result<Box<Half>>,
    ) -> Result<Self> {
        let name = context.name().to_owned();
        let half =
            catch(&name, "start-up", build)?.map_err(|error| locate(error, &name, &member.path))?;
        Ok(Self { source: context.source(), name, path: member.path.clone(), link, half: Ok(half) })
    }

    fn call<T>(&mut self, operation: &str, call: impl FnOnce(&mut Half) -> T) -> Result<T> {
        let half = self.half.as_mut().map_err(|error| error.clone())?;
        catch(&self.name, operation, || call(half)).inspect_err(|panic| self.retire(panic.clone()))
    }

    fn retire(&mut self, panic: Error) {
        self.link.iter().for_each(|link| link.set_status(Status::Unhealthy(panic.clone())));
        // Its state may be half changed. Dropping it also ends its leases and jobs.
        self.end(panic);
    }

    fn try_call<T>(
        &mut self,
        operation: &str,
        call: impl FnOnce(&mut Half) -> Result<T>,
    ) -> Result<T> {
        self.call(operation, call)?.map_err(|error| locate(error, &self.name, &self.path))
    }

    fn end(&mut self, why: Error) {
        let half = std::mem::replace(&mut self.half, Err(why));
        let _ = catch(&self.name, "drop", || drop(half));
    }
}

impl<Half: ?Sized> Drop for Contained<Half> {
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
        // One that has panicked stays out of service, and must not keep the others from attaching.
        match ranks.into_iter().collect::<Result<Vec<_>>>() {
            _ if self.half.is_err() => {}
            Ok(ranks) => self.try_call("attach", |half| half.attach(layout, &ranks))?,
            Err(panic) => self.retire(panic),
        }
        Ok(())
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        self.call("add_request", |half| half.add_request(request)).unwrap_or_default()
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        self.call("lookup", |half| half.lookup(request)).unwrap_or_else(Lookup::miss_because)
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        self.try_call("start_load", |half| half.start_load(request, load))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        self.call("computed", |half| half.computed(request, progress)).unwrap_or_default()
    }

    fn request_finished(&mut self, request: &RequestView, finish: &Finish<'_>) -> Parting {
        self.call("request_finished", |half| half.request_finished(request, finish))
            .unwrap_or_default()
    }

    fn job_ended(&mut self, outcome: Outcome) {
        let _ = self.call("job_ended", |half| half.job_ended(outcome));
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        let _ = self.call("reset", |half| half.reset(identity));
    }
}

// The scheduler learns of a panic on a rank from the jobs that fail with it, or when memory moves.
#[deny(clippy::missing_trait_methods)]
impl WorkerConnector for Contained<dyn WorkerConnector> {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        let attached: Attached = match &self.half {
            Ok(_) => Ok(self.try_call("attach", |half| half.attach(pools))?),
            Err(panic) => Err(panic.clone()),
        };
        Ok(Payload::encode(&attached))
    }

    fn load(&mut self, job: LoadJob) {
        match &self.half {
            Ok(_) => drop(self.call("load", |half| half.load(job))),
            Err(error) => job.finish(Err(error.clone())),
        }
    }

    fn save(&mut self, job: SaveJob) {
        match &self.half {
            Ok(_) => drop(self.call("save", |half| half.save(job))),
            Err(error) => job.finish(Err(error.clone())),
        }
    }

    fn message(&mut self, source: SourceId, message: &Payload) {
        let _ = self.call("message", |half| half.message(source, message));
    }
}
