//! The backends against real servers on loopback. `scripts/setup` installs them.

mod bad_input;
mod deliveries;
mod distant;
mod erasing;
mod figures;
mod keys;
mod kit;
mod outages;
mod resharding;
mod rig;
mod tiers;

use kvrelay::registry::Registry;
use kvrelay_offload as _;
use kvrelay_testing::{Launcher, RunReport, Scenario};
use serde_json::{Value, json};

const CHUNK: u64 = 256;
/// The bytes of one token of [`dense`].
const TOKEN_BYTES: u64 = 2 * 4 * 2 * 8 * 2;

fn dense() -> Value {
    json!({"name": "dense", "layers": [{"kind": "attention", "kv_heads": 4, "head_dim": 8, "count": 2}]})
}

fn store(keys: Value) -> Value {
    json!({"kv_connector": "StoreConnector", "kv_connector_extra_config": keys})
}

/// An engine with no cache of its own, that serves each `(text, tokens)` in turn.
fn scenario(model: Value, connector: Value, prompts: &[(u64, u64)]) -> Value {
    let requests: Vec<_> = prompts
        .iter()
        .map(|(text, tokens)| json!({"text": text, "prompt_tokens": tokens}))
        .collect();
    let engine = json!({"prefix_caching": false, "kv_transfer_config": connector});
    json!({"model": model, "decode": engine, "workload": {"requests": requests}})
}

/// Calls `before` once before each request and once after the last, while the engine is at rest.
fn try_run(mut scenario: Value, mut before: impl FnMut(u64)) -> kvrelay::Result<RunReport> {
    // A busy machine must not turn a hit into a miss.
    scenario["decode"]["kv_transfer_config"]["kv_connector_extra_config"]["lookup_timeout_s"] =
        60.into();
    let (launcher, mut last) = (Launcher::threads(Registry::linked()?), None);
    kvrelay_testing::run(&Scenario::from_json(&scenario.to_string())?, &launcher, |ended| {
        if last.replace(ended) != Some(ended) {
            before(ended);
        }
    })
}

/// Whatever the server does, no request may fail and no byte may be wrong.
fn run_with(scenario: Value, before: impl FnMut(u64)) -> RunReport {
    let report = try_run(scenario, before).unwrap();
    assert!(report.is_ok(), "{report:#?}");
    report
}

fn run(scenario: Value) -> RunReport {
    run_with(scenario, |_| {})
}

fn loaded(report: &RunReport) -> u64 {
    report.engines.decode.by_connector.get("StoreConnector").copied().unwrap_or(0)
}

/// The tokens that the second of two like prompts of one chunk loads.
fn second_hit(url: &str) -> u64 {
    let report = run(scenario(dense(), store(json!({"url": url})), &[(1, CHUNK + 1); 2]));
    assert_eq!(report.bytes_verified, loaded(&report) * TOKEN_BYTES);
    loaded(&report)
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}
