//! The scheduler half. It has no index: others change the store, so each attempt asks it.

mod attempt;
mod damaged;
mod health;
mod herald;
mod metrics;
mod older;
mod ranks;
mod search;
mod survey;

use std::hash::{BuildHasher, RandomState};

use attempt::Attempt;
use health::Epoch;
use herald::{Herald, Notice};
use kvrelay_core::connector::{
    Finish, Gauge, Intent, JobResult, Load, Lookup, Offer, Outcome, Parting, Progress, RequestView,
    Runtime, Save, SchedulerConnector, SchedulerContext, Task,
};
use kvrelay_core::events::Medium;
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::tier::{Attempts, split_into_saves, split_load};
use kvrelay_core::{CacheIdentity, CacheSpec, Coverage, Payload, Result};
use older::OlderObjects;
use ranks::Work;
use search::{Keys, Searcher};
use survey::Survey;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::ObjectName;
use crate::client::Client;
use crate::format::Class;
use crate::orders::{Briefing, LoadOrder, Note, SaveOrder};

/// The driver's budget counts blocks, and any number of saves may hold the same ones.
const MAX_OPEN_SAVES: usize = 4096;
const PRIVATE: &str = "the weights have changed, so what this engine stores is private and it reads nothing of others";

/// What the scheduler keeps about a job until it ends.
struct Memo {
    work: Work,
    epoch: Epoch,
    /// The first objects of the entries that a save writes.
    heads: Vec<ObjectName>,
    /// Those entries' cache events.
    notices: Vec<Notice>,
}

pub(crate) struct Keeper {
    cache: CacheSpec,
    searcher: Searcher,
    runtime: Runtime,
    attempts: Attempts<Attempt>,
    open_saves: usize,
    herald: Option<Herald>,
    is_private: Gauge,
    _ends_searches: DropGuard,
}

impl Keeper {
    pub(crate) fn new(
        client: Client,
        chunk: u32,
        announced_entries: usize,
        context: &SchedulerContext,
    ) -> Result<Self> {
        metrics::export(&context.link());
        let herald = |announcer| Herald::new(announcer, context.link(), announced_entries);
        let (runtime, closed) = (context.runtime()?, CancellationToken::new());
        let mut keeper = Self {
            cache: context.cache().clone(),
            searcher: Searcher::new(client, chunk, context.link(), runtime.clone(), closed.clone()),
            runtime,
            attempts: Attempts::default(),
            open_saves: 0,
            herald: context.announcer(Medium::Storage).map(herald),
            is_private: context.link().gauge(metrics::PRIVATE),
            _ends_searches: closed.drop_guard(),
        };
        keeper.use_names_of(context.cache().identity(), false);
        Ok(keeper)
    }

    /// With `own_namespace`, objects get names that no other engine has, although its keys are theirs.
    fn use_names_of(&mut self, identity: &CacheIdentity, own_namespace: bool) {
        let searcher = &mut self.searcher;
        searcher.namespace = if own_namespace { RandomState::new().hash_one(()) | 1 } else { 0 };
        searcher.older = OlderObjects::of(identity).filter(|_| !own_namespace);
        let is_private = own_namespace || identity.is_private();
        self.is_private.set(is_private.into());
        searcher.link().set_remark(PRIVATE, is_private);
        if is_private {
            tracing::warn!("{PRIVATE}");
        }
    }

    fn keep(&mut self, request: &RequestView, computed: u32, available: &Coverage) -> Vec<Save> {
        let attempt = self.attempts.current(request, Attempt::restart);
        let orders = attempt.orders(request, (computed, available), &self.cache, &self.searcher);
        let mut batches = split_into_saves(&self.cache, orders, |order| {
            self.searcher.coverage(order.class, &order.entry)
        });
        let room = MAX_OPEN_SAVES.saturating_sub(self.open_saves);
        if batches.len() > room {
            self.searcher.link().count("saves_shed", (batches.len() - room) as u64);
            batches.truncate(room);
        }
        self.open_saves += batches.len();
        let save = |(coverage, batch): (Coverage, Vec<SaveOrder>)| {
            let notices = batch.iter().filter_map(|SaveOrder { class, entry, .. }| {
                Some(self.herald.as_ref()?.describe(
                    (request, Keys::Current),
                    &self.searcher,
                    *class,
                    entry,
                ))
            });
            let heads = batch.iter().map(|order| order.entry.head()).collect();
            let memo = Memo { heads, notices: notices.collect(), ..self.memo(Work::Save) };
            Save::new(coverage, Task::new(&batch).with_memo(memo))
        };
        batches.into_iter().map(save).collect()
    }

    /// A job that shows whether every rank can read the store, if that is in doubt.
    fn probe_ranks(&self) -> Option<Save> {
        self.searcher.health.start_rank_probe().then(|| {
            let task = Task::new(&Vec::<SaveOrder>::new()).with_memo(self.memo(Work::Probe));
            Save::new(Coverage::new(), task)
        })
    }

    fn memo(&self, work: Work) -> Memo {
        Memo { work, epoch: self.searcher.health.epoch(), heads: Vec::new(), notices: Vec::new() }
    }
}

impl SchedulerConnector for Keeper {
    fn attach(&mut self, layout: &CacheLayout, _: &[Payload]) -> Result<()> {
        self.searcher.classes = Class::all_of(layout, self.searcher.chunk)?;
        let (classes, tells_of_losses) = (self.searcher.classes.clone(), self.herald.is_some());
        self.searcher.link().tell_workers(Payload::encode(&Briefing { classes, tells_of_losses }));
        self.cache = layout.spec().clone();
        Ok(())
    }

    fn add_request(&mut self, _: &RequestView) -> Intent {
        Intent::default()
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        let (searcher, runtime) = (&self.searcher, &self.runtime);
        let Attempt { survey, offer_withheld, .. } =
            self.attempts.current(request, Attempt::restart);
        survey.take_if(|survey| {
            !survey.is_of(request) || survey.is_outdated(searcher.health.epoch())
        });
        let survey = survey
            .get_or_insert_with(|| Survey::start(request, searcher, runtime, self.herald.as_ref()));
        survey.advance(request, searcher, runtime, self.herald.as_mut());
        if survey.is_pending() {
            Lookup::pending()
        } else if survey.coverage.is_empty() {
            Lookup::miss()
        } else if !searcher.health.ranks_can_read() {
            if !std::mem::replace(offer_withheld, true) {
                searcher.link().count("offers_withheld", 1);
            }
            Lookup::miss()
        } else {
            Offer::new(survey.coverage.clone()).into()
        }
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        let attempt = self.attempts.current(request, Attempt::restart);
        let found = attempt.survey.iter().flat_map(|survey| &survey.held);
        let entries = found.filter_map(|(slot, held)| Some((*slot, held.whole()?)));
        let reads = split_load(load.coverage(), entries, |((_, class), entry)| {
            self.searcher.coverage(*class, entry)
        })?;
        let mut orders = Vec::new();
        for (wanted, (slot @ (_, class), entry)) in reads {
            attempt.loaded.insert(slot);
            orders.push(LoadOrder { class, entry: entry.clone(), wanted: wanted.iter().collect() });
        }
        Ok(Task::new(&orders).with_memo(self.memo(Work::Load)))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        let resumed_at = &mut self.attempts.current(request, Attempt::restart).resumed_at;
        let is_first_step = resumed_at.is_none();
        resumed_at.get_or_insert(progress.tokens().start);
        let probe = if is_first_step { self.probe_ranks() } else { None };
        let saves = self.keep(request, progress.tokens().end, progress.available());
        probe.into_iter().chain(saves).collect()
    }

    fn request_finished(&mut self, request: &RequestView, finish: &Finish<'_>) -> Parting {
        let saves = self.keep(request, 0, finish.available());
        self.attempts.remove(request.id());
        saves.into_iter().fold(Parting::default(), Parting::with_save)
    }

    fn job_ended(&mut self, mut outcome: Outcome) {
        let Some(Memo { work, epoch, heads, notices }) = outcome.take_memo() else { return };
        let Searcher { health, damaged, .. } = &self.searcher;
        let done = *outcome.result() == JobResult::Done;
        let (mut gone, mut access) = (Vec::new(), done.then_some(Ok(())));
        for note in outcome.notes().iter().flat_map(Payload::decode) {
            match note {
                Note::Gone(names) => gone.extend(names.into_iter().map(ObjectName::from_bytes)),
                Note::StillDamaged(heads) => {
                    heads.into_iter().for_each(|head| damaged.insert(ObjectName::from_bytes(head)))
                }
                Note::CannotRead(error) => access = Some(Err(error.context("on a rank"))),
            }
        }
        health.job_ended(work, epoch, access);
        match (work, outcome.result()) {
            (Work::Save, _) => self.open_saves = self.open_saves.saturating_sub(1),
            (Work::Probe, JobResult::Failed(_)) => self.searcher.link().count("probes_failed", 1),
            (Work::Load, JobResult::Failed(_)) => {
                if let Some(attempt) = self.attempts.get_mut(outcome.request()) {
                    attempt.suspicious = true;
                }
            }
            _ => {}
        }
        if done {
            heads.into_iter().for_each(|head| damaged.remove(head));
        }
        if let Some(herald) = &mut self.herald {
            herald.job_ended(if done { notices } else { Vec::new() }, &gone);
        }
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        // With the old identity the keys stay the same, and the store is not ours alone to clear.
        let same_keys = identity.fingerprint() == self.cache.identity().fingerprint();
        self.use_names_of(identity, same_keys);
        self.cache = self.cache.with_identity(identity.clone());
        self.attempts = Attempts::default();
        self.herald.iter_mut().for_each(Herald::clear);
    }
}
