//! Where each read is a request, a lookup makes few of them, and still gives the hits of a full search.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};

use kvrelay::Result;
use kvrelay_store::{
    Backend, BlockStore, Delivery, Listing, Location, ObjectName, Read, Write, async_trait,
};
use kvrelay_testing::RunReport;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{files, in_directory, loaded, prompts, serve, store_of, try_run, with_store};

const CHUNK: u64 = 16;
/// The reads of `get` in each directory whose name ends with that digit.
static READS: [AtomicU64; 10] = [const { AtomicU64::new(0) }; 10];

/// A directory that says that each read is a request. The reads of loads and of the health's probes are not counted.
#[derive(Debug)]
struct Distant(Arc<dyn BlockStore>, Option<usize>);

#[async_trait]
impl BlockStore for Distant {
    fn reads_are_requests(&self) -> bool {
        true
    }

    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        if let Some(counter) = self.1 {
            let of_lookups = reads.iter().filter(|read| *read.name.as_bytes() != [0; 32]);
            READS[counter].fetch_add(of_lookups.count() as u64, Ordering::Relaxed);
        }
        self.0.get(reads).await
    }

    async fn deliver(&self, delivery: Delivery) -> Result<()> {
        delivery.by_parallel_gets(&*self.0).await
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        self.0.put(writes).await
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        self.0.delete(names).await
    }

    async fn list(&self, page: Option<&str>) -> Result<Listing> {
        self.0.list(page).await
    }
}

fn open(location: &Location) -> Result<Arc<dyn BlockStore>> {
    let (counter, path) = location.rest().split_once(':').unwrap();
    Ok(Arc::new(Distant(kvrelay_store::open(path)?, counter.parse().ok())))
}

/// `counter` is the index in `READS`, or else empty.
fn distant(shape: Value, store: &TempDir, counter: &str, mut keys: Value) -> Value {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| Backend::new("distant", open).register().unwrap());
    keys["url"] = format!("distant://{counter}:{}", store.path().display()).into();
    with_store(shape, keys)
}

fn small_chunks() -> Value {
    json!({"block_size": CHUNK})
}

fn model(extra: Option<Value>) -> Value {
    let full = json!({"kind": "attention", "kv_heads": 2, "head_dim": 1});
    json!({"name": "m", "layers": Vec::from_iter([full].into_iter().chain(extra))})
}

fn mamba() -> Value {
    json!({"kind": "mamba2", "heads": 4, "head_dim": 8, "state_size": 16, "groups": 1, "conv_kernel": 4})
}

fn flawless(report: RunReport) -> u64 {
    assert_eq!(report.failed_loads + report.counter("objects_damaged"), 0, "{report:#?}");
    loaded(&report)
}

#[test]
fn the_requests_of_a_lookup_do_not_grow_with_the_prompt() {
    for (extra, most) in [(None, 10), (Some(mamba()), 24)] {
        let (model, store) = (model(extra), tempfile::tempdir().unwrap());
        for tokens in [12_000, 100_000] {
            serve(&model, &distant(json!({"tp": 2}), &store, "", json!({})), prompts(&[tokens]));
            let mut workload = prompts(&[tokens + 2]);
            // This request's final state is never saved, so all its reads are the lookup's.
            workload["requests"][0]["output_tokens"] = 2.into();
            let report = serve(&model, &distant(json!({}), &store, "0", json!({})), workload);
            let reads = READS[0].swap(0, Ordering::Relaxed);
            assert!(
                flawless(report) >= tokens / 256 * 256 && reads <= most,
                "{reads} reads for {tokens}"
            );
        }
    }
}

#[test]
fn a_sample_gives_the_hit_of_a_full_search_whatever_has_written_the_prefix() {
    let window =
        |tokens: u64| json!({"kind": "attention", "kv_heads": 2, "head_dim": 1, "window": tokens});
    let sinks =
        json!({"kind": "attention", "kv_heads": 2, "head_dim": 1, "window": 20, "sinks": 4});
    let chunked = json!({"kind": "attention", "kv_heads": 2, "head_dim": 1, "chunk": 88});
    let extras =
        [None, Some(window(5)), Some(window(70)), Some(sinks), Some(chunked), Some(mamba())];
    for (seed, extra) in (0..18).zip(extras.into_iter().cycle()) {
        let (model, mut rng) = (model(extra), fastrand::Rng::with_seed(seed));
        let keys = json!({"block_size": CHUNK, "offload_prompt_only": seed % 4 > 0});
        let (store, mut tokens) = (tempfile::tempdir().unwrap(), 0);
        for tp in [1, 2, 1] {
            tokens += rng.u64(1..500);
            serve(
                &model,
                &distant(json!({"tp": tp}), &store, "", keys.clone()),
                prompts(&[tokens]),
            );
        }
        let (copy, prompt) =
            (store_of(&files(&store)), prompts(&[rng.u64(tokens / 2..2 * tokens)]));
        let mut in_copy = keys.clone();
        in_copy["url"] = json!(copy.path());
        let expected = flawless(serve(&model, &with_store(json!({}), in_copy), prompt.clone()));
        let sampled = flawless(serve(&model, &distant(json!({}), &store, "", keys), prompt));
        assert_eq!(sampled, expected, "seed {seed}");
    }
}

#[test]
fn a_missing_chunk_that_the_sample_skips_costs_one_load_and_never_a_request() {
    let (model, store) = (model(None), tempfile::tempdir().unwrap());
    let engine = distant(json!({}), &store, "", small_chunks());
    let written_by = |chunks| {
        serve(&model, &engine, prompts(&[chunks * CHUNK]));
        files(&store)
    };
    let (first, second) = (written_by(1), written_by(2));
    let second =
        store.path().join(second.into_keys().find(|path| !first.contains_key(path)).unwrap());
    written_by(40);

    std::fs::remove_file(&second).unwrap();
    let report = serve(&model, &engine, prompts(&[40 * CHUNK + 1; 2]));
    assert_eq!(
        (report.failed_loads, report.counter("objects_lost"), loaded(&report)),
        (1, 1, 40 * CHUNK)
    );

    // Where a failed load ends its request, the lookup asks for every chunk.
    std::fs::remove_file(&second).unwrap();
    let mut engine = engine.clone();
    engine["kv_transfer_config"]["kv_load_failure_policy"] = "fail".into();
    let report =
        try_run(&json!({"model": model, "decode": engine, "workload": prompts(&[40 * CHUNK + 1])}));
    assert_eq!(flawless(report.unwrap()), CHUNK);
}

#[test]
fn prompts_that_share_their_start_do_not_pay_for_each_other_s_snapshots() {
    let (model, store) = (model(Some(mamba())), tempfile::tempdir().unwrap());
    let request = |text: u64, tokens: u64| json!({"text": text, "prompt_tokens": tokens, "output_tokens": 1 + u64::from(tokens > 200)});
    let others = Vec::from_iter((0..60).map(|text| request(text, 20 + 3 * text)));
    serve(&model, &distant(json!({}), &store, "", json!({})), json!({"requests": others}));
    let reader = distant(json!({}), &store, "1", json!({}));
    assert_eq!(flawless(serve(&model, &reader, json!({"requests": [request(59, 250)]}))), 197);
    // The stretch's mark, its 16 spans, the 16 positions of one, and the entries.
    assert!(READS[1].load(Ordering::Relaxed) <= 40, "{:?}", READS[1]);
    let exhaustive = in_directory(json!({}), &store);
    assert_eq!(flawless(serve(&model, &exhaustive, json!({"requests": [request(3, 250)]}))), 29);
}

#[test]
fn a_snapshot_that_another_writer_has_left_out_of_its_list_still_hits() {
    let (model, store) = (model(Some(mamba())), tempfile::tempdir().unwrap());
    let engine = distant(json!({}), &store, "", json!({}));
    serve(&model, &engine, prompts(&[40]));
    let before = files(&store);
    serve(&model, &engine, prompts(&[200]));

    // As if the first request's save had read the list before the second's, and written it after.
    let (after, mut lists) = (files(&store), 0);
    for (path, bytes) in before.iter().filter(|(path, bytes)| after[*path] != **bytes) {
        std::fs::write(store.path().join(path), bytes).unwrap();
        lists += 1;
    }
    assert_eq!((lists, flawless(serve(&model, &engine, prompts(&[210])))), (1, 200));
}
