//! `tests/golden` is a store of format 1. Every later version must read it, so it never changes.

use serde_json::{Value, json};

use crate::{files, loaded, prompts, serve, store_of, with_store};

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden");

fn model() -> Value {
    json!({"name": "golden", "layers": [
        {"kind": "attention", "kv_heads": 2, "head_dim": 2, "count": 2},
        {"kind": "attention", "kv_heads": 1, "head_dim": 2, "window": 3},
        {"kind": "mla", "state_bytes": 8, "tokens_per_state": 2},
        {"kind": "mamba2", "heads": 2, "head_dim": 2, "state_size": 2, "groups": 1, "conv_kernel": 2},
    ]})
}

fn engine(shape: Value, store: &tempfile::TempDir) -> Value {
    with_store(shape, json!({"url": store.path(), "block_size": 8}))
}

#[test]
fn the_golden_store_is_read() {
    let store = store_of(&files(GOLDEN));
    let reader = engine(json!({"pp": 2, "block_size": 4, "layout": "LBNHC"}), &store);
    let report = serve(&model(), &reader, prompts(&[12]));
    // Full attention, the window, the latents, and the conv and temporal states.
    let bytes = 11 * 32 + 2 * 8 + 5 * 8 + 16 + 32;
    assert_eq!((loaded(&report), report.bytes_verified), (11, bytes));
}

#[test]
fn the_golden_store_is_what_is_written() {
    let store = tempfile::tempdir().unwrap();
    serve(&model(), &engine(json!({"tp": 2}), &store), prompts(&[11]));
    assert_eq!(files(&store), files(GOLDEN));
}
