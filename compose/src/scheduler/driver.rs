//! The scheduler's public calls.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use kvrelay_core::connector::{Placeholder, SchedulerConnector, SchedulerContext, Status};
use kvrelay_core::events::{BlockHash, CacheEvent};
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::{
    CacheIdentity, CacheSpec, Coverage, Error, Prompt, RankId, RequestId, Result, TransferParams,
    ensure,
};

use super::blocks::{BlockTables, Snapshot};
use super::hit::Hit;
use super::holds::Pins;
use super::jobs::{JobEvent, Purpose};
use super::loads::Loads;
use super::request::{Phase, RequestState};
use super::requests::{Request, Requests};
use super::results::{FinishReason, FinishedRequest, FinishedTransfers, Started};
use super::saves::Saves;
use super::shared::Shared;
use super::stats::{Health, Stats};
use super::{lookup, refusal};
use crate::messages::{Hello, JobId, LoadId, Report, Step};

/// The driver beside the engine's scheduler, which runs the stack's scheduler connectors. No call
/// waits for I/O.
///
/// For each request:
///
/// 1. [`add_request`](Self::add_request) when the request arrives.
/// 2. [`lookup`](Self::lookup) until that gives a [`Hit`]. End the request if there is a
///    [`refusal`](Self::refusal). Otherwise allocate and [`start_load`](Self::start_load), also
///    when there is nothing to load.
/// 3. If a load started, wait for its [`Verdict`](crate::Verdict). After a failure, go back to 2.
/// 4. [`computed`](Self::computed) for each step that runs the request. After
///    [`preempt`](Self::preempt), go back to 2.
/// 5. [`request_finished`](Self::request_finished), at any point.
///
/// [`phase`](Self::phase) says where a request stands, so the engine need not track that.
///
/// For each step: [`handle_report`](Self::handle_report) for what the workers have sent,
/// [`get_finished`](Self::get_finished), the calls above, then [`build_step`](Self::build_step).
/// Keep stepping while [`has_pending_work`](Self::has_pending_work).
pub struct Scheduler {
    pub(super) shared: Shared,
    pub(super) requests: Requests,
    loads: Loads,
    pub(super) saves: Saves,
    /// Whether a connector in the stack can take a remote prefill.
    hands_off: bool,
    /// When a drain stops the jobs that still run.
    drain_deadline: Option<Instant>,
    /// For the next `get_finished`.
    aborted: Vec<RequestId>,
    // Declared last, so that the connectors are dropped before their runtime.
    _context: SchedulerContext,
}

// The calls for one request.
impl Scheduler {
    /// Adds a request. `name` is the engine's own id, for logs, and need not be unique. With
    /// malformed `params`, the request is added and gets no transfer.
    pub fn add_request(
        &mut self,
        name: impl Into<String>,
        prompt: Prompt,
        params: TransferParams,
    ) -> Result<Request> {
        let added = self.requests.add(name.into(), prompt, params, &mut self.shared);
        added.inspect_err(|error| self.shared.metrics.count_refused_call(error))
    }

    /// Where the request stands.
    pub fn phase(&mut self, request: &Request) -> Result<Phase> {
        self.requests.call(request, &mut self.shared, |request, _| Ok(request.phase()))
    }

    /// The placeholders that are in the request's keys. They are the prefiller's if the prefiller
    /// had other media, and the engine's own prefix cache must then use these too.
    pub fn placeholders(&mut self, request: &Request) -> Result<Vec<Placeholder>> {
        self.requests.call(request, &mut self.shared, |request, _| Ok(request.view.placeholders()))
    }

    /// Adds generated tokens.
    pub fn append_tokens(&mut self, request: &Request, tokens: &[u32]) -> Result<()> {
        self.requests.call(request, &mut self.shared, |request, _| request.append_tokens(tokens))
    }

    /// Adds the engine's own hashes of the request's next blocks, which cache events then carry
    /// instead of our keys. Without events, this does nothing.
    ///
    /// Give the prompt's hashes before the first [`lookup`](Self::lookup): once a request has any
    /// hash, its blocks without one get no event. Tiers that keep replies also need the hashes of
    /// generated blocks, before `computed`. A [`rewind`](Self::rewind) drops the hashes that depend on the dropped tokens.
    pub fn append_block_hashes(
        &mut self,
        request: &Request,
        hashes: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<()> {
        let Some(size) = self.event_block_size() else { return Ok(()) };
        self.requests.call(request, &mut self.shared, |request, _| {
            let hashes = hashes.into_iter().map(|hash| BlockHash::new(hash.as_ref()));
            request.append_block_hashes(hashes.collect::<Result<_>>()?, size)
        })
    }

    /// Keeps only the first `tokens` tokens, as after a rejected draft. To go back past what has
    /// been declared final, [`preempt`](Self::preempt) first.
    pub fn rewind(&mut self, request: &Request, tokens: u32) -> Result<()> {
        let size = self.event_block_size();
        self.requests.call(request, &mut self.shared, |request, _| request.rewind(tokens, size))
    }

    /// Finds the longest hit. `local` is what the engine's own prefix cache has of the request:
    /// whole blocks, and state snapshots. The engine may ask as often as it likes.
    ///
    /// `None` means that a connector has not answered yet, so ask again in a later step. A slow
    /// connector is waited for only while it could lengthen the hit, and for at most
    /// `lookup_timeout_s`.
    pub fn lookup(&mut self, request: &Request, local: &Coverage) -> Result<Option<Hit>> {
        self.requests.call(request, &mut self.shared, |request, shared| {
            lookup::lookup(local, request, shared)
        })
    }

    /// The hit from the engine's own cache alone, at once. Use this for a request that must compute
    /// the rest of its prompt, as for prompt logprobs. Its KV may still be saved or handed off.
    pub fn local_hit(&mut self, request: &Request, local: &Coverage) -> Result<Hit> {
        self.requests.call(request, &mut self.shared, |request, shared| {
            lookup::local_hit(local, request, shared)
        })
    }

    /// Why the request must end with an error instead of running from `hit`, if it must. Ask after
    /// each lookup, with the hit that the engine would take. The reason is logged and counted once.
    ///
    /// A request is refused if it gets no remote prefill although it asked for one, and
    /// `kv_load_failure_policy` is `fail`. Whatever the policy, a request is refused if the engine
    /// would compute [placeholders](crate::Prompt::placeholder) whose media only the prefiller has.
    pub fn refusal(&mut self, request: &Request, hit: &Hit) -> Result<Option<Error>> {
        self.requests.call(request, &mut self.shared, |request, shared| {
            Ok(refusal::refusal(hit, self.hands_off, request, shared))
        })
    }

    /// Starts an attempt at `hit`, and loads what is [missing](Hit::missing) into the blocks that
    /// `tables` name. Call this for every admission. On an error, nothing has started.
    pub fn start_load(
        &mut self,
        request: &Request,
        hit: Hit,
        tables: &dyn BlockTables,
    ) -> Result<Started> {
        self.requests.call(request, &mut self.shared, |request, shared| {
            let load = self.loads.start(hit, tables, request, shared)?;
            Ok(Started { pins: shared.holds.take_pins(), load })
        })
    }

    /// Starts an attempt whose first `tokens` tokens the engine has got without this stack:
    /// `local_tokens` from its own cache, and the rest from a connector of its own. Call this
    /// instead of [`start_load`](Self::start_load), once that load has succeeded. It needs no lookup.
    ///
    /// The request's blocks must then hold all that the cache [needs](CacheSpec::needs) after
    /// `tokens`, because tiers may save it. The loaded tokens count as external, for no connector.
    pub fn resume_after_engine_load(
        &mut self,
        request: &Request,
        local_tokens: u32,
        tokens: u32,
    ) -> Result<()> {
        self.requests.call(request, &mut self.shared, |request, shared| {
            request.resume_after_engine_load(local_tokens, tokens, shared)
        })
    }

    /// The tokens that each connector would load if `hit` were started now.
    pub fn tokens_on_offer(&self, hit: &Hit) -> BTreeMap<String, u64> {
        hit.usage(|source| self.shared.connectors.name(source)).by_connector
    }

    /// The tokens that each connector is loading, for an engine that counts a hit as it starts.
    /// What in fact arrives is in [`FinishedRequest::usage`].
    pub fn tokens_under_way(&self, load: LoadId) -> BTreeMap<String, u64> {
        self.loads.tokens_under_way(load, &self.shared)
    }

    /// Declares that after the step being scheduled, the request's first `tokens` tokens and the
    /// `snapshots` are final. Drafts are not final until they are accepted.
    ///
    /// Call this before freeing the blocks that a sliding window leaves in this step.
    pub fn computed(
        &mut self,
        request: &Request,
        tokens: u32,
        tables: &dyn BlockTables,
        snapshots: &[Snapshot],
    ) -> Result<Pins> {
        self.requests.call(request, &mut self.shared, |request, shared| {
            self.saves.computed(tokens, tables, snapshots, request, shared)?;
            Ok(shared.holds.take_pins())
        })
    }

    /// Says that the engine has freed the request's blocks and will look the request up again.
    /// Pins stay until their jobs end, and a load under way still gets its verdict.
    pub fn preempt(&mut self, request: &Request) -> Result<()> {
        self.requests.call(request, &mut self.shared, |request, shared| {
            self.saves.leases.preempt(request.view.id(), shared);
            self.loads.end_attempt("the request was preempted", request, shared);
            Ok(())
        })
    }

    /// Ends a request, in whatever phase. `states` are its running recurrent states, which are
    /// final now. Put the returned pins on, then free the request's blocks as usual.
    ///
    /// With a drafter, [append](Self::append_tokens) the last sampled token first: the key of the
    /// reply's end covers that token.
    pub fn request_finished(
        &mut self,
        request: Request,
        reason: FinishReason,
        tables: &dyn BlockTables,
        states: &[Snapshot],
    ) -> FinishedRequest {
        match self.requests.remove(request) {
            Ok(mut request) => self.finish(&mut request, reason, Some((tables, states))),
            Err(error) => {
                self.shared.metrics.count_refused_call(&error);
                kvrelay_core::error_limited!(%error, "a request could not be finished");
                FinishedRequest::default()
            }
        }
    }

    /// Lets a prefiller free what it keeps for a request that this engine has refused to admit.
    pub fn reject(&mut self, params: TransferParams) {
        if let Ok(request) = self.add_request("rejected", Prompt::new([0]), params) {
            let _no_blocks = self.request_finished(request, FinishReason::Aborted, &(), &[]);
        }
    }

    /// Makes the engine's own tiers drop all that they have under the cache salt `salt`, as a request
    /// with [`TransferParams::DROP_CACHE_SALT`] does. It does not reach a shared store or the engine's
    /// prefix cache, and requests with that salt that are still running go on saving.
    pub fn drop_salt(&mut self, salt: &str) {
        let params = TransferParams::default().with_flag(TransferParams::DROP_CACHE_SALT, true);
        if let Ok(request) = self.add_request("drop_salt", Prompt::new([0]).salt(salt), params) {
            let _no_blocks = self.request_finished(request, FinishReason::Aborted, &(), &[]);
        }
    }

    pub(super) fn finish(
        &mut self,
        request: &mut RequestState,
        reason: FinishReason,
        blocks: Option<(&dyn BlockTables, &[Snapshot])>,
    ) -> FinishedRequest {
        let _entered = request.span.clone().entered();
        let shared = &mut self.shared;
        let kv_transfer_params = self.saves.request_finished(reason, blocks, request, shared);
        self.loads.end_attempt("the request has finished", request, shared);
        FinishedRequest {
            pins: shared.holds.take_pins(),
            kv_transfer_params,
            usage: request.usage.take(),
        }
    }

    fn event_block_size(&self) -> Option<u32> {
        self.shared.connectors.links.events().map(|queue| queue.block_size())
    }
}

// The calls for one step.
impl Scheduler {
    /// Closes the step that the engine has scheduled. Send the result to every rank.
    pub fn build_step(&mut self) -> Step {
        self.catch_up();
        let messages = self.shared.connectors.links.take_messages();
        for lease in messages.ended_leases {
            self.saves.leases.end(lease, &mut self.shared);
        }
        Step {
            messages: messages.for_workers,
            failed_loads: self.loads.take_failed(),
            ..self.shared.jobs.take_step()
        }
    }

    /// Takes in one rank's report. A repeated report, or one of an unknown job, changes nothing.
    pub fn handle_report(&mut self, report: Report) {
        // A report from before the last `attach` names no known job, and its failure is over.
        if let Some(error) = report.device_failure
            && report.ended.iter().any(|(job, _)| self.shared.jobs.contains(*job))
        {
            self.shared.jobs.handle_device_failure(report.rank, error);
            self.shared.export_outage();
        }
        for (job, end) in report.ended {
            self.shared.jobs.handle_end(job, report.rank, end, &mut self.shared.connectors);
            self.poll_job(job);
        }
    }

    /// The loads that have ended, and the pins that come off.
    pub fn get_finished(&mut self) -> FinishedTransfers {
        self.catch_up();
        FinishedTransfers {
            loads: self.loads.take_verdicts(&mut self.requests),
            unpins: self.shared.holds.take_unpins(),
            aborted: std::mem::take(&mut self.aborted),
        }
    }

    /// The cache events since the last call, in order. Take them in every step. There are none
    /// unless the scheduler was built [with events](crate::SchedulerBuilder::events).
    pub fn take_events(&mut self) -> Vec<CacheEvent> {
        self.shared.connectors.links.events().map(|queue| queue.take()).unwrap_or_default()
    }

    /// Whether the engine must keep stepping although it has no request to run.
    pub fn has_pending_work(&self) -> bool {
        self.shared.jobs.awaits_reports() || self.has_work_now()
    }

    /// Whether pins are due to come off soon, so that an engine short of blocks can wait instead
    /// of preempting. A save counts for its first `save_wait_s`. A load or a lease lasts as long as
    /// a peer likes, and so counts only if it is a lease that was ended to make room.
    pub fn frees_expected(&self) -> bool {
        self.shared.holds.has_unpins()
            || self.saves.has_recent_save(&self.shared)
            || self.saves.leases.frees_expected()
    }

    /// Says that the engine lacks `blocks` blocks. Call this whenever an allocation fails, before
    /// [`frees_expected`](Self::frees_expected).
    ///
    /// With `bidirectional_kv_xfer`, a decoder keeps finished requests pinned for their conversations'
    /// next turns. This ends the oldest of those leases, until as many pins are on their way off.
    pub fn give_up_decoder_leases(&mut self, blocks: usize) {
        self.saves.leases.give_up(blocks, &mut self.shared);
    }

    /// Calls `waker` when a connector has something for an idle engine. `waker` is called from any
    /// thread, and must not block. Deadlines do not call it: see
    /// [`next_deadline`](Self::next_deadline).
    pub fn set_waker(&mut self, waker: impl Fn() + Send + Sync + 'static) {
        self.shared.connectors.links.set_waker(waker);
    }

    /// When an engine that sleeps until its wakers are called must step anyway. A request whose
    /// lookup is pending has a deadline of its own, `lookup_timeout_s`.
    pub fn next_deadline(&self) -> Option<Instant> {
        let deadlines =
            [self.loads.next_deadline(), self.saves.leases.next_deadline(), self.drain_deadline];
        deadlines.into_iter().flatten().min()
    }

    /// Passes the end or the quarantine of a job to the load, save or lease that started it.
    fn poll_job(&mut self, job: JobId) {
        let shared = &mut self.shared;
        match shared.jobs.poll(job, &shared.connectors, &shared.metrics) {
            Some(JobEvent::Ended(job)) => match job.purpose {
                Purpose::Load(load) | Purpose::Zero(load) => {
                    let request = self.requests.get_mut(job.request);
                    self.loads.job_ended(load, job, request, shared);
                }
                Purpose::Save | Purpose::Lease | Purpose::DecoderLease => {
                    self.saves.job_ended(job, shared)
                }
            },
            Some(JobEvent::Quarantined { job, load, request, failure }) => {
                self.loads.quarantine(
                    load,
                    &[job],
                    failure,
                    self.requests.get_mut(request),
                    shared,
                );
            }
            None => {}
        }
    }

    /// Acts on what happens without a call: dropped handles, and deadlines in order of time.
    fn catch_up(&mut self) {
        for mut request in self.requests.remove_dropped() {
            if request.phase().has_blocks() {
                self.aborted.push(request.view.id());
            }
            let _no_pins = self.finish(&mut request, FinishReason::Aborted, None);
        }
        while let Some(due) = self.next_deadline()
            && due <= self.now()
        {
            self.loads.handle_timeout(due, &mut self.requests, &mut self.shared);
            self.saves.leases.handle_timeout(due, &mut self.shared);
            if self.drain_deadline == Some(due) {
                self.drain_deadline = None;
                self.stop_all_jobs("the engine is draining");
            }
        }
    }
}

// The calls for the engine as a whole.
impl Scheduler {
    pub(super) fn new(
        shared: Shared,
        loads: Loads,
        hands_off: bool,
        context: SchedulerContext,
    ) -> Self {
        Self {
            shared,
            requests: Requests::default(),
            loads,
            saves: Saves::default(),
            hands_off,
            drain_deadline: None,
            aborted: Vec::new(),
            _context: context,
        }
    }

    /// Learns the memory of every rank again, after [`Worker::attach`](crate::Worker::attach).
    /// Only the number of blocks may have changed.
    pub fn attach(&mut self, mut hellos: Vec<Hello>) -> Result<()> {
        let shared = &mut self.shared;
        ensure!(shared.jobs.is_empty(), Misuse, "memory cannot move while jobs run; drain first");
        hellos.sort_by_key(|hello| hello.rank);
        for (expected, hello) in (0..).map(RankId::new).zip(&hellos) {
            ensure!(
                hello.rank == expected,
                Config,
                "ranks count from 0 without gaps, but rank {} stands where {expected} should",
                hello.rank
            );
            ensure!(
                hello.connectors == shared.connectors.names,
                Config,
                "the stack is {:?} on the scheduler and {:?} on rank {expected}",
                shared.connectors.names,
                hello.connectors
            );
        }
        let (layouts, payloads): (Vec<_>, Vec<_>) =
            hellos.into_iter().map(|hello| (hello.layout, hello.payload)).unzip();
        let layout = CacheLayout::new(&shared.cache, layouts)?;
        let rules = |cache: &CacheSpec| -> Vec<_> {
            let groups = cache.groups();
            groups
                .map(|(_, group)| (group.retention(), group.block_size(), group.context_parallel()))
                .collect()
        };
        let (ours, theirs) = (rules(&shared.cache), rules(layout.spec()));
        ensure!(
            ours == theirs,
            Config,
            "the groups are {ours:?} on the scheduler and {theirs:?} on the ranks"
        );

        shared.connectors.root.attach(&layout, &payloads)?;
        shared.cache = layout.spec().clone();
        shared.jobs.set_ranks(payloads.len());
        shared.export_outage();
        Ok(())
    }

    /// Says that `rank` no longer exists, so that nothing can write to its memory. The rank's jobs
    /// fail, and the blocks that it kept in quarantine are unpinned.
    pub fn rank_gone(&mut self, rank: RankId) {
        for job in self.shared.jobs.handle_rank_gone(rank, &self.shared.connectors) {
            self.poll_job(job);
        }
        self.shared.export_outage();
    }

    /// Changes the cache identity, as after new weights. Every job is stopped, every connector
    /// forgets what it has, and requests that are already running save nothing more.
    pub fn reset(&mut self, identity: CacheIdentity) {
        self.stop_all_jobs("the cache was reset");
        let shared = &mut self.shared;
        if let Some(events) = shared.connectors.links.events() {
            events.reset();
        }
        shared.connectors.root.reset(&identity);
        shared.cache = shared.cache.with_identity(identity);
        for request in self.requests.in_order() {
            request.rekey(shared);
        }
    }

    /// Starts no more jobs, and stops those that still run after `within`. The drain is over when
    /// [`has_pending_work`](Self::has_pending_work) is false.
    ///
    /// A transfer that cannot be cancelled keeps the drain from ending. The engine may drop the
    /// drivers all the same, and the memory that the transfer writes to then stays allocated.
    pub fn drain(&mut self, within: Duration) {
        self.shared.draining = true;
        self.give_up_decoder_leases(usize::MAX);
        self.drain_deadline = Some(self.shared.deadline(within));
    }

    /// Starts jobs again after a [`drain`](Self::drain).
    pub fn resume(&mut self) {
        self.shared.draining = false;
        self.drain_deadline = None;
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        Stats {
            saves_dropped: self.shared.connectors.saves_dropped(),
            pins: self.shared.holds.pinned(),
            decoder_lease_pins: self.saves.leases.decoder_pins(),
            jobs_in_quarantine: self.shared.jobs.quarantined_jobs(),
            ..self.shared.metrics.stats()
        }
    }

    /// Each connector's status, endpoint and counters.
    pub fn health(&self) -> Health {
        let mut connectors = self.shared.connectors.links.sources();
        if let (Some(error), Some(root)) = (self.shared.jobs.outage(), connectors.first_mut()) {
            root.status = Status::Unhealthy(error);
        }
        Health { connectors }
    }

    /// Whether a step would do something now, as opposed to when a job ends.
    pub(crate) fn has_work_now(&self) -> bool {
        self.shared.holds.has_unpins()
            || self.loads.has_results()
            || self.shared.jobs.has_unsent()
            || self.shared.connectors.links.has_messages()
            || self.requests.has_dropped()
    }

    pub(crate) fn now(&self) -> Instant {
        self.shared.clock.now()
    }

    fn stop_all_jobs(&mut self, why: &str) {
        self.loads.cancel_all(why, &mut self.shared);
        self.shared.jobs.stop_all();
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler")
            .field("connectors", &self.shared.connectors.names)
            .field("requests", &self.requests.len())
            .finish_non_exhaustive()
    }
}
