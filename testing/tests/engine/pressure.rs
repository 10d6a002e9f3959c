//! Many requests at once, with aborts, and with pools too small for them.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::{TOKEN_BYTES, connector, dense, hybrid, run, stack};

fn engine(tp: u32, block_size: u32, num_blocks: u32) -> Value {
    let offload =
        connector("OffloadingConnector", json!({"cpu_bytes_to_use": 300_000, "block_size": 32}));
    let config = stack([offload, connector("TcpConnector", json!({}))]);
    json!({"tp": tp, "block_size": block_size, "num_blocks": num_blocks, "max_step_tokens": 64, "audit": true, "kv_transfer_config": config})
}

#[test]
fn aborts_and_preemption_lose_no_block_and_spoil_no_byte() {
    for (seed, (model, blocks)) in (0..6).zip([(dense(), 40), (hybrid(), 60)].into_iter().cycle()) {
        let requests = [(None, 150), (Some(1), 200), (Some(1), 97), (None, 1), (Some(2), 33)];
        let requests = requests.map(|(text, tokens)| json!({"text": text, "prompt_tokens": tokens, "output_tokens": 120, "count": 20}));
        let report = run(json!({
            "model": model,
            "prefill": engine(2, 8, 2 * blocks),
            "decode": engine(1, 16, blocks),
            "workload": {"concurrency": 16, "abort_fraction": 0.3, "seed": seed, "requests": requests},
        }));
        assert!(report.is_ok(), "seed {seed}: {report:#?}");
        assert_eq!(
            (report.leases_expired, report.failed_loads, report.handoffs_missed),
            (0, 0, 0),
            "seed {seed}"
        );
        assert_eq!(report.requests.completed + report.requests.aborted, 100);
        assert!(
            report.requests.aborted > 10
                && report.preemptions > 0
                && report.engines.decode.external_kv_transfer > 0,
            "seed {seed}: {report:#?}"
        );
    }
}

#[test]
fn pools_of_unequal_size_pair_and_every_block_is_used() {
    let engine = |num_blocks: u32| json!({"num_blocks": num_blocks, "kv_transfer_config": connector("TcpConnector", json!({}))});
    for (prefill, decode) in [(7, 1000), (1000, 7)] {
        let workload = json!({"concurrency": 4, "requests": [{"prompt_tokens": 100, "count": 20}]});
        let report = run(
            json!({"model": dense(), "prefill": engine(prefill), "decode": engine(decode), "workload": workload}),
        );
        assert!(report.is_ok(), "{report:#?}");
        assert_eq!(report.engines.decode.local_compute, 20);
    }
}

#[test]
fn a_pool_of_the_default_size_drops_no_save() {
    let offload = connector("OffloadingConnector", json!({"cpu_bytes_to_use": 1e9}));
    let workload = json!({"concurrency": 2, "requests": [{"prompt_tokens": 2000, "count": 300}]});
    let report = run(
        json!({"model": dense(), "decode": {"kv_transfer_config": offload}, "workload": workload}),
    );
    assert_eq!(
        (report.saves_dropped, report.counter("bytes_saved")),
        (0, 300 * 1792 * TOKEN_BYTES)
    );
}
