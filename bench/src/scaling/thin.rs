//! An engine for any number of requests at once. A token's KV is 16 bytes, and each is checked.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use kvrelay::geometry::Attention;
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::{
    Admission, BlockId, BlockManager, CacheIdentity, CacheSpec, Dtype, FinishReason, Group,
    GroupId, Hit, Pin, Prompt, Relay, Request, RequestId, Retention, Stack, TransferParams,
};
use serde_json::Value;

use crate::Outcome;

const BLOCK: usize = 16;
const STEP_TOKENS: usize = 2048;
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

type Page = [u128; BLOCK];

/// Prompts with different `text` have no token's KV in common.
#[derive(Clone)]
pub(super) struct Order {
    pub(super) text: u32,
    pub(super) tokens: usize,
    pub(super) params: TransferParams,
}

pub(super) struct Served {
    request: Request,
    order: Order,
}

fn kv(text: u32, position: usize) -> u128 {
    (u128::from(text) << 64) | (position as u128 + 1)
}

pub(super) struct Blocks {
    pool: Arc<HostBuffer>,
    free: Vec<BlockId>,
    users: Vec<u32>,
    tables: HashMap<RequestId, Vec<BlockId>>,
}

impl Blocks {
    fn page(&self, block: BlockId) -> *mut Page {
        self.pool.as_ptr().cast::<Page>().wrapping_add(block.index())
    }

    fn cells(&self, request: RequestId) -> impl Fn(usize) -> *mut u128 {
        let table = &self.tables[&request];
        move |at| self.page(table[at / BLOCK]).cast::<u128>().wrapping_add(at % BLOCK)
    }

    fn let_go(&mut self, block: BlockId) {
        self.users[block.index()] -= 1;
        self.free.extend((self.users[block.index()] == 0).then_some(block));
    }
}

impl BlockManager for Blocks {
    fn allocate(&mut self, request: RequestId, tokens: &[u32], _: &Hit) -> bool {
        let Some(kept) = self.free.len().checked_sub(tokens.len().div_ceil(BLOCK)) else {
            return false;
        };
        let table = self.free.split_off(kept);
        for block in &table {
            self.users[block.index()] = 1;
            // SAFETY: the page is in the pool, and was free. Its last KV must not pass for a load.
            unsafe { self.page(*block).write([0; BLOCK]) };
        }
        self.tables.insert(request, table);
        true
    }

    fn block(&self, request: RequestId, _: GroupId, place: u32) -> Option<BlockId> {
        self.tables.get(&request)?.get(place as usize).copied()
    }

    fn free(&mut self, request: RequestId) {
        self.tables.remove(&request).into_iter().flatten().for_each(|block| self.let_go(block));
    }

    fn pin(&mut self, pin: Pin) {
        self.users[pin.block.index()] += 1;
    }

    fn unpin(&mut self, pin: Pin) {
        self.let_go(pin.block);
    }
}

pub(super) struct Thin {
    pub(super) relay: Relay<Blocks>,
}

impl Thin {
    /// The engine's pool has room for `tokens`, and as many again for the budget of saves.
    pub(super) fn start(config: &Value, tokens: usize) -> Outcome<Self> {
        let blocks = 2 * tokens.div_ceil(BLOCK);
        let group = Group::new(Retention::Full, BLOCK as u32, blocks as u32);
        let cache = CacheSpec::new(CacheIdentity::new("thin", Dtype::Bf16), [group])?;
        let layout = Attention::new(1, 4, Dtype::Bf16).layout(&cache, 1)?;
        let mut pool = HostBuffer::new((blocks * size_of::<Page>()) as u64)?;
        // The pool's pages are touched now, so that they do not count as the connectors' memory.
        pool.bytes_mut().fill(0);
        let pool = Arc::new(pool);
        // SAFETY: the pool is the one region, and a block is written only while no job has it.
        let memory = unsafe { RankMemory::new(layout, Host, &[pool.as_ptr()], pool.clone()) }?;

        let mut free = Vec::from_iter((0..blocks as u32).map(BlockId::new));
        fastrand::Rng::with_seed(1).shuffle(&mut free);
        let blocks = Blocks { pool, free, users: vec![0; blocks], tables: HashMap::new() };
        let stack = Stack::from_json(&config.to_string(), &cache)?;
        let mut relay = Relay::new(&stack, &cache, memory, blocks)?;
        let engine = thread::current();
        relay.set_waker(move || engine.unpark());
        Ok(Self { relay })
    }

    pub(super) fn add(&mut self, order: Order) -> Outcome<Served> {
        let prompt = Prompt::new(vec![order.text; order.tokens]);
        Ok(Served {
            request: self.relay.add_request("bench", prompt, order.params.clone())?,
            order,
        })
    }

    pub(super) fn add_all(&mut self, orders: Vec<Order>) -> Outcome<Vec<Served>> {
        orders.into_iter().map(|order| self.add(order)).collect()
    }

    /// Admits all the requests at once, and returns the tokens that each has loaded. Until it is
    /// [computed](Self::compute), each keeps what its connector has pinned for it.
    pub(super) fn load(&mut self, all: &[Served]) -> Outcome<Vec<usize>> {
        let (mut waiting, mut loaded) = (Vec::from_iter(0..all.len()), vec![0; all.len()]);
        loop {
            for at in std::mem::take(&mut waiting) {
                match self.relay.admit(&all[at].request)? {
                    Admission::Ready(tokens) => loaded[at] = tokens as usize,
                    Admission::Pending | Admission::NoRoom => waiting.push(at),
                    Admission::Failed(error) => return Err(error.into()),
                }
            }
            if waiting.is_empty() {
                return Ok(loaded);
            }
            self.turn();
        }
    }

    /// Checks what each request has loaded, and computes the rest.
    pub(super) fn compute(&mut self, all: &[Served], loaded: Vec<usize>) -> Outcome<()> {
        all.iter().zip(loaded).try_for_each(|(served, loaded)| self.prefill(served, loaded))
    }

    pub(super) fn run(&mut self, all: &[Served]) -> Outcome<()> {
        self.load(all).and_then(|loaded| self.compute(all, loaded))
    }

    /// Returns the orders for a decoder, which carry a handle if there is one.
    pub(super) fn finish(&mut self, all: Vec<Served>) -> Outcome<Vec<Order>> {
        let finish = |Served { request, order }| {
            let finished = self.relay.finish(request, FinishReason::Completed, &[])?;
            Ok(Order { params: finished.kv_transfer_params.unwrap_or_default(), ..order })
        };
        let orders = all.into_iter().map(finish).collect();
        self.relay.poll();
        orders
    }

    pub(super) fn serve(&mut self, orders: Vec<Order>) -> Outcome<Vec<Order>> {
        let all = self.add_all(orders)?;
        self.run(&all)?;
        self.finish(all)
    }

    /// Steps until no job is left.
    pub(super) fn settle(&mut self) {
        while self.relay.scheduler().has_pending_work() {
            self.turn();
        }
    }

    /// Fails unless `tokens` have been loaded so far, and no block is in use.
    pub(super) fn check_loaded(&mut self, tokens: usize) -> Outcome<()> {
        self.settle();
        let loaded = self.relay.scheduler().stats().usage.external_kv_transfer;
        let Blocks { free, users, .. } = self.relay.blocks();
        match (loaded == tokens as u64, users.len() - free.len()) {
            (true, 0) => Ok(()),
            (_, leaked) => Err(format!(
                "{loaded} of {tokens} tokens were loaded, and {leaked} blocks are in use: {:?}",
                self.relay.scheduler().health()
            )
            .into()),
        }
    }

    fn turn(&mut self) {
        thread::park_timeout(self.relay.max_sleep().min(LONGEST_SLEEP));
        self.relay.poll();
    }

    fn prefill(&mut self, Served { request, order }: &Served, loaded: usize) -> Outcome<()> {
        let cell = self.relay.blocks().cells(request.id());
        // SAFETY: the cells are the request's, and its load has ended.
        if let Some(at) = (0..loaded).find(|at| unsafe { *cell(*at) } != kv(order.text, *at)) {
            return Err(format!("token {at} of prompt {} is wrong", order.text).into());
        }
        drop(cell);
        for start in (loaded..order.tokens).step_by(STEP_TOKENS) {
            let end = order.tokens.min(start + STEP_TOKENS);
            let cell = self.relay.blocks().cells(request.id());
            // SAFETY: the cells are the request's, and are not final yet, so no job reads them.
            (start..end).for_each(move |at| unsafe { *cell(at) = kv(order.text, at) });
            self.relay.computed(request, end as u32, &[])?;
            if end < order.tokens {
                self.relay.poll();
            }
        }
        Ok(())
    }
}
