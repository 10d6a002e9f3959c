//! The drivers on one thread whose time stands still, around a store that is given directly.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use kvrelay::connector::Runtime;
use kvrelay::geometry::{Latent, Layer, Placement, RankLayout};
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::*;
use kvrelay_store::{
    BlockStore, Delivery, Listing, ObjectName, Read, StoreConnector, Write, async_trait,
};
use parking_lot::Mutex;
use serde_json::json;

use crate::shm::{MAX_BYTES, Segment};

#[derive(Debug, Default)]
pub(crate) struct Map {
    pub(crate) objects: Mutex<HashMap<ObjectName, Vec<u8>>>,
    pub(crate) hangs: AtomicBool,
    /// Deliveries go to `stuck`, as to a thread in a mount that hangs.
    pub(crate) sticks: AtomicBool,
    /// Deliveries fail, as on a rank that cannot reach the store. Lookups still succeed.
    pub(crate) refuses_loads: AtomicBool,
    pub(crate) read_only: AtomicBool,
    /// A delete is never answered.
    pub(crate) deletes_hang: AtomicBool,
    /// How long each put takes, and each read of a get.
    pub(crate) put_seconds: AtomicU64,
    pub(crate) read_milliseconds: AtomicU64,
    pub(crate) stuck: Mutex<Vec<Delivery>>,
}

#[async_trait]
impl BlockStore for Map {
    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        if self.hangs.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
        pause(self.read_milliseconds.load(Ordering::Relaxed) * reads.len() as u64).await;
        let objects = self.objects.lock();
        Ok(reads.iter().map(|read| Some(read.slice(objects.get(&read.name)?).to_vec())).collect())
    }

    async fn deliver(&self, delivery: Delivery) -> Result<()> {
        ensure!(!self.refuses_loads.load(Ordering::Relaxed), Unavailable, "connection refused");
        if !self.sticks.load(Ordering::Relaxed) {
            return delivery.by_one_get(self).await;
        }
        self.stuck.lock().push(delivery);
        std::future::pending().await
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        ensure!(!self.read_only.load(Ordering::Relaxed), Unavailable, "read-only file system");
        pause(1000 * self.put_seconds.load(Ordering::Relaxed)).await;
        self.objects.lock().extend(writes.into_iter().map(|write| (write.name, write.bytes)));
        Ok(())
    }

    async fn delete(&self, _: &[ObjectName]) -> Result<()> {
        if self.deletes_hang.load(Ordering::Relaxed) {
            return std::future::pending().await;
        }
        assert!(self.read_only.load(Ordering::Relaxed), "nothing is damaged");
        Err(error!(Unavailable, "read-only file system"))
    }

    async fn list(&self, _: Option<&str>) -> Result<Listing> {
        unreachable!("no request lists a store")
    }
}

async fn pause(milliseconds: u64) {
    if milliseconds > 0 {
        tokio::time::sleep(Duration::from_millis(milliseconds)).await;
    }
}

pub(crate) fn identity() -> CacheIdentity {
    CacheIdentity::new("model", Dtype::U8)
}

/// One rank, with blocks of four tokens and a byte for each.
pub(crate) struct Engine {
    pub(crate) scheduler: Scheduler,
    pub(crate) clock: ManualClock,
    worker: Worker,
    pool: Arc<HostBuffer>,
}

impl Engine {
    pub(crate) fn new(store: &Arc<Map>) -> Self {
        Self::sized(store, 64, 4)
    }

    pub(crate) fn sized(store: &Arc<Map>, blocks: u32, chunk: u32) -> Self {
        let (group, bytes) = (Group::new(Retention::Full, 4, blocks), 4 * u64::from(blocks));
        let cache = CacheSpec::new(identity(), [group]).unwrap();
        let (mut layout, buffer) = (RankLayout::builder(&cache), HostBuffer::new(bytes).unwrap());
        let parts = Latent::new(1).parts(&group, Placement::new(layout.region(bytes))).unwrap();
        layout.layer(Layer::new("layer", GroupId::new(0), parts));
        let (base, pool) = (buffer.as_ptr(), Arc::new(buffer));
        // SAFETY: the buffer is the region, and tests touch it only while no job runs.
        let memory =
            unsafe { RankMemory::new(layout.build().unwrap(), Host, &[base], pool.clone()) };

        let connector = StoreConnector::new(store.clone()).with_chunks_of(chunk).unwrap();
        let clock = ManualClock::default();
        let stack = Stack::new(connector)
            .with_clock(clock.clone())
            .with_runtime(Runtime::current().unwrap());
        let worker = Worker::new(&stack, &cache, RankId::new(0), memory.unwrap()).unwrap();
        let scheduler = Scheduler::builder(&stack, &cache).build(vec![worker.hello()]).unwrap();
        Self { scheduler, clock, worker, pool }
    }

    /// Puts `bytes` in the pool from `start` on, and returns what was there.
    pub(crate) fn replace_kv(&mut self, start: u32, bytes: &[u8]) -> Vec<u8> {
        assert!(!self.scheduler.has_pending_work());
        let size = self.pool.size() as usize;
        // SAFETY: that is the pool, and no job runs.
        let pool = unsafe { std::slice::from_raw_parts_mut(self.pool.as_ptr(), size) };
        let mut old = bytes.to_vec();
        pool[start as usize..][..bytes.len()].swap_with_slice(&mut old);
        old
    }

    /// Returns the loads that have ended.
    pub(crate) async fn steps(&mut self) -> Vec<LoadResult> {
        let mut loads = Vec::new();
        for _ in 0..8 {
            let fence = self.worker.begin_step(self.scheduler.build_step());
            self.worker.end_step(fence);
            tokio::task::yield_now().await;
            self.worker.take_report().into_iter().for_each(|end| self.scheduler.handle_report(end));
            loads.extend(self.scheduler.get_finished().loads.into_iter().map(|load| load.result));
        }
        loads
    }

    pub(crate) fn add(&mut self) -> Request {
        self.scheduler.add_request("r", Prompt::new([7; 9]), TransferParams::default()).unwrap()
    }

    pub(crate) async fn lookup(&mut self, request: &Request) -> Option<Hit> {
        self.scheduler.lookup(request, &Coverage::new()).unwrap();
        self.steps().await;
        self.scheduler.lookup(request, &Coverage::new()).unwrap()
    }

    pub(crate) async fn hit(&mut self, request: &Request) -> Hit {
        loop {
            match self.scheduler.lookup(request, &Coverage::new()).unwrap() {
                Some(hit) => return hit,
                None => drop(self.steps().await),
            }
        }
    }

    /// Serves the prompt, and returns the tokens that it skipped.
    pub(crate) async fn serve(&mut self) -> u32 {
        let skipped = self.start_serving().await;
        assert!(!self.scheduler.has_pending_work());
        skipped
    }

    /// Computes a prompt of its own, and waits for its saves.
    pub(crate) async fn serve_tokens(&mut self, tokens: &[u32]) {
        let (len, prompt) = (tokens.len() as u32, Prompt::new(tokens));
        let tables = vec![Vec::from_iter((0..len.div_ceil(4)).map(BlockId::new))];
        let request = self.scheduler.add_request("r", prompt, TransferParams::default()).unwrap();
        let hit = self.hit(&request).await;
        drop(self.scheduler.start_load(&request, hit, &tables).unwrap());
        drop(self.scheduler.computed(&request, len, &tables, &[]).unwrap());
        drop(self.scheduler.request_finished(request, FinishReason::Completed, &tables, &[]));
        while self.scheduler.has_pending_work() {
            self.steps().await;
        }
    }

    /// Like `serve`, but jobs may still run when the request has finished.
    pub(crate) async fn start_serving(&mut self) -> u32 {
        let (request, tables) = (self.add(), vec![(0..3).map(BlockId::new).collect::<Vec<_>>()]);
        let hit = self.lookup(&request).await.unwrap();
        let skipped = hit.tokens();
        drop(self.scheduler.start_load(&request, hit, &tables).unwrap());
        self.steps().await;
        drop(self.scheduler.computed(&request, 9, &tables, &[]).unwrap());
        drop(self.scheduler.request_finished(request, FinishReason::Completed, &tables, &[]));
        self.steps().await;
        skipped
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_forgets_the_store_and_leaves_it_to_others() {
    for identity in [identity(), identity().weights_version("2")] {
        let store = Arc::default();
        let (mut engine, mut other) = (Engine::new(&store), Engine::new(&store));
        assert_eq!([engine.serve().await, engine.serve().await], [0, 8]);
        engine.scheduler.reset(identity);
        assert_eq!([engine.serve().await, engine.serve().await, other.serve().await], [0, 8, 8]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_rewound_is_looked_up_again() {
    let mut engine = Engine::new(&Arc::default());
    engine.serve().await;
    let request = engine.add();
    assert_eq!(engine.lookup(&request).await.unwrap().tokens(), 8);
    engine.scheduler.rewind(&request, 5).unwrap();
    engine.scheduler.append_tokens(&request, &[1; 4]).unwrap();
    assert_eq!(engine.lookup(&request).await.unwrap().tokens(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_load_ends_without_a_read_that_hangs_and_the_late_answer_writes_nothing() {
    let store = Arc::default();
    let mut engine = Engine::new(&store);
    engine.steps().await;
    engine.replace_kv(0, b"computed");
    engine.serve().await;
    engine.replace_kv(0, &[0; 8]);
    assert_eq!((engine.serve().await, engine.replace_kv(0, &[0; 8])), (8, b"computed".to_vec()));

    store.sticks.store(true, Ordering::Relaxed);
    let (request, tables) = (engine.add(), vec![(0..3).map(BlockId::new).collect::<Vec<_>>()]);
    let hit = engine.lookup(&request).await.unwrap();
    drop(engine.scheduler.start_load(&request, hit, &tables).unwrap());
    engine.steps().await;
    tokio::time::advance(Duration::from_secs(11)).await;
    engine.steps().await;
    drop(request);
    engine.steps().await;
    assert_eq!(engine.scheduler.health().total("store_timeouts"), 1);

    engine.replace_kv(0, b"its next");
    let late = store.stuck.lock().pop().unwrap();
    late.by_one_get(&*store).await.unwrap();
    assert_eq!(engine.replace_kv(0, &[0; 8]), *b"its next");
}

#[tokio::test(start_paused = true)]
async fn health_comes_back_with_no_request() {
    let store = Arc::new(Map { hangs: true.into(), ..Map::default() });
    let mut engine = Engine::new(&store);
    let request = engine.add();
    assert!(engine.lookup(&request).await.is_none());
    drop(request);
    let mut health_after = async |seconds| {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        engine.steps().await;
        let health = engine.scheduler.health();
        (health.is_healthy(), health.total("lookups_failed"), health.total("probes_failed"))
    };
    // The lookup fails after 10 s, and a probe after each 15 more.
    assert_eq!(health_after(41).await, (false, 1, 2));
    store.hangs.store(false, Ordering::Relaxed);
    assert_eq!(health_after(5).await, (true, 1, 2));
    store.hangs.store(true, Ordering::Relaxed);
    assert_eq!(health_after(60).await, (true, 1, 2), "a healthy store is not probed");
}

#[tokio::test(start_paused = true)]
async fn a_hang_is_noticed_after_its_request_has_gone_and_is_then_forgiven() {
    let store = Arc::new(Map { hangs: true.into(), ..Map::default() });
    let mut engine = Engine::new(&store);
    let request = engine.add();
    assert!(engine.lookup(&request).await.is_none());
    drop(request);
    engine.steps().await;

    store.hangs.store(false, Ordering::Relaxed);
    tokio::time::advance(Duration::from_secs(15)).await;
    engine.steps().await;
    let health = engine.scheduler.health();
    assert_eq!((health.is_healthy(), health.total("store_timeouts")), (false, 1));
    assert_eq!([engine.serve().await, engine.serve().await], [0, 8]);
    assert!(engine.scheduler.health().is_healthy());
}

#[tokio::test(start_paused = true)]
async fn a_late_answer_is_no_recovery_while_lookups_still_skip_the_store() {
    let store = Arc::new(Map { hangs: true.into(), ..Map::default() });
    let mut engine = Engine::new(&store);
    let times_out = engine.add();
    assert!(engine.lookup(&times_out).await.is_none());
    tokio::time::sleep(Duration::from_millis(9500)).await;

    store.hangs.store(false, Ordering::Relaxed);
    store.read_milliseconds.store(700, Ordering::Relaxed);
    let answered_late = engine.add();
    assert!(engine.lookup(&answered_late).await.is_none());
    let mut health_after = async |seconds| {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        engine.steps().await;
        let health = engine.scheduler.health();
        (health.is_healthy(), health.total("lookups_failed"))
    };
    // The store is skipped from 10 s to 15 s.
    assert_eq!(health_after(5).await, (false, 1));
    assert_eq!(health_after(2).await, (true, 1));
}

#[test]
fn a_rank_with_another_segment_than_its_scheduler_is_refused() {
    let (group, segments) = (Group::new(Retention::Full, 4, 8), [Segment::new(), Segment::new()]);
    let cache = CacheSpec::new(identity(), [group]).unwrap();
    let [on_scheduler, on_rank] = segments.each_ref().map(|segment| {
        let keys = json!({"url": segment.url(), "max_bytes": MAX_BYTES});
        let config = json!({"kv_connector": "StoreConnector", "kv_connector_extra_config": keys});
        Stack::from_json(&config.to_string(), &cache).unwrap()
    });
    let (mut layout, buffer) = (RankLayout::builder(&cache), HostBuffer::new(32).unwrap());
    let parts = Latent::new(1).parts(&group, Placement::new(layout.region(32))).unwrap();
    layout.layer(Layer::new("layer", GroupId::new(0), parts));
    // SAFETY: the buffer is the region, and nothing else touches it.
    let memory =
        unsafe { RankMemory::new(layout.build().unwrap(), Host, &[buffer.as_ptr()], buffer) };
    let worker = Worker::new(&on_rank, &cache, RankId::new(0), memory.unwrap()).unwrap();
    let build = |stack| Scheduler::builder(stack, &cache).build(vec![worker.hello()]).map(drop);
    let refusal = build(&on_scheduler).unwrap_err().to_string();
    assert!(refusal.contains("rank 0 has another shm:// segment"), "{refusal}");
    build(&on_rank).unwrap();
}
