//! A transparent wrapper around the connector under test. It monitors each call, and can stall a
//! job, fail it or panic instead of passing the call on.

use std::collections::{BTreeMap, VecDeque};
use std::panic::resume_unwind;
use std::sync::Arc;

use kvrelay::connector::{
    Capabilities, Connector, FinishActions, FinishInfo, Intent, JobResult, Link, Load, Lookup,
    Outcome, Progress, RequestView, Save, SchedulerConnector, SchedulerContext, Task,
    WorkerConnector, WorkerContext,
};
use kvrelay::geometry::CacheLayout;
use kvrelay::job::{LoadJob, SaveJob};
use kvrelay::memory::Pools;
use kvrelay::registry::Registry;
use kvrelay::{CacheIdentity, Coverage, Payload, RequestId, Result, SourceId, error};
use parking_lot::Mutex;

use super::failed_loads::TailLoad;
use super::monitor::Monitor;

const OFFERS_REMEMBERED: usize = 16;
const LOADS_REMEMBERED: usize = 64;

/// What is to happen to the jobs of one kind on one rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum JobAction {
    #[default]
    Run,
    Stall,
    Fail,
    FailOne,
}

#[derive(Debug, Default)]
pub(super) struct RankControls {
    pub(super) loads: JobAction,
    pub(super) saves: JobAction,
    pub(super) panics: bool,
    stalled: usize,
}

/// The switches through which the simulator tells a [`Probe`] what to do.
#[derive(Debug, Default)]
pub(super) struct Controls {
    pub(super) scheduler_panics: bool,
    pub(super) ranks: BTreeMap<u32, RankControls>,
    link: Option<Link>,
    /// What the latest lookups have offered, by request id, to explain a missed hit.
    offers: VecDeque<(String, Coverage)>,
}

impl Controls {
    pub(super) fn rank(&mut self, rank: u32) -> &mut RankControls {
        self.ranks.entry(rank).or_default()
    }

    pub(super) fn last_offer(&self, request: &str) -> Option<&Coverage> {
        self.offers.iter().find(|(name, _)| name == request).map(|(_, offer)| offer)
    }

    pub(super) fn has_stalled_jobs(&self) -> bool {
        self.ranks.values().any(|rank| rank.stalled > 0)
    }

    /// Has the next step retry the stalled jobs. Those whose fault still lasts stall again.
    pub(super) fn resume_jobs(&self) {
        if let Some(link) = self.link.as_ref().filter(|_| self.has_stalled_jobs()) {
            link.tell_workers(resume_message());
        }
    }
}

fn resume_message() -> Payload {
    Payload::encode("kvrelay-testing: resume the stalled jobs")
}

/// Panics without the panic hook, which would print.
fn panic_if(wanted: bool) {
    if wanted {
        resume_unwind(Box::new("the simulator made it"));
    }
}

#[derive(Clone, Debug)]
pub(super) struct Probe {
    pub(super) connector: Box<dyn Connector>,
    pub(super) controls: Arc<Mutex<Controls>>,
    pub(super) monitor: Arc<Monitor>,
}

#[deny(clippy::missing_trait_methods)]
impl Connector for Probe {
    fn name(&self) -> &str {
        self.connector.name()
    }

    fn capabilities(&self) -> Capabilities {
        self.connector.capabilities()
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        self.controls.lock().link = Some(context.link());
        let inner = self.monitor.call("scheduler", || self.connector.scheduler(context))?;
        Ok(Box::new(ProbedScheduler { inner, probe: self.clone(), loads: VecDeque::new() }))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(ProbedWorker {
            inner: self.monitor.call("worker", || self.connector.worker(context))?,
            probe: self.clone(),
            rank: context.rank().get(),
            loads: Vec::new(),
            saves: Vec::new(),
        }))
    }
}

struct ProbedScheduler {
    inner: Box<dyn SchedulerConnector>,
    probe: Probe,
    /// The latest loads, newest first, if the connector shares replies.
    loads: VecDeque<(RequestId, Option<TailLoad>)>,
}

impl ProbedScheduler {
    fn note_load(&mut self, request: &RequestView, load: &Load<'_>) {
        let capabilities = self.probe.capabilities();
        if !capabilities.shares_replies() {
            return;
        }
        // A `MultiConnector` declares one child's chunk, and another child may be the one that loads.
        let is_multi = self.probe.name() == Registry::MULTI_CONNECTOR;
        let chunk = capabilities.shared_chunk().filter(|_| !is_multi);
        let controls = self.probe.controls.lock();
        let offer = controls.last_offer(request.name()).unwrap_or(load.coverage());
        self.loads.truncate(LOADS_REMEMBERED);
        self.loads.push_front((
            request.id(),
            TailLoad::of(request.name(), load.coverage(), offer, chunk),
        ));
    }

    fn call<T>(
        &mut self,
        name: &'static str,
        call: impl FnOnce(&mut dyn SchedulerConnector) -> T,
    ) -> T {
        panic_if(self.probe.controls.lock().scheduler_panics);
        self.probe.monitor.quick_call(name, || call(&mut *self.inner))
    }
}

#[deny(clippy::missing_trait_methods)]
impl SchedulerConnector for ProbedScheduler {
    fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()> {
        self.probe.monitor.call("attach", || self.inner.attach(layout, ranks))
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        self.call("add_request", |inner| inner.add_request(request))
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        let lookup = self.call("lookup", |inner| inner.lookup(request));
        let offers = &mut self.probe.controls.lock().offers;
        offers.truncate(OFFERS_REMEMBERED);
        offers.push_front((request.name().to_owned(), kvrelay_core::driver::offered(&lookup)));
        lookup
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        self.note_load(request, load);
        self.call("start_load", |inner| inner.start_load(request, load))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        self.call("computed", |inner| inner.computed(request, progress))
    }

    fn request_finished(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
    ) -> FinishActions {
        self.call("request_finished", |inner| inner.request_finished(request, finish))
    }

    fn job_ended(&mut self, outcome: Outcome) {
        if let JobResult::Failed(error) = outcome.result() {
            let load = self.loads.iter().find(|(request, _)| *request == outcome.request());
            self.probe.monitor.job_failed(error, load.and_then(|(_, tail_load)| tail_load.clone()));
        }
        self.call("job_ended", |inner| inner.job_ended(outcome));
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        self.call("reset", |inner| inner.reset(identity));
    }
}

struct ProbedWorker {
    inner: Box<dyn WorkerConnector>,
    probe: Probe,
    rank: u32,
    loads: Vec<LoadJob>,
    saves: Vec<SaveJob>,
}

impl ProbedWorker {
    fn job_action(&self, of: fn(&mut RankControls) -> &mut JobAction) -> JobAction {
        let mut controls = self.probe.controls.lock();
        let rank = controls.rank(self.rank);
        panic_if(rank.panics);
        let job_action = *of(rank);
        self.probe.monitor.struck((job_action != JobAction::Run).into());
        match job_action {
            JobAction::Run | JobAction::Fail => {}
            JobAction::Stall => rank.stalled += 1,
            JobAction::FailOne => *of(rank) = JobAction::Run,
        }
        job_action
    }
}

#[deny(clippy::missing_trait_methods)]
impl WorkerConnector for ProbedWorker {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.probe.monitor.call("attach", || self.inner.attach(pools))
    }

    fn load(&mut self, job: LoadJob) {
        let monitor = &self.probe.monitor;
        match self.job_action(|rank| &mut rank.loads) {
            JobAction::Run => {
                monitor.without_blocking("`load`", || monitor.call("load", || self.inner.load(job)))
            }
            JobAction::Stall => self.loads.push(job),
            JobAction::Fail | JobAction::FailOne => {
                job.finish(Err(error!(Unavailable, "the simulator failed a load")))
            }
        }
    }

    fn save(&mut self, job: SaveJob) {
        let monitor = &self.probe.monitor;
        match self.job_action(|rank| &mut rank.saves) {
            JobAction::Run => {
                monitor.without_blocking("`save`", || monitor.call("save", || self.inner.save(job)))
            }
            JobAction::Stall => self.saves.push(job),
            JobAction::Fail | JobAction::FailOne => {
                job.finish(Err(error!(Unavailable, "the simulator failed a save")))
            }
        }
    }

    fn message(&mut self, source: SourceId, message: &Payload) {
        if *message != resume_message() {
            return self.probe.monitor.call("message", || self.inner.message(source, message));
        }
        self.probe.controls.lock().rank(self.rank).stalled = 0;
        for job in std::mem::take(&mut self.saves) {
            self.save(job);
        }
        for job in std::mem::take(&mut self.loads) {
            self.load(job);
        }
    }
}
