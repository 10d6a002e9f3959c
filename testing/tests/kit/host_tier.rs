//! A small tier for every model, which is sound unless it is given a flaw.

#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kvrelay::connector::{
    Capabilities, Connector, FinishActions, FinishInfo, Intent, JobResult, Link, Load, Lookup,
    Offer, Outcome, Progress, RequestView, Save, SchedulerConnector, SchedulerContext, Task,
    WorkerConnector, WorkerContext,
};
use kvrelay::geometry::CacheLayout;
use kvrelay::job::{LoadJob, SaveJob};
use kvrelay::memory::Pools;
use kvrelay::plan::Packing;
use kvrelay::{
    CacheIdentity, CacheSpec, Coverage, GroupId, Payload, Result, SourceId, TransferParams, error,
};

pub(crate) const CHUNK: u32 = 64;
const BUDGET: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    NamesSlotsAfterRequests,
    NeverEndsASave,
    NeverEndsAStoppedLoad,
    OffersBeforeTheSaveHasEnded,
    OffersEarlyAndFailsTheLoad,
    KeepsTheRoomOfAFailedSave,
    NeverDropsACopyBuffer,
    FencesSavesOnlyByTheirKeys,
    DropsItsBuffersWhenAttached,
    SleepsInLoad,
    WritesOutsideItsJob,
    IgnoresAFailedCopy,
    ForgetsWhatItHasOffered,
    OffersAChunkTooMany,
    EvictsWhatItHasOffered,
    PromisesNothing,
    AlwaysMisses,
    LoadsNothing,
    FlipsABit,
    SkipsChunksThatSpanSteps,
    NeverRepeatsAFailedSave,
    KeepsOnlyTheFirstGroup,
    OffersTheLastStateEverywhere,
    KeepsNoSinks,
    TakesContextRanksForCopies,
    HashesEachChunkAlone,
    HashesOnlyTokens,
    PublishesSavesAfterAReset,
    TakesItselfForTheRoot,
    NeverAnswers,
    IgnoresItsBudget,
    KeepsItsAccountAfterAReset,
    CountsItsBytesAgain,
    PosesAsTheRemotePrefill,
    UnwrapsParameters,
    SleepsInLookup,
    WaitsInLookup,
    CopiesTokenByToken,
    DescribesEveryBlock,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct HostTier {
    pub(crate) flaw: Option<Flaw>,
    /// Without this it is like a plugin for the first release, which had neither ability.
    pub(crate) declares_all: bool,
}

impl Connector for HostTier {
    fn name(&self) -> &str {
        "HostTier"
    }

    fn capabilities(&self) -> Capabilities {
        let tier = Capabilities::default().keeps_chunks_of(CHUNK).within_bytes(BUDGET);
        match self.flaw {
            Some(Flaw::PromisesNothing) => Capabilities::default(),
            _ if self.declares_all => tier.context_parallel().chunks_sinks_and_rings(),
            _ => tier,
        }
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        Ok(Box::new(Index {
            flaw: self.flaw,
            cache: context.cache().clone(),
            link: context.link(),
            packings: Vec::new(),
            entries: HashMap::new(),
            oldest_first: VecDeque::new(),
            free_slots: Vec::new(),
            slots: 0,
            used: 0,
            resets: 0,
        }))
    }

    fn worker(&self, _: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(Buffers { flaw: self.flaw, ..Buffers::default() }))
    }
}

/// A slot, and the tokens of a group that it holds.
pub(crate) type Place = (u64, GroupId, Range<u32>);
type EntryKey = (u64, GroupId);

#[derive(Clone)]
struct Entry {
    /// Each clone outside the index pins the entry.
    place: Arc<Place>,
    bytes: u64,
    ready: bool,
}

struct Index {
    flaw: Option<Flaw>,
    cache: CacheSpec,
    link: Link,
    /// Summed over all ranks.
    packings: Vec<Vec<Packing>>,
    entries: HashMap<EntryKey, Entry>,
    oldest_first: VecDeque<EntryKey>,
    free_slots: Vec<u64>,
    slots: u64,
    used: u64,
    resets: u32,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn packings(layout: &kvrelay::geometry::RankLayout) -> Result<Vec<Packing>> {
    (0..layout.groups().len() as u32)
        .map(|group| Packing::new(layout, GroupId::new(group), CHUNK))
        .collect()
}

impl Index {
    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    fn key(&self, request: &RequestView, point: u32) -> Option<u64> {
        let tokens = request.tokens().get(..point as usize)?;
        match self.flaw {
            Some(Flaw::HashesEachChunkAlone) => {
                Some(hash((point, &tokens[(point - CHUNK) as usize..])))
            }
            Some(Flaw::HashesOnlyTokens | Flaw::PublishesSavesAfterAReset) => Some(hash(tokens)),
            _ => request.key(point).map(hash),
        }
    }

    /// The positions after `tokens.start` that have entries: the ends of sinks and of chunks.
    fn points(&self, tokens: Range<u32>) -> Vec<u32> {
        let groups = self.cache.groups().filter(|_| !self.has(Flaw::KeepsNoSinks));
        let sinks = groups.map(|(_, group)| group.sinks(u32::MAX).end);
        let chunks = (1..=tokens.end / CHUNK).map(|chunks| chunks * CHUNK);
        sinks
            .chain(chunks)
            .filter(|point| (tokens.start + 1..=tokens.end).contains(point))
            .collect()
    }

    fn remove(&mut self, key: EntryKey) {
        self.oldest_first.retain(|other| *other != key);
        self.used -= self.entries.remove(&key).map_or(0, |entry| entry.bytes);
    }

    fn make_room(&mut self, bytes: u64) -> Option<()> {
        while self.used + bytes > BUDGET && !self.has(Flaw::IgnoresItsBudget) {
            let is_free = |key: &&EntryKey| {
                let entry = &self.entries[*key];
                entry.ready
                    && (Arc::strong_count(&entry.place) == 1
                        || self.has(Flaw::EvictsWhatItHasOffered))
            };
            let victim = *self.oldest_first.iter().find(is_free)?;
            self.free_slots.push(self.entries[&victim].place.0);
            self.remove(victim);
        }
        Some(())
    }

    fn keep(
        &mut self,
        request: &RequestView,
        group: GroupId,
        point: u32,
        available: &Coverage,
    ) -> Option<Save> {
        let key = (self.key(request, point)?, group);
        let tokens = self.cache.worth_keeping(group, point, CHUNK, available)?;
        if self.entries.contains_key(&key)
            || (self.has(Flaw::KeepsOnlyTheFirstGroup) && group.get() > 0)
        {
            return None;
        }
        let bytes =
            self.packings.iter().map(|rank| rank[group.index()].buffer_bytes(&tokens)).sum();
        self.make_room(bytes)?;
        self.slots += 1;
        let slot = match self.flaw {
            Some(Flaw::NamesSlotsAfterRequests) => hash((request.name(), group, point)),
            _ => self.free_slots.pop().unwrap_or(self.slots),
        };
        let ready = self.has(Flaw::OffersBeforeTheSaveHasEnded)
            || self.has(Flaw::OffersEarlyAndFailsTheLoad);
        let entry = Entry { place: Arc::new((slot, group, tokens.clone())), bytes, ready };
        let task = Task::new(&*entry.place).with_memo((key, entry.clone(), self.resets));
        self.entries.insert(key, entry);
        self.oldest_first.push_back(key);
        self.used += bytes;
        Some(Save::new([(group, tokens)].into_iter().collect(), task))
    }

    fn find(&self, request: &RequestView) -> Vec<Arc<Place>> {
        let points = self.points(0..request.tokens().len() as u32);
        let points = points.into_iter().filter_map(|point| self.key(request, point));
        let keys = points.flat_map(|key| self.cache.groups().map(move |(group, _)| (key, group)));
        let mut found: Vec<_> = keys
            .filter_map(|key| self.entries.get(&key))
            .filter(|entry| entry.ready)
            .map(|entry| entry.place.clone())
            .collect();
        let is_state = |place: &Arc<Place>| {
            self.cache.group(place.1).is_some_and(|group| group.is_recurrent())
        };
        if self.has(Flaw::OffersTheLastStateEverywhere)
            && let Some(last) = found.iter().rfind(|place| is_state(place)).map(|place| place.0)
        {
            for place in found.iter_mut().filter(|place| is_state(place)) {
                *place = Arc::new((last, place.1, place.2.clone()));
            }
        }
        found
    }
}

impl SchedulerConnector for Index {
    fn attach(&mut self, layout: &CacheLayout, _: &[Payload]) -> Result<()> {
        self.packings = layout.ranks().iter().map(packings).collect::<Result<_>>()?;
        Ok(())
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        if self.has(Flaw::UnwrapsParameters) {
            request.params().flag(TransferParams::DO_REMOTE_PREFILL).unwrap();
        }
        Intent::default()
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        let found = self.find(request);
        let mut coverage: Coverage = found.iter().map(|place| (place.1, place.2.clone())).collect();
        match self.flaw {
            Some(Flaw::AlwaysMisses) => return Lookup::miss(),
            Some(Flaw::NeverAnswers) => return Lookup::pending(),
            Some(Flaw::SleepsInLookup) => std::thread::sleep(Duration::from_millis(1)),
            Some(Flaw::WaitsInLookup) => loop {
                std::thread::park();
            },
            Some(Flaw::ForgetsWhatItHasOffered) if !found.is_empty() => {
                self.entries.values_mut().for_each(|entry| entry.ready = false)
            }
            Some(Flaw::OffersAChunkTooMany) => coverage
                .extend(found.iter().map(|place| (place.1, place.2.end..place.2.end + CHUNK))),
            Some(Flaw::PosesAsTheRemotePrefill) => {
                return Offer::new(coverage).keeping(found).of_remote_prefill().into();
            }
            _ => {}
        }
        Offer::new(coverage).keeping(found).into()
    }

    fn start_load(&mut self, _: &RequestView, load: &Load<'_>) -> Result<Task> {
        let found = load
            .guard::<Vec<Arc<Place>>>()
            .ok_or_else(|| error!(Misuse, "the offer is another's"))?;
        if self.has(Flaw::CountsItsBytesAgain) {
            self.link.count("bytes_loaded", 4096);
        }
        Ok(Task::new(found))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        let step = progress.tokens();
        let first =
            if self.has(Flaw::SkipsChunksThatSpanSteps) { step.start.div_ceil(CHUNK) } else { 0 };
        let (points, groups) =
            (self.points(first * CHUNK..step.end), self.cache.groups().len() as u32);
        let entries = points
            .into_iter()
            .flat_map(|point| (0..groups).map(move |group| (GroupId::new(group), point)));
        entries
            .filter_map(|(group, point)| self.keep(request, group, point, progress.available()))
            .collect()
    }

    fn request_finished(&mut self, _: &RequestView, _: &FinishInfo<'_>) -> FinishActions {
        FinishActions::default()
    }

    fn job_ended(&mut self, mut outcome: Outcome) {
        let Some((key, entry, resets)) = outcome.take_memo::<(EntryKey, Entry, u32)>() else {
            return;
        };
        let never_fences =
            self.has(Flaw::PublishesSavesAfterAReset) || self.has(Flaw::FencesSavesOnlyByTheirKeys);
        let fenced = resets != self.resets && !never_fences;
        match outcome.result() {
            _ if fenced => {}
            JobResult::Done => drop(self.entries.insert(key, Entry { ready: true, ..entry })),
            _ if self.has(Flaw::NeverRepeatsAFailedSave) => {}
            _ => {
                self.remove(key);
                self.used +=
                    if self.has(Flaw::KeepsTheRoomOfAFailedSave) { entry.bytes } else { 0 };
            }
        }
    }

    fn reset(&mut self, _: &CacheIdentity) {
        self.entries.clear();
        self.oldest_first.clear();
        self.resets += 1;
        if !self.has(Flaw::KeepsItsAccountAfterAReset) {
            self.used = 0;
        }
    }
}

/// It copies on the engine's thread, which a real connector would not.
#[derive(Default)]
pub(crate) struct Buffers {
    flaw: Option<Flaw>,
    packings: Vec<Packing>,
    last_byte: usize,
    context_rank: u32,
    slots: HashMap<u64, Vec<u8>>,
    neglected: Vec<Box<dyn Send>>,
}

impl Buffers {
    fn write(&self, job: &mut LoadJob) -> Result<()> {
        for (slot, group, stored) in job.payload().decode::<Vec<Place>>()? {
            let packing = &self.packings[group.index()];
            let fails = self.flaw == Some(Flaw::OffersEarlyAndFailsTheLoad)
                && !self.slots.contains_key(&slot);
            kvrelay::ensure!(!fails, Unavailable, "no such slot");
            let blank = || vec![0; packing.buffer_bytes(&stored) as usize];
            let buffer = self.slots.get(&slot).cloned().unwrap_or_else(blank);
            let pieces = job.pieces().iter().filter(|piece| piece.group() == group);
            let wanted: Vec<_> = pieces
                .map(|piece| {
                    piece.tokens().start.max(stored.start)..piece.tokens().end.min(stored.end)
                })
                .collect();
            let step = if self.flaw == Some(Flaw::CopiesTokenByToken) { 1 } else { CHUNK };
            for tokens in wanted {
                for start in tokens.clone().step_by(step as usize) {
                    job.write(
                        packing,
                        start..tokens.end.min(start + step),
                        &buffer,
                        stored.clone(),
                    )?;
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, job: &SaveJob) -> Result<()> {
        let (slot, group, tokens): Place = job.payload().decode()?;
        let packing = &self.packings[group.index()];
        let mut buffer = vec![0; packing.buffer_bytes(&tokens) as usize];
        let result = job.read(packing, tokens, &mut buffer);
        if let Some(byte) = buffer.last_mut().filter(|_| self.flaw == Some(Flaw::FlipsABit)) {
            *byte ^= 1;
        }
        if self.flaw == Some(Flaw::NeverDropsACopyBuffer) {
            self.neglected.push(Box::new(job.pools().copy_buffer(buffer.len() as u64)?));
        }
        self.slots.insert(slot, buffer);
        if self.flaw == Some(Flaw::IgnoresAFailedCopy) { Ok(()) } else { result }
    }
}

impl WorkerConnector for Buffers {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.packings = packings(pools.layout())?;
        self.slots.retain(|_, _| self.flaw != Some(Flaw::DropsItsBuffersWhenAttached));
        self.last_byte = pools.regions().map(|(address, bytes)| address + bytes as usize - 1).sum();
        self.context_rank = pools.layout().token_share(GroupId::new(0)).rank();
        let blocks = pools.layout().groups()[0].num_blocks();
        let described = if self.flaw == Some(Flaw::DescribesEveryBlock) { blocks } else { 0 };
        Ok(Payload::encode(&Vec::from_iter(0..described)))
    }

    fn load(&mut self, mut job: LoadJob) {
        match self.flaw {
            Some(Flaw::SleepsInLoad) => std::thread::sleep(Duration::from_millis(2)),
            Some(Flaw::LoadsNothing) => return job.finish(Ok(())),
            Some(Flaw::TakesContextRanksForCopies) if self.context_rank > 0 => {
                return job.finish(Ok(()));
            }
            Some(Flaw::NeverEndsAStoppedLoad) if job.stop_requested() => {
                return self.neglected.push(Box::new(job));
            }
            Some(Flaw::TakesItselfForTheRoot) if job.source().get() > 0 => return,
            // SAFETY: the address is in the pool, and this runs on the engine's own thread.
            Some(Flaw::WritesOutsideItsJob) => unsafe { *(self.last_byte as *mut u8) = 1 },
            _ => {}
        }
        let result = self.write(&mut job);
        job.finish(result);
    }

    fn save(&mut self, job: SaveJob) {
        if self.flaw == Some(Flaw::NeverEndsASave) {
            return self.neglected.push(Box::new(job));
        }
        let result = self.read(&job);
        job.finish(result);
    }

    fn message(&mut self, _: SourceId, _: &Payload) {}
}
