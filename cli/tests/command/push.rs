//! Push mode, in which the router sends both requests at once. The example has prompts of 4,096 and 100
//! tokens, and its prefiller computes 512 in each step.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::harness::{TRANSPORTS, example, number, run, with};

/// A token's KV in the one layer of full attention.
const FULL_BYTES: u64 = 2 * 4 * 32 * 2;

fn decoder_tokens(report: &Value) -> [u64; 3] {
    ["local_compute", "local_cache_hit", "external_kv_transfer"]
        .map(|source| number(report, &format!("/engines/decode/{source}")))
}

fn with_offload(mut scenario: Value, side: &str) -> Value {
    let offload = json!({"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 1e9}});
    let children = [offload, scenario[side]["kv_transfer_config"].take()];
    scenario[side]["kv_transfer_config"] = json!({"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}});
    scenario[side]["prefix_caching"] = false.into();
    scenario
}

#[test]
fn the_example_gives_its_figures_on_each_transport() {
    for transport in TRANSPORTS {
        // Steps are longer than in the example, for a machine that is busy with other tests.
        let report =
            run(&with(example("streamed-handoff", transport), "/prefill/step_ms", 500.into()))
                .flawless_report();
        assert_eq!(decoder_tokens(&report), [2, 0, 4194]);
        let streamed = number(&report, "/bytes_streamed");
        assert!((3 * 1024 * FULL_BYTES..=7 * 512 * FULL_BYTES).contains(&streamed), "{streamed}");
    }
}

#[test]
fn what_the_decoder_has_is_not_sent_and_what_the_prefiller_loads_is() {
    let dense = json!([{"kind": "attention", "kv_heads": 4, "head_dim": 32}]);
    let requests = json!([{"prompt_tokens": 1100, "text": 1}, {"prompt_tokens": 3000, "text": 1}]);
    let scenario = with(example("streamed-handoff", "TcpConnector"), "/model/layers", dense);
    let scenario = with_offload(with(scenario, "/workload/requests", requests), "prefill");

    let report = run(&with_offload(scenario.clone(), "decode")).flawless_report();
    assert_eq!(
        report["engines"]["decode"]["by_connector"],
        json!({"OffloadingConnector": 1024, "TcpConnector": 1099 + 2999 - 1024})
    );
    assert_eq!(number(&report, "/counters/bytes_pulled"), (1099 + 2999 - 1024) * FULL_BYTES);

    let report = run(&with(scenario, "/decode/prefix_caching", false.into())).flawless_report();
    assert_eq!(number(&report, "/engines/prefill/external_kv_transfer"), 1024);
    assert_eq!(decoder_tokens(&report), [2, 0, 1099 + 2999]);
}

#[test]
fn aborts_preemptions_and_restarts_cost_only_recomputes() {
    let requests = Vec::from_iter(
        (0..60).map(|text| json!({"prompt_tokens": 300 + 37 * (text % 11), "text": text})),
    );
    let faults = [(20, "prefill"), (40, "decode")].map(
        |(after, engine)| json!({"after_requests": after, "action": "restart", "engine": engine}),
    );
    let engine = |blocks: u32| {
        let keys = json!({"transfer_mode": "push", "kv_lease_duration": 3, "peer_timeout_s": 4});
        json!({"num_blocks": blocks, "max_step_tokens": 100, "step_ms": 2,
            "kv_transfer_config": {"kv_connector": "TcpConnector", "kv_connector_extra_config": keys}})
    };
    let report = run(&json!({
        "model": {"name": "tiny", "layers": [{"kind": "attention", "kv_heads": 2, "head_dim": 8}]},
        "prefill": engine(60),
        "decode": engine(400),
        "workload": {"requests": requests, "concurrency": 6, "abort_fraction": 0.2, "faults": faults},
    }))
    .sound_report();
    let [computed, _, loaded] = decoder_tokens(&report);
    assert!(loaded > computed && number(&report, "/preemptions") > 0, "{report}");
}
