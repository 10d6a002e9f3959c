//! Decoding with a drafter: rejected drafts leave KV and states behind that nobody may reuse.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::{TOKEN_BYTES, by_connector, connector, dense, hybrid, run};

fn with_drafter(mut model: Value) -> Value {
    model["drafter"] = json!({"layers": dense()["layers"], "speculative_tokens": 3});
    model
}

#[test]
fn the_token_after_a_chunk_must_have_been_in_the_prompt() {
    let offload =
        connector("OffloadingConnector", json!({"cpu_bytes_to_use": 1e6, "block_size": 32}));
    for (first, hit) in [(64, 32), (65, 64)] {
        let requests = [first, 100]
            .map(|tokens| json!({"prompt_tokens": tokens, "text": 1, "output_tokens": 9}));
        let report = run(json!({
            "model": with_drafter(dense()),
            "decode": {"prefix_caching": false, "kv_transfer_config": offload},
            "workload": {"requests": requests},
        }));
        assert!(report.is_ok(), "{report:#?}");
        assert_eq!(by_connector(&report), [("OffloadingConnector", hit)]);
        assert_eq!(report.bytes_verified, hit * 2 * TOKEN_BYTES);
    }
}

/// The audit compares each request's KV and its running state at its end, so a rejected draft that
/// was not overwritten, or a state that was not picked, is a wrong byte.
#[test]
fn drafts_are_accepted_and_rejected_in_a_tight_pool_and_leave_nothing_behind() {
    for conv_layout in ["SD", "DS"] {
        let report = run(json!({
            "model": with_drafter(hybrid()),
            "decode": {"conv_layout": conv_layout, "audit": true, "num_blocks": 40, "max_step_tokens": 64},
            "workload": {"concurrency": 8, "requests": [{"prompt_tokens": 50, "output_tokens": 150, "count": 16}]},
        }));
        assert!(report.is_ok() && report.preemptions > 0, "{report:#?}");
        assert!(report.drafts_accepted > 500 && report.drafts_rejected > 500, "{report:#?}");
    }
}
