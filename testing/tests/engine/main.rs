//! The reference engine, with its replicas as threads so that tests can bring their own connectors.

mod checks_can_fail;
mod drafters;
mod idle_transport;
mod map_tier;
mod offload;
mod pressure;
mod refusals;
mod stacks;

use kvrelay::registry::Registry;
use kvrelay_handoff as _;
use kvrelay_offload as _;
use kvrelay_testing::{Launcher, RunReport, Scenario};
use serde_json::{Value, json};

/// The bytes of one token of [`dense`].
const TOKEN_BYTES: u64 = 2 * 2 * 8 * 2;

fn dense() -> Value {
    json!({"name": "dense", "layers": [{"kind": "attention", "kv_heads": 2, "head_dim": 8}]})
}

fn hybrid() -> Value {
    json!({"name": "hybrid", "layers": [
        {"kind": "attention", "kv_heads": 2, "head_dim": 8},
        {"kind": "attention", "kv_heads": 2, "head_dim": 8, "window": 40},
        {"kind": "mamba2", "heads": 4, "head_dim": 8, "state_size": 8, "groups": 1, "conv_kernel": 4},
    ]})
}

fn connector(name: &str, extra: Value) -> Value {
    json!({"kv_connector": name, "kv_connector_extra_config": extra})
}

fn stack<const N: usize>(children: [Value; N]) -> Value {
    connector("MultiConnector", json!({"connectors": children.to_vec()}))
}

fn try_run(scenario: Value) -> kvrelay::Result<RunReport> {
    let mut registry = Registry::linked()?;
    registry.register(map_tier::REGISTRATION)?.register(idle_transport::REGISTRATION)?;
    kvrelay_testing::run(
        &Scenario::from_json(&scenario.to_string())?,
        &Launcher::threads(registry),
        |_| {},
    )
}

fn run(scenario: Value) -> RunReport {
    try_run(scenario).unwrap()
}

fn by_connector(report: &RunReport) -> Vec<(&str, u64)> {
    report
        .engines
        .decode
        .by_connector
        .iter()
        .map(|(name, tokens)| (name.as_str(), *tokens))
        .collect()
}
