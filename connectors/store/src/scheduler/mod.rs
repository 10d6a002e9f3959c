//! The scheduler connector. It keeps no index, because other engines change the store too. Each
//! attempt of a request asks the store what it has.

mod attempt;
mod damaged;
mod events;
mod health;
mod legacy;
mod lookup;
mod metrics;
mod own_saves;
mod rank_health;
mod search;
mod searcher;
mod uses;

use std::hash::{BuildHasher, RandomState};

use attempt::Attempt;
use events::{EntryEvents, EventTracker};
use health::Epoch;
use kvrelay_core::connector::{
    FinishActions, FinishInfo, Gauge, Intent, JobResult, Load, Lookup, Offer, Outcome, Progress,
    RequestView, Save, SchedulerConnector, SchedulerContext, Task,
};
use kvrelay_core::events::Medium;
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::tier::{Attempts, SavePoint, SaveRule, split_into_saves, split_load};
use kvrelay_core::{CacheIdentity, Coverage, Payload, Result, ensure};
use legacy::LegacyObjects;
use lookup::StoreLookup;
use own_saves::{EntryId, OwnSaves};
use rank_health::JobKind;
use search::FoundEntry;
use searcher::{Keys, Searcher};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::ObjectName;
use crate::client::Client;
use crate::format::{Class, Label};
use crate::messages::{JobNote, LoadOrder, SaveBatch, SaveOrder, SavePayload, WorkerSetup};

/// The most saves that may be unfinished. The driver limits only the blocks that saves pin, and any
/// number of saves may pin the same blocks.
const MAX_OPEN_SAVES: usize = 4096;
const PRIVATE: &str = "the weights have changed, so what this engine stores is private and it reads nothing of others";

/// What the scheduler keeps about a job until it ends.
struct Memo {
    kind: JobKind,
    epoch: Epoch,
    /// The heads of the entries that a save writes.
    heads: Vec<ObjectName>,
    /// The same entries, for [`OwnSaves`].
    entries: Vec<EntryId>,
    /// The cache events to publish for those entries if the save succeeds.
    events: Vec<EntryEvents>,
    /// How many entries the job deletes.
    tails_replaced: u64,
}

/// Decides what each request loads from the store and saves to it.
pub(crate) struct StoreScheduler {
    searcher: Searcher,
    attempts: Attempts<Attempt>,
    open_saves: usize,
    own_saves: OwnSaves,
    /// A lookup has been waiting for one of those saves.
    is_save_awaited: bool,
    tracker: Option<EventTracker>,
    is_private: Gauge,
    _cancel_searches: DropGuard,
}

impl StoreScheduler {
    pub(crate) fn new(
        client: Client,
        rule: SaveRule,
        (medium, announced_entries): (Medium, usize),
        context: &SchedulerContext,
    ) -> Result<Self> {
        metrics::export(&context.link());
        let tracker = |emitter| EventTracker::new(emitter, context.link(), announced_entries);
        let closed = CancellationToken::new();
        let mut scheduler = Self {
            searcher: Searcher::new(client, rule, closed.clone(), context)?,
            attempts: Attempts::default(),
            open_saves: 0,
            own_saves: OwnSaves::default(),
            is_save_awaited: false,
            tracker: context.event_emitter(medium).map(tracker),
            is_private: context.link().gauge(metrics::PRIVATE),
            _cancel_searches: closed.drop_guard(),
        };
        scheduler.use_names_of(context.cache().identity(), false);
        Ok(scheduler)
    }

    /// Makes the status follow the store also while the engine has no requests.
    pub(crate) fn probe_while_idle(&self) {
        self.searcher.health.probe_while_idle();
    }

    /// Names objects for `identity` from now on. With `own_namespace`, the names include a random
    /// number, so that no other engine shares them even though it has the same keys.
    fn use_names_of(&mut self, identity: &CacheIdentity, own_namespace: bool) {
        let searcher = &mut self.searcher;
        searcher.namespace = if own_namespace { RandomState::new().hash_one(()) | 1 } else { 0 };
        searcher.legacy = LegacyObjects::of(identity).filter(|_| !own_namespace);
        let is_private = own_namespace || identity.is_private();
        self.is_private.set(is_private.into());
        searcher.link().set_remark(PRIVATE, is_private);
        if is_private {
            tracing::warn!("{PRIVATE}");
        }
    }

    /// Returns the saves for the request's entries at `points`.
    fn keep(
        &mut self,
        request: &RequestView,
        points: Vec<SavePoint>,
        available: &Coverage,
    ) -> Vec<Save> {
        let attempt = self.attempts.current(request, Attempt::restart);
        let orders = attempt.orders(request, (points, available), &self.searcher);
        if orders.is_empty() {
            return Vec::new();
        }
        let used_at = attempt.uses.saving(&orders, &self.searcher);
        let label = Label::new(self.searcher.cache.identity().model_name(), request.salt());
        let mut batches = split_into_saves(&self.searcher.cache, orders, |order| {
            self.searcher.coverage(order.class, &order.entry)
        });
        let room = MAX_OPEN_SAVES.saturating_sub(self.open_saves);
        if batches.len() > room {
            self.searcher.link().count("saves_shed", (batches.len() - room) as u64);
            batches.truncate(room);
        }
        self.open_saves += batches.len();
        let save = |(coverage, batch): (Coverage, Vec<SaveOrder>)| {
            let events = batch.iter().filter_map(|SaveOrder { class, entry, .. }| {
                let tracker = self.tracker.as_ref()?;
                Some(tracker.describe((request, Keys::Current), &self.searcher, *class, entry))
            });
            let (events, chunk) = (events.collect(), self.searcher.rule.chunk);
            let heads = batch.iter().map(|order| order.entry.head()).collect();
            let entries = batch.iter().filter_map(|order| {
                self.own_saves.started(request, order.class, &order.entry.tokens, chunk)
            });
            let memo =
                Memo { heads, entries: entries.collect(), events, ..self.memo(JobKind::Save) };
            let batch = SaveBatch { orders: batch, label: label.clone(), used_at };
            Save::new(coverage, Task::new(&SavePayload::Write(batch)).with_memo(memo))
        };
        batches.into_iter().map(save).collect()
    }

    /// A job that shows whether every rank can read the store, if that is in doubt.
    fn probe_ranks(&self) -> Option<Save> {
        self.searcher.health.start_rank_probe().then(|| {
            let task = Task::new(&SavePayload::Probe).with_memo(self.memo(JobKind::Probe));
            Save::new(Coverage::new(), task)
        })
    }

    /// A job that deletes the tails which the request's conversation has left behind, if there are any.
    fn delete_replaced_tails(&mut self, request: &RequestView) -> Option<Save> {
        let (objects, entries) =
            self.attempts.get_mut(request.id())?.replaced_tails(request, &self.searcher);
        // Another branch of the conversation may be about to load one of them, and that load fails.
        if objects.is_empty() || !self.searcher.recomputes || self.open_saves >= MAX_OPEN_SAVES {
            return None;
        }
        self.open_saves += 1;
        let payload = SavePayload::Delete(objects.iter().map(|name| *name.as_bytes()).collect());
        let memo = Memo { tails_replaced: entries, ..self.memo(JobKind::Save) };
        Some(Save::new(Coverage::new(), Task::new(&payload).with_memo(memo)))
    }

    fn memo(&self, kind: JobKind) -> Memo {
        Memo {
            kind,
            epoch: self.searcher.health.epoch(),
            heads: Vec::new(),
            entries: Vec::new(),
            events: Vec::new(),
            tails_replaced: 0,
        }
    }
}

impl SchedulerConnector for StoreScheduler {
    fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()> {
        let ours = self.searcher.client.capped().and_then(|store| store.id_on_this_machine());
        for (rank, theirs) in ranks.iter().enumerate() {
            ensure!(
                theirs.decode::<Option<u64>>()? == ours,
                Config,
                "url: rank {rank} has another shm:// segment than the scheduler, as on another machine or in another container. Such an engine needs OffloadingConnector, or a store that all its ranks reach"
            );
        }
        self.searcher.classes = Class::all_of(layout, self.searcher.rule.chunk)?;
        let (classes, report_missing) = (self.searcher.classes.clone(), self.tracker.is_some());
        let setup = WorkerSetup { classes, report_missing };
        self.searcher.link().tell_workers(Payload::encode(&setup));
        self.searcher.cache = layout.spec().clone().into();
        Ok(())
    }

    fn add_request(&mut self, _: &RequestView) -> Intent {
        Intent::default()
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        let Self { searcher, own_saves, tracker, .. } = self;
        let Attempt { lookup, offer_withheld, uses, .. } =
            self.attempts.current(request, Attempt::restart);
        let epoch = searcher.health.epoch();
        lookup.take_if(|old| !old.is_for(request) || old.is_outdated(epoch));
        let lookup = lookup.get_or_insert_with(|| {
            StoreLookup::start(request, searcher, own_saves, uses, tracker.as_ref())
        });
        lookup.advance(request, searcher, own_saves, uses, tracker.as_mut());

        let has_hit = !lookup.coverage.is_empty();
        let answer = if !searcher.health.ranks_can_read() {
            if has_hit && !std::mem::replace(offer_withheld, true) {
                searcher.link().count("offers_withheld", 1);
            }
            Lookup::miss()
        } else {
            self.is_save_awaited |= !lookup.expected.is_empty();
            let answer =
                if has_hit { Offer::new(lookup.coverage.clone()).into() } else { Lookup::miss() };
            answer.expecting(lookup.expected.clone())
        };
        if lookup.is_pending() { answer.and_pending() } else { answer }
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        let attempt = self.attempts.current(request, Attempt::restart);
        let found = attempt.lookup.iter().flat_map(|lookup| &lookup.found);
        let entries = found.filter_map(|(address, found)| {
            Some((*address, found.readable()?, matches!(found, FoundEntry::Presumed(_))))
        });
        let reads = split_load(load.coverage(), entries, |((_, class), entry, _)| {
            self.searcher.coverage(*class, entry)
        })?;
        let mut orders = Vec::new();
        for (wanted, (address @ (_, class), entry, presumed)) in reads {
            attempt.loaded.insert(address);
            orders.push(LoadOrder {
                class,
                entry: entry.clone(),
                wanted: wanted.iter().collect(),
                presumed,
            });
        }
        Ok(Task::new(&orders).with_memo(self.memo(JobKind::Load)))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        let attempt = self.attempts.current(request, Attempt::restart);
        let points =
            attempt.points.after_step(request, progress, &self.searcher.cache, self.searcher.rule);
        let mut saves = Vec::new();
        if attempt.resumed_at.is_none() {
            attempt.resumed_at = Some(progress.tokens().start);
            if attempt.has_lost_a_hit(request, progress.tokens().start, &self.searcher.cache) {
                self.searcher.link().count("hits_lost_to_saves", 1);
            }
            saves.extend(self.probe_ranks());
            saves.extend(self.delete_replaced_tails(request));
        }
        saves.extend(self.keep(request, points, progress.available()));
        saves
    }

    fn request_finished(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
    ) -> FinishActions {
        let attempt = self.attempts.current(request, Attempt::restart);
        let points =
            attempt.points.at_finish(request, finish, &self.searcher.cache, self.searcher.rule);
        let saves = self.keep(request, points, finish.available());
        self.attempts.remove(request.id());
        saves.into_iter().fold(FinishActions::default(), FinishActions::with_save)
    }

    fn job_ended(&mut self, mut outcome: Outcome) {
        let Some(Memo { kind, epoch, heads, entries, events, tails_replaced }) =
            outcome.take_memo()
        else {
            return;
        };
        let Searcher { health, damaged, .. } = &self.searcher;
        let done = *outcome.result() == JobResult::Done;
        let (mut gone, mut access) = (Vec::new(), done.then_some(Ok(())));
        for note in outcome.notes().iter().flat_map(Payload::decode) {
            match note {
                JobNote::Gone(names) => gone.extend(names.into_iter().map(ObjectName::from_bytes)),
                JobNote::StillDamaged(heads) => {
                    for head in heads {
                        damaged.insert(ObjectName::from_bytes(head));
                    }
                }
                JobNote::CannotRead(error) => access = Some(Err(error.context("on a rank"))),
            }
        }
        health.job_ended(kind, epoch, access);
        match (kind, outcome.result()) {
            (JobKind::Save, _) => self.open_saves = self.open_saves.saturating_sub(1),
            (JobKind::Probe, JobResult::Failed(_)) => {
                self.searcher.link().count("probes_failed", 1)
            }
            (JobKind::Load, JobResult::Failed(_)) => {
                if let Some(attempt) = self.attempts.get_mut(outcome.request()) {
                    attempt.load_failed = true;
                }
            }
            _ => {}
        }
        if !entries.is_empty() {
            self.own_saves.ended(&entries, done);
            if std::mem::take(&mut self.is_save_awaited) {
                self.searcher.link().wake();
            }
        }
        if done && tails_replaced > 0 {
            self.searcher.link().count("tails_replaced", tails_replaced);
        }
        if done {
            for head in heads {
                damaged.remove(head);
            }
        }
        if let Some(tracker) = &mut self.tracker {
            tracker.job_ended(if done { events } else { Vec::new() }, &gone);
        }
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        // If the identity is unchanged, so are the keys, and objects of the old weights would still
        // hit. This engine may not clear a shared store, so it takes a namespace of its own.
        let same_keys = identity.fingerprint() == self.searcher.cache.identity().fingerprint();
        self.use_names_of(identity, same_keys);
        self.searcher.cache = self.searcher.cache.with_identity(identity.clone()).into();
        self.attempts = Attempts::default();
        if let Some(tracker) = &mut self.tracker {
            tracker.clear();
        }
    }
}
