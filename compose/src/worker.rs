use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use kvrelay_core::connector::{Hub, WorkerConnector, WorkerContext};
use kvrelay_core::job::{JobEnd, JobOrder, LoadJob, SaveJob, StopSwitch};
use kvrelay_core::memory::RankMemory;
use kvrelay_core::{CacheSpec, RankId, Result, ensure, error};
use parking_lot::Mutex;

use crate::Stack;
use crate::contained::Contained;
use crate::messages::{FailedLoad, Hello, JobId, JobKind, JobSpec, Report, Step, StepId};

/// A step that the device may still be working on. Saves of that step, and loads of later ones,
/// wait for [`Worker::end_step`].
#[derive(Debug)]
#[must_use = "jobs wait until the fence is given to `end_step`"]
pub struct Fence(Option<StepId>);

#[derive(Default)]
struct Jobs {
    running: HashMap<JobId, StopSwitch>,
    ended: Vec<(JobId, JobEnd)>,
}

/// The driver on one rank. No call waits for a transfer.
///
/// For each [`Step`]: [`begin_step`](Self::begin_step), the forward pass if there is one, then
/// [`end_step`](Self::end_step). Send what [`take_report`](Self::take_report) gives at any time.
pub struct Worker {
    // Declared before the context, so that the connectors go before their runtime.
    root: Contained<dyn WorkerConnector>,
    context: WorkerContext,
    hub: Hub,
    memory: RankMemory,
    hello: Hello,
    jobs: Arc<Mutex<Jobs>>,
    behind_fence: Vec<JobSpec>,
    open_steps: BTreeSet<StepId>,
    last_step: StepId,
    failed_loads: Vec<FailedLoad>,
}

impl Worker {
    /// Starts the worker halves of `stack` on `rank`.
    pub fn new(stack: &Stack, cache: &CacheSpec, rank: RankId, memory: RankMemory) -> Result<Self> {
        let hub = Hub::default();
        let context = WorkerContext::new(stack.context(cache, &hub), rank);
        let mut root = Contained::worker(&stack.root, &context)?;
        let payload = root.attach(&memory.pools())?;
        let connectors = hub.sources().into_iter().map(|source| source.name).collect();
        Ok(Self {
            hello: Hello { rank, layout: memory.layout().clone(), connectors, payload },
            root,
            context,
            hub,
            memory,
            jobs: Arc::default(),
            behind_fence: Vec::new(),
            open_steps: BTreeSet::new(),
            last_step: StepId::default(),
            failed_loads: Vec::new(),
        })
    }

    /// What the scheduler needs from this rank.
    pub fn hello(&self) -> Hello {
        self.hello.clone()
    }

    /// Registers memory again after a pool has moved or grown. [Drain](crate::Scheduler::drain)
    /// first, and give every rank's new hello to [`Scheduler::attach`](crate::Scheduler::attach).
    pub fn attach(&mut self, memory: RankMemory) -> Result<Hello> {
        let jobs = self.jobs.lock().running.len() + self.behind_fence.len();
        ensure!(jobs == 0, Misuse, "memory cannot move while {jobs} jobs run; drain first");
        self.hello.payload = self.root.attach(&memory.pools())?;
        self.hello.layout = memory.layout().clone();
        self.memory = memory;
        Ok(self.hello())
    }

    /// Calls `waker` when a report is ready. It is called from any thread, and must not block.
    pub fn set_waker(&mut self, waker: impl Fn() + Send + Sync + 'static) {
        self.hub.set_waker(waker);
    }

    /// Takes a step before its forward pass, and starts its loads. A repeated step is ignored.
    pub fn begin_step(&mut self, step: Step) -> Fence {
        if step.id <= self.last_step {
            return Fence(None);
        }
        self.last_step = step.id;
        self.open_steps.insert(step.id);
        self.failed_loads = step.failed_loads;
        for (source, message) in &step.messages {
            self.root.message(*source, message);
        }
        self.behind_fence.extend(step.jobs);
        step.stops.into_iter().for_each(|job| self.stop(job));
        self.start_ready_jobs();
        Fence(Some(step.id))
    }

    /// Says that the device has finished the step's work, the drafter's included.
    pub fn end_step(&mut self, fence: Fence) {
        if fence.0.is_some_and(|step| self.open_steps.remove(&step)) {
            self.start_ready_jobs();
        }
    }

    /// The jobs that have ended since the last report, if any have.
    pub fn take_report(&mut self) -> Option<Report> {
        let ended = std::mem::take(&mut self.jobs.lock().ended);
        (!ended.is_empty()).then(|| Report { rank: self.context.rank(), ended })
    }

    /// The failed loads that the last step announced. Every rank sees the same.
    pub fn failed_loads(&self) -> &[FailedLoad] {
        &self.failed_loads
    }

    fn stop(&mut self, job: JobId) {
        if let Some(place) = self.behind_fence.iter().position(|spec| spec.id == job) {
            self.behind_fence.remove(place);
            self.reporter(job)(JobEnd {
                error: Some(error!(Stopped, "it was stopped before it began")),
                ..JobEnd::default()
            });
        }
        let switch = self.jobs.lock().running.get(&job).cloned();
        switch.iter().for_each(StopSwitch::stop);
    }

    fn start_ready_jobs(&mut self) {
        let oldest_open = self.open_steps.first().copied();
        let ready: Vec<_> = self
            .behind_fence
            .extract_if(.., |job| oldest_open.is_none_or(|open| job.after < open))
            .collect();
        ready.into_iter().for_each(|job| self.start(job));
    }

    fn start(&mut self, job: JobSpec) {
        let connector = self.hello.connectors.get(job.source.index()).map(String::as_str);
        let span = tracing::info_span!("job", request = job.request, connector, kind = ?job.kind, rank = self.context.rank().get());
        let _entered = span.enter();
        let stop = StopSwitch::default();
        self.jobs.lock().running.insert(job.id, stop.clone());
        let order = JobOrder {
            source: job.source,
            pieces: job.pieces,
            payload: job.payload,
            memory: self.memory.clone(),
            stop,
            span: span.clone(),
            report: Box::new(self.reporter(job.id)),
        };
        match job.kind {
            JobKind::Load => LoadJob::new(order).into_iter().for_each(|job| self.root.load(job)),
            JobKind::Save { sealed } => {
                SaveJob::new(order, sealed).into_iter().for_each(|job| self.root.save(job))
            }
            JobKind::Zero => LoadJob::zero(order),
        }
    }

    fn reporter(&self, job: JobId) -> impl FnOnce(JobEnd) + Send + use<> {
        let (jobs, hub, started) = (self.jobs.clone(), self.hub.clone(), Instant::now());
        move |end| {
            let mut jobs = jobs.lock();
            jobs.running.remove(&job);
            jobs.ended.push((job, JobEnd { elapsed: started.elapsed(), ..end }));
            drop(jobs);
            hub.wake();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let running: Vec<_> = self.jobs.lock().running.values().cloned().collect();
        running.iter().for_each(StopSwitch::stop);
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("rank", &self.context.rank()).finish_non_exhaustive()
    }
}
