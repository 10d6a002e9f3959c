//! Both drivers behind one handle, for an engine of one rank.

mod blocks;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use blocks::BlockManager;
use blocks::TablesOf;
use kvrelay_core::memory::RankMemory;
use kvrelay_core::{CacheSpec, Error, Prompt, RankId, RequestId, Result, TransferParams, ensure};

use crate::{
    Ending, FailurePolicy, Farewell, LoadId, LoadResult, Pin, Request, Scheduler, SchedulerBuilder,
    Snapshot, Stack, Verdict, Worker,
};

/// Whether a request can run. It is exhaustive, because an engine must handle every case.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Admission {
    /// It has its blocks, and they hold this many of its tokens. Compute on from there.
    Ready(u32),
    /// A lookup or a load is under way. Ask again after a [`poll`](Relay::poll).
    Pending,
    /// [`BlockManager::allocate`] found no room. Ask again when blocks have been freed.
    NoRoom,
    /// Its load failed and `kv_load_failure_policy` is `fail`, or it is
    /// [refused](Scheduler::refusal). Finish it as aborted.
    Failed(Error),
}

#[derive(Debug)]
enum Stage {
    Loading(LoadId),
    Running(u32),
    /// Its blocks are freed already.
    Failed(Error),
}

/// A [`Scheduler`] and a [`Worker`] in one, for an engine that has one rank and waits for each
/// forward pass to end. No call waits for I/O.
///
/// It owns the engine's [`BlockManager`], and so does the bookkeeping itself: it puts pins on
/// before blocks are freed, matches verdicts to attempts, and starts over after a failed load.
/// There are no steps, reports or fences to carry.
///
/// For each request: [`add_request`](Self::add_request), then [`admit`](Self::admit) until it is
/// ready, [`computed`](Self::computed) after each forward pass, and [`finish`](Self::finish) at
/// any point. Call [`poll`](Self::poll) once in each turn of the engine's loop.
#[derive(Debug)]
pub struct Relay<B> {
    scheduler: Scheduler,
    worker: Worker,
    blocks: B,
    /// A request that is not here has no blocks, and is looked up next.
    stages: BTreeMap<RequestId, Stage>,
    first_lookup_deadline: Option<Instant>,
    /// The last poll, or a call since, changed what `admit` would answer.
    stirred: bool,
}

impl<B: BlockManager> Relay<B> {
    /// Starts both halves of `stack` over `memory`, whose blocks `blocks` gives out.
    pub fn new(stack: &Stack, cache: &CacheSpec, memory: RankMemory, blocks: B) -> Result<Self> {
        Self::from_builder(Scheduler::builder(stack, cache), memory, blocks)
    }

    /// The same with a scheduler's options, such as [cache events](SchedulerBuilder::events).
    pub fn from_builder(
        mut builder: SchedulerBuilder<'_>,
        memory: RankMemory,
        blocks: B,
    ) -> Result<Self> {
        let SchedulerBuilder { stack, cache, .. } = builder;
        let worker = Worker::new(stack, cache, RankId::new(0), memory)?;
        // The engine learns where to resume only from `admit`, so a short load is like any other.
        if cache.single_group().is_ok() {
            builder = builder.accept_short_loads();
        }
        Ok(Self {
            scheduler: builder.build(vec![worker.hello()])?,
            worker,
            blocks,
            stages: BTreeMap::new(),
            first_lookup_deadline: None,
            stirred: false,
        })
    }

    /// Adds a request, as [`Scheduler::add_request`] does. Dropping the handle aborts it, and the
    /// next poll frees its blocks.
    pub fn add_request(
        &mut self,
        name: impl Into<String>,
        prompt: Prompt,
        params: TransferParams,
    ) -> Result<Request> {
        self.scheduler.add_request(name, prompt, params)
    }

    /// Takes a waiting request as far as it can go now: looks it up, allocates its blocks and
    /// starts its load. Ask as often as you like.
    pub fn admit(&mut self, request: &Request) -> Result<Admission> {
        let (id, tokens) = (request.id(), self.scheduler.tokens(request)?);
        match self.stages.get(&id) {
            Some(Stage::Loading(_)) => return Ok(Admission::Pending),
            Some(Stage::Running(tokens)) => return Ok(Admission::Ready(*tokens)),
            Some(Stage::Failed(error)) => return Ok(Admission::Failed(error.clone())),
            None => {}
        }
        let cached = self.blocks.cached(id, tokens);
        let Some(hit) = self.scheduler.lookup(request, &cached)? else {
            let deadlines = [self.first_lookup_deadline, self.scheduler.lookup_deadline(id)];
            self.first_lookup_deadline = deadlines.into_iter().flatten().min();
            return Ok(Admission::Pending);
        };
        if let Some(error) = self.scheduler.refusal(request, &hit)? {
            self.stages.insert(id, Stage::Failed(error.clone()));
            return Ok(Admission::Failed(error));
        }
        if !self.blocks.allocate(id, self.scheduler.tokens(request)?, &hit) {
            return Ok(Admission::NoRoom);
        }
        let resume = hit.tokens();
        let started = self.scheduler.start_load(request, hit, &TablesOf(&self.blocks, id));
        let started = started.inspect_err(|_| self.blocks.free(id))?;
        self.pin(started.pins);
        let (stage, admission) = match started.load {
            Some(load) => (Stage::Loading(load), Admission::Pending),
            None => (Stage::Running(resume), Admission::Ready(resume)),
        };
        self.stages.insert(id, stage);
        Ok(admission)
    }

    /// Declares that the cache holds the request's first `tokens` tokens and the `snapshots`, and
    /// that they will not be written again. Call it once the device has finished writing them,
    /// and before freeing the blocks that a window has left.
    pub fn computed(
        &mut self,
        request: &Request,
        tokens: u32,
        snapshots: &[Snapshot],
    ) -> Result<()> {
        let tables = TablesOf(&self.blocks, request.id());
        let pins = self.scheduler.computed(request, tokens, &tables, snapshots)?;
        self.pin(pins);
        self.stages.insert(request.id(), Stage::Running(tokens));
        Ok(())
    }

    /// Adds generated tokens. Add a draft only when it has been accepted.
    pub fn append_tokens(&mut self, request: &Request, tokens: &[u32]) -> Result<()> {
        self.scheduler.append_tokens(request, tokens)
    }

    /// Frees the request's blocks. It waits to be [admitted](Self::admit) again.
    pub fn preempt(&mut self, request: &Request) -> Result<()> {
        self.scheduler.preempt(request)?;
        // The engine has yet to hear of a failure.
        if !matches!(self.stages.get(&request.id()), Some(Stage::Failed(_))) {
            self.release(request.id());
        }
        Ok(())
    }

    /// Ends a request in whatever state it is, and frees its blocks. `states` are its running
    /// recurrent states. The farewell's pins are on already, so its list of them is empty.
    pub fn finish(
        &mut self,
        request: Request,
        ending: Ending,
        states: &[Snapshot],
    ) -> Result<Farewell> {
        // The id of another scheduler's handle may also be that of one of ours.
        self.scheduler.tokens(&request)?;
        let id = request.id();
        let tables = TablesOf(&self.blocks, id);
        let mut farewell = self.scheduler.request_finished(request, ending, &tables, states);
        self.pin(std::mem::take(&mut farewell.pins));
        self.release(id);
        Ok(farewell)
    }

    /// Starts the transfers that earlier calls have asked for, and takes in those that have ended.
    /// The device must not be in a forward pass. Just before one, transfers overlap with it best.
    pub fn poll(&mut self) {
        let fence = self.worker.begin_step(self.scheduler.build_step());
        self.worker.end_step(fence);
        if let Some(report) = self.worker.take_report() {
            self.scheduler.handle_report(report);
        }
        let finished = self.scheduler.get_finished();
        let is_due = |at: &mut Instant| *at <= self.scheduler.now();
        self.stirred = self.first_lookup_deadline.take_if(is_due).is_some()
            || !(finished.loads.is_empty() && finished.unpins.is_empty());

        finished.loads.into_iter().for_each(|verdict| self.settle(verdict));
        finished.aborted.into_iter().for_each(|id| self.release(id));
        finished.unpins.into_iter().for_each(|pin| self.blocks.unpin(pin));
    }

    /// Calls `waker` when there is news for an engine that sleeps. It is called from any thread,
    /// and must not block.
    pub fn set_waker(&mut self, waker: impl Fn() + Send + Sync + 'static) {
        let waker = Arc::new(waker);
        let for_worker = waker.clone();
        self.worker.set_waker(move || for_worker());
        self.scheduler.set_waker(move || waker());
    }

    /// How long an engine that has nothing to run may sleep, unless its [waker](Self::set_waker)
    /// is called. It is zero if another turn is due now, and [`Duration::MAX`] with no deadline.
    /// A turn asks [`admit`](Self::admit) for the waiting requests between one poll and the next.
    pub fn max_sleep(&self) -> Duration {
        if self.stirred || self.scheduler.has_news() {
            return Duration::ZERO;
        }
        let deadlines = [self.first_lookup_deadline, self.scheduler.next_deadline()];
        let first = deadlines.into_iter().flatten().min();
        first.map_or(Duration::MAX, |at| at.saturating_duration_since(self.scheduler.now()))
    }

    /// Registers memory again after a pool has moved or grown. [Drain](Scheduler::drain) first.
    pub fn attach(&mut self, memory: RankMemory) -> Result<()> {
        // The worker alone would not see a job that has yet to reach it, or to be reported.
        ensure!(
            !self.scheduler.has_jobs(),
            Misuse,
            "memory cannot move while jobs run; drain first"
        );
        self.scheduler.attach(vec![self.worker.attach(memory)?])
    }

    /// The engine's allocator.
    pub fn blocks(&self) -> &B {
        &self.blocks
    }

    /// The same, to grow a request's tables or to fill the prefix cache.
    pub fn blocks_mut(&mut self) -> &mut B {
        &mut self.blocks
    }

    /// For its counts, its health, [`frees_expected`](Scheduler::frees_expected) and
    /// [`has_pending_work`](Scheduler::has_pending_work).
    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// For [`reject`](Scheduler::reject), [`drain`](Scheduler::drain), [`reset`](Scheduler::reset)
    /// and cache events. Leave steps, and the stages of a request, to the relay.
    pub fn scheduler_mut(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }

    fn settle(&mut self, Verdict { load, request, result }: Verdict) {
        // The request may have finished since, or be waiting for a later load.
        if !matches!(self.stages.get(&request), Some(Stage::Loading(awaited)) if *awaited == load) {
            return;
        }
        match result {
            LoadResult::Complete(tokens) | LoadResult::Short(tokens) => {
                self.stages.insert(request, Stage::Running(tokens));
            }
            LoadResult::Failed(error, policy) => {
                self.release(request);
                if policy == FailurePolicy::Fail {
                    self.stages.insert(request, Stage::Failed(error));
                }
            }
        }
    }

    fn pin(&mut self, pins: impl IntoIterator<Item = Pin>) {
        pins.into_iter().for_each(|pin| self.blocks.pin(pin));
    }

    fn release(&mut self, request: RequestId) {
        if let Some(Stage::Loading(_) | Stage::Running(_)) = self.stages.remove(&request) {
            self.blocks.free(request);
            self.stirred = true;
        }
    }
}
