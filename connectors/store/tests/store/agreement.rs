//! The scheduler offers no load that a rank will fail. Time is paused, so a deadline costs nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kvrelay::{BlockId, LoadResult, Request};

use crate::paused::{Engine, Map};

/// The defaults of `io_timeout_s` and `retry_after_s`.
/// Where the body of a chunk starts, after its header and its checksum.
const BODY: usize = 92;
const IO_TIMEOUT: u64 = 10;
const RETRY_AFTER: u64 = 5;

/// An engine whose store has the eight tokens that its prompt can load.
async fn warm_engine() -> (Engine, Arc<Map>) {
    let store = Arc::default();
    let mut engine = Engine::new(&store);
    engine.steps().await;
    engine.replace_kv(0, b"computed");
    assert_eq!([engine.serve().await, engine.serve().await], [0, 8]);
    (engine, store)
}

fn tables() -> Vec<Vec<BlockId>> {
    vec![(0..3).map(BlockId::new).collect()]
}

impl Engine {
    /// Returns the loads that have ended by then.
    async fn wait(&mut self, seconds: u64) -> Vec<LoadResult> {
        let mut loads = self.steps().await;
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        loads.extend(self.steps().await);
        loads
    }

    async fn start_loading(&mut self) -> Request {
        let request = self.add();
        let hit = self.hit(&request).await;
        assert_eq!(hit.tokens(), 8);
        drop(self.scheduler.start_load(&request, hit, &tables()).unwrap());
        request
    }

    /// Starts a load, and waits until it has failed.
    async fn fail_a_load(&mut self, seconds: u64) {
        let request = self.start_loading().await;
        assert!(matches!(self.wait(seconds).await[..], [LoadResult::Failed(..)]));
        drop(request);
    }

    fn is_healthy(&self) -> bool {
        self.scheduler.health().is_healthy()
    }

    fn count(&self, counter: &str) -> u64 {
        self.scheduler.health().total(counter)
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_load_times_out_offers_pause_and_no_other_load_fails() {
    let (mut engine, store) = warm_engine().await;
    store.sticks.store(true, Relaxed);
    engine.fail_a_load(IO_TIMEOUT).await;
    store.sticks.store(false, Relaxed);

    assert_eq!([engine.serve().await, engine.serve().await], [0, 0]);
    assert_eq!((engine.is_healthy(), engine.count("offers_withheld")), (false, 2));
    engine.wait(RETRY_AFTER).await;
    assert!(engine.is_healthy());
    engine.replace_kv(0, &[0; 8]);
    assert_eq!((engine.serve().await, engine.replace_kv(0, &[0; 8])), (8, b"computed".to_vec()));
    assert_eq!(engine.scheduler.stats().failed_loads, 1);
}

#[tokio::test(start_paused = true)]
async fn health_and_offers_return_after_the_pause_with_no_request_meanwhile() {
    let (mut engine, store) = warm_engine().await;
    store.sticks.store(true, Relaxed);
    engine.fail_a_load(IO_TIMEOUT).await;
    store.sticks.store(false, Relaxed);
    assert!(!engine.is_healthy());
    engine.wait(RETRY_AFTER).await;
    assert_eq!((engine.is_healthy(), engine.serve().await), (true, 8));
}

#[tokio::test(start_paused = true)]
async fn a_rank_tries_a_load_that_was_offered_before_the_scheduler_heard_of_its_timeout() {
    let (mut engine, store) = warm_engine().await;
    store.sticks.store(true, Relaxed);
    let (_first, second) = (engine.start_loading().await, engine.add());
    let hit = engine.hit(&second).await;
    assert!(matches!(engine.wait(IO_TIMEOUT).await[..], [LoadResult::Failed(..)]));
    store.sticks.store(false, Relaxed);
    drop(engine.scheduler.start_load(&second, hit, &tables()).unwrap());
    assert_eq!(engine.steps().await, [LoadResult::Complete(8)]);
}

#[tokio::test(start_paused = true)]
async fn a_rank_that_stays_cut_off_fails_one_load_however_long_that_lasts() {
    for hangs in [true, false] {
        let (mut engine, store) = warm_engine().await;
        let fault = if hangs { &store.sticks } else { &store.refuses_loads };
        fault.store(true, Relaxed);
        engine.fail_a_load(if hangs { IO_TIMEOUT } else { 0 }).await;
        for _ in 0..5 {
            assert_eq!(engine.start_serving().await, 0);
            assert!(!engine.is_healthy());
            engine.wait(IO_TIMEOUT).await;
            engine.wait(10 * RETRY_AFTER).await;
        }
        assert_eq!((engine.scheduler.stats().failed_loads, engine.count("probes_failed")), (1, 5));

        // The first request carries the probe that succeeds.
        fault.store(false, Relaxed);
        assert_eq!([engine.serve().await, engine.serve().await], [0, 8]);
        assert!(engine.is_healthy());
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waited_while_the_store_went_down_is_looked_up_again() {
    let (mut engine, store) = warm_engine().await;
    let waiting = engine.add();
    assert_eq!(engine.hit(&waiting).await.tokens(), 8);
    store.hangs.store(true, Relaxed);
    let other = engine.add();
    assert!(engine.lookup(&other).await.is_none());
    engine.wait(IO_TIMEOUT).await;
    assert_eq!(engine.hit(&waiting).await.tokens(), 0);
}

#[tokio::test(start_paused = true)]
async fn damage_that_cannot_be_deleted_fails_one_load_and_hits_once_it_is_repaired() {
    let (mut engine, store) = warm_engine().await;
    store.objects.lock().values_mut().for_each(|bytes| bytes[BODY] ^= 1);
    store.read_only.store(true, Relaxed);
    engine.fail_a_load(0).await;
    assert_eq!([engine.serve().await, engine.serve().await], [0, 0]);

    store.read_only.store(false, Relaxed);
    assert_eq!([engine.serve().await, engine.serve().await], [0, 8]);
    assert_eq!(engine.scheduler.stats().failed_loads, 1);
}

#[tokio::test(start_paused = true)]
async fn after_a_delete_times_out_another_engines_repair_hits_at_once() {
    let (mut engine, store) = warm_engine().await;
    let sound = store.objects.lock().clone();
    for bytes in store.objects.lock().values_mut() {
        bytes[BODY] ^= 1;
    }
    store.deletes_hang.store(true, Relaxed);
    engine.fail_a_load(IO_TIMEOUT).await;

    *store.objects.lock() = sound;
    engine.wait(RETRY_AFTER).await;
    engine.replace_kv(0, &[0; 8]);
    assert_eq!((engine.serve().await, engine.replace_kv(0, &[0; 8])), (8, b"computed".to_vec()));
}
