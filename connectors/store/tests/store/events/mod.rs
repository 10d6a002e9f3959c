//! An index rebuilt from the cache events equals what lookups find in the tiers.

mod engine;

use std::fs;
use std::path::Path;

use engine::{BLOCK, Blocks, Engine, hashes, identity, tokens};
use kvrelay::Retention;
use kvrelay::events::{Change, EventOptions, Medium, Stored};
use kvrelay_offload as _;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};
use tempfile::tempdir;

const DENSE: &[Retention] = &[Retention::Full];
/// The window is one block and the token that is computed.
const HYBRID: &[Retention] = &[Retention::Full, Retention::Window(5), Retention::Recurrent];
const OFFLOAD: &str = "OffloadingConnector";
const STORE: &str = "StoreConnector";

fn on() -> Option<EventOptions> {
    Some(EventOptions::default())
}

/// With chunks of three blocks, so that snapshots fall inside them.
fn offload(bytes: u64) -> Value {
    let keys = json!({"cpu_bytes_to_use": bytes, "block_size": 12});
    json!({"kv_connector": OFFLOAD, "kv_connector_extra_config": keys})
}

fn directory(path: impl AsRef<Path>, mut keys: Value) -> Value {
    keys["url"] = json!(path.as_ref());
    keys.as_object_mut().unwrap().entry("block_size").or_insert(12.into());
    json!({"kv_connector": STORE, "kv_connector_extra_config": keys})
}

fn first_blocks(text: u32, count: usize) -> Blocks {
    hashes(text).into_iter().take(count).map(|hash| (0, hash)).collect()
}

fn stored(engine: &Engine) -> Vec<&Stored> {
    let changes = engine.events.iter().map(|event| &event.change);
    changes
        .filter_map(|change| if let Change::Stored(blocks) = change { Some(blocks) } else { None })
        .collect()
}

#[tokio::test]
async fn the_index_follows_host_memory_through_evictions() {
    for (rules, bytes) in [(DENSE, 20_000), (HYBRID, 120_000)] {
        let (mut engine, mut rng) =
            (Engine::new(rules, &offload(bytes), on()), fastrand::Rng::with_seed(5));
        let mut loaded = 0;
        for _ in 0..60 {
            loaded += engine.serve(rng.u32(5..15)).await;
            assert_eq!(engine.index(OFFLOAD), engine.held(5..15).await);
        }
        assert!(
            engine.counter("evictions") > 30 && loaded > 400,
            "{:?}, {loaded}",
            engine.scheduler.health()
        );
        assert!(engine.events.iter().all(|event| event.medium == Medium::Cpu));
    }
}

#[tokio::test]
async fn the_index_follows_a_directory_through_its_evictions() {
    let store = tempdir().unwrap();
    let config = directory(&store, json!({"max_bytes": 4 << 20, "block_size": BLOCK}));
    let (mut engine, mut witness) =
        (Engine::new(HYBRID, &config, on()), Engine::new(HYBRID, &config, None));
    let texts = || (0..32).map(|family| family * 10);
    for (served, text) in (1..).zip(texts().chain(texts().take(4))) {
        engine.serve(text).await;
        if served % 12 == 0 {
            assert_eq!(engine.index(STORE), witness.held(texts()).await);
        }
    }
    let left = crate::files(&store).keys().filter(|path| !path.starts_with("incoming")).count();
    let evictions = engine.counter("evictions");
    assert!(
        evictions > 100 && evictions == engine.counter("objects_written") - left as u64,
        "{evictions}"
    );
    assert!(witness.scheduler.take_events().is_empty());
}

#[tokio::test]
async fn a_reset_clears_every_tier_and_silences_saves_in_flight() {
    let store = tempdir().unwrap();
    let tiers = [offload(1 << 20), directory(&store, json!({}))];
    let config = json!({"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": tiers}});
    let mut engine = Engine::new(HYBRID, &config, on());
    engine.serve(10).await;
    let before = Engine::new(HYBRID, &tiers[1], None).held([10]).await;
    assert_eq!(
        (before.len(), engine.index(OFFLOAD), engine.index(STORE)),
        (30, before.clone(), before)
    );

    let request = engine.add(20);
    engine.run(request).await;
    engine.events.clear();
    engine.scheduler.reset(identity().weights_version("2"));
    engine.settle().await;
    let said: Vec<_> = engine
        .events
        .iter()
        .map(|event| (&*event.connector, event.medium, &event.change))
        .collect();
    assert_eq!(
        said,
        [(OFFLOAD, Medium::Cpu, &Change::Cleared), (STORE, Medium::Storage, &Change::Cleared)]
    );
    assert_eq!(engine.held([10, 20]).await, Blocks::new());

    // The engine's hashes are the same as before, and must be announced again.
    assert_eq!(engine.serve(10).await, 0);
    let after = engine.held([10, 20]).await;
    assert_eq!(
        (after.len(), engine.index(OFFLOAD), engine.index(STORE)),
        (30, after.clone(), after)
    );
}

#[tokio::test]
async fn what_others_do_to_a_store_is_announced_when_a_request_meets_it() {
    let store = tempdir().unwrap();
    let config = directory(&store, json!({}));
    let mut engine = Engine::new(DENSE, &config, on());
    Engine::new(DENSE, &config, None).serve(10).await;
    engine.settle().await;
    assert_eq!(engine.index(STORE), Blocks::new());
    assert_eq!((engine.serve(10).await, engine.index(STORE)), (36, first_blocks(10, 9)));

    // Only a load sees that a body is damaged. The request then writes it again.
    for (path, mut bytes) in crate::files(&store) {
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(store.path().join(path), bytes).unwrap();
    }
    let seen = engine.events.len();
    assert_eq!((engine.serve(10).await, engine.index(STORE)), (0, first_blocks(10, 9)));
    let removals =
        engine.events[seen..].iter().map(|event| matches!(event.change, Change::Removed(_)));
    assert_eq!(removals.collect::<Vec<_>>(), [true, true, true, false, false, false]);

    fs::remove_dir_all(&store).unwrap();
    assert_eq!(engine.held([10]).await, Blocks::new());
    engine.settle().await;
    assert_eq!(engine.index(STORE), Blocks::new());
}

#[tokio::test]
async fn a_store_retracts_what_it_cannot_keep_track_of() {
    let store = tempdir().unwrap();
    let mut engine =
        Engine::new(DENSE, &directory(&store, json!({"max_announced_entries": 3})), on());
    for text in [10, 20, 10] {
        engine.serve(text).await;
        assert_eq!(engine.index(STORE), first_blocks(text, 9));
    }
    assert_eq!(engine.counter("entries_retracted"), 6);
}

#[tokio::test]
async fn a_full_queue_drops_new_blocks_and_never_a_removal() {
    let mut engine =
        Engine::new(DENSE, &offload(20_000), Some(EventOptions::default().capacity(4)));
    engine.takes_events = false;
    for family in 0..20 {
        engine.serve(family * 10).await;
    }
    engine.events = engine.scheduler.take_events();
    assert_eq!((stored(&engine).len(), engine.counter("events_dropped")), (4, 20 * 3 - 4));
    let held = engine.held((0..20).map(|family| family * 10)).await;
    assert!(
        engine.events.len() > 4 && engine.index(OFFLOAD).is_subset(&held),
        "{:#?}",
        engine.events
    );
}

#[tokio::test]
async fn an_event_has_its_tokens_its_parent_and_its_adapter() {
    let mut engine = Engine::of(identity().drafter("mtp", 1, 0), HYBRID, &offload(1 << 20), on());
    engine.serve(21).await;
    let (tokens, hashes) = (tokens(21), hashes(21));
    assert_eq!(stored(&engine).iter().map(|blocks| blocks.hashes.len()).sum::<usize>(), 30);
    for blocks in stored(&engine) {
        let first = (blocks.first_token / BLOCK) as usize;
        let (start, end) = (4 * first, 4 * (first + blocks.hashes.len()));
        let own = if blocks.retention == Retention::Recurrent { &[] } else { &tokens[start..end] };
        assert_eq!((&blocks.tokens[..], &blocks.lookahead[..]), (own, &tokens[end..=end]));
        assert!(
            blocks
                .hashes
                .iter()
                .zip(&hashes[first..])
                .all(|(ours, theirs)| ours.as_bytes() == theirs)
        );
        assert_eq!(
            blocks.parent.as_ref().map(|hash| hash.as_bytes()),
            hashes[..first].last().map(Vec::as_slice)
        );
        let about = (blocks.retention, blocks.block_size, blocks.adapter.as_deref());
        assert_eq!(about, (HYBRID[blocks.group.index()], BLOCK, Some("adapter 2")));
    }
}

#[tokio::test]
async fn without_the_engine_s_hashes_they_are_keys_that_every_engine_agrees_on() {
    let mut indexes = Vec::new();
    for texts in [&[10][..], &[10], &[10, 11]] {
        let mut engine =
            Engine::new(DENSE, &offload(1 << 20), Some(EventOptions::default().block_size(6)));
        engine.gives_hashes = false;
        for text in texts {
            engine.serve(*text).await;
        }
        assert!(
            stored(&engine).iter().all(|blocks| blocks.tokens.len() == 6 * blocks.hashes.len())
        );
        indexes.push(engine.index(OFFLOAD));
    }
    // The two texts share 20 tokens, which is three blocks of six.
    assert_eq!((indexes[0].len(), &indexes[0], indexes[2].len()), (6, &indexes[1], 9));
}

#[tokio::test]
async fn a_rewind_takes_hashes_back_and_wrong_ones_are_refused() {
    let mut engine = Engine::new(DENSE, &offload(1 << 20), on());
    let (request, scheduler) = (engine.add(10), &mut engine.scheduler);
    let refusal = |result: kvrelay::Result<()>| result.unwrap_err().to_string();
    let too_many = refusal(scheduler.append_block_hashes(&request, [[1]]));
    assert_eq!(too_many, "11 hashes are too many for 41 tokens in blocks of 4");
    scheduler.rewind(&request, 27).unwrap();
    scheduler.append_tokens(&request, &[0; 14]).unwrap();
    assert!(refusal(scheduler.append_block_hashes(&request, [[1; 65]])).contains("has 65 bytes"));
    scheduler.append_block_hashes(&request, [[1]; 4]).unwrap();
    engine.run(request).await;
    engine.settle().await;
    assert_eq!(engine.index(OFFLOAD), first_blocks(10, 6));
}
