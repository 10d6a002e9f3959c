//! The reference engine is right, so the checker finds nothing in it, however hard it is pressed.

use kvrelay::registry::Registry;
use kvrelay_handoff as _;
use kvrelay_offload as _;
use kvrelay_testing::{Launcher, RunReport, Scenario};
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

fn attention(window: Option<u32>) -> Value {
    json!({"kind": "attention", "kv_heads": 2, "head_dim": 8, "window": window})
}

fn mamba() -> Value {
    json!({"kind": "mamba2", "heads": 4, "head_dim": 8, "state_size": 8, "groups": 1, "conv_kernel": 4})
}

fn checker() -> Value {
    json!({"kv_connector": "CheckingConnector", "kv_connector_extra_config": {"keep_bytes": 3e5}})
}

fn engine(blocks: u32, config: Value) -> Value {
    json!({"tp": 2, "num_blocks": blocks, "max_step_tokens": 64, "audit": true, "kv_transfer_config": config})
}

/// Adds a workload with aborts and repeated prompts to `scenario`, and expects a clean run.
fn press(mut scenario: Value, seed: u32) -> RunReport {
    let requests = [(None, 150), (Some(1), 200), (Some(1), 97), (None, 1), (Some(2), 33)];
    let requests = requests.map(|(text, tokens)| json!({"text": text, "prompt_tokens": tokens, "output_tokens": 60, "count": 12}));
    scenario["workload"] =
        json!({"concurrency": 8, "abort_fraction": 0.3, "seed": seed, "requests": requests});
    let launcher = Launcher::threads(Registry::linked().unwrap());
    let parsed = Scenario::from_json(&scenario.to_string()).unwrap();
    let report = kvrelay_testing::run(&parsed, &launcher, |_| {}).unwrap();

    assert!(report.is_ok() && report.warnings.is_empty(), "{scenario}: {report:#?}");
    let counts = ["findings", "requests_finished"].map(|name| report.counter(name));
    assert_eq!(counts, [0, report.counter("requests_added")], "{scenario}");
    // An abort gives up its lease at once, which can fail a pull that is still running.
    let failures = if scenario["prefill"].is_null() { report.counter("jobs_failed") } else { 0 };
    assert_eq!((failures, report.failed_loads), (0, 0), "{scenario}");
    let ran = report.counter("blocks_compared") > 0 && report.counter("bytes_loaded") > 0;
    assert!(ran && report.requests.aborted > 5, "{scenario}: {report:#?}");
    report
}

#[test]
fn aborts_and_a_tight_pool_give_no_finding_on_any_kind_of_cache() {
    let compressed = json!({"kind": "mla", "state_bytes": 24, "tokens_per_state": 4});
    let caches = [
        (vec![attention(None)], 24),
        (vec![attention(None), attention(Some(40))], 40),
        (vec![attention(None), attention(Some(40)), mamba()], 50),
        (vec![compressed], 24),
    ];
    for (seed, (layers, blocks)) in (0..).zip(caches) {
        let mut totals = [0; 4];
        for (prefix_caching, opaque_pages) in [(true, false), (false, false), (false, true)] {
            let mut decode = engine(blocks, checker());
            decode["prefix_caching"] = prefix_caching.into();
            decode["opaque_pages"] = opaque_pages.into();
            let model = json!({"name": "m", "layers": layers});
            let report = press(json!({"model": model, "decode": decode}), seed);
            let counts = ["loads_held", "blocks_compared_later", "loaded_blocks_compared"]
                .map(|counter| report.counter(counter));
            let counts = counts.into_iter().chain([report.preemptions]);
            totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        }
        assert!(!totals.contains(&0), "{layers:?}: {totals:?}");
    }
}

#[test]
fn drafts_split_tokens_chunks_sinks_and_rings_give_no_finding() {
    let one_head =
        |key: &str, tokens| json!({"kind": "attention", "kv_heads": 1, "head_dim": 8, key: tokens});
    let (full, mut sinks) = (one_head("count", 1), one_head("window", 9));
    sinks["sinks"] = 4.into();
    let ring = json!({"kind": "ring", "period": 4, "state_bytes": 8});
    let drafter = json!({"layers": [attention(None)], "speculative_tokens": 3});
    for (layers, drafter) in [
        (vec![full.clone(), one_head("chunk", 40), sinks, ring], Value::Null),
        (vec![full, attention(Some(40)), mamba()], drafter),
    ] {
        for (dcp, blocks) in [(1, 70), (2, 40)] {
            let mut decode = engine(blocks, checker());
            (decode["dcp"], decode["prefix_caching"]) = (dcp.into(), false.into());
            let model = json!({"name": "m", "layers": layers, "drafter": drafter});
            let report = press(json!({"model": model, "decode": decode}), dcp);
            assert!(report.counter("loaded_blocks_compared") > 0, "{report:#?}");
        }
    }
}

#[test]
fn a_cache_with_no_full_attention_gives_no_finding() {
    for layer in [attention(Some(40)), mamba()] {
        let mut decode = engine(24, checker());
        decode["prefix_caching"] = false.into();
        press(json!({"model": {"name": "m", "layers": [layer]}, "decode": decode}), 7);
    }
}

#[test]
fn beside_a_tier_and_a_handoff_on_pipeline_stages_it_finds_nothing() {
    let offload = json!({"kv_connector": "OffloadingConnector",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 300_000, "block_size": 32}});
    let connectors = [checker(), offload, json!({"kv_connector": "TcpConnector"})];
    let stack = json!({"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": connectors}});
    let mut decode = engine(60, stack.clone());
    decode["pp"] = 2.into();
    let model = json!({"name": "m", "layers": [attention(None), attention(Some(40)), mamba()]});
    let report = press(json!({"model": model, "prefill": engine(100, stack), "decode": decode}), 3);
    assert!(report.engines.decode.by_connector["TcpConnector"] > 0);
    assert_eq!((report.handoffs_missed, report.leases_expired), (0, 0));
}
