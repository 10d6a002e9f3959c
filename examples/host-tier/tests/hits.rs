//! What the tier serves to the reference engine.

use kvrelay_core::registry::{Registration, Registry};
use kvrelay_example_host_tier::HostTier;
use kvrelay_testing::{Launcher, Scenario};
use serde_json::{Value, json};

/// Runs prompts, each a text and a length, on two ranks. Returns the tokens that were loaded.
fn loaded(layers: &Value, budget: u64, prompts: &[(u32, u32)]) -> u64 {
    let tier = json!({"kv_connector": "HostTier"});
    let request = |(text, tokens): &(u32, u32)| json!({"text": text, "prompt_tokens": tokens});
    let scenario = json!({
        "model": {"name": "example", "layers": layers},
        "decode": {"prefix_caching": false, "tp": 2, "kv_transfer_config": tier},
        "workload": {"requests": prompts.iter().map(request).collect::<Vec<_>>()},
    });
    let scenario = Scenario::from_json(&scenario.to_string()).unwrap();
    let mut registry = Registry::linked().unwrap();
    registry
        .register(Registration::from_fn("HostTier", move |_, _, _| {
            Ok(Box::new(HostTier { budget }))
        }))
        .unwrap();
    let report = kvrelay_testing::run(&scenario, &Launcher::threads(registry), |_| {}).unwrap();
    assert!(report.is_ok() && report.bytes_wrong == 0, "{report:#?}");
    report.engines.decode.external_kv_transfer
}

#[test]
fn a_hybrid_model_resumes_from_the_final_state_of_an_earlier_request() {
    let layers = json!([
        {"kind": "attention", "kv_heads": 2, "head_dim": 8},
        {"kind": "attention", "kv_heads": 2, "head_dim": 8, "window": 40},
        {"kind": "mamba2", "heads": 4, "head_dim": 8, "state_size": 8, "groups": 2, "conv_kernel": 4},
    ]);
    // No chunk or block ends at 601, so only the final state can give this hit.
    assert_eq!(loaded(&layers, 20_000_000, &[(1, 601), (1, 700)]), 601);
}

#[test]
fn a_full_tier_evicts_the_tail_of_the_least_recently_used_prompt() {
    let layers = json!([{"kind": "attention", "kv_heads": 2, "head_dim": 8}]);
    // A chunk has 16 KiB of KV, so there is room for six with their overhead.
    let prompts = [(1, 4 * 256 + 1), (2, 3 * 256 + 1), (1, 4 * 256 + 1)];
    assert_eq!(loaded(&layers, 7 * 16_384 - 1, &prompts), 3 * 256);
}
