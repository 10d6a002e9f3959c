//! Both drivers behind one handle, for an engine of one rank.

mod blocks;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use blocks::BlockManager;
use blocks::TablesOf;
use kvrelay_core::memory::RankMemory;
use kvrelay_core::{CacheSpec, Error, Prompt, RankId, RequestId, Result, TransferParams, ensure};

use crate::{
    FinishReason, FinishedRequest, LoadResult, Phase, Pin, Request, Scheduler, SchedulerBuilder,
    Snapshot, Stack, Worker,
};

/// Whether a request can run, as [`Relay::admit`] answers. The enum is exhaustive, because an engine must handle every case.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Admission {
    /// The request has its blocks, and they hold this many of its tokens. Compute on from there.
    Ready(u32),
    /// A lookup or a load is under way. Ask again after a [`poll`](Relay::poll).
    Pending,
    /// [`BlockManager::allocate`] found no room. Ask again when blocks have been freed.
    NoRoom,
    /// The load failed and `kv_load_failure_policy` is `fail`, or the request is
    /// [refused](Scheduler::refusal). Finish the request as aborted.
    Failed(Error),
}

/// A [`Scheduler`] and a [`Worker`] in one, for an engine that has one rank and waits for each
/// forward pass to end. No call waits for I/O.
///
/// The relay owns the engine's [`BlockManager`], and so does the bookkeeping itself: it puts pins on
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
    first_lookup_deadline: Option<Instant>,
    /// The last poll, or a call since, changed what `admit` would answer.
    admission_changed: bool,
}

impl<B: BlockManager> Relay<B> {
    /// Starts the connectors of `stack`. `memory` is the KV cache, and `blocks` its allocator.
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
            first_lookup_deadline: None,
            admission_changed: false,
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
        match self.scheduler.phase(request)? {
            Phase::Waiting => {}
            Phase::Loading(_) => return Ok(Admission::Pending),
            Phase::Running(tokens) => return Ok(Admission::Ready(tokens)),
            Phase::Failed(error) => return Ok(Admission::Failed(error)),
        }
        let id = request.id();
        let cached = self.blocks.cached(id, self.scheduler.tokens(request)?);
        let Some(hit) = self.scheduler.lookup(request, &cached)? else {
            let deadlines = [self.first_lookup_deadline, self.scheduler.lookup_deadline(id)];
            self.first_lookup_deadline = deadlines.into_iter().flatten().min();
            return Ok(Admission::Pending);
        };
        if let Some(error) = self.scheduler.refusal(request, &hit)? {
            return Ok(Admission::Failed(error));
        }
        if !self.blocks.allocate(id, self.scheduler.tokens(request)?, &hit) {
            self.scheduler.give_up_decoder_leases(1);
            return Ok(Admission::NoRoom);
        }
        let resume = hit.tokens();
        let started = self.scheduler.start_load(request, hit, &TablesOf(&self.blocks, id));
        let started = started.inspect_err(|_| self.blocks.free(id))?;
        self.pin(started.pins);
        Ok(if started.load.is_some() { Admission::Pending } else { Admission::Ready(resume) })
    }

    /// Declares that the cache holds the request's first `tokens` tokens and the `snapshots`, and
    /// that they will not be written again. Call this once the device has finished writing them,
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
        Ok(())
    }

    /// Adds generated tokens. Add a draft only when it has been accepted.
    pub fn append_tokens(&mut self, request: &Request, tokens: &[u32]) -> Result<()> {
        self.scheduler.append_tokens(request, tokens)
    }

    /// Frees the request's blocks. The request waits to be [admitted](Self::admit) again.
    pub fn preempt(&mut self, request: &Request) -> Result<()> {
        let had_blocks = self.scheduler.phase(request)?.has_blocks();
        self.scheduler.preempt(request)?;
        if had_blocks {
            self.free(request.id());
        }
        Ok(())
    }

    /// Ends a request in whatever state it is, and frees its blocks. `states` are its running
    /// recurrent states. The relay has put the pins on already, so the returned list is empty.
    pub fn finish(
        &mut self,
        request: Request,
        reason: FinishReason,
        states: &[Snapshot],
    ) -> Result<FinishedRequest> {
        let had_blocks = self.scheduler.phase(&request)?.has_blocks();
        let id = request.id();
        let tables = TablesOf(&self.blocks, id);
        let mut ended = self.scheduler.request_finished(request, reason, &tables, states);
        self.pin(std::mem::take(&mut ended.pins));
        if had_blocks {
            self.free(id);
        }
        Ok(ended)
    }

    /// Starts the transfers that earlier calls have asked for, and takes in those that have ended.
    /// The device must not be in a forward pass. Poll just before one, so that transfers overlap it.
    pub fn poll(&mut self) {
        let fence = self.worker.begin_step(self.scheduler.build_step());
        self.worker.end_step(fence);
        if let Some(report) = self.worker.take_report() {
            self.scheduler.handle_report(report);
        }
        let finished = self.scheduler.get_finished();
        let is_due = |at: &mut Instant| *at <= self.scheduler.now();
        self.admission_changed = self.first_lookup_deadline.take_if(is_due).is_some()
            || !(finished.loads.is_empty() && finished.unpins.is_empty());

        for verdict in finished.loads {
            if verdict.awaited && matches!(verdict.result, LoadResult::Failed(..)) {
                self.free(verdict.request);
            }
        }
        for request in finished.aborted {
            self.free(request);
        }
        for pin in finished.unpins {
            self.blocks.unpin(pin);
        }
    }

    /// Calls `waker` when a sleeping engine has something to do. `waker` is called from any thread,
    /// and must not block.
    pub fn set_waker(&mut self, waker: impl Fn() + Send + Sync + 'static) {
        let waker = Arc::new(waker);
        let for_worker = waker.clone();
        self.worker.set_waker(move || for_worker());
        self.scheduler.set_waker(move || waker());
    }

    /// How long an engine that has nothing to run may sleep, unless its [waker](Self::set_waker)
    /// is called. The time is zero if another turn is due now, and [`Duration::MAX`] with no deadline.
    /// A turn asks [`admit`](Self::admit) for the waiting requests between one poll and the next.
    pub fn max_sleep(&self) -> Duration {
        if self.admission_changed || self.scheduler.has_work_now() {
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

    /// The engine's allocator, to grow a request's tables or to fill the prefix cache.
    pub fn blocks_mut(&mut self) -> &mut B {
        &mut self.blocks
    }

    /// The scheduler, for its counts, its health, [`frees_expected`](Scheduler::frees_expected) and
    /// [`has_pending_work`](Scheduler::has_pending_work).
    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// The scheduler, for [`reject`](Scheduler::reject), [`drain`](Scheduler::drain), [`reset`](Scheduler::reset),
    /// [`give_up_decoder_leases`](Scheduler::give_up_decoder_leases) and cache events. Leave steps, and the calls for a request, to the relay.
    pub fn scheduler_mut(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }

    fn pin(&mut self, pins: impl IntoIterator<Item = Pin>) {
        for pin in pins {
            self.blocks.pin(pin);
        }
    }

    fn free(&mut self, request: RequestId) {
        self.blocks.free(request);
        self.admission_changed = true;
    }
}
