//! The small models that the cases run on.

use kvrelay::Retention;
use kvrelay::connector::Capabilities;
use kvrelay_testing_engine::CacheShape;
use serde_json::{Value, json};

use crate::sim::Setup;

/// Whether a connector with these `capabilities` serves a cache of this `shape`.
pub(super) fn is_served(shape: &CacheShape, capabilities: &Capabilities) -> bool {
    shape.rules == [Retention::Full] || capabilities.serves_hybrid_models()
}

pub(super) fn attention(kv_heads: u32) -> Value {
    json!({"kind": "attention", "kv_heads": kv_heads, "head_dim": 8})
}

pub(super) fn window(tokens: u32) -> Value {
    json!({"kind": "attention", "kv_heads": 2, "head_dim": 8, "window": tokens})
}

/// A Mamba-2 layer whose state is as large as 64 tokens of `attention(2)`. A model with both
/// therefore has logical blocks of 64 tokens.
pub(super) fn mamba() -> Value {
    json!({"kind": "mamba2", "heads": 2, "head_dim": 8, "state_size": 40, "groups": 2, "conv_kernel": 4})
}

pub(super) fn gdn() -> Value {
    json!({"kind": "gdn", "key_heads": 2, "value_heads": 2, "key_dim": 16, "value_dim": 16, "conv_kernel": 4})
}

pub(super) fn dense() -> Setup {
    dense_with_heads(2)
}

pub(super) fn dense_with_heads(kv_heads: u32) -> Setup {
    Setup::new("dense", json!([attention(kv_heads), attention(kv_heads)]))
}

pub(super) fn windowed() -> Setup {
    Setup::new("window", json!([attention(2), window(40)]))
}

pub(super) fn recurrent() -> Setup {
    Setup::new("recurrent", json!([attention(2), mamba()]))
}

pub(super) fn mla() -> Setup {
    Setup::new("MLA", json!([{"kind": "mla", "state_bytes": 48, "count": 2}]))
}

pub(super) fn each_kind() -> [Setup; 4] {
    [dense(), windowed(), recurrent(), mla()]
}

/// Each kind of cache on one rank and on two.
pub(super) fn matrix() -> Vec<Setup> {
    let [dense, windowed, recurrent, mla] = each_kind();
    let tp = |setup: Setup| setup.with(json!({"tp": 2}));
    // With a pipeline stage for each layer, each rank has a cache group that the other lacks.
    let several = [tp(dense), windowed.with(json!({"pp": 2})), tp(recurrent), tp(mla)];
    each_kind().into_iter().chain(several).collect()
}
