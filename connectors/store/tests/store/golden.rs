//! `tests/golden` is a store of format 1, and `tests/golden-2` one of format 2. Every later release
//! must read them, so they never change.

use serde_json::{Value, json};

use crate::{files, loaded, prompts, serve, store_of, with_store};

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden");
const GOLDEN_2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden-2");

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

#[test]
fn a_store_of_divided_tokens_is_written_as_ever_and_read_by_any_engine() {
    let model = json!({"name": "golden", "layers": [
        {"kind": "attention", "kv_heads": 1, "head_dim": 2},
        {"kind": "attention", "kv_heads": 1, "head_dim": 2, "chunk": 5},
        {"kind": "attention", "kv_heads": 1, "head_dim": 2, "window": 3, "sinks": 1},
    ]});
    let store = tempfile::tempdir().unwrap();
    serve(&model, &engine(json!({"tp": 2, "dcp": 2, "cp_interleave": 2}), &store), prompts(&[9]));
    assert_eq!(files(&store), files(GOLDEN_2));
    for reader in [json!({}), json!({"tp": 3, "dcp": 3})] {
        let report = serve(&model, &engine(reader, &store), prompts(&[10]));
        // Full attention, the attention chunk, the sink and the window.
        assert_eq!((loaded(&report), report.bytes_verified), (8, (8 + 3 + 1 + 2) * 8));
    }
}
