//! The smallest engine that can hand off. It has one rank and one layer, and a clock that the test
//! advances. Its methods panic on anything unexpected.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvrelay::connector::Status;
use kvrelay::geometry::{Attention, Layer, PageOrder, Placement, RankLayout};
use kvrelay::memory::{Device, Host, HostBuffer, RankMemory};
use kvrelay::{
    BlockId, CacheIdentity, CacheSpec, Coverage, Dtype, Error, FinishReason, Group, GroupId, Hit,
    LoadResult, ManualClock, Prompt, RankId, Request, Retention, Scheduler, Stack, TransferParams,
    Verdict, Worker,
};
use serde_json::{Value, json};

/// The engine's only cache group.
pub const GROUP: GroupId = GroupId::new(0);
const BLOCK_TOKENS: u32 = 16;
const HEADS: u32 = 2;
const UNTOUCHED: u8 = 0xee;
const TIMEOUT: Duration = Duration::from_secs(60);
/// How often a waiting engine checks again. A test may wait for a change that calls no waker, such
/// as a counter.
const RECHECK: Duration = Duration::from_millis(10);

/// A model with one attention layer.
#[derive(Clone, Copy)]
pub struct Model {
    /// Its name in the cache identity.
    pub name: &'static str,
    /// The type of its KV.
    pub dtype: Dtype,
    /// The size of each of its two heads.
    pub head_dim: u32,
    /// Which tokens its layer attends to.
    pub retention: Retention,
    /// The number of blocks in the pool.
    pub blocks: u32,
}

/// The default model.
pub const MODEL: Model = Model {
    name: "tiny",
    dtype: Dtype::Bf16,
    head_dim: 8,
    retention: Retention::Full,
    blocks: 512,
};

impl Model {
    /// The cache, and the layout of the engine's rank.
    pub fn describe(self) -> (CacheSpec, RankLayout) {
        let group = Group::new(self.retention, BLOCK_TOKENS, self.blocks);
        let cache = CacheSpec::new(CacheIdentity::new(self.name, self.dtype), [group]).unwrap();
        let attention =
            Attention::new(HEADS, self.head_dim, self.dtype).order(PageOrder::TokenMajor);
        let mut layout = RankLayout::builder(&cache);
        let region = layout.region(u64::from(self.blocks) * attention.page_bytes(&group));
        let parts = attention.parts(&group, Placement::new(region)).unwrap();
        layout.layer(Layer::new("layers.0", GROUP, parts));
        (cache, layout.build().unwrap())
    }

    /// The size of one token's KV.
    pub fn token_bytes(self) -> usize {
        (2 * HEADS * self.head_dim) as usize * self.dtype.bytes() as usize
    }
}

/// A prompt of 40 tokens, of which a decoder loads 39 and so ends inside a block. Each value of
/// `text` gives different tokens.
pub fn prompt(text: u32) -> Prompt {
    Prompt::new(Vec::from_iter(text * 100..text * 100 + 40))
}

/// A prefiller and a decoder with the default settings.
pub fn pair() -> (Engine, Engine) {
    (Engine::tcp(json!({})), Engine::tcp(json!({})))
}

/// A request, with the blocks that it was given.
pub struct Admitted {
    /// The scheduler's handle on it.
    pub request: Request,
    tokens: Vec<u32>,
    /// Its blocks in each group.
    pub tables: Vec<Vec<BlockId>>,
}

/// A scheduler, its one worker, and their KV cache.
pub struct Engine {
    /// The scheduler driver.
    pub scheduler: Scheduler,
    /// The clock of both drivers.
    pub clock: ManualClock,
    /// Called between two steps while the engine waits for something.
    pub idle: Box<dyn Fn()>,
    worker: Worker,
    memory: Arc<HostBuffer>,
    model: Model,
    free_blocks: Vec<BlockId>,
    verdicts: Vec<Verdict>,
}

impl Engine {
    /// Starts an engine whose `TcpConnector` has the config keys in `extra`.
    pub fn tcp(extra: Value) -> Self {
        Self::of_model(MODEL, extra)
    }

    /// Like [`tcp`](Self::tcp), for another model.
    pub fn of_model(model: Model, extra: Value) -> Self {
        let config = json!({
            "kv_connector": "TcpConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": extra,
        });
        Self::with_stack(
            model,
            &Stack::from_json(&config.to_string(), &model.describe().0).unwrap(),
        )
    }

    /// Starts an engine with the connectors of `stack`.
    pub fn with_stack(model: Model, stack: &Stack) -> Self {
        Self::start(model, stack, ManualClock::default()).unwrap()
    }

    /// Starts an engine on `clock`, and returns any error of its start-up.
    pub fn start(model: Model, stack: &Stack, clock: ManualClock) -> Result<Self, Error> {
        Self::start_on(Host, model, stack, clock)
    }

    /// Like [`start`](Self::start), but copies go through `device`, which must work on host memory.
    pub fn start_on(
        device: impl Device + 'static,
        model: Model,
        stack: &Stack,
        clock: ManualClock,
    ) -> Result<Self, Error> {
        let stack = &stack.clone().with_clock(clock.clone());
        let (cache, layout) = model.describe();
        let mut memory = HostBuffer::new(layout.regions()[0]).unwrap();
        memory.bytes_mut().fill(UNTOUCHED);
        let memory = Arc::new(memory);
        // SAFETY: `memory` owns the region. No block is used twice, and a request's blocks are
        // touched only after its load's verdict and before they are declared final.
        let registered =
            unsafe { RankMemory::new(layout, device, &[memory.as_ptr()], memory.clone()) };
        let mut worker = Worker::new(stack, &cache, RankId::new(0), registered?)?;
        let mut scheduler = Scheduler::builder(stack, &cache).build(vec![worker.hello()])?;
        let test = std::thread::current();
        let wake = move || test.unpark();
        scheduler.set_waker(wake.clone());
        worker.set_waker(wake);
        // Every other block, in descending order, so that a stray write finds an untouched one.
        let free_blocks = (1..model.blocks).step_by(2).map(BlockId::new).collect();
        let idle = Box::new(|| std::thread::park_timeout(RECHECK));
        Ok(Self {
            scheduler,
            clock,
            idle,
            worker,
            memory,
            model,
            free_blocks,
            verdicts: Vec::new(),
        })
    }

    /// Steps until `check` returns `Some`.
    #[track_caller]
    pub fn until<T>(&mut self, mut check: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            self.step();
            if let Some(found) = check(self) {
                return found;
            }
            assert!(Instant::now() < deadline, "in vain: {:?}", self.scheduler.health());
            (self.idle)();
        }
    }

    /// Runs one engine step that computes nothing.
    pub fn step(&mut self) {
        let fence = self.worker.begin_step(self.scheduler.build_step());
        self.worker.end_step(fence);
        if let Some(report) = self.worker.take_report() {
            self.scheduler.handle_report(report);
        }
        self.verdicts.extend(self.scheduler.get_finished().loads);
    }

    /// Steps until no block is pinned.
    #[track_caller]
    pub fn until_unpinned(&mut self) {
        self.until(|engine| (engine.scheduler.stats().pins == 0).then_some(()));
    }

    /// Steps until the connector is unhealthy, and returns why. It must not be healthy before that.
    #[track_caller]
    pub fn until_unhealthy(&mut self) -> Error {
        self.until(|engine| match engine.status() {
            Status::Unhealthy(error) => Some(error),
            Status::NotReady(_) => None,
            status => panic!("it reports {status:?}"),
        })
    }

    /// The status of the first connector.
    pub fn status(&self) -> Status {
        self.scheduler.health().connectors.remove(0).status
    }

    /// The `host:port` of the first connector.
    pub fn endpoint(&self) -> String {
        self.scheduler.health().connectors.remove(0).endpoint.unwrap()
    }

    /// The sum of a counter over all connectors.
    pub fn counter(&self, name: &str) -> u64 {
        self.scheduler.health().total(name)
    }

    /// Adds a request and allocates its blocks.
    pub fn admit(&mut self, prompt: Prompt, params: &TransferParams) -> Admitted {
        let tokens = prompt.tokens().to_vec();
        let request = self.scheduler.add_request("request", prompt, params.clone()).unwrap();
        let blocks = tokens.chunks(BLOCK_TOKENS as usize).map(|_| self.free_blocks.pop().unwrap());
        Admitted { request, tables: vec![blocks.collect()], tokens }
    }

    /// Steps until the lookup has an answer. For a prefiller that this engine has not met before,
    /// that also means that the lease is claimed.
    pub fn lookup(&mut self, admitted: &Admitted, local: &Coverage) -> Hit {
        self.until(|engine| engine.scheduler.lookup(&admitted.request, local).unwrap())
    }

    /// Starts to load `hit`, and returns whether there is a verdict to wait for.
    pub fn start_load(&mut self, admitted: &Admitted, hit: Hit) -> bool {
        let started = self.scheduler.start_load(&admitted.request, hit, &admitted.tables);
        started.unwrap().load.is_some()
    }

    /// Steps until a load ends, and returns how many tokens it loaded.
    pub fn verdict(&mut self) -> Result<u32, Error> {
        match self.until(|engine| engine.verdicts.pop()).result {
            LoadResult::Complete(tokens) | LoadResult::Short(tokens) => Ok(tokens),
            LoadResult::Failed(error, _) => Err(error),
        }
    }

    /// Looks the request up, loads the hit, and returns how many tokens that was.
    pub fn load(&mut self, admitted: &Admitted) -> Result<u32, Error> {
        let hit = self.lookup(admitted, &Coverage::default());
        if self.start_load(admitted, hit) { self.verdict() } else { Ok(0) }
    }

    /// Checks every byte of the `loaded` tokens, computes the rest, and finishes the request.
    pub fn complete(&mut self, admitted: Admitted, loaded: u32) -> Option<TransferParams> {
        self.compute(&admitted, loaded..admitted.tokens.len() as u32);
        let Admitted { request, tables, .. } = admitted;
        let finished =
            self.scheduler.request_finished(request, FinishReason::Completed, &tables, &[]);
        self.step();
        finished.kv_transfer_params
    }

    /// Checks every byte before the tokens `new`, and computes those.
    pub fn compute(&mut self, admitted: &Admitted, new: std::ops::Range<u32>) {
        let (Admitted { request, tokens, tables }, loaded) = (admitted, new.start);
        let size = self.model.token_bytes();
        for (position, token) in (0..new.end).zip(tokens) {
            let mut kv = vec![0; size];
            blake3::Hasher::new().update(&token.to_le_bytes()).finalize_xof().fill(&mut kv);
            let block = tables[0][(position / BLOCK_TOKENS) as usize].get();
            let slot = (block * BLOCK_TOKENS + position % BLOCK_TOKENS) as usize;
            // SAFETY: the slot lies in the pool, and no job has this request's blocks now.
            let cached = unsafe {
                std::slice::from_raw_parts_mut(self.memory.as_ptr().add(slot * size), size)
            };
            assert!(position >= loaded || *cached == *kv, "token {position} has wrong bytes");
            cached.copy_from_slice(&kv);
        }
        let _pins = self.scheduler.computed(request, new.end, tables, &[]).unwrap();
    }

    /// Serves an admitted request to its end, and returns how many tokens it loaded. A failed load
    /// gets a second attempt.
    pub fn serve(&mut self, admitted: Admitted) -> u32 {
        let loaded = self.load(&admitted).or_else(|_| self.load(&admitted)).unwrap();
        self.complete(admitted, loaded);
        self.assert_free_blocks_untouched();
        loaded
    }

    /// Whether the first byte of `block` has been written.
    pub fn has_loaded_into(&self, block: BlockId) -> bool {
        let offset = block.index() * BLOCK_TOKENS as usize * self.model.token_bytes();
        // SAFETY: the byte lies in the pool. A load may be writing it, and either value will do.
        unsafe { self.memory.as_ptr().add(offset).read_volatile() != UNTOUCHED }
    }

    /// Admits and serves a request, and returns how many tokens it loaded.
    pub fn decode(&mut self, prompt: Prompt, params: &TransferParams) -> u32 {
        let admitted = self.admit(prompt, params);
        self.serve(admitted)
    }

    /// Serves a request as a prefiller, and returns the params for its decoder.
    pub fn prefill(&mut self, prompt: Prompt) -> TransferParams {
        let admitted = self.admit(prompt, &TransferParams::for_prefill());
        assert_eq!(self.load(&admitted), Ok(0));
        self.complete(admitted, 0).unwrap()
    }

    /// Checks that no load has written outside the blocks of its request.
    pub fn assert_free_blocks_untouched(&self) {
        let size = self.model.token_bytes() * BLOCK_TOKENS as usize;
        let never_given = (0..self.model.blocks).step_by(2);
        for block in never_given.chain(self.free_blocks.iter().map(|block| block.get())) {
            // SAFETY: the block lies in the pool, and no job was ever given it.
            let bytes = unsafe {
                std::slice::from_raw_parts(self.memory.as_ptr().add(block as usize * size), size)
            };
            assert!(bytes.iter().all(|byte| *byte == UNTOUCHED), "block {block} was written");
        }
    }
}
