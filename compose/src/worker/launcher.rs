//! Holds each job back until the device has finished the steps that it depends on, and then hands
//! it to the connectors.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use kvrelay_core::connector::{WorkerConnector, WorkerContext};
use kvrelay_core::driver::{self, JobEnd, JobOrder, LinkReceiver, StopSwitch};
use kvrelay_core::memory::RankMemory;
use kvrelay_core::{Error, Payload, Result, ensure, error};
use parking_lot::Mutex;

use crate::contained::Contained;
use crate::messages::{JobId, JobKind, JobSpec, Step, StepId};

/// The jobs that have started. Whichever thread ends a job records that here.
#[derive(Default)]
pub(super) struct JobTable {
    running: HashMap<JobId, StopSwitch>,
    pub(super) ended: Vec<(JobId, JobEnd)>,
    /// Why the device did not finish a step. While this is set, every new job fails.
    pub(super) device_failure: Option<Error>,
}

pub(super) struct JobLauncher {
    // Declared before the context, so that the connectors are dropped before their runtime.
    root: Contained<dyn WorkerConnector>,
    context: WorkerContext,
    links: LinkReceiver,
    connectors: Vec<String>,
    memory: RankMemory,
    pub(super) jobs: Arc<Mutex<JobTable>>,
    /// Jobs that wait for an open step.
    behind_fence: BTreeMap<JobId, JobSpec>,
    /// Steps that have begun, and that the device has not finished.
    open_steps: BTreeSet<StepId>,
}

impl JobLauncher {
    pub(super) fn new(
        root: Contained<dyn WorkerConnector>,
        context: WorkerContext,
        links: LinkReceiver,
        connectors: Vec<String>,
        memory: RankMemory,
    ) -> Self {
        Self {
            root,
            context,
            links,
            connectors,
            memory,
            jobs: Arc::default(),
            behind_fence: BTreeMap::new(),
            open_steps: BTreeSet::new(),
        }
    }

    pub(super) fn attach(&mut self, memory: RankMemory) -> Result<Payload> {
        let jobs = self.jobs.lock().running.len() + self.behind_fence.len();
        ensure!(jobs == 0, Misuse, "memory cannot move while {jobs} jobs run; drain first");
        let payload = self.root.attach(&memory.pools())?;
        self.memory = memory;
        self.jobs.lock().device_failure = None;
        Ok(payload)
    }

    pub(super) fn begin_step(&mut self, step: Step) {
        self.open_steps.insert(step.id);
        for (source, message) in &step.messages {
            self.root.message(*source, message);
        }
        self.behind_fence.extend(step.jobs.into_iter().map(|job| (job.id, job)));
        for job in step.stops {
            self.stop(job);
        }
        self.start_ready_jobs();
    }

    pub(super) fn end_step(&mut self, step: StepId, reached: Result<()>) {
        if let Err(error) = reached {
            self.jobs.lock().device_failure.get_or_insert_with(|| {
                tracing::error!(%error, "the device did not finish a step, so this rank's jobs fail");
                error.context("the device did not finish a step")
            });
        }
        if self.open_steps.remove(&step) {
            self.start_ready_jobs();
        }
    }

    fn stop(&mut self, job: JobId) {
        if self.behind_fence.remove(&job).is_some() {
            self.reporter(job)(JobEnd {
                error: Some(error!(Stopped, "it was stopped before it began")),
                ..JobEnd::default()
            });
        }
        let switch = self.jobs.lock().running.get(&job).cloned();
        if let Some(switch) = switch {
            switch.stop();
        }
    }

    fn start_ready_jobs(&mut self) {
        let oldest_open = self.open_steps.first().copied();
        let ready: Vec<_> = self
            .behind_fence
            .extract_if(.., |_, job| oldest_open.is_none_or(|open| job.after < open))
            .collect();
        for (_, job) in ready {
            self.start(job);
        }
    }

    fn start(&mut self, job: JobSpec) {
        let error = self.jobs.lock().device_failure.clone();
        if error.is_some() {
            return self.reporter(job.id)(JobEnd { error, ..JobEnd::default() });
        }
        let connector = self.connectors.get(job.source.index()).map(String::as_str);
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
            JobKind::Load => {
                if let Some(job) = driver::load_job(order) {
                    self.root.load(job);
                }
            }
            JobKind::Save { sealed } => {
                if let Some(job) = driver::save_job(order, sealed) {
                    self.root.save(job);
                }
            }
            JobKind::Zero => driver::zero(order),
        }
    }

    /// The callback that records a job's end and wakes the engine.
    fn reporter(&self, job: JobId) -> impl FnOnce(JobEnd) + Send + use<> {
        let (jobs, links, started) = (self.jobs.clone(), self.links.clone(), Instant::now());
        move |end| {
            let mut jobs = jobs.lock();
            jobs.running.remove(&job);
            jobs.ended.push((job, JobEnd { elapsed: started.elapsed(), ..end }));
            drop(jobs);
            links.wake();
        }
    }
}

impl Drop for JobLauncher {
    fn drop(&mut self) {
        let running: Vec<_> = self.jobs.lock().running.values().cloned().collect();
        for switch in running {
            switch.stop();
        }
    }
}
