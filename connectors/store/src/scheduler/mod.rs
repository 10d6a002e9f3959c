//! The scheduler half. It has no index: others change the store, so each attempt asks it.

mod attempt;
mod health;
mod search;
mod survey;

use std::collections::HashMap;

use attempt::Attempt;
use kvrelay_core::connector::{
    Finish, Intent, JobResult, Load, Lookup, Offer, Outcome, Parting, Progress, RequestView,
    Runtime, Save, SchedulerConnector, SchedulerContext, Task,
};
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::{CacheIdentity, CacheSpec, Coverage, Payload, RequestId, Result, ensure};
use search::{Held, Searcher};
use survey::Survey;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::client::Client;
use crate::format::Class;
use crate::orders::{LoadOrder, SaveOrder};

/// A save ends as a whole, so a smaller one frees its blocks sooner.
const ENTRIES_PER_SAVE: usize = 32;
const SAVES_PER_POOL: usize = 8;
/// The driver's budget counts blocks, and any number of saves may hold the same ones.
const MAX_OPEN_SAVES: usize = 4096;

enum Memo {
    Saving,
    Loading,
}

pub(crate) struct Keeper {
    cache: CacheSpec,
    searcher: Searcher,
    runtime: Runtime,
    attempts: HashMap<RequestId, Attempt>,
    open_saves: usize,
    _ends_searches: DropGuard,
}

impl Keeper {
    pub(crate) fn new(client: Client, chunk: u32, context: &SchedulerContext) -> Result<Self> {
        let closed = CancellationToken::new();
        Ok(Self {
            cache: context.cache().clone(),
            searcher: Searcher::new(client, chunk, context.link(), closed.clone()),
            runtime: context.runtime()?,
            attempts: HashMap::new(),
            open_saves: 0,
            _ends_searches: closed.drop_guard(),
        })
    }

    fn keep(&mut self, request: &RequestView, computed: u32, available: &Coverage) -> Vec<Save> {
        let attempt = current(&mut self.attempts, request);
        let orders = attempt.orders(request, (computed, available), &self.cache, &self.searcher);
        let mut batches = self.batch(orders);
        let room = MAX_OPEN_SAVES.saturating_sub(self.open_saves);
        if batches.len() > room {
            self.searcher.link().count("saves_shed", (batches.len() - room) as u64);
            batches.truncate(room);
        }
        self.open_saves += batches.len();
        let save = |batch: Vec<SaveOrder>| {
            let coverage = batch.iter().flat_map(|order| {
                let groups = &self.searcher.classes[order.class].groups;
                groups.iter().map(|group| (*group, order.entry.tokens.clone()))
            });
            Save::new(coverage.collect(), Task::new(&batch).with_memo(Memo::Saving))
        };
        batches.into_iter().map(save).collect()
    }

    fn batch(&self, orders: Vec<SaveOrder>) -> Vec<Vec<SaveOrder>> {
        let pool = self.cache.groups().map(|(_, group)| group.num_blocks()).min().unwrap_or(0);
        let (mut batches, mut blocks) = (Vec::<Vec<_>>::new(), 0);
        for order in orders {
            let groups = self.searcher.classes[order.class].groups.iter();
            let groups = groups.filter_map(|id| self.cache.group(*id));
            let more: usize = groups.map(|group| group.table_span(&order.entry.tokens).len()).sum();
            blocks += more;
            match batches.last_mut() {
                Some(batch)
                    if batch.len() < ENTRIES_PER_SAVE
                        && blocks * SAVES_PER_POOL <= pool as usize =>
                {
                    batch.push(order)
                }
                _ => {
                    blocks = more;
                    batches.push(vec![order]);
                }
            }
        }
        batches
    }
}

fn current<'a>(
    attempts: &'a mut HashMap<RequestId, Attempt>,
    request: &RequestView,
) -> &'a mut Attempt {
    let attempt = attempts.entry(request.id()).or_default();
    if attempt.number != request.attempt() {
        *attempt = attempt.followed_by(request.attempt());
    }
    attempt
}

impl SchedulerConnector for Keeper {
    fn attach(&mut self, layout: &CacheLayout, _: &[Payload]) -> Result<()> {
        self.searcher.classes = Class::all_of(layout, self.searcher.chunk)?;
        self.searcher.link().tell_workers(Payload::encode(&self.searcher.classes));
        self.cache = layout.spec().clone();
        Ok(())
    }

    fn add_request(&mut self, _: &RequestView) -> Intent {
        Intent::default()
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        let (searcher, runtime) = (&self.searcher, &self.runtime);
        let survey = &mut current(&mut self.attempts, request).survey;
        survey.take_if(|survey| !survey.is_of(request));
        let survey = survey.get_or_insert_with(|| Survey::start(request, searcher, runtime));
        survey.advance(request, searcher, runtime);
        if survey.is_pending() {
            Lookup::pending()
        } else if survey.coverage.is_empty() {
            Lookup::miss()
        } else {
            Offer::new(survey.coverage.clone()).into()
        }
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        let attempt = current(&mut self.attempts, request);
        let (mut left, mut orders) = (load.coverage().clone(), Vec::new());
        // A snapshot's tail repeats the start of its chunk. From the end, whole chunks come first.
        for (&(point, class), held) in attempt.survey.iter().flat_map(|all| all.held.iter().rev()) {
            let Held::Whole(entry) = held else { continue };
            let mut wanted = Vec::new();
            for &group in &self.searcher.classes[class].groups {
                wanted.extend(left.group(group).within(entry.tokens.clone()).map(|of| (group, of)));
                left.remove(group, entry.tokens.clone());
            }
            if !wanted.is_empty() {
                attempt.loaded.insert((point, class));
                orders.push(LoadOrder { class, entry: entry.clone(), wanted });
            }
        }
        ensure!(left.is_empty(), Unavailable, "the request has changed since the offer was made");
        orders.reverse();
        Ok(Task::new(&orders).with_memo(Memo::Loading))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        current(&mut self.attempts, request).resumed_at.get_or_insert(progress.tokens().start);
        self.keep(request, progress.tokens().end, progress.available())
    }

    fn request_finished(&mut self, request: &RequestView, finish: &Finish<'_>) -> Parting {
        let saves = self.keep(request, 0, finish.available());
        self.attempts.remove(&request.id());
        saves.into_iter().fold(Parting::default(), Parting::with_save)
    }

    fn job_ended(&mut self, mut outcome: Outcome) {
        match (outcome.take_memo(), outcome.result()) {
            (Some(Memo::Saving), _) => self.open_saves = self.open_saves.saturating_sub(1),
            (Some(Memo::Loading), JobResult::Failed(_)) => {
                if let Some(attempt) = self.attempts.get_mut(&outcome.request()) {
                    attempt.suspicious = true;
                }
            }
            _ => {}
        }
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        // With the old identity the keys stay the same, and the store is not ours alone to clear.
        let same_keys = identity.fingerprint() == self.cache.identity().fingerprint();
        self.searcher.namespace = if same_keys { private_namespace() } else { 0 };
        self.cache = self.cache.with_identity(identity.clone());
        self.attempts.clear();
    }
}

fn private_namespace() -> u64 {
    tracing::warn!(
        "a reset kept the cache identity, so this engine shares the store with no other"
    );
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()) | 1
}
