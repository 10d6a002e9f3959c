//! The scheduler half: chooses what the ranks watch, and sees the order of the engine's calls.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kvrelay::connector::{
    Finish, Intent, JobResult, Lease, Link, Load, Lookup, Offer, Outcome, Parting, Progress,
    RequestView, Save, SchedulerConnector, SchedulerContext, Status, Task,
};
use kvrelay::geometry::CacheLayout;
use kvrelay::plan::Packing;
use kvrelay::{
    CacheIdentity, CacheSpec, Coverage, GroupId, Payload, RequestId, Result, TransferParams, error,
};
use parking_lot::Mutex;

use super::finding_log::Journal;
use super::messages::{Message, Order, Owner, Post};
use super::outstanding::Outstanding;
use super::prefix_index::{self, Entry, Shelf};
use super::spans::{self, Cell, Prefixes};
use super::step_counter::Metronome;
use super::{Breach, CheckingConfig, Finding, outbox, worker};

/// Later attempts run without pins. An engine that preempts where it could wait for them would
/// otherwise start a request that needs its whole pool over for ever.
const ATTEMPTS_WATCHED: u32 = 3;

enum Purpose {
    Timer,
    Watch,
    /// A watch of blocks that the table of this group must have.
    Demand(GroupId),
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
    /// From its hit to what is final, once it has computed.
    computed: Option<Range<u32>>,
    steps: usize,
    /// Another connector may have written where the checker's load did.
    load_failed: bool,
}

pub(super) struct Examiner {
    cache: CacheSpec,
    /// By rank, then by group.
    packings: Vec<Vec<Packing>>,
    link: Link,
    post: Post,
    journal: Arc<Mutex<Journal>>,
    healthy: bool,
    outstanding: Arc<Mutex<Outstanding>>,
    metronome: Metronome,
    shelf: Shelf,
    attempts: HashMap<RequestId, Attempt>,
    leases: HashMap<u64, Lease>,
    jobs_made: u64,
    /// The jobs of the last `computed`, until anything else is heard. The driver discards a lease
    /// within the call only if a table lacks its blocks, or if it starts no jobs at all, and then
    /// the timer in front goes first.
    just_made: Range<u64>,
}

impl Examiner {
    pub(super) fn new(
        config: &CheckingConfig,
        context: &SchedulerContext,
        journal: Arc<Mutex<Journal>>,
        outstanding: Arc<Mutex<Outstanding>>,
    ) -> Self {
        Self {
            cache: context.cache().clone(),
            packings: Vec::new(),
            link: context.link(),
            post: Post::new(context.link()),
            journal,
            healthy: true,
            outstanding,
            metronome: Metronome::new(config.hold_steps.get()),
            shelf: Shelf::new(config.keep_bytes),
            attempts: HashMap::new(),
            leases: HashMap::new(),
            jobs_made: 0,
            just_made: 0..0,
        }
    }

    fn found(&mut self, finding: &Finding) {
        finding.rule.counters().iter().for_each(|counter| self.link.count(counter, 1));
        if self.take_in(finding) {
            finding.log();
        }
    }

    /// Says whether the finding is new. The status keeps the first, which is the likeliest cause.
    fn take_in(&mut self, finding: &Finding) -> bool {
        if std::mem::take(&mut self.healthy) {
            self.link.set_status(Status::Unhealthy(error!(Misuse, "{finding}")));
        }
        self.journal.lock().add(finding)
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
        cells: Vec<Cell>,
        slot: Option<u64>,
        purpose: Purpose,
    ) -> Task {
        let attempt = self.attempt(request);
        let resumed = attempt.computed.as_ref().filter(|_| !attempt.load_failed);
        let loaded_until = resumed.map_or(0, |computed| computed.start);
        let id = self.jobs_made;
        self.jobs_made += 1;
        let order = Order { id, owner: Owner::of(request), due, cells, slot, loaded_until };
        self.outstanding.lock().add_job(&order);
        Task::new(&order).with_memo(Memo { id, due, purpose })
    }

    /// The timers, then a job for each list of cells.
    fn watch(&mut self, request: &RequestView, lists: Vec<(Purpose, Vec<Cell>)>) -> Vec<Save> {
        // Every step with a job has a message, so a rank can tell that it has missed one.
        self.post.send(Message::Tick(self.metronome.now()));
        let mut saves = Vec::new();
        for tick in self.metronome.wind() {
            let timer = self.task(request, tick, Vec::new(), None, Purpose::Timer);
            saves.push(Save::new(Coverage::new(), timer));
        }
        for (purpose, cells) in lists.into_iter().filter(|(_, cells)| !cells.is_empty()) {
            let (id, coverage) = (self.jobs_made, spans::coverage(&cells));
            let slot = if let Purpose::Keep(entry) = &purpose { Some(entry.slot) } else { None };
            let task = self.task(request, self.metronome.horizon(), cells, slot, purpose);
            // A plain save would wait for the budget, and take it from the other connectors.
            let (save, lease) = self.link.lease(coverage, task, Duration::MAX);
            self.leases.insert(id, lease);
            saves.push(save);
        }
        saves
    }

    fn cut(&self, request: &RequestView, coverage: &Coverage, fresh_from: u32) -> Vec<Cell> {
        let settled = spans::settled(&self.cache, coverage);
        self.attempts[&request.id()].prefixes.cut(&self.cache, &settled, fresh_from)
    }

    /// All that an attempt starts with. Then what is new, what a window leaves, and one older
    /// block of each group in turn.
    fn choose(&self, request: &RequestView, progress: &Progress<'_>) -> Vec<(Purpose, Vec<Cell>)> {
        let (step, turn) = (progress.tokens(), self.attempts[&request.id()].steps);
        let all = self.cut(request, progress.available(), step.start);
        let mut lists = Vec::new();
        for cells in all.chunk_by(|left, right| left.group == right.group) {
            let id = cells[0].group;
            let Some(group) = self.cache.group(id) else { continue };
            let leaves = |cell: &Cell| cell.tokens.end <= group.needs(step.end).start;
            let chosen = cells.iter().enumerate().filter(|(index, cell)| {
                turn == 0 || cell.fresh || leaves(cell) || *index == turn % cells.len()
            });
            // Tokens that enter and leave a window within one step may lie in scratch blocks.
            let (passing, needed) = chosen
                .map(|(_, cell)| cell.clone())
                .partition(|cell| cell.tokens.start >= step.start && leaves(cell));
            lists.extend([(Purpose::Demand(id), needed), (Purpose::Watch, passing)]);
        }
        lists
    }

    fn keep(
        &mut self,
        request: &RequestView,
        progress: &Progress<'_>,
    ) -> Option<(Purpose, Vec<Cell>)> {
        let point = prefix_index::point_to_keep(&self.cache, request, progress)?;
        let cells = self.cut(request, &self.cache.needs(point), progress.tokens().start);
        let on_rank = |packings: &Vec<Packing>| -> u64 {
            cells.iter().map(|cell| packings[cell.group.index()].buffer_bytes(&cell.tokens)).sum()
        };
        let bytes = self.packings.iter().map(on_rank).sum();
        // A cache that needs nothing has no job to end the reservation.
        let key = request.key(point).filter(|_| !cells.is_empty())?;
        Some((Purpose::Keep(self.shelf.reserve(key, point, bytes, &mut self.post)?), cells))
    }

    fn forget_if_over(&mut self, request: RequestId) {
        if self.outstanding.lock().close(request) {
            self.post.send(Message::ForgetRequest(request));
        }
    }
}

impl SchedulerConnector for Examiner {
    fn attach(&mut self, layout: &CacheLayout, _: &[Payload]) -> Result<()> {
        self.packings = layout.ranks().iter().map(worker::packings).collect::<Result<_>>()?;
        self.cache = layout.spec().clone();
        self.shelf.clear(&mut self.post);
        Ok(())
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        self.link.count("requests_added", 1);
        self.outstanding.lock().add_request(request.id(), request.name());
        Intent::default()
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        let limit = self.cache.longest_hit(request.tokens().len() as u32);
        self.shelf.longest(request, limit).map_or_else(Lookup::miss, |entry| {
            Offer::new(self.cache.needs(entry.tokens)).keeping(entry).into()
        })
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        let entry = load.guard::<Arc<Entry>>();
        let entry = entry.ok_or_else(|| error!(Misuse, "the offer is another connector's"))?;
        let mut prefixes = Prefixes::default();
        prefixes.grow_to(request.tokens());
        let cells = prefixes.cut(&self.cache, load.coverage(), u32::MAX);
        Ok(self.task(request, self.metronome.horizon(), cells, Some(entry.slot), Purpose::Load))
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

    fn request_finished(&mut self, request: &RequestView, finish: &Finish<'_>) -> Parting {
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
            let cells = self.cut(request, finish.available(), u32::MAX);
            saves = self.watch(request, vec![(Purpose::Watch, cells)]);
        }
        self.link.count("requests_finished", 1);
        self.attempts.remove(&request.id());
        self.outstanding.lock().finish_request(request.id());
        self.forget_if_over(request.id());
        saves.into_iter().fold(Parting::default(), Parting::with_save)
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
                self.take_in(&finding);
            }
        }
        match purpose {
            Purpose::Timer if self.metronome.timer_ended(due) => {
                self.post.send(Message::Tick(self.metronome.now()));
            }
            Purpose::Demand(group) if self.just_made.contains(&id) => {
                let detail = "at `computed`, its table lacks a block that the step reads or writes";
                let finding = Finding::new(Breach::BlockFreedEarly, detail)
                    .of_request(self.outstanding.lock().name(request));
                self.found(&Finding { group: Some(group), ..finding });
            }
            Purpose::Keep(entry) if done => Shelf::publish(&entry),
            Purpose::Keep(entry) => self.shelf.remove(entry.slot, &mut self.post),
            Purpose::Load if !done => {
                self.attempts.entry(request).and_modify(|attempt| attempt.load_failed = true);
            }
            _ => {}
        }
        self.leases.remove(&id);
        self.outstanding.lock().end_job(due, id, done);
        self.forget_if_over(request);
        let lost = self.outstanding.lock().take_lost();
        lost.iter().for_each(|finding| self.found(finding));
    }

    fn reset(&mut self, _: &CacheIdentity) {
        self.just_made = 0..0;
        self.shelf.clear(&mut self.post);
        // Running requests finish with nothing available now, just as dropped ones do.
        self.attempts.clear();
    }
}
