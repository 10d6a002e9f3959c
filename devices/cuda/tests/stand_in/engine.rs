//! An engine with Llama-70B's cache on the stand-in's GPUs, and no model. It serves one request at a time,
//! in scattered blocks. The indexing is written by hand, so that checking a load does not rely on the planner.

use std::sync::Arc;

use fastrand::Rng;
use kvrelay::geometry::{Attention, Layer, PageOrder, Placement, RankLayout};
use kvrelay::memory::{Device, DeviceBuffer, RankMemory};
use kvrelay::{
    BlockId, CacheIdentity, CacheSpec, Coverage, Dtype, FinishReason, Group, GroupId, LoadResult,
    Prompt, RankId, Request, Retention, Scheduler, Stack, TransferParams, Worker,
};
use kvrelay_cuda::Cuda;

use crate::{FAR, wait_until};

const LAYERS: usize = 80;
const BLOCK_TOKENS: usize = 16;
/// One head's K and V for one token, in words of 8 bytes.
const CELL_WORDS: usize = 64;
/// A token's KV for one head.
pub(crate) const TOKEN_BYTES: usize = LAYERS * CELL_WORDS * 8;

/// The model's KV heads, and how many ranks share them. One head on one rank is a rank of TP8.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) heads: usize,
    pub(crate) tp: usize,
    pub(crate) most_tokens: usize,
}

impl Shape {
    /// With room for the budget of saves, which is half of the pool.
    fn blocks(self) -> usize {
        2 * (self.most_tokens.div_ceil(BLOCK_TOKENS) + 1)
    }

    fn page_words(self) -> usize {
        BLOCK_TOKENS * self.heads / self.tp * CELL_WORDS
    }
}

pub(crate) struct Engine {
    scheduler: Scheduler,
    workers: Vec<Worker>,
    pools: Vec<Arc<DeviceBuffer>>,
    shape: Shape,
    /// The block table of the current request.
    table: Vec<BlockId>,
    rng: Rng,
}

impl Engine {
    /// `stack` is made from the cache's description.
    pub(crate) fn start(
        cuda: &Cuda,
        shape: Shape,
        stack: impl FnOnce(&CacheSpec) -> Stack,
    ) -> Self {
        let group = Group::new(Retention::Full, BLOCK_TOKENS as u32, shape.blocks() as u32);
        let cache = CacheSpec::new(CacheIdentity::new("Llama-70B", Dtype::Bf16), [group]).unwrap();
        let (stack, layer_bytes) =
            (stack(&cache), (shape.blocks() * shape.page_words() * 8) as u64);
        let (mut workers, mut pools) = (Vec::new(), Vec::new());
        for rank in 0..shape.tp as u32 {
            let attention =
                Attention::new(shape.heads as u32, 128, Dtype::Bf16).order(PageOrder::TokenMajor);
            let attention = attention.tensor_parallel(rank, shape.tp as u32).unwrap();
            let pool = Arc::new(cuda.allocate(LAYERS as u64 * layer_bytes).unwrap());
            let mut layout = RankLayout::builder(&cache);
            let region = layout.region(pool.size());
            for layer in 0..LAYERS as u64 {
                let parts =
                    attention.parts(&group, Placement::new(region).offset(layer * layer_bytes));
                layout.layer(Layer::new(
                    format!("layers.{layer}"),
                    GroupId::new(0),
                    parts.unwrap(),
                ));
            }
            // SAFETY: `pool` is the one region, and the tests touch it only while no job runs.
            let memory = unsafe {
                RankMemory::new(
                    layout.build().unwrap(),
                    cuda.clone(),
                    &[pool.as_ptr()],
                    pool.clone(),
                )
            };
            workers.push(Worker::new(&stack, &cache, RankId::new(rank), memory.unwrap()).unwrap());
            pools.push(pool);
        }
        let hellos = workers.iter().map(Worker::hello).collect();
        let scheduler = Scheduler::builder(&stack, &cache).build(hellos).unwrap();
        let table = Vec::from_iter((0..shape.blocks() as u32).step_by(2).map(BlockId::new));
        let mut engine = Self { scheduler, workers, pools, shape, table, rng: Rng::with_seed(0) };
        engine.settle();
        engine
    }

    /// Computes the first `tokens` of the prompt `text`, and sends its jobs off. Returns what a decoder needs.
    pub(crate) fn compute(
        &mut self,
        text: u32,
        tokens: usize,
        params: TransferParams,
    ) -> Option<TransferParams> {
        let request = self.admit(text, tokens, params, 0);
        self.for_each_cell(text, tokens, |cell, first| {
            cell.iter_mut().zip(first..).for_each(|(word, value)| *word = value)
        });
        let tables = vec![self.table[..tokens.div_ceil(BLOCK_TOKENS)].to_vec()];
        let _pins = self.scheduler.computed(&request, tokens as u32, &tables, &[]).unwrap();
        let finished =
            self.scheduler.request_finished(request, FinishReason::Completed, &tables, &[]);
        self.step();
        finished.kv_transfer_params
    }

    /// Loads as much as it can of a prompt of `tokens`, which must be something, and checks every byte.
    pub(crate) fn load(&mut self, text: u32, tokens: usize, params: TransferParams) -> LoadResult {
        self.for_each_cell(text, tokens, |cell, _| cell.fill(0));
        let (_request, mut result) = (self.admit(text, tokens, params, u32::MAX), None);
        wait_until(|| {
            result = self.step();
            result.is_some()
        });
        if let Some(LoadResult::Complete(loaded)) = result {
            self.for_each_cell(text, loaded as usize, |cell, first| {
                assert!(cell.iter().zip(first..).all(|(word, value)| *word == value), "{first:x}");
            });
        }
        result.unwrap()
    }

    pub(crate) fn settle(&mut self) {
        wait_until(|| self.step().is_none() && !self.scheduler.has_pending_work());
    }

    pub(crate) fn counted(&self, counter: &str) -> u64 {
        self.scheduler.health().total(counter)
    }

    fn admit(&mut self, text: u32, tokens: usize, params: TransferParams, most: u32) -> Request {
        self.rng.shuffle(&mut self.table);
        let prompt = Prompt::new(vec![text; tokens]);
        let (request, mut hit) =
            (self.scheduler.add_request("request", prompt, params).unwrap(), None);
        wait_until(|| {
            hit = self.scheduler.lookup(&request, &Coverage::new()).unwrap();
            hit.is_some()
        });
        let tables = vec![self.table[..tokens.div_ceil(BLOCK_TOKENS)].to_vec()];
        let started =
            self.scheduler.start_load(&request, hit.unwrap().at_most(most), &tables).unwrap();
        assert_eq!(started.load.is_some(), most > 0);
        request
    }

    fn step(&mut self) -> Option<LoadResult> {
        let step = self.scheduler.build_step();
        for worker in &mut self.workers {
            let fence = worker.begin_step(step.clone());
            worker.end_step(fence);
            worker
                .take_report()
                .into_iter()
                .for_each(|report| self.scheduler.handle_report(report));
        }
        self.scheduler.get_finished().loads.pop().map(|verdict| verdict.result)
    }

    /// Visits each head's cell of each token, with the value of its first word. The next words count up.
    fn for_each_cell(&self, text: u32, tokens: usize, mut visit: impl FnMut(&mut [u64], u64)) {
        let (shape, heads) = (self.shape, self.shape.heads / self.shape.tp);
        for (layer, head) in
            (0..LAYERS).flat_map(|layer| (0..shape.heads).map(move |head| (layer, head)))
        {
            let pool = (self.pools[head / heads].as_ptr() as usize - FAR) as *mut u64;
            for token in 0..tokens {
                let page = layer * shape.blocks() + self.table[token / BLOCK_TOKENS].index();
                let word = page * shape.page_words()
                    + (token % BLOCK_TOKENS * heads + head % heads) * CELL_WORDS;
                let first =
                    u64::from(text) << 48 | ((layer << 40 | head << 32 | token << 8) + 1) as u64;
                // SAFETY: that is where the stand-in keeps the cell, and no job runs.
                visit(unsafe { std::slice::from_raw_parts_mut(pool.add(word), CELL_WORDS) }, first);
            }
        }
    }
}
