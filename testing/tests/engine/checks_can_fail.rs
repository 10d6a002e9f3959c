//! Each kind of broken connector shows in the report.

use kvrelay_testing::RunReport;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::map_tier::KEPT;
use crate::{TOKEN_BYTES, by_connector, connector, dense, run, stack};

/// Serves the same prompt of 100 tokens twice.
fn twice(config: Value) -> RunReport {
    twice_with(config, false)
}

fn twice_with(config: Value, audit: bool) -> RunReport {
    run(json!({
        "model": dense(),
        "decode": {"prefix_caching": false, "audit": audit, "kv_transfer_config": config},
        "workload": {"requests": [{"prompt_tokens": 100, "text": 1, "count": 2}], "stall_seconds": 1},
    }))
}

fn map_tier(flaw: Option<&str>) -> Value {
    connector("MapTier", json!({"flaw": flaw}))
}

#[test]
fn a_sound_single_group_connector_serves_in_a_stack() {
    let report = twice(stack([connector("TcpConnector", json!({})), map_tier(None)]));
    assert!(report.is_ok(), "{report:#?}");
    assert_eq!(by_connector(&report), [("MapTier", KEPT.into())]);
    assert_eq!(report.bytes_verified, u64::from(KEPT) * TOKEN_BYTES);
}

#[test]
fn a_load_that_moves_nothing_or_leaves_a_gap_fails_and_is_recomputed() {
    for flaw in ["moves_nothing", "writes_one_half_twice"] {
        let report = twice(map_tier(Some(flaw)));
        assert_eq!((report.failed_loads, report.bytes_verified), (1, 0), "{flaw}");
        assert_eq!(
            (report.engines.decode.external_kv_transfer, report.engines.decode.local_compute),
            (0, 200)
        );
    }
}

#[test]
fn a_write_outside_the_request_s_blocks_is_found() {
    let report = twice_with(map_tier(Some("writes_to_the_last_block")), true);
    assert_eq!(report.bytes_wrong, 1);
    assert_eq!(report.errors, ["decode replica 0: rank 0: the free block 17 was written to"]);
}

#[test]
fn a_network_that_moves_nothing_gives_wrong_bytes() {
    let engine = json!({"kv_transfer_config": connector("IdleConnector", json!({}))});
    let report = run(
        json!({"model": dense(), "prefill": engine, "decode": engine, "workload": {"requests": [{"prompt_tokens": 38}]}}),
    );
    assert!(!report.is_ok());
    assert_eq!(report.bytes_verified, 37 * TOKEN_BYTES);
    // One byte in 256 equals the poison by chance.
    assert!(report.bytes_wrong > report.bytes_verified * 98 / 100, "{report:#?}");
}

#[test]
fn each_rank_misses_its_own_tokens_of_every_kind_of_layer() {
    let attention = |keys: Value| {
        let mut layer = json!({"kind": "attention", "kv_heads": 1, "head_dim": 16});
        layer.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        layer
    };
    let ring = json!({"kind": "ring", "period": 4, "state_bytes": 100});
    for (layer, drafter, bytes) in [
        (attention(json!({})), Value::Null, 37 * TOKEN_BYTES),
        (attention(json!({"chunk": 16})), Value::Null, 5 * TOKEN_BYTES),
        (attention(json!({"window": 8, "sinks": 3})), Value::Null, (3 + 7) * TOKEN_BYTES),
        // A ring is whole on both ranks.
        (ring, Value::Null, 2 * 400),
        (
            attention(json!({"window": 1})),
            json!({"layers": [attention(json!({}))]}),
            37 * TOKEN_BYTES,
        ),
    ] {
        let idle = connector("IdleConnector", json!({}));
        let engine =
            json!({"tp": 2, "dcp": 2, "prefix_caching": false, "kv_transfer_config": idle});
        let report = run(json!({
            "model": {"name": "m", "layers": [layer], "drafter": drafter},
            "prefill": engine, "decode": engine, "workload": {"requests": [{"prompt_tokens": 38}]},
        }));
        assert_eq!(report.bytes_verified, bytes, "{layer}");
        assert!(report.bytes_wrong > bytes * 97 / 100, "{layer}: {report:#?}");
    }
}

#[test]
fn a_prefiller_that_hands_nothing_off_is_counted() {
    let engine = json!({"kv_transfer_config": map_tier(None)});
    let report = run(
        json!({"model": dense(), "prefill": engine, "decode": engine, "workload": {"requests": [{"prompt_tokens": 38}]}}),
    );
    assert_eq!(
        (
            report.handoffs_missed,
            report.engines.decode.external_kv_transfer,
            report.engines.decode.local_compute
        ),
        (1, 0, 38)
    );
}

#[test]
fn one_flipped_byte_is_found_and_located() {
    let report = twice(map_tier(Some("flips_a_byte")));
    assert!(!report.is_ok());
    assert_eq!(report.bytes_wrong, 1);
    assert_eq!(
        report.errors,
        [
            "decode replica 0: rank 0: a loaded byte is wrong in layer 0, head 0, token 3 (group 0, tokens 3..4)"
        ]
    );
}

#[test]
fn a_hold_that_is_kept_leaks_its_blocks() {
    let report = twice(map_tier(Some("keeps_a_hold")));
    assert!(!report.is_ok());
    assert_eq!((report.blocks_leaked, report.requests.completed), (u64::from(KEPT) / 16, 2));
}

#[test]
fn a_failed_load_fails_its_request_under_that_policy() {
    let mut config = map_tier(Some("fails_loads"));
    config["kv_load_failure_policy"] = "fail".into();
    let report = twice(config);
    assert!(!report.is_ok());
    assert_eq!(
        (report.requests.completed, report.requests.failed, report.blocks_leaked),
        (1, 1, 0)
    );
    assert_eq!(report.errors, ["a request failed: MapTier: rank 0: the load is made to fail"]);
}

#[test]
fn the_next_child_takes_a_failed_load_over_in_place() {
    let report = twice(stack([map_tier(Some("fails_loads")), map_tier(None)]));
    assert!(report.is_ok(), "{report:#?}");
    assert_eq!((report.loads_taken_over, report.failed_loads), (1, 0));
    assert_eq!(by_connector(&report), [("MapTier#2", KEPT.into())]);
    assert_eq!(report.bytes_verified, u64::from(KEPT) * TOKEN_BYTES);
}
