//! Engines whose identities differ only in their digests, and an engine that is private.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use kvrelay::{BlockId, CacheIdentity, FinishReason, Prompt, TransferParams};
use pretty_assertions::assert_eq;

use crate::paused::{Engine, Map, identity};

fn weights(digest: &str) -> CacheIdentity {
    identity().digest("weights", digest)
}

fn engine(store: &Arc<Map>, identity: CacheIdentity) -> Engine {
    let mut engine = Engine::new(store);
    if identity != crate::paused::identity() {
        engine.scheduler.reset(identity);
    }
    engine
}

/// Returns the bytes that were loaded. For each other token the engine computes the byte `kv`.
async fn serve(engine: &mut Engine, prompt: Prompt, kv: u8) -> Vec<u8> {
    let len = prompt.tokens().len();
    let tables = vec![(0..8).map(BlockId::new).collect::<Vec<_>>()];
    let request = engine.scheduler.add_request("r", prompt, TransferParams::default()).unwrap();
    let hit = engine.hit(&request).await;
    let loaded = hit.tokens() as usize;
    let _started = engine.scheduler.start_load(&request, hit, &tables).unwrap();
    engine.steps().await;
    let bytes = engine.replace_kv(0, &vec![0; loaded]);
    engine.replace_kv(0, &[bytes.clone(), vec![kv; len - loaded]].concat());
    let _pins = engine.scheduler.computed(&request, len as u32, &tables, &[]).unwrap();
    let _pins = engine.scheduler.request_finished(request, FinishReason::Completed, &tables, &[]);
    engine.steps().await;
    bytes
}

async fn serve_once(store: &Arc<Map>, identity: CacheIdentity, tokens: usize, kv: u8) -> Vec<u8> {
    serve(&mut engine(store, identity), Prompt::new(vec![7; tokens]), kv).await
}

#[tokio::test(start_paused = true)]
async fn older_objects_serve_the_weights_that_first_read_them_and_no_others() {
    let store = Arc::default();
    assert_eq!(serve_once(&store, identity(), 9, 1).await, [0; 0]);
    assert_eq!(serve_once(&store, weights("a"), 13, 2).await, [1; 8]);

    let mut other = engine(&store, weights("b"));
    assert_eq!(serve(&mut other, Prompt::new([7; 13]), 3).await, [0; 0]);
    assert_eq!(other.scheduler.health().total("older_objects_refused"), 1);

    assert_eq!(serve_once(&store, weights("a"), 13, 0).await, [&[1; 8][..], &[2; 4]].concat());
    assert_eq!(serve_once(&store, weights("b"), 13, 0).await, [3; 12]);
    assert_eq!(serve_once(&store, identity(), 13, 0).await, [1; 8]);
}

#[tokio::test(start_paused = true)]
async fn a_read_only_store_of_older_objects_still_serves() {
    let store = Arc::<Map>::default();
    serve_once(&store, identity(), 9, 1).await;
    store.read_only.store(true, Ordering::Relaxed);
    let mut reader = engine(&store, weights("a"));
    for _ in 0..2 {
        assert_eq!(serve(&mut reader, Prompt::new([7; 9]), 2).await, [1; 8]);
    }
    assert_eq!(reader.scheduler.health().total("store_errors"), 1);
}

#[tokio::test(start_paused = true)]
async fn an_adapters_older_objects_need_both_its_digest_and_the_models() {
    let (store, prompt) = (Arc::default(), || Prompt::new([7; 9]).adapter("sql"));
    serve(&mut engine(&store, identity()), prompt(), 1).await;
    let mut hits = Vec::new();
    for (model, adapter) in [("a", "x"), ("a", "y"), ("b", "x"), ("a", "x")] {
        let mut engine = engine(&store, weights(model));
        hits.push(serve(&mut engine, prompt().adapter_digest(adapter), 2).await);
    }
    assert_eq!(hits, [vec![1; 8], vec![], vec![], vec![1; 8]]);
}

#[tokio::test(start_paused = true)]
async fn a_private_engine_shares_nothing_and_its_health_says_so() {
    let store = Arc::default();
    serve_once(&store, identity(), 9, 1).await;
    let mut engine = engine(&store, weights("a"));
    let is_private = |engine: &Engine| {
        let remarks = &engine.scheduler.health().connectors[0].remarks;
        remarks.iter().any(|remark| remark.contains("private"))
    };
    // A reset that keeps the identity says that the weights are unknown too.
    for (reset_to, private) in
        [(weights("a"), true), (weights("a").private(), true), (weights("a"), false)]
    {
        engine.scheduler.reset(reset_to);
        let loaded = serve(&mut engine, Prompt::new([7; 9]), 2).await;
        assert_eq!((loaded.is_empty(), is_private(&engine)), (private, private));
    }
}
