//! `tests/golden` is a store of format 1, and `tests/golden-2` one of format 2. `tests/golden-3`
//! is the first again, with labels and today's marks. Every later release must read them, so they never
//! change.

use serde_json::{Value, json};

use crate::{files, loaded, prompts, serve, store_of, with_store};

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden");
const GOLDEN_2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden-2");
const GOLDEN_3: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden-3");

/// How many of the objects of `golden` are not the start of their namesakes in `store`.
fn changed(golden: &str, store: &tempfile::TempDir) -> usize {
    let written = files(store);
    files(golden).iter().filter(|(path, bytes)| !written[*path].starts_with(bytes)).count()
}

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
    for golden in [GOLDEN, GOLDEN_3] {
        let store = store_of(&files(golden));
        let reader = engine(json!({"pp": 2, "block_size": 4, "layout": "LBNHC"}), &store);
        let report = serve(&model(), &reader, prompts(&[12]));
        // Full attention, the window, the latents, and the conv and temporal states.
        let bytes = 11 * 32 + 2 * 8 + 5 * 8 + 16 + 32;
        assert_eq!((loaded(&report), report.bytes_verified), (11, bytes));
        // The reader's own snapshot must not hide the one that was there.
        assert_eq!(loaded(&serve(&model(), &reader, prompts(&[12]))), 11);
    }
}

#[test]
fn the_golden_store_is_what_is_written() {
    let store = tempfile::tempdir().unwrap();
    serve(&model(), &engine(json!({"tp": 2}), &store), prompts(&[11]));
    assert_eq!(files(&store), files(GOLDEN_3));
    // Only the stretch's mark differs in more than its label, and the first release reads none of it.
    assert_eq!(changed(GOLDEN, &store), 1);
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
    assert_eq!(changed(GOLDEN_2, &store), 0);
    for reader in [json!({}), json!({"tp": 3, "dcp": 3})] {
        let store = store_of(&files(GOLDEN_2));
        let report = serve(&model, &engine(reader, &store), prompts(&[10]));
        // Full attention, the attention chunk, the sink and the window.
        assert_eq!((loaded(&report), report.bytes_verified), (8, (8 + 3 + 1 + 2) * 8));
    }
}
