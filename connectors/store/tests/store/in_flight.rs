//! Saves that are still running, and lookups and saves that run out of time.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kvrelay::{BlockId, Coverage, FinishReason, GroupId, Prompt, Request, TransferParams};
use pretty_assertions::assert_eq;
use serde_json::json;

use crate::paused::{Engine, Map};
use crate::{dense, hybrid, in_directory, loaded, serve};

#[test]
fn of_many_requests_for_one_new_prompt_only_the_first_computes_it() {
    for (model, hit) in [(dense(), 1792), (hybrid(), 1920)] {
        let store = tempfile::tempdir().unwrap();
        let workload = json!({"concurrency": 16, "requests": [{"prompt_tokens": 2000, "text": 1, "count": 16, "output_tokens": 4}]});
        let report =
            serve(&model, &in_directory(json!({"max_step_tokens": 2000}), &store), workload);
        assert!(loaded(&report) >= 15 * hit, "{report:#?}");
        assert_eq!(report.counter("hits_lost_to_saves"), 0);
    }
}

/// An engine whose save of the prompt's two chunks takes `seconds`, and a second request for it.
async fn saving(seconds: u64) -> (Engine, Request) {
    let store = Arc::new(Map { put_seconds: seconds.into(), ..Map::default() });
    let mut engine = Engine::new(&store);
    engine.start_serving().await;
    let request = engine.add();
    (engine, request)
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_for_a_save_unless_it_has_those_tokens_already() {
    let (mut engine, request) = saving(3).await;
    assert!(engine.lookup(&request).await.is_none());
    let local = Coverage::from_iter([(GroupId::new(0), 0..8)]);
    let longer =
        engine.scheduler.add_request("r", Prompt::new([7; 11]), TransferParams::default()).unwrap();
    assert!(engine.lookup(&longer).await.is_none());
    assert_eq!(engine.scheduler.lookup(&longer, &local).unwrap().unwrap().tokens(), 8);

    tokio::time::advance(Duration::from_secs(4)).await;
    assert_eq!(engine.hit(&request).await.tokens(), 8);
}

#[tokio::test(start_paused = true)]
async fn a_hit_that_is_lost_to_a_slow_save_is_counted() {
    let (mut engine, request) = saving(9).await;
    assert!(engine.lookup(&request).await.is_none());
    engine.clock.advance(Duration::from_secs(2));
    let (hit, tables) =
        (engine.hit(&request).await, vec![Vec::from_iter((3..6).map(BlockId::new))]);
    assert_eq!(hit.tokens(), 0);
    drop(engine.scheduler.start_load(&request, hit, &tables).unwrap());
    drop(engine.scheduler.computed(&request, 9, &tables, &[]).unwrap());
    assert_eq!(engine.scheduler.health().total("hits_lost_to_saves"), 1);
}

#[tokio::test(start_paused = true)]
async fn saves_that_queue_behind_a_slow_store_end_at_their_deadline() {
    let store = Arc::new(Map { put_seconds: 9.into(), ..Map::default() });
    let mut engine = Engine::new(&store);
    for text in 0..20 {
        let tables = vec![vec![BlockId::new(0)]];
        let request = engine
            .scheduler
            .add_request("r", Prompt::new([text; 4]), TransferParams::default())
            .unwrap();
        let hit = engine.hit(&request).await;
        drop(engine.scheduler.start_load(&request, hit, &tables).unwrap());
        drop(engine.scheduler.computed(&request, 4, &tables, &[]).unwrap());
        drop(engine.scheduler.request_finished(request, FinishReason::Completed, &tables, &[]));
    }
    engine.steps().await;
    tokio::time::sleep(Duration::from_secs(121)).await;
    engine.steps().await;
    let health = engine.scheduler.health();
    assert_eq!([health.total("objects_written"), health.total("saves_timed_out")], [13, 7]);
    assert!(!engine.scheduler.has_pending_work());
}

#[tokio::test(start_paused = true)]
async fn a_lookup_that_runs_out_of_time_offers_the_prefix_that_it_has_found() {
    let store = Arc::<Map>::default();
    let mut engine = Engine::sized(&store, 1024, 4);
    engine.serve_tokens(&[7; 401]).await;
    store.read_milliseconds.store(10, Ordering::Relaxed);
    let request = engine
        .scheduler
        .add_request("r", Prompt::new([7; 401]), TransferParams::default())
        .unwrap();
    assert!(engine.lookup(&request).await.is_none());
    // The first call has 32 chunks, each with two reads.
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(engine.lookup(&request).await.is_none());
    engine.clock.advance(Duration::from_secs(1));
    assert_eq!(engine.hit(&request).await.tokens(), 32 * 4);
}
