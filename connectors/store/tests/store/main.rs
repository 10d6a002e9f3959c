//! The connector inside the reference engine, which checks every byte that a load delivers.

mod agreement;
mod capped;
mod config;
mod damage;
mod digests;
mod directory;
// The models and engines that the handoff is tested with.
#[allow(dead_code)]
#[path = "../../../../cli/tests/pairs/draw.rs"]
mod draw;
mod events;
mod full_disk;
mod golden;
mod in_flight;
#[allow(dead_code)]
#[path = "../../../../cli/tests/pairs/layers.rs"]
mod layers;
mod obstacles;
mod outages;
mod paused;
mod sampling;
mod scale;
mod sharing;
mod shm;
mod topologies;
mod whole_objects;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use kvrelay::registry::Registry;
use kvrelay_store as _;
use kvrelay_testing::{Launcher, RunReport, Scenario};
use serde_json::{Value, json};

const CHUNK: u64 = 256;
/// The bytes of one token of [`dense`].
const TOKEN_BYTES: u64 = 2 * 4 * 2 * 8 * 2;

fn dense() -> Value {
    json!({"name": "dense", "layers": [{"kind": "attention", "kv_heads": 4, "head_dim": 8, "count": 2}]})
}

fn hybrid() -> Value {
    json!({"name": "hybrid", "layers": [
        {"kind": "attention", "kv_heads": 2, "head_dim": 8},
        {"kind": "attention", "kv_heads": 2, "head_dim": 8, "window": 40},
        {"kind": "mamba2", "heads": 4, "head_dim": 8, "state_size": 32, "groups": 1, "conv_kernel": 4},
    ]})
}

/// `engine` with a store that has `keys`, and by default no cache of its own.
fn with_store(mut engine: Value, keys: Value) -> Value {
    engine["prefix_caching"] = engine["prefix_caching"].as_bool().unwrap_or(false).into();
    engine["kv_transfer_config"] =
        json!({"kv_connector": "StoreConnector", "kv_connector_extra_config": keys});
    // A busy machine must not turn a hit into a miss.
    engine["kv_transfer_config"]["kv_connector_extra_config"]["lookup_timeout_s"] = 60.into();
    engine
}

fn in_directory(engine: Value, directory: impl AsRef<Path>) -> Value {
    with_store(engine, json!({"url": directory.as_ref()}))
}

/// Prefixes of one text, one after another.
fn prompts(lengths: &[u64]) -> Value {
    let requests = lengths.iter().map(|tokens| json!({"text": 1, "prompt_tokens": tokens}));
    json!({"requests": requests.collect::<Vec<_>>()})
}

fn try_run(scenario: &Value) -> kvrelay::Result<RunReport> {
    let launcher = Launcher::threads(Registry::linked()?);
    kvrelay_testing::run(&Scenario::from_json(&scenario.to_string())?, &launcher, |_| {})
}

/// Serves `workload` on a new engine. Whatever the store does, no byte may be wrong.
fn serve(model: &Value, engine: &Value, workload: Value) -> RunReport {
    let scenario = json!({"model": model, "decode": engine, "workload": workload});
    let report = try_run(&scenario).unwrap_or_else(|error| panic!("{error}\n{scenario}"));
    assert!(report.is_ok(), "{scenario}\n{report:#?}");
    report
}

fn loaded(report: &RunReport) -> u64 {
    report.engines.decode.by_connector.get("StoreConnector").copied().unwrap_or(0)
}

/// Every file of a store, by its path within it.
fn files(store: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
    let children = |folder: &Path| fs::read_dir(folder).unwrap().map(|child| child.unwrap().path());
    let paths = children(store.as_ref()).flat_map(|folder| children(&folder));
    let file =
        |path: PathBuf| (path.strip_prefix(&store).unwrap().to_owned(), fs::read(path).unwrap());
    paths.map(file).collect()
}

fn store_of(files: &BTreeMap<PathBuf, Vec<u8>>) -> tempfile::TempDir {
    let store = tempfile::tempdir().unwrap();
    for (path, bytes) in files {
        let path = store.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    store
}
