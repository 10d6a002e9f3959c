//! The real connector under the default policy, with prompts too long for all of them to be saved.

use std::path::Path;

use kvrelay::registry::Registry;
use kvrelay_offload::eviction::{Policy, Replay};
use kvrelay_testing::{Launcher, RunReport, Scenario};
use serde_json::{Value, json};

use crate::conversations::agents;
use crate::traffic::Prompts;

/// A trace's ids each stand for so many tokens.
const CHUNK: u64 = 512;
/// One head of 4 channels, K and V, in 16 bits.
const CHUNK_BYTES: u64 = CHUNK * 16;

fn attention() -> Value {
    json!({"kind": "attention", "kv_heads": 1, "head_dim": 4})
}

fn hybrid() -> Value {
    json!([
        attention(),
        {"kind": "attention", "kv_heads": 1, "head_dim": 4, "window": 128},
        {"kind": "mamba2", "heads": 2, "head_dim": 8, "state_size": 8, "groups": 1, "conv_kernel": 4},
    ])
}

fn serve(name: &str, prompts: &Prompts, layers: Value, tier: Value, at_once: u32) -> RunReport {
    let line = |prompt: &Vec<u64>| {
        let (tokens, ids) = (prompt.len() as u64 * CHUNK + 1, [prompt, &[0][..]].concat());
        format!("{}\n", json!({"input_length": tokens, "output_length": 1, "hash_ids": ids}))
    };
    let trace = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("eviction-{name}.jsonl"));
    std::fs::write(&trace, String::from_iter(prompts.iter().map(line))).unwrap();
    let config = json!({"kv_connector": "OffloadingConnector", "kv_connector_extra_config": tier});
    // A prompt takes several steps, so that its head is saved before its tail is computed.
    let scenario = json!({
        "model": {"name": name, "layers": layers},
        "decode": {"block_size": 512, "max_step_tokens": 4096, "prefix_caching": false, "kv_transfer_config": config},
        "workload": {"concurrency": at_once},
    });
    let scenario = Scenario::from_json(&scenario.to_string()).unwrap().trace(&trace).unwrap();
    let launcher = Launcher::threads(Registry::linked().unwrap());
    let report = kvrelay_testing::run(&scenario, &launcher, |_| {}).unwrap();
    assert!(report.is_ok(), "{report:#?}");
    report
}

fn tier(policy: Policy, budget: u64) -> Value {
    json!({"cpu_bytes_to_use": budget, "block_size": CHUNK, "eviction_policy": policy.name()})
}

#[test]
fn it_leaves_out_the_same_chunks_as_a_replay() {
    let (prompts, mut replay) =
        (agents(300, 20), Replay::new(Policy::default(), 50, CHUNK_BYTES).unwrap());
    assert!(prompts.iter().all(|prompt| prompt.len() <= 50), "each prompt would find room");
    let hits: usize = prompts.iter().map(|prompt| replay.serve(prompt)).sum();
    let tier = tier(Policy::default(), replay.budget());
    let report = serve("dense", &prompts, json!([attention()]), tier, 1);
    assert_eq!(report.engines.decode.external_kv_transfer, hits as u64 * CHUNK);
    assert!(report.counter("prompts_cut_short") > 0);
}

#[test]
fn it_beats_lru_with_windows_and_recurrent_state() {
    let [lru, default] = [Policy::LRU, Policy::default()].map(|policy| {
        let report = serve("hybrid", &agents(300, 20), hybrid(), tier(policy, 800_000), 1);
        report.engines.decode.external_kv_transfer
    });
    assert!(default > 2 * lru, "{default} tokens, and {lru} with lru");
}

#[test]
fn concurrent_prompts_are_cut_short_and_still_hit() {
    let tier = tier(Policy::default(), 1_500_000);
    let report = serve("concurrent", &agents(300, 20), hybrid(), tier, 4);
    assert!(report.counter("prompts_cut_short") > 0 && report.bytes_verified > 0, "{report:#?}");
}
