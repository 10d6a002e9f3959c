//! The simpler contract for backends that know only full attention, and its one way into a stack.

use std::fmt::Debug;
use std::ops::Range;

use dyn_clone::DynClone;

use super::{
    Capabilities, Connector, FinishActions, FinishInfo, Intent, Load, Lookup, Offer, Outcome,
    Progress, RequestView, Save, SchedulerConnector, SchedulerContext, Task, WorkerConnector,
    WorkerContext,
};
use crate::geometry::CacheLayout;
use crate::{CacheIdentity, Coverage, GroupId, Payload, Result, SingleGroupProof};

const ONLY_GROUP: GroupId = GroupId::new(0);

/// A backend for caches of one full-attention group. [`SingleGroup`] puts it in a stack.
pub trait SingleGroupConnector: DynClone + Debug + Send + Sync {
    /// The connector's name in reports and errors, unless the config gives it another.
    fn name(&self) -> &str;

    /// What the connector promises, which the conformance kit then tests.
    fn capabilities(&self) -> Capabilities;

    /// Builds the side that runs beside the engine's scheduler.
    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SingleGroupScheduler>>;

    /// Builds the side that runs on one rank. Each of its jobs has pieces of group 0 only.
    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>>;
}

dyn_clone::clone_trait_object!(SingleGroupConnector);

/// How much of a request a single-group backend has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prefix {
    /// This many tokens from the start, or 0.
    Tokens(u32),
    /// The backend does not know yet.
    Pending,
}

/// [`SchedulerConnector`] in terms of prefixes. The same rules hold.
pub trait SingleGroupScheduler: Send {
    /// Says how much of the request the backend has.
    fn lookup(&mut self, request: &RequestView) -> Prefix;

    /// Starts a load, whose jobs' pieces lie in that prefix.
    fn start_load(&mut self, request: &RequestView) -> Result<Task>;

    /// The first `tokens` are final, and may be saved. Returns the ranges among them to save.
    fn computed(&mut self, request: &RequestView, tokens: u32) -> Vec<(Range<u32>, Task)>;

    /// The request has ended, in whatever state.
    fn request_finished(&mut self, request: &RequestView);

    /// A task has ended on every rank, or will never run.
    fn job_ended(&mut self, outcome: Outcome);

    /// The weights have changed: nothing cached so far may be offered again.
    fn reset(&mut self, identity: &CacheIdentity);
}

/// A [`SingleGroupConnector`] as a [`Connector`].
#[derive(Clone, Debug)]
pub struct SingleGroup(Box<dyn SingleGroupConnector>);

impl SingleGroup {
    /// Adapts `connector`, given proof that the cache is not hybrid.
    pub fn new(connector: impl SingleGroupConnector + 'static, _proof: SingleGroupProof) -> Self {
        Self(Box::new(connector))
    }
}

// The proof could be for another cache, so `scheduler` and `worker` check again.
impl Connector for SingleGroup {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities().single_group()
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        context.cache().single_group()?;
        Ok(Box::new(Adapter(self.0.scheduler(context)?)))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        context.cache().single_group()?;
        self.0.worker(context)
    }
}

struct Adapter(Box<dyn SingleGroupScheduler>);

fn coverage(tokens: Range<u32>) -> Coverage {
    [(ONLY_GROUP, tokens)].into_iter().collect()
}

#[deny(clippy::missing_trait_methods)]
impl SchedulerConnector for Adapter {
    fn attach(&mut self, _: &CacheLayout, _: &[Payload]) -> Result<()> {
        Ok(())
    }

    fn add_request(&mut self, _: &RequestView) -> Intent {
        Intent::default()
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        match self.0.lookup(request) {
            Prefix::Tokens(tokens) => Offer::new(coverage(0..tokens)).into(),
            Prefix::Pending => Lookup::pending(),
        }
    }

    fn start_load(&mut self, request: &RequestView, _: &Load<'_>) -> Result<Task> {
        self.0.start_load(request)
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        let savable = progress.available().group(ONLY_GROUP).iter().next_back();
        let saves = self.0.computed(request, savable.map_or(0, |tokens| tokens.end));
        saves.into_iter().map(|(tokens, task)| Save::new(coverage(tokens), task)).collect()
    }

    fn request_finished(&mut self, request: &RequestView, _: &FinishInfo<'_>) -> FinishActions {
        self.0.request_finished(request);
        FinishActions::default()
    }

    fn job_ended(&mut self, outcome: Outcome) {
        self.0.job_ended(outcome);
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        self.0.reset(identity);
    }
}
