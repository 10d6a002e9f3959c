//! Serves a prompt on the reference engine, which checks every byte that a store loads.

use kvrelay::registry::Registry;
use kvrelay_testing_runner::{Launcher, RunReport, Scenario};
use serde_json::{Value, json};

/// Two chunks, and a tail that needs marks.
const PROMPT_TOKENS: u64 = 41;

/// A folder in memory, so that the fuzzer waits for no disk.
pub(crate) fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

/// Serves the one prompt on a new engine of `shape`, whose store has the config `keys`.
pub(crate) fn serve(mut shape: Value, mut keys: Value) -> kvrelay::Result<RunReport> {
    let model = json!({"name": "hybrid", "layers": [
        {"kind": "attention", "kv_heads": 2, "head_dim": 4},
        {"kind": "attention", "kv_heads": 2, "head_dim": 4, "window": 20},
        {"kind": "mamba2", "heads": 2, "head_dim": 4, "state_size": 4, "groups": 2, "conv_kernel": 2},
    ]});
    keys["block_size"] = 16.into();
    keys["offload_prompt_only"] = false.into();
    keys["lookup_timeout_s"] = 60.into();
    shape["prefix_caching"] = false.into();
    shape["num_blocks"] = 64.into();
    shape["kv_transfer_config"] =
        json!({"kv_connector": "StoreConnector", "kv_connector_extra_config": keys});
    let workload = json!({"requests": [{"text": 1, "prompt_tokens": PROMPT_TOKENS}]});
    let scenario = json!({"model": model, "decode": shape, "workload": workload});
    let launcher = Launcher::threads(Registry::linked()?);
    kvrelay_testing_runner::run(&Scenario::from_json(&scenario.to_string())?, &launcher, |_| {})
}

pub(crate) fn loaded(report: &RunReport) -> u64 {
    report.engines.decode.by_connector.values().sum()
}
