//! Ten thousand requests that load the same chunk at once.

use std::ops::Range;
use std::sync::Arc;

use kvrelay::{BlockId, Coverage, FinishReason, LoadResult, Prompt, Request, TransferParams};

use crate::paused::Engine;

const BLOCK: u32 = 4;
const CHUNK: u32 = 256;
const READERS: u32 = 10_000;

fn tables(blocks: Range<u32>) -> Vec<Vec<BlockId>> {
    vec![blocks.map(BlockId::new).collect()]
}

fn add(engine: &mut Engine, tokens: u32) -> Request {
    let prompt = Prompt::new(Vec::from_iter(0..tokens));
    engine.scheduler.add_request("r", prompt, TransferParams::default()).unwrap()
}

async fn settle(engine: &mut Engine) -> Vec<LoadResult> {
    let mut loads = engine.steps().await;
    while engine.scheduler.has_pending_work() {
        loads.extend(engine.steps().await);
    }
    loads
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_requests_load_one_chunk_into_their_own_blocks() {
    let (tokens, blocks) = (CHUNK, CHUNK / BLOCK + 1);
    let mut engine = Engine::sized(&Arc::default(), blocks * READERS, CHUNK);
    let kv = Vec::from_iter((0..tokens).map(|token| (token % 251 + 1) as u8));
    settle(&mut engine).await;
    engine.replace_kv(0, &kv);

    let (writer, table) = (add(&mut engine, tokens + 1), tables(0..blocks));
    let hit = engine.hit(&writer).await;
    drop(engine.scheduler.start_load(&writer, hit, &table).unwrap());
    drop(engine.scheduler.computed(&writer, tokens + 1, &table, &[]).unwrap());
    drop(engine.scheduler.request_finished(writer, FinishReason::Completed, &table, &[]));
    settle(&mut engine).await;
    engine.replace_kv(0, &vec![0; kv.len()]);

    let requests = Vec::from_iter((0..READERS).map(|_| add(&mut engine, tokens + 1)));
    for request in &requests {
        drop(engine.scheduler.lookup(request, &Coverage::new()).unwrap());
    }
    let mut hits = Vec::new();
    for request in &requests {
        hits.push(engine.hit(request).await);
    }
    for ((nth, request), hit) in (0..).zip(&requests).zip(hits) {
        let table = tables(nth * blocks..(nth + 1) * blocks);
        drop(engine.scheduler.start_load(request, hit, &table).unwrap());
    }
    let loads = settle(&mut engine).await;
    assert_eq!(loads.len(), READERS as usize);
    assert!(loads.iter().all(|load| matches!(load, LoadResult::Complete(all) if *all == tokens)));
    for nth in 0..READERS {
        assert!(engine.replace_kv(nth * blocks * BLOCK, &kv) == kv, "request {nth}");
    }
}
