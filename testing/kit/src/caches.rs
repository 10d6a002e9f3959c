//! The small models that the cases run on.

use kvrelay::connector::Capabilities;
use kvrelay::{Result, Retention};
use kvrelay_testing_engine::Side;
use serde_json::{Value, json};

use crate::sim::Setup;

/// Why a connector with these `capabilities` need not serve the caches of `setup`, if it need not.
pub(super) fn why_not_served(setup: &Setup, capabilities: &Capabilities) -> Result<Option<String>> {
    let lacks = |ability| Ok(Some(format!("the connector's capabilities lack {ability}")));
    for side in [Side::Prefill, Side::Decode] {
        let shape = setup.shape(side, "any", 1)?;
        let rules = shape.rules();
        if rules != [Retention::Full] && !capabilities.serves_hybrid_models() {
            let reason = "the connector handles one full-attention group, and this case has more";
            return Ok(Some(reason.to_owned()));
        }
        if shape.config.dcp.get() > 1 && !capabilities.serves_context_parallel() {
            return lacks("context_parallel");
        }
        let is_required = |rule: &Retention| {
            matches!(rule, Retention::Full | Retention::Window(_) | Retention::Recurrent)
        };
        if !rules.iter().all(is_required) && !capabilities.serves_chunks_sinks_and_rings() {
            return lacks("chunks_sinks_and_rings");
        }
    }
    Ok(None)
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

pub(super) fn latent() -> Value {
    json!({"kind": "mla", "state_bytes": 48})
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
    Setup::new("MLA", json!([latent(), latent()]))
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

/// The caches of a connector that declares `chunks_sinks_and_rings`. Neither the attention's chunk
/// nor the sinks are whole blocks.
pub(super) fn chunks_sinks_and_rings() -> [Setup; 3] {
    let chunked = json!({"kind": "attention", "kv_heads": 2, "head_dim": 8, "chunk": 40});
    let sinks = json!({"kind": "attention", "kv_heads": 2, "head_dim": 8, "window": 9, "sinks": 4});
    let compressed = json!({"kind": "mla", "state_bytes": 48, "tokens_per_state": 4});
    let ring = json!({"kind": "ring", "period": 4, "state_bytes": 24});
    [
        Setup::new("chunked-local", json!([attention(2), chunked])),
        Setup::new("sink", json!([attention(2), sinks])),
        Setup::new("ring", json!([compressed, ring])),
    ]
}

/// The caches of a connector that declares `context_parallel`. The engines differ in how they
/// divide the tokens.
pub(super) fn context_parallel() -> [Setup; 4] {
    let split = |tp, dcp, interleave| json!({"tp": tp, "dcp": dcp, "cp_interleave": interleave});
    let pair =
        |setup: Setup, prefill, decode| setup.on(Side::Prefill, prefill).on(Side::Decode, decode);
    // Its window has too many heads to be split, so one engine has groups of both kinds.
    let hybrid = Setup::new("hybrid", json!([attention(1), window(40), mamba()]));
    [
        pair(mla(), split(2, 2, 1), split(3, 3, 16)),
        pair(dense(), split(4, 2, 4), json!({"block_size": 32})),
        pair(hybrid, json!({}), split(2, 2, 2)),
        dense_with_heads(1).with(split(2, 2, 1)),
    ]
}
