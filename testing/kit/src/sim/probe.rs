//! A wrapper that takes no place in the stack. It watches each call to the connector under test,
//! and stalls, fails or panics in its stead.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::Arc;

use kvrelay::connector::{
    Capabilities, Connector, Finish, Intent, Link, Load, Lookup, Outcome, Parting, Progress,
    RequestView, Save, SchedulerConnector, SchedulerContext, Task, WorkerConnector, WorkerContext,
};
use kvrelay::geometry::CacheLayout;
use kvrelay::job::{LoadJob, SaveJob};
use kvrelay::memory::Pools;
use kvrelay::{CacheIdentity, Payload, Result, SourceId, error};
use parking_lot::Mutex;

use super::monitor::Watch;

/// What is to happen to the jobs of one kind on one rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Treatment {
    #[default]
    Run,
    Stall,
    Fail,
    FailOne,
}

#[derive(Debug, Default)]
pub(super) struct RankControls {
    pub(super) loads: Treatment,
    pub(super) saves: Treatment,
    pub(super) panics: bool,
    stalled: usize,
}

/// The simulator's end of a probe.
#[derive(Debug, Default)]
pub(super) struct Controls {
    pub(super) scheduler_panics: bool,
    pub(super) ranks: BTreeMap<u32, RankControls>,
    link: Option<Link>,
}

impl Controls {
    pub(super) fn rank(&mut self, rank: u32) -> &mut RankControls {
        self.ranks.entry(rank).or_default()
    }

    pub(super) fn has_stalled_jobs(&self) -> bool {
        self.ranks.values().any(|rank| rank.stalled > 0)
    }

    /// Has the next step start the jobs that need no longer stall.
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
    pub(super) watch: Arc<Watch>,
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
        let half = self.watch.call("scheduler", || self.connector.scheduler(context))?;
        Ok(Box::new(ProbedScheduler { half, probe: self.clone() }))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(ProbedWorker {
            half: self.watch.call("worker", || self.connector.worker(context))?,
            probe: self.clone(),
            rank: context.rank().get(),
            loads: Vec::new(),
            saves: Vec::new(),
        }))
    }
}

struct ProbedScheduler {
    half: Box<dyn SchedulerConnector>,
    probe: Probe,
}

impl ProbedScheduler {
    fn call<T>(
        &mut self,
        name: &'static str,
        call: impl FnOnce(&mut dyn SchedulerConnector) -> T,
    ) -> T {
        panic_if(self.probe.controls.lock().scheduler_panics);
        self.probe.watch.quick_call(name, || call(&mut *self.half))
    }
}

#[deny(clippy::missing_trait_methods)]
impl SchedulerConnector for ProbedScheduler {
    fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()> {
        self.probe.watch.call("attach", || self.half.attach(layout, ranks))
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        self.call("add_request", |half| half.add_request(request))
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        self.call("lookup", |half| half.lookup(request))
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        self.call("start_load", |half| half.start_load(request, load))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        self.call("computed", |half| half.computed(request, progress))
    }

    fn request_finished(&mut self, request: &RequestView, finish: &Finish<'_>) -> Parting {
        self.call("request_finished", |half| half.request_finished(request, finish))
    }

    fn job_ended(&mut self, outcome: Outcome) {
        self.call("job_ended", |half| half.job_ended(outcome));
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        self.call("reset", |half| half.reset(identity));
    }
}

struct ProbedWorker {
    half: Box<dyn WorkerConnector>,
    probe: Probe,
    rank: u32,
    loads: Vec<LoadJob>,
    saves: Vec<SaveJob>,
}

impl ProbedWorker {
    fn treatment(&self, of: fn(&mut RankControls) -> &mut Treatment) -> Treatment {
        let mut controls = self.probe.controls.lock();
        let rank = controls.rank(self.rank);
        panic_if(rank.panics);
        let treatment = *of(rank);
        self.probe.watch.struck((treatment != Treatment::Run).into());
        match treatment {
            Treatment::Run | Treatment::Fail => {}
            Treatment::Stall => rank.stalled += 1,
            Treatment::FailOne => *of(rank) = Treatment::Run,
        }
        treatment
    }
}

#[deny(clippy::missing_trait_methods)]
impl WorkerConnector for ProbedWorker {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.probe.watch.call("attach", || self.half.attach(pools))
    }

    fn load(&mut self, job: LoadJob) {
        match self.treatment(|rank| &mut rank.loads) {
            Treatment::Run => self.probe.watch.call("load", || self.half.load(job)),
            Treatment::Stall => self.loads.push(job),
            Treatment::Fail | Treatment::FailOne => {
                job.finish(Err(error!(Unavailable, "the simulator failed a load")))
            }
        }
    }

    fn save(&mut self, job: SaveJob) {
        match self.treatment(|rank| &mut rank.saves) {
            Treatment::Run => self.probe.watch.call("save", || self.half.save(job)),
            Treatment::Stall => self.saves.push(job),
            Treatment::Fail | Treatment::FailOne => {
                job.finish(Err(error!(Unavailable, "the simulator failed a save")))
            }
        }
    }

    fn message(&mut self, source: SourceId, message: &Payload) {
        if *message != resume_message() {
            return self.probe.watch.call("message", || self.half.message(source, message));
        }
        self.probe.controls.lock().rank(self.rank).stalled = 0;
        std::mem::take(&mut self.saves).into_iter().for_each(|job| self.save(job));
        std::mem::take(&mut self.loads).into_iter().for_each(|job| self.load(job));
    }
}
