//! What is refused before any request is served.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::{connector, dense, hybrid, stack, try_run};

fn refusal(model: Value, prefill: Value, decode: Value) -> String {
    let scenario = json!({"model": model, "prefill": prefill, "decode": decode, "workload": {"requests": [{"prompt_tokens": 100}]}});
    try_run(scenario).unwrap_err().to_string()
}

#[test]
fn a_single_group_connector_on_a_hybrid_model_is_named() {
    let decode = json!({"kv_transfer_config": stack([connector("TcpConnector", json!({})), connector("MapTier", json!({}))])});
    assert_eq!(
        refusal(hybrid(), Value::Null, decode),
        "MapTier: it handles one full-attention group only, and this model's cache has: full attention, a window of 40, recurrent state"
    );
}

#[test]
fn opaque_pages_pair_only_with_their_like() {
    for (decode, cause) in [
        (
            json!({"opaque_pages": true, "block_size": 32}),
            "the opaque page's block size is 16 on the prefiller and 32 on the decoder",
        ),
        (
            json!({"opaque_pages": true, "layout": "k_transposed"}),
            "the page packing is opaque `HeadMajor` on the prefiller and opaque `KTransposed` on the decoder",
        ),
        (
            json!({"opaque_pages": true, "tp": 2}),
            "an opaque page holds shards 0..2 on the prefiller and 0..1 on the decoder",
        ),
        (json!({}), "part `page` is present on the prefiller and absent on the decoder"),
    ] {
        let error = refusal(dense(), json!({"opaque_pages": true}), decode);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_chunk_that_would_split_an_opaque_page_is_refused() {
    let offload =
        connector("OffloadingConnector", json!({"cpu_bytes_to_use": 1e6, "block_size": 24}));
    assert_eq!(
        refusal(dense(), Value::Null, json!({"opaque_pages": true, "kv_transfer_config": offload})),
        "decode: OffloadingConnector: a chunk of 24 tokens would split the cache's opaque pages of 16"
    );
}

#[test]
fn a_budget_that_is_wrong_for_this_cache_or_machine_is_refused_with_its_path() {
    for (bytes, cause) in
        [(1.0, "and one chunk of 256 tokens takes"), (1e15, "and that machine has")]
    {
        let offload = connector("OffloadingConnector", json!({"cpu_bytes_to_use": bytes}));
        let error = refusal(dense(), Value::Null, json!({"kv_transfer_config": stack([offload])}));
        let path = "decode.kv_transfer_config.kv_connector_extra_config.connectors[0].kv_connector_extra_config: cpu_bytes_to_use";
        assert!(error.contains(path) && error.contains(cause), "{error}");
    }
}

#[test]
fn context_parallelism_and_opaque_layers_that_do_not_fit_are_refused() {
    let compressed =
        json!({"name": "m", "layers": [{"kind": "mla", "state_bytes": 8, "tokens_per_state": 4}]});
    let chunked = json!({"kind": "attention", "kv_heads": 1, "head_dim": 8, "chunk": 24});
    let chunked = json!({"name": "m", "layers": [chunked]});
    for (model, decode, cause) in [
        (dense(), json!({"tp": 4, "dcp": 3}), "dcp is 3, which does not divide tp 4"),
        (dense(), json!({"tp": 4, "dcp": 4}), "does not divide the 2 ranks that hold each KV head"),
        (dense(), json!({"tp": 4, "dcp": 2, "cp_interleave": 32}), "cp_interleave is 32"),
        (compressed, json!({"tp": 2, "dcp": 2}), "would divide a state of 4 tokens"),
        (
            chunked,
            json!({"opaque_layers": [0]}),
            "chunk of 24 tokens would split opaque pages of 16",
        ),
        (hybrid(), json!({"opaque_layers": [2]}), "no attention or mla layer 2"),
        (dense(), json!({"opaque_layers": [0], "layout": "LHBNC"}), "opaque_layers needs a layout"),
    ] {
        let error = refusal(model, Value::Null, decode);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_connector_that_has_not_declared_context_parallelism_is_named() {
    let config = stack([connector("TcpConnector", json!({})), connector("MapTier", json!({}))]);
    let error =
        refusal(dense(), Value::Null, json!({"tp": 4, "dcp": 2, "kv_transfer_config": config}));
    assert!(error.contains("MapTier: ") && error.contains("context parallel"), "{error}");
}
