use std::path::Path;

use kvrelay::Result;
use kvrelay::config::Json;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::{LayerKind, Model};

fn read(model: &Value) -> Result<Model> {
    Model::read(&Json::parse(&model.to_string())?.at("model"), Path::new(""))
}

fn attention() -> Value {
    json!({"kind": "attention", "kv_heads": 2, "head_dim": 8})
}

#[test]
fn a_drafter_has_its_own_layers_which_do_not_repeat() {
    let draft = json!({"kind": "mla", "state_bytes": 64, "count": 2});
    let model = read(&json!({"name": "m", "layers": [attention()], "repeat": 3,
        "drafter": {"layers": [draft], "speculative_tokens": 4}}))
    .unwrap();
    let drafter = model.drafter.unwrap();
    assert_eq!(model.layers.len(), 3);
    assert!(matches!(drafter.layers[..], [LayerKind::Mla(_), LayerKind::Mla(_)]));
    assert_eq!(drafter.speculative_tokens.get(), 4);
}

#[test]
fn bad_layers_and_drafters_are_refused_with_their_path() {
    let both = json!({"kind": "attention", "kv_heads": 2, "head_dim": 8, "window": 8, "chunk": 8});
    let sinks = json!({"kind": "attention", "kv_heads": 2, "head_dim": 8, "sinks": 4});
    for (drafter, start) in [
        (json!({"layers": [sinks]}), "model.drafter.layers[0].sinks: a layer with `sinks` needs"),
        (json!({"layers": [both]}), "model.drafter.layers[0].chunk: a layer has a `window` or"),
        (json!({"layers": []}), "model.drafter.layers: the model has 0 layers"),
        (
            json!({"layers": [attention()], "speculative_tokens": 0}),
            "model.drafter.speculative_tokens: 0 is not",
        ),
    ] {
        let model = json!({"name": "m", "layers": [attention()], "drafter": drafter});
        let message = read(&model).unwrap_err().to_string();
        assert!(message.starts_with(start), "expected `{start}`, got `{message}`");
    }
}
