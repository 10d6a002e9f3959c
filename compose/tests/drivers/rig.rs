//! An engine's side of the drivers: two ranks, real memory, and a stack of the scripts `a` and `b`.
//!
//! A block is four tokens and four bytes in every group.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use kvrelay::config::Json;
use kvrelay::connector::{SourceStatus, Status};
use kvrelay::geometry::{Latent, Layer, Placement, RankLayout, Recurrent};
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::registry::Registry;
use kvrelay::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::script::Script;

pub(crate) const RANKS: usize = 2;
pub(crate) const POOL: u32 = 32;
/// What memory holds before anything is written.
pub(crate) const STALE: u8 = 99;
pub(crate) const DENSE: &[Retention] = &[Retention::Full];
pub(crate) const WINDOWED: &[Retention] = &[Retention::Full, Retention::Window(5)];
pub(crate) const RECURRENT: &[Retention] = &[Retention::Full, Retention::Recurrent];

pub(crate) fn identity() -> CacheIdentity {
    CacheIdentity::new("model", Dtype::U8)
}

pub(crate) fn cache(groups: &[Retention], blocks: u32) -> CacheSpec {
    let groups: Vec<_> = groups.iter().map(|rule| Group::new(*rule, 4, blocks)).collect();
    CacheSpec::new(identity(), groups).unwrap()
}

pub(crate) fn cover<const N: usize>(ranges: [(u32, Range<u32>); N]) -> Coverage {
    ranges.into_iter().map(|(group, tokens)| (GroupId::new(group), tokens)).collect()
}

/// Group 0 has the blocks from `first` on, and group 1 those from `first + 10`.
pub(crate) fn tables(first: u32) -> Vec<Vec<BlockId>> {
    [first, first + 10].map(|start| (start..start + 10).map(BlockId::new).collect()).into()
}

pub(crate) fn blocks(pins: &[Pin]) -> Vec<u32> {
    pins.iter().map(|pin| pin.block.get()).collect()
}

/// The one verdict's result.
pub(crate) fn verdict(finished: &FinishedTransfers) -> LoadResult {
    let [verdict] = &finished.loads[..] else { panic!("not one verdict: {finished:?}") };
    verdict.result.clone()
}

pub(crate) fn failure(finished: &FinishedTransfers) -> (ErrorKind, FailurePolicy) {
    match verdict(finished) {
        LoadResult::Failed(error, policy) => (error.kind(), policy),
        other => panic!("the load did not fail: {other:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_nothing(finished: FinishedTransfers) {
    assert!(finished.loads.is_empty() && finished.unpins.is_empty(), "{finished:?}");
}

/// Tokens computed, found locally, and loaded by `a` and by `b`.
pub(crate) fn by_source(usage: &Usage) -> [u64; 4] {
    let [a, b] = ["a", "b"].map(|name| usage.by_connector.get(name).copied().unwrap_or(0));
    assert_eq!(usage.external_kv_transfer, a + b);
    assert_eq!(usage.prompt_tokens, usage.local_compute + usage.local_cache_hit + a + b);
    [usage.local_compute, usage.local_cache_hit, a, b]
}

fn carried<T: Serialize + DeserializeOwned>(message: &T) -> T {
    serde_json::from_str(&serde_json::to_string(message).unwrap()).unwrap()
}

/// One rank's memory: a region for each group.
pub(crate) struct Memory(Arc<Vec<HostBuffer>>);

impl Memory {
    pub(crate) fn register(cache: &CacheSpec) -> (Self, RankMemory) {
        let (mut layout, mut buffers) = (RankLayout::builder(cache), Vec::new());
        for (id, group) in cache.groups() {
            let mut buffer = HostBuffer::new(4 * u64::from(group.num_blocks())).unwrap();
            buffer.bytes_mut().fill(STALE);
            let place = Placement::new(layout.region(buffer.size()));
            let parts = if group.is_recurrent() {
                Recurrent::mamba2(1, 1, 1, 1, 2).dtypes(Dtype::U8, Dtype::U8).parts(place)
            } else {
                Latent::new(1).parts(group, place).unwrap()
            };
            layout.layer(Layer::new(format!("layer {id}"), id, parts));
            buffers.push(buffer);
        }
        let bases: Vec<_> = buffers.iter().map(HostBuffer::as_ptr).collect();
        let buffers = Arc::new(buffers);
        // SAFETY: the buffers are the regions, and all copies run on the test's own thread.
        let memory =
            unsafe { RankMemory::new(layout.build().unwrap(), Host, &bases, buffers.clone()) };
        (Self(buffers), memory.unwrap())
    }

    fn block(&self, group: usize, block: u32) -> *mut [u8; 4] {
        assert!(u64::from(block) < self.0[group].size() / 4);
        self.0[group].as_ptr().cast::<[u8; 4]>().wrapping_add(block as usize)
    }

    pub(crate) fn read(&self, group: usize, blocks: Range<u32>) -> Vec<u8> {
        // SAFETY: the block is in bounds, and no other thread touches it.
        blocks.flat_map(|block| unsafe { self.block(group, block).read() }).collect()
    }

    pub(crate) fn write(&self, group: usize, block: u32, bytes: [u8; 4]) {
        // SAFETY: as in `read`.
        unsafe { self.block(group, block).write(bytes) }
    }
}

pub(crate) struct Setup {
    pub(crate) groups: &'static [Retention],
    /// The drivers' own keys.
    pub(crate) settings: Value,
    pub(crate) policy: Option<FailurePolicy>,
    pub(crate) resume_step: u32,
    pub(crate) abilities: fn(SchedulerBuilder<'_>) -> SchedulerBuilder<'_>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            groups: DENSE,
            settings: json!({}),
            policy: None,
            resume_step: 1,
            abilities: |builder| builder,
        }
    }
}

impl Setup {
    /// `b` sits a level deeper than `a`, so that every test also crosses a nested composite.
    pub(crate) fn start(self) -> Rig {
        let (a, b, cache) = (Script::new(100), Script::new(200), cache(self.groups, POOL));
        let cache = cache.resuming_at_multiples_of(self.resume_step).unwrap();
        let script = |name, mark| {
            let extra = json!({"name": name, "mark": mark});
            json!({"kv_connector": "Scripted", "kv_connector_extra_config": extra})
        };
        let multi = |mut extra: Value, children| {
            extra["connectors"] = children;
            json!({"kv_connector": "MultiConnector", "kv_connector_extra_config": extra})
        };
        let inner = multi(json!({}), json!([script("b", 200)]));
        let mut config = multi(self.settings, json!([script("a", 100), inner]));
        config["kv_load_failure_policy"] = json!(self.policy);

        let (config, mut registry) =
            (Json::parse(&config.to_string()).unwrap(), Registry::default());
        registry.register(Script::REGISTRATION).unwrap();
        let stack = Stack::from_config(&config, &registry, &cache).unwrap();
        Rig { a, b, ..Rig::start(&stack, &cache, self.abilities).unwrap() }
    }
}

pub(crate) struct Rig {
    pub(crate) scheduler: Scheduler,
    pub(crate) workers: Vec<Worker>,
    pub(crate) memory: Vec<Memory>,
    pub(crate) clock: ManualClock,
    pub(crate) a: Script,
    pub(crate) b: Script,
}

impl Rig {
    pub(crate) fn new(groups: &'static [Retention]) -> Self {
        Setup { groups, ..Setup::default() }.start()
    }

    /// Around a stack of the test's own, in which `a` and `b` have no part.
    pub(crate) fn around(stack: &Stack, cache: &CacheSpec) -> Result<Self> {
        Self::start(stack, cache, |builder| builder)
    }

    fn start(
        stack: &Stack,
        cache: &CacheSpec,
        abilities: fn(SchedulerBuilder<'_>) -> SchedulerBuilder<'_>,
    ) -> Result<Self> {
        let (mut workers, mut memory, clock) = (Vec::new(), Vec::new(), ManualClock::default());
        for rank in 0..RANKS as u32 {
            let (bytes, registered) = Memory::register(cache);
            workers.push(Worker::new(stack, cache, RankId::new(rank), registered)?);
            memory.push(bytes);
        }
        let hellos = workers.iter().rev().map(|worker| carried(&worker.hello())).collect();
        let stack = stack.clone().with_clock(clock.clone());
        let builder = abilities(Scheduler::builder(&stack, cache));
        let scheduler = builder.build(hellos)?;
        Ok(Self { scheduler, workers, memory, clock, a: Script::new(0), b: Script::new(0) })
    }

    /// Moves every rank to new memory for `cache`.
    pub(crate) fn attach(&mut self, cache: &CacheSpec) -> Result<()> {
        let mut hellos = Vec::new();
        for (worker, memory) in self.workers.iter_mut().zip(&mut self.memory) {
            let (bytes, registered) = Memory::register(cache);
            hellos.push(worker.attach(registered)?);
            *memory = bytes;
        }
        self.scheduler.attach(hellos)
    }

    /// Every request has the same name, which must confuse nothing.
    pub(crate) fn add(&mut self, tokens: u32) -> Request {
        self.add_with(tokens, TransferParams::default())
    }

    pub(crate) fn add_with(&mut self, tokens: u32, params: TransferParams) -> Request {
        self.scheduler
            .add_request("chat-1", Prompt::new(Vec::from_iter(0..tokens)), params)
            .unwrap()
    }

    pub(crate) fn hit(&mut self, request: &Request) -> Hit {
        self.scheduler.lookup(request, &Coverage::new()).unwrap().expect("the lookup is pending")
    }

    /// Looks up and starts an attempt in the blocks from `first` on.
    pub(crate) fn admit(&mut self, request: &Request, first: u32) -> Started {
        let hit = self.hit(request);
        self.scheduler.start_load(request, hit, &tables(first)).unwrap()
    }

    /// A request whose load into the blocks from 0 on has reached the connectors.
    pub(crate) fn loading(&mut self, tokens: u32) -> Request {
        let request = self.add(tokens);
        assert!(self.admit(&request, 0).load.is_some());
        self.step();
        request
    }

    /// A request that had no hit.
    pub(crate) fn running(&mut self, tokens: u32) -> Request {
        let request = self.add(tokens);
        assert_eq!(self.admit(&request, 0).load, None);
        request
    }

    /// Declares `tokens` final in the blocks from 0 on, and returns those that this pins.
    pub(crate) fn compute(&mut self, request: &Request, tokens: u32) -> Vec<u32> {
        blocks(&self.scheduler.computed(request, tokens, &tables(0), &[]).unwrap())
    }

    pub(crate) fn finish(&mut self, request: Request, ending: FinishReason) -> FinishedRequest {
        self.scheduler.request_finished(request, ending, &tables(0), &[])
    }

    /// Computes the rest of the prompt, finishes, and returns its tokens [`by_source`].
    pub(crate) fn complete(&mut self, request: Request) -> [u64; 4] {
        self.compute(&request, request.stop_at());
        by_source(&self.finish(request, FinishReason::Completed).usage.unwrap())
    }

    pub(crate) fn begin_step(&mut self) -> Vec<Fence> {
        let step = self.scheduler.build_step();
        self.workers.iter_mut().map(|worker| worker.begin_step(carried(&step))).collect()
    }

    pub(crate) fn end_step(&mut self, fences: Vec<Fence>) {
        self.workers.iter_mut().zip(fences).for_each(|(worker, fence)| worker.end_step(fence));
    }

    pub(crate) fn step(&mut self) {
        let fences = self.begin_step();
        self.end_step(fences);
    }

    /// Carries the ranks' reports to the scheduler.
    pub(crate) fn collect(&mut self) -> FinishedTransfers {
        for report in self.workers.iter_mut().filter_map(Worker::take_report) {
            self.scheduler.handle_report(carried(&report));
        }
        self.scheduler.get_finished()
    }

    /// The bytes of some blocks, which must be the same on every rank.
    pub(crate) fn bytes(&self, group: usize, blocks: Range<u32>) -> Vec<u8> {
        let bytes = self.memory[0].read(group, blocks.clone());
        assert_eq!(self.memory[1].read(group, blocks), bytes, "the ranks differ");
        bytes
    }

    pub(crate) fn connector(&self, name: &str) -> SourceStatus {
        self.scheduler.health().connectors.into_iter().find(|source| source.name == name).unwrap()
    }

    pub(crate) fn unhealthy(&self) -> Vec<String> {
        let connectors = self.scheduler.health().connectors.into_iter();
        connectors
            .filter(|source| source.status != Status::Healthy)
            .map(|source| source.name)
            .collect()
    }

    #[track_caller]
    pub(crate) fn assert_idle(&mut self) {
        self.step();
        assert_nothing(self.collect());
        assert_eq!(self.scheduler.stats().pins, 0);
        assert!(!self.scheduler.has_pending_work() && !self.scheduler.frees_expected());
        assert_eq!(self.scheduler.next_deadline(), None);
    }
}
