mod fence;
mod fence_thread;
mod launcher;

use std::fmt;
use std::sync::Arc;

pub use fence::Fence;
use fence_thread::FenceThread;
use kvrelay_core::connector::WorkerConnector;
use kvrelay_core::driver::{self, LinkReceiver};
use kvrelay_core::memory::RankMemory;
use kvrelay_core::{CacheSpec, RankId, Result, error};
use launcher::{JobLauncher, JobTable};
use parking_lot::Mutex;

use crate::Stack;
use crate::contained::Contained;
use crate::messages::{FailedLoad, Hello, Report, Step, StepId};

/// The driver on one rank. No call waits for a transfer.
///
/// For each [`Step`]: [`begin_step`](Self::begin_step), the forward pass if there is one, then
/// [`end_step`](Self::end_step), or on a device that runs behind the engine's thread
/// [`end_step_after`](Self::end_step_after). Send what [`take_report`](Self::take_report) gives at
/// any time.
pub struct Worker {
    /// Shared with the open fences. Dropping the worker sets it to `None`.
    launcher: Arc<Mutex<Option<JobLauncher>>>,
    fence_thread: FenceThread,
    links: LinkReceiver,
    hello: Hello,
    jobs: Arc<Mutex<JobTable>>,
    last_step: StepId,
    failed_loads: Vec<FailedLoad>,
}

impl Worker {
    /// Starts the worker connectors of `stack` on `rank`.
    pub fn new(stack: &Stack, cache: &CacheSpec, rank: RankId, memory: RankMemory) -> Result<Self> {
        let links = LinkReceiver::default();
        let context = stack.engine_context(cache).worker(&links, &stack.root.name, rank);
        let mut root = Contained::worker(&stack.root, &context)?;
        let payload = root.attach(&memory.pools())?;
        let connectors: Vec<_> = links.sources().into_iter().map(|source| source.name).collect();
        let (layout, fast_paths_off) = (memory.layout().clone(), driver::fast_paths_off(&memory));
        let launcher = JobLauncher::new(root, context, links.clone(), connectors.clone(), memory);
        Ok(Self {
            hello: Hello { rank, layout, connectors, payload, fast_paths_off },
            jobs: launcher.jobs.clone(),
            launcher: Arc::new(Mutex::new(Some(launcher))),
            fence_thread: FenceThread::default(),
            links,
            last_step: StepId::default(),
            failed_loads: Vec::new(),
        })
    }

    /// This rank's layout and connectors, which the scheduler needs before it can be built.
    pub fn hello(&self) -> Hello {
        self.hello.clone()
    }

    /// Registers memory again after a pool has moved or grown. [Drain](crate::Scheduler::drain)
    /// first, and give every rank's new hello to [`Scheduler::attach`](crate::Scheduler::attach).
    pub fn attach(&mut self, memory: RankMemory) -> Result<Hello> {
        let (layout, fast_paths_off) = (memory.layout().clone(), driver::fast_paths_off(&memory));
        let attached = self.launcher.lock().as_mut().map(|launcher| launcher.attach(memory));
        self.hello.payload = attached.ok_or_else(|| error!(Stopped, "it has shut down"))??;
        (self.hello.layout, self.hello.fast_paths_off) = (layout, fast_paths_off);
        Ok(self.hello())
    }

    /// Calls `waker` when a report is ready. It is called from any thread, and must not block.
    pub fn set_waker(&mut self, waker: impl Fn() + Send + Sync + 'static) {
        self.links.set_waker(waker);
    }

    /// Takes a step before its forward pass, and starts its loads once every earlier step has
    /// ended. A repeated step is ignored.
    pub fn begin_step(&mut self, mut step: Step) -> Fence {
        if step.id <= self.last_step {
            return Fence::new(None, &self.launcher);
        }
        self.last_step = step.id;
        self.failed_loads = std::mem::take(&mut step.failed_loads);
        if let Some(launcher) = &mut *self.launcher.lock() {
            launcher.begin_step(step);
        }
        Fence::new(Some(self.last_step), &self.launcher)
    }

    /// Says that the device has finished the step's work, the drafter's included.
    pub fn end_step(&mut self, mut fence: Fence) {
        fence.end(Ok(()));
    }

    /// Ends the step when `wait` returns, which it does once the device has finished the step's
    /// work. It runs on a thread of the driver's own, after the waits of earlier calls, and the
    /// jobs start there with no further call from the engine.
    ///
    /// If it fails, nothing is known of the device's memory. Every job that has not begun then
    /// fails with its error, and the scheduler is unhealthy and starts no more, until memory
    /// is [attached](Self::attach) again.
    pub fn end_step_after(
        &mut self,
        mut fence: Fence,
        wait: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        self.fence_thread.after(wait, move |reached| fence.end(reached));
    }

    /// The jobs that have ended since the last report, if any have.
    pub fn take_report(&mut self) -> Option<Report> {
        let mut jobs = self.jobs.lock();
        (!jobs.ended.is_empty()).then(|| Report {
            rank: self.hello.rank,
            ended: std::mem::take(&mut jobs.ended),
            device_failure: jobs.device_failure.clone(),
        })
    }

    /// The failed loads that the last step announced. Every rank sees the same.
    pub fn failed_loads(&self) -> &[FailedLoad] {
        &self.failed_loads
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // The connectors are dropped with the lock released.
        let launcher = self.launcher.lock().take();
        drop(launcher);
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("rank", &self.hello.rank).finish_non_exhaustive()
    }
}
