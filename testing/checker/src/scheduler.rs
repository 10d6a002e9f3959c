//! The scheduler connector: chooses the blocks that the ranks watch, and checks the order of the
//! engine's calls.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kvrelay::connector::{
    FinishActions, FinishInfo, Intent, JobResult, Lease, Link, Load, Lookup, Offer, Outcome,
    Progress, RequestView, Save, SchedulerConnector, SchedulerContext, Status, Task,
};
use kvrelay::geometry::CacheLayout;
use kvrelay::plan::Packing;
use kvrelay::{
    CacheIdentity, CacheSpec, Coverage, GroupId, Payload, RequestId, Result, TransferParams, error,
};
use parking_lot::Mutex;

use super::finding_log::FindingLog;
use super::messages::{JobSpec, Message, MessageSender, Owner};
use super::outstanding::Outstanding;
use super::prefix_index::{self, Entry, PrefixIndex};
use super::spans::{self, BlockSpan, Prefixes};
use super::step_counter::StepCounter;
use super::{Breach, CheckingConfig, Finding, outbox, worker};

/// Later attempts of a request are not watched, and so take no pins. Otherwise an engine that
/// preempts instead of waiting for pins would restart for ever a request that needs its whole pool.
const ATTEMPTS_WATCHED: u32 = 3;

/// Why a job was started.
enum Purpose {
    /// To count steps. See [`StepCounter`].
    Timer,
    /// To see whether pinned blocks change.
    Watch,
    /// The same, for blocks that must be in this group's block table.
    WatchRequired(GroupId),
    /// To keep a prefix, so that there is something to load later.
    Keep(Arc<Entry>),
    Load,
}

struct Memo {
    id: u64,
    due: u64,
    purpose: Purpose,
}

#[derive(Default)]
struct Attempt {
    number: u32,
    prefixes: Prefixes,
    /// From the end of the hit to the last final token. `None` before the first step.
    computed: Option<Range<u32>>,
    steps: usize,
    /// The checker's load failed, so another connector may have written the same blocks.
    load_failed: bool,
}

pub(super) struct CheckingScheduler {
    cache: CacheSpec,
    /// By rank, then by group.
    packings: Vec<Vec<Packing>>,
    link: Link,
    sender: MessageSender,
    finding_log: Arc<Mutex<FindingLog>>,
    healthy: bool,
    outstanding: Arc<Mutex<Outstanding>>,
    step_counter: StepCounter,
    prefix_index: PrefixIndex,
    attempts: HashMap<RequestId, Attempt>,
    leases: HashMap<u64, Lease>,
    jobs_made: u64,
    /// The ids of the jobs that the last `computed` returned, until any other event. If the driver
    /// discards one of these at once, a block was missing from the table. The only other cause is a
    /// driver that starts no jobs at all, and then the timer, which comes first, clears this range.
    just_made: Range<u64>,
}

impl CheckingScheduler {
    pub(super) fn new(
        config: &CheckingConfig,
        context: &SchedulerContext,
        finding_log: Arc<Mutex<FindingLog>>,
        outstanding: Arc<Mutex<Outstanding>>,
    ) -> Self {
        Self {
            cache: context.cache().clone(),
            packings: Vec::new(),
            link: context.link(),
            sender: MessageSender::new(context.link()),
            finding_log,
            healthy: true,
            outstanding,
            step_counter: StepCounter::new(config.hold_steps.get()),
            prefix_index: PrefixIndex::new(config.keep_bytes),
            attempts: HashMap::new(),
            leases: HashMap::new(),
            jobs_made: 0,
            just_made: 0..0,
        }
    }

    fn found(&mut self, finding: &Finding) {
        for counter in &finding.rule.counters() {
            self.link.count(counter, 1);
        }
        if self.record(finding) {
            finding.log();
        }
    }

    /// Returns whether the finding is new. The status keeps the first, which is the likeliest
    /// cause.
    fn record(&mut self, finding: &Finding) -> bool {
        if std::mem::take(&mut self.healthy) {
            self.link.set_status(Status::Unhealthy(error!(Misuse, "{finding}")));
        }
        self.finding_log.lock().add(finding)
    }

    fn attempt(&mut self, request: &RequestView) -> &mut Attempt {
        let attempt = self.attempts.entry(request.id()).or_default();
        if attempt.number != request.attempt() {
            *attempt = Attempt { number: request.attempt(), ..Attempt::default() };
        }
        attempt
    }

    fn task(
        &mut self,
        request: &RequestView,
        due: u64,
        spans: Vec<BlockSpan>,
        slot: Option<u64>,
        purpose: Purpose,
    ) -> Task {
        let attempt = self.attempt(request);
        let resumed = attempt.computed.as_ref().filter(|_| !attempt.load_failed);
        let loaded_until = resumed.map_or(0, |computed| computed.start);
        let id = self.jobs_made;
        self.jobs_made += 1;
        let spec = JobSpec { id, owner: Owner::of(request), due, spans, slot, loaded_until };
        self.outstanding.lock().add_job(&spec);
        Task::new(&spec).with_memo(Memo { id, due, purpose })
    }

    /// Makes the jobs of one step: the timers, then one for each list of spans.
    fn watch(&mut self, request: &RequestView, lists: Vec<(Purpose, Vec<BlockSpan>)>) -> Vec<Save> {
        // Every step with a job has a message, so a rank can tell that it has missed one.
        self.sender.send(Message::Tick(self.step_counter.now()));
        let mut saves = Vec::new();
        for tick in self.step_counter.extend_horizon() {
            let timer = self.task(request, tick, Vec::new(), None, Purpose::Timer);
            saves.push(Save::new(Coverage::new(), timer));
        }
        for (purpose, spans) in lists.into_iter().filter(|(_, spans)| !spans.is_empty()) {
            let (id, coverage) = (self.jobs_made, spans::coverage(&spans));
            let slot = if let Purpose::Keep(entry) = &purpose { Some(entry.slot) } else { None };
            let task = self.task(request, self.step_counter.horizon(), spans, slot, purpose);
            // A lease, because a plain save would wait for the save budget and use up the other
            // connectors' share.
            let (save, lease) = self.link.lease(coverage, task, Duration::MAX);
            self.leases.insert(id, lease);
            saves.push(save);
        }
        saves
    }

    fn cut(&self, request: &RequestView, coverage: &Coverage, fresh_from: u32) -> Vec<BlockSpan> {
        let whole_pages = spans::whole_pages(&self.cache, coverage);
        self.attempts[&request.id()].prefixes.cut(&self.cache, &whole_pages, fresh_from)
    }

    /// The spans to watch after a step. In an attempt's first step that is all of them. Later it is
    /// the new ones, those that a window leaves, and one older block of each group in turn.
    fn choose(
        &self,
        request: &RequestView,
        progress: &Progress<'_>,
    ) -> Vec<(Purpose, Vec<BlockSpan>)> {
        let (step, turn) = (progress.tokens(), self.attempts[&request.id()].steps);
        let all = self.cut(request, progress.available(), step.start);
        let mut lists = Vec::new();
        for spans in all.chunk_by(|left, right| left.group == right.group) {
            let id = spans[0].group;
            let Some(group) = self.cache.group(id) else { continue };
            let (sinks, window) = (group.sinks(step.end), group.needs(step.end));
            let leaves = |span: &BlockSpan| {
                sinks.end <= span.tokens.start && span.tokens.end <= window.start
            };
            let chosen = spans.iter().enumerate().filter(|(index, span)| {
                turn == 0 || span.fresh || leaves(span) || *index == turn % spans.len()
            });
            // Tokens that enter and leave a window within one step may lie in scratch blocks.
            let (passing, needed) = chosen
                .map(|(_, span)| span.clone())
                .partition(|span| span.tokens.start >= step.start && leaves(span));
            lists.extend([(Purpose::WatchRequired(id), needed), (Purpose::Watch, passing)]);
        }
        lists
    }

    fn keep(
        &mut self,
        request: &RequestView,
        progress: &Progress<'_>,
    ) -> Option<(Purpose, Vec<BlockSpan>)> {
        let point = prefix_index::point_to_keep(&self.cache, request, progress)?;
        let spans = self.cut(request, &self.cache.needs(point), progress.tokens().start);
        let on_rank = |packings: &Vec<Packing>| -> u64 {
            spans.iter().map(|span| packings[span.group.index()].buffer_bytes(&span.tokens)).sum()
        };
        let bytes = self.packings.iter().map(on_rank).sum();
        // With no spans there would be no job, and nothing would end the reservation.
        let key = request.key(point).filter(|_| !spans.is_empty())?;
        Some((
            Purpose::Keep(self.prefix_index.reserve(key, point, bytes, &mut self.sender)?),
            spans,
        ))
    }

    fn forget_if_over(&mut self, request: RequestId) {
        if self.outstanding.lock().close(request) {
            self.sender.send(Message::ForgetRequest(request));
        }
    }
}

impl SchedulerConnector for CheckingScheduler {
    fn attach(&mut self, layout: &CacheLayout, _: &[Payload]) -> Result<()> {
        self.packings = layout.ranks().iter().map(worker::packings).collect::<Result<_>>()?;
        self.cache = layout.spec().clone();
        self.prefix_index.clear(&mut self.sender);
        Ok(())
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        self.link.count("requests_added", 1);
        self.outstanding.lock().add_request(request.id(), request.name());
        Intent::default()
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        let limit = self.cache.longest_hit(request.tokens().len() as u32);
        self.prefix_index.longest(request, limit).map_or_else(Lookup::miss, |entry| {
            Offer::new(self.cache.needs(entry.tokens)).keeping(entry).into()
        })
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        let entry = load.guard::<Arc<Entry>>();
        let entry = entry.ok_or_else(|| error!(Misuse, "the offer is another connector's"))?;
        let mut prefixes = Prefixes::default();
        prefixes.grow_to(request.tokens());
        let spans = prefixes.cut(&self.cache, load.coverage(), u32::MAX);
        Ok(self.task(request, self.step_counter.horizon(), spans, Some(entry.slot), Purpose::Load))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        let (step, attempt) = (progress.tokens(), self.attempt(request));
        attempt.prefixes.grow_to(&request.tokens()[..step.end as usize]);
        attempt.computed.get_or_insert(step.clone()).end = step.end;
        if request.attempt() >= ATTEMPTS_WATCHED {
            return Vec::new();
        }
        let mut lists = self.choose(request, progress);
        lists.extend(self.keep(request, progress));
        self.attempt(request).steps += 1;
        let first = self.jobs_made;
        let saves = self.watch(request, lists);
        self.just_made = first..self.jobs_made;
        saves
    }

    fn request_finished(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
    ) -> FinishActions {
        self.just_made = 0..0;
        let mut saves = Vec::new();
        // An attempt that never computed has no fence, and may share blocks that are being written.
        if let Some(computed) = self.attempt(request).computed.clone() {
            let has_blocks = self
                .cache
                .groups()
                .any(|(_, group)| !group.is_recurrent() && !group.needs(computed.end).is_empty());
            let limited = request.params().number(TransferParams::MAX_OFFLOAD_TOKENS) != Ok(None);
            if has_blocks && !limited && finish.available().is_empty() {
                let detail = "it was running, so its pins could not be handed to the engine";
                self.found(&Finding::new(Breach::HandleDropped, detail).of_request(request.name()));
            }
            let spans = self.cut(request, finish.available(), u32::MAX);
            saves = self.watch(request, vec![(Purpose::Watch, spans)]);
        }
        self.link.count("requests_finished", 1);
        self.attempts.remove(&request.id());
        self.outstanding.lock().finish_request(request.id());
        self.forget_if_over(request.id());
        saves.into_iter().fold(FinishActions::default(), FinishActions::with_save)
    }

    fn job_ended(&mut self, mut outcome: Outcome) {
        let Some(Memo { id, due, purpose }) = outcome.take_memo() else { return };
        let (request, result) = (outcome.request(), outcome.result());
        let (done, discarded) = (*result == JobResult::Done, *result == JobResult::Discarded);
        if !discarded || matches!(purpose, Purpose::Timer) {
            self.just_made = 0..0;
        }
        if let JobResult::Failed(error) = result {
            for finding in outbox::received(error) {
                self.record(&finding);
            }
        }
        match purpose {
            Purpose::Timer if self.step_counter.timer_ended(due) => {
                self.sender.send(Message::Tick(self.step_counter.now()));
            }
            Purpose::WatchRequired(group) if self.just_made.contains(&id) => {
                let detail = "at `computed`, its table lacks a block that the step reads or writes";
                let finding = Finding::new(Breach::BlockFreedEarly, detail)
                    .of_request(self.outstanding.lock().name(request));
                self.found(&Finding { group: Some(group), ..finding });
            }
            Purpose::Keep(entry) if done => PrefixIndex::publish(&entry),
            Purpose::Keep(entry) => self.prefix_index.remove(entry.slot, &mut self.sender),
            Purpose::Load if !done => {
                self.attempts.entry(request).and_modify(|attempt| attempt.load_failed = true);
            }
            _ => {}
        }
        self.leases.remove(&id);
        self.outstanding.lock().end_job(due, id, done);
        self.forget_if_over(request);
        let lost = self.outstanding.lock().take_lost();
        if let Some(finding) = lost {
            self.found(&finding);
        }
    }

    fn reset(&mut self, _: &CacheIdentity) {
        self.just_made = 0..0;
        self.prefix_index.clear(&mut self.sender);
        // After a reset, running requests finish with nothing available, and must not be taken for
        // dropped handles.
        self.attempts.clear();
    }
}
