//! The scheduler connector of a tier that one engine owns.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;

use super::index::{Entry, Index, SaltId, id_of};
use super::saves::tokens_to_save;
use super::{
    Attempts, EvictionOrder, Packings, SavePoint, SavePoints, SaveRule, split_into_saves,
    split_load,
};
use crate::connector::{
    FinishActions, FinishInfo, Gauge, Intent, JobResult, Link, Load, Lookup, Offer, Outcome,
    Progress, RequestView, Save, SchedulerConnector, SchedulerContext, Task,
};
use crate::events::{EventEmitter, Medium, PendingAnnouncement};
use crate::geometry::CacheLayout;
use crate::{CacheIdentity, CacheSpec, Coverage, GroupId, Payload, Result, ensure, error};

type Entries = Vec<Arc<Entry>>;

/// The entries that a task pins, which keeps them from eviction until the task ends.
enum Memo {
    /// Each with the cache event to publish once it is saved.
    Saving(Vec<(Option<PendingAnnouncement>, Arc<Entry>)>),
    Loading(Entries),
}

/// What one attempt of a request has loaded and saved.
#[derive(Default)]
struct Attempt {
    points: SavePoints,
    has_computed: bool,
    /// The prompt's entries. They stay pinned during its prefill, so that saving its tail cannot
    /// evict its head.
    kept: Entries,
    /// The entries that it has loaded, pinned for the same time.
    loaded: Entries,
    /// The ids that the eviction order has been told of, from the prompt's head.
    reported: Vec<u64>,
    /// An entry found no room. No later one is saved, because a prefix with a hole cannot hit.
    out_of_room: bool,
    /// The bytes that the attempt may still save, once the eviction order has been asked.
    allowance: Option<u64>,
    /// An entry was beyond the allowance, and so are all later ones.
    over_allowance: bool,
    /// The id and the bytes of each such entry, by its end and its group, until it is reported. A
    /// position comes up twice if its state snapshot arrives late.
    declined: BTreeMap<(u32, GroupId), (u64, u64)>,
}

impl Attempt {
    /// Unpins the prompt's entries, and marks them as the most recently used. The load and the
    /// saves after it are reported together, or a policy would count one request as two.
    fn unpin(&mut self, index: &mut Index) {
        let pinned = self.kept.drain(..).chain(self.loaded.drain(..));
        let mut ends: Vec<_> = pinned.map(|entry| (entry.tokens.end, id_of(entry.key))).collect();
        ends.extend(self.declined.iter().map(|((end, _), (id, _))| (*end, *id)));
        if ends.is_empty() {
            return;
        }
        ends.sort_by_key(|(end, _)| *end);
        let repeated = self.reported.len();
        let mut seen: HashSet<u64> = self.reported.iter().copied().collect();
        self.reported.extend(ends.iter().map(|(_, id)| *id).filter(|id| seen.insert(*id)));
        let declined = std::mem::take(&mut self.declined).into_values().collect();
        if self.reported.len() > repeated {
            index.report(&self.reported, repeated, declined);
        }
    }

    fn restart(mut self, index: &mut Index) -> Self {
        self.unpin(index);
        Self::default()
    }
}

/// Computes what an entry takes of the budget.
struct EntrySizes {
    ranks: Vec<Packings>,
    emitter: Option<EventEmitter>,
    /// What a chunk takes in each group that has an entry for every chunk.
    chunks: Vec<(GroupId, u64)>,
}

impl EntrySizes {
    fn bytes(&self, group: GroupId, tokens: &Range<u32>) -> u64 {
        let event = self.emitter.as_ref().map_or(0, |events| events.bytes_kept_for(tokens));
        let packings = self.ranks.iter().flat_map(|rank| rank.get(group));
        let buffers = packings.map(|packing| packing.buffer_bytes(tokens));
        buffers.fold(TierScheduler::entry_overhead(self.ranks.len()) + event, u64::saturating_add)
    }

    /// The id and the bytes of each entry for a whole chunk that the request may save.
    fn of_prompt(&self, request: &RequestView, chunk: u32) -> Vec<(u64, u64)> {
        let keys = (1..=tokens_to_save(request, SaveRule::new(chunk)) / chunk)
            .filter_map(|n| request.key(n * chunk));
        let entries = |key| self.chunks.iter().map(move |(id, bytes)| (id_of((key, *id)), *bytes));
        keys.flat_map(entries).collect()
    }
}

/// The scheduler connector of a tier that one engine owns, such as host memory. The
/// [module's page](super) says what the tier's worker connector must do.
///
/// It keeps each prompt's whole chunks and its state snapshots, for every cache group. An entry
/// is offered once every rank has saved it, is dropped if a copy of it fails, and is never evicted
/// while an offer, a job or a running prefill is using it. If the engine wants cache events, it
/// publishes them. It counts `evictions`, and `prompts_cut_short` when a prompt's tail finds no room
/// or the eviction order [gives it none](EvictionOrder::room_for). With
/// [replies](Self::with_replies), it counts `tails_replaced` too. It drops a [salt](RequestView::salt_to_drop)
/// when a request asks for that, and counts `entries_erased`.
pub struct TierScheduler {
    cache: CacheSpec,
    rule: SaveRule,
    budget_key: &'static str,
    link: Link,
    sizes: EntrySizes,
    index: Index,
    attempts: Attempts<Attempt>,
}

impl TierScheduler {
    /// A tier that keeps chunks of `chunk` tokens in `budget` bytes, for all ranks together. Its
    /// cache events name `medium`. By default it evicts the least recently used entry.
    pub fn new(context: &SchedulerContext, medium: Medium, chunk: u32, budget: u64) -> Self {
        Self {
            cache: context.cache().clone(),
            rule: SaveRule::new(chunk),
            budget_key: "the tier's budget",
            link: context.link(),
            sizes: EntrySizes {
                ranks: Vec::new(),
                emitter: context.event_emitter(medium),
                chunks: Vec::new(),
            },
            index: Index::new(budget, context.link()),
            attempts: Attempts::default(),
        }
    }

    /// Whether to keep generated tokens too, and the tails of each prompt and reply. A tail is dropped
    /// once a request has run that has both that tail and a later one in its prompt.
    #[must_use]
    pub fn with_replies(self, replies: bool) -> Self {
        Self { rule: self.rule.with_replies(replies), ..self }
    }

    /// Evicts in `order` instead.
    #[must_use]
    pub fn with_eviction(mut self, order: impl EvictionOrder + 'static) -> Self {
        self.index.order = Box::new(order);
        self
    }

    /// Names the config key that sets the budget. Start-up fails if the budget cannot hold one
    /// chunk, and the error then names this key.
    #[must_use]
    pub fn with_budget_key(self, key: &'static str) -> Self {
        Self { budget_key: key, ..self }
    }

    /// Keeps `gauge` at the bytes of the budget that are in use.
    #[must_use]
    pub fn with_usage_gauge(self, gauge: Gauge) -> Self {
        self.index.report_usage_to(gauge);
        self
    }

    /// The bytes that each entry is charged for bookkeeping, in an engine with so many `ranks`.
    /// Its buffers and its cache event come on top.
    pub const fn entry_overhead(ranks: usize) -> u64 {
        let (index, eviction_order, on_each_rank) = (384, 640, 192);
        index + eviction_order + on_each_rank * ranks as u64
    }

    fn attempt(&mut self, request: &RequestView) -> &mut Attempt {
        self.attempts.current(request, |ended| ended.restart(&mut self.index))
    }

    /// The saved entries of the request's tokens, in order of where they end. This goes on past a
    /// missing chunk, since the driver decides which ranges make a hit.
    fn find(&self, request: &RequestView) -> Entries {
        let (mut found, chunk) = (Entries::new(), self.rule.chunk);
        for start in (0..request.tokens().len() as u32).step_by(chunk as usize) {
            let Some(chunk_start) = request.key(start) else { break };
            let ends = self.index.inner_ends(chunk_start).chain([start + chunk]);
            for key in ends.map_while(|end| request.key(end)) {
                let entries = self.cache.groups().filter_map(|(id, _)| self.index.get((key, id)));
                found.extend(entries.filter(|entry| entry.is_ready()).cloned());
            }
        }
        found
    }

    /// Drops the tails of the conversation's earlier turns, apart from the last. That one stays,
    /// because the request's new tokens may still be edited. A repeated prompt finds its own tail too,
    /// which is of no earlier turn.
    fn drop_replaced_tails(&mut self, request: &RequestView) {
        let mut tails = self.find(request);
        tails.retain(|entry| entry.is_tail && entry.tokens.end + 1 < request.prompt_len());
        let Some(last) = tails.last().map(|entry| entry.tokens.end) else { return };
        let latest = tails.split_off(tails.partition_point(|entry| entry.tokens.end < last));
        for entry in &tails {
            self.index.remove(entry);
        }
        self.link.count("tails_replaced", tails.len() as u64);
        // The eviction order then sees that the request continues all that is left of that turn.
        self.attempt(request).kept.extend(latest);
    }

    /// Pins the request's entries at `points`, and returns the saves of those that are new.
    fn keep(
        &mut self,
        request: &RequestView,
        points: Vec<SavePoint>,
        available: &Coverage,
    ) -> Vec<Save> {
        let Self { cache, rule: SaveRule { chunk, .. }, index, .. } = self;
        let attempt = self.attempts.current(request, |ended| ended.restart(index));
        let mut added = Entries::new();
        for SavePoint { position: point, is_tail } in points {
            let Some(key) = request.key(point) else { continue };
            let into_chunk = point % *chunk;
            let chunk_start = if into_chunk == 0 { None } else { request.key(point - into_chunk) };
            for (group, _) in cache.groups() {
                if let Some(entry) = index.get((key, group)) {
                    attempt.kept.push(entry.clone());
                } else if !attempt.out_of_room
                    && let Some(tokens) = cache.worth_keeping(group, point, *chunk, available)
                {
                    let bytes = self.sizes.bytes(group, &tokens);
                    let allowance = attempt.allowance.get_or_insert_with(|| {
                        index.allowance(&self.sizes.of_prompt(request, *chunk))
                    });
                    if attempt.over_allowance || *allowance < bytes {
                        attempt.declined.insert((point, group), (id_of((key, group)), bytes));
                        if !std::mem::replace(&mut attempt.over_allowance, true) {
                            self.link.count("prompts_cut_short", 1);
                        }
                    } else if let Some(entry) = index.reserve(
                        (key, group),
                        tokens,
                        chunk_start,
                        is_tail,
                        SaltId::of(request.salt()),
                        bytes,
                    ) {
                        *allowance -= bytes;
                        attempt.kept.push(entry.clone());
                        added.push(entry);
                    } else {
                        attempt.out_of_room = true;
                        self.link.count("prompts_cut_short", 1);
                    }
                }
            }
        }
        let saves = split_into_saves(cache, added, |entry| coverage([entry]));
        saves.into_iter().map(|(tokens, entries)| self.save(request, tokens, entries)).collect()
    }

    fn save(&self, request: &RequestView, tokens: Coverage, entries: Entries) -> Save {
        let describe = |entry: &Entry| {
            self.sizes.emitter.as_ref()?.describe(request, entry.group(), entry.tokens.clone())
        };
        let copies: Vec<_> = entries.iter().map(|entry| entry.copy(entry.tokens.clone())).collect();
        let saving = entries.into_iter().map(|entry| (describe(&entry), entry)).collect();
        Save::new(tokens, Task::new(&copies).with_memo(Memo::Saving(saving)))
    }
}

fn coverage<'a>(entries: impl IntoIterator<Item = &'a Arc<Entry>>) -> Coverage {
    entries.into_iter().map(|entry| (entry.group(), entry.tokens.clone())).collect()
}

impl SchedulerConnector for TierScheduler {
    fn attach(&mut self, layout: &CacheLayout, _: &[Payload]) -> Result<()> {
        let Self { rule: SaveRule { chunk, .. }, budget_key, index: Index { budget, .. }, .. } =
            *self;
        self.sizes.ranks.resize(layout.ranks().len(), Packings::new(chunk));
        for (packings, layout) in self.sizes.ranks.iter_mut().zip(layout.ranks()) {
            packings.attach(layout)?;
        }
        self.cache = layout.spec().clone();

        let first_chunk = self.cache.groups().map(|(group, _)| (group, 0..chunk)).collect();
        let mut least = 0u64;
        self.sizes.chunks.clear();
        for (id, group) in self.cache.groups() {
            if let Some(tokens) = self.cache.worth_keeping(id, chunk, chunk, &first_chunk) {
                let bytes = self.sizes.bytes(id, &tokens);
                least = least.saturating_add(bytes);
                self.sizes.chunks.extend((!group.is_recurrent()).then_some((id, bytes)));
            }
        }
        ensure!(
            budget >= least,
            Config,
            "{budget_key} is {budget}, and one chunk of {chunk} tokens takes {least}"
        );
        Ok(())
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        if let Some(salt) = request.salt_to_drop() {
            let erased = self.index.remove_salt(SaltId::of(Some(salt)));
            self.link.count("entries_erased", erased as u64);
        }
        Intent::default()
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        let found = self.find(request);
        if found.is_empty() {
            Lookup::miss()
        } else {
            Offer::new(coverage(&found)).keeping(found).into()
        }
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        let offered: &Entries =
            load.guard().ok_or_else(|| error!(Misuse, "the offer is another connector's"))?;
        let (mut copies, mut loading) = (Vec::new(), Entries::new());
        for (tokens, entry) in split_load(load.coverage(), offered.iter(), |it| coverage([*it]))? {
            copies.extend(tokens.iter().map(|(_, tokens)| entry.copy(tokens)));
            loading.push(entry.clone());
        }
        self.attempt(request).loaded.extend(loading.iter().rev().cloned());
        Ok(Task::new(&copies).with_memo(Memo::Loading(loading)))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        if self.rule.replies && !std::mem::replace(&mut self.attempt(request).has_computed, true) {
            self.drop_replaced_tails(request);
        }
        let attempt = self.attempts.current(request, |ended| ended.restart(&mut self.index));
        let points = attempt.points.after_step(request, progress, &self.cache, self.rule);
        let saves = self.keep(request, points, progress.available());
        if progress.tokens().end >= request.prompt_len()
            && let Some(attempt) = self.attempts.get_mut(request.id())
        {
            attempt.unpin(&mut self.index);
        }
        saves
    }

    fn request_finished(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
    ) -> FinishActions {
        let attempt = self.attempts.current(request, |ended| ended.restart(&mut self.index));
        let points = attempt.points.at_finish(request, finish, &self.cache, self.rule);
        let saves = self.keep(request, points, finish.available());
        if let Some(mut attempt) = self.attempts.remove(request.id()) {
            attempt.unpin(&mut self.index);
        }
        saves.into_iter().fold(FinishActions::default(), FinishActions::with_save)
    }

    fn job_ended(&mut self, mut outcome: Outcome) {
        match (outcome.take_memo(), outcome.result()) {
            (Some(Memo::Saving(entries)), result) => {
                for (event, entry) in entries {
                    match result {
                        JobResult::Done => self.index.mark_ready(&entry, event),
                        _ => self.index.remove(&entry),
                    }
                }
            }
            (Some(Memo::Loading(entries)), JobResult::Failed(_)) => {
                for entry in entries.iter().rev() {
                    self.index.remove(entry);
                }
            }
            _ => {}
        }
    }

    fn reset(&mut self, _: &CacheIdentity) {
        self.index.clear();
        self.attempts = Attempts::default();
    }
}

impl fmt::Debug for TierScheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TierScheduler").field("rule", &self.rule).finish_non_exhaustive()
    }
}
