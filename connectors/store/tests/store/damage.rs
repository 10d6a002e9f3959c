//! Damaged files are counted misses, and one pass over the prompt repairs them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use kvrelay_testing::RunReport;
use serde_json::{Value, json};

use crate::{
    CHUNK, dense, files, hybrid, in_directory, loaded, prompts, serve, store_of, with_store,
};

const PROMPT: u64 = 2 * CHUNK + 1;

type Files = BTreeMap<PathBuf, Vec<u8>>;
/// Spoils a file, and says whether it still exists.
type Damage = fn(&mut Vec<u8>) -> bool;

const DAMAGE: [(&str, Damage); 7] = [
    ("a bit of the version", |bytes| flip(bytes, 8)),
    ("a bit of the header", |bytes| flip(bytes, 25)),
    ("a bit of the body", |bytes| flip_in_body(bytes)),
    ("its label", |bytes| flip(bytes, usize::MAX)),
    ("a byte short", |bytes| bytes.pop().is_some()),
    ("empty", |bytes| !std::mem::take(bytes).is_empty()),
    ("missing", |_| false),
];

fn flip(bytes: &mut [u8], at: usize) -> bool {
    bytes[at.min(bytes.len() - 1)] ^= 2;
    true
}

/// A mark has no body, so it gets a wrong header.
fn flip_in_body(bytes: &mut [u8]) -> bool {
    let before_the_label = bytes.len() - 50;
    flip(bytes, before_the_label)
}

fn written(model: &Value) -> Files {
    let store = store_of(&Files::new());
    serve(model, &in_directory(json!({"tp": 2}), &store), prompts(&[PROMPT]));
    files(&store)
}

fn noticed(report: &RunReport) -> u64 {
    report.counter("objects_damaged") + report.counter("entries_incomplete")
}

#[test]
fn each_damaged_file_is_a_miss_and_is_written_again() {
    let sound = written(&dense());
    assert_eq!(sound.len(), 4);
    for (path, (what, damage)) in sound.keys().flat_map(|path| DAMAGE.map(|each| (path, each))) {
        let mut spoilt = sound.clone();
        spoilt.retain(|each, bytes| each != path || damage(bytes));
        let store = store_of(&spoilt);
        let engine = in_directory(json!({"tp": 2}), &store);

        let report = serve(&dense(), &engine, prompts(&[PROMPT]));
        let context = format!("{path:?}: {what}\n{report:#?}");
        assert!(loaded(&report) < 2 * CHUNK, "{context}");
        assert!(noticed(&report) > 0 || what == "missing", "{context}");
        // All else shows in the lookup, and is never offered.
        assert!(report.failed_loads <= u64::from(what.starts_with("a bit")), "{context}");
        assert_eq!(report.counter("objects_written"), 1, "{context}");
        assert!(files(&store) == sound, "{context}");
    }
}

#[test]
fn one_pass_of_any_engine_repairs_a_store_that_is_damaged_throughout() {
    for model in [dense(), hybrid()] {
        let sound = written(&model);
        for (seed, tp) in (0..12).zip([1, 2, 4].into_iter().cycle()) {
            let (mut rng, mut spoilt) = (fastrand::Rng::with_seed(seed), sound.clone());
            // Bodies alone are the hard case: a lookup sees nothing wrong.
            let kinds = if seed < 3 { 2..3 } else { 0..DAMAGE.len() };
            spoilt.retain(|_, bytes| DAMAGE[rng.usize(kinds.clone())].1(bytes));
            let store = store_of(&spoilt);
            let engine = in_directory(json!({"tp": tp}), &store);

            let first = serve(&model, &engine, prompts(&[PROMPT]));
            assert!(loaded(&first) == 0 && first.failed_loads <= 1, "seed {seed}\n{first:#?}");
            let next = serve(&model, &engine, prompts(&[PROMPT + 1]));
            assert!(loaded(&next) >= 2 * CHUNK && next.failed_loads == 0, "seed {seed}\n{next:#?}");
        }
    }
}

#[test]
fn a_damaged_body_fails_only_one_request_where_none_is_recomputed() {
    let mut spoilt = written(&dense());
    flip_in_body(spoilt.values_mut().next().unwrap());
    let store = store_of(&spoilt);
    let mut engine = in_directory(json!({}), &store);
    engine["kv_transfer_config"]["kv_load_failure_policy"] = "fail".into();
    let scenario = json!({"model": dense(), "decode": engine, "workload": prompts(&[PROMPT; 3])});
    let report = crate::try_run(&scenario).unwrap();
    assert_eq!((report.requests.failed, report.requests.completed, report.bytes_wrong), (1, 2, 0));
}

#[test]
fn a_newer_format_is_a_miss_and_is_left_alone() {
    let mut newer = written(&dense());
    for bytes in newer.values_mut() {
        bytes[8] = 3;
        let check = blake3::hash(&bytes[..12]);
        bytes[12..16].copy_from_slice(&check.as_bytes()[..4]);
    }
    let store = store_of(&newer);
    let report = serve(&dense(), &in_directory(json!({"tp": 4}), &store), prompts(&[PROMPT]));
    assert_eq!((loaded(&report), report.counter("objects_newer"), noticed(&report)), (0, 2, 0));
    assert!(files(&store) == newer);
}

#[test]
fn an_object_of_many_pieces_is_read_whole_and_is_damaged_once() {
    // 9.4 MiB a chunk, in rows that end inside a checksum's segment.
    let layers = json!([{"kind": "attention", "kv_heads": 6, "head_dim": 100, "count": 16}]);
    let (model, store) = (json!({"name": "wide", "layers": layers}), store_of(&Files::new()));
    // Four calls at once, which share the object.
    let keys = json!({"url": store.path(), "batch_bytes": 8 << 20});
    let read =
        |tp| serve(&model, &with_store(json!({"tp": tp}), keys.clone()), prompts(&[CHUNK + 1]));
    assert_eq!([1, 1, 2].map(|tp| loaded(&read(tp))), [0, CHUNK, CHUNK]);

    let (path, mut bytes) = files(&store).pop_first().unwrap();
    (1..9).for_each(|mebibyte| bytes[mebibyte << 20] ^= 1);
    std::fs::write(store.path().join(path), bytes).unwrap();
    let report = read(1);
    assert_eq!((loaded(&report), report.counter("objects_damaged")), (0, 1));
    assert_eq!(loaded(&read(1)), CHUNK);
}
