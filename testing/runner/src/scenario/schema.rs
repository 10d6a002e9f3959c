//! The JSON Schema of a scenario file.

use kvrelay::Stack;
use kvrelay::config::Json;
use kvrelay::registry::Registry;
use kvrelay_testing_model::{
    AttentionLayer, Count, GdnLayer, InlineModel, Mamba2Layer, MlaLayer, PublishedModel, RingLayer,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Scenario, ScenarioFile};

impl Scenario {
    /// The JSON Schema of a scenario whose engines use the connectors of `registry`. Any keys
    /// pass in `kv_events_config`.
    pub fn schema(registry: &Registry) -> Json {
        let mut stack = json!(Stack::schema(registry));
        let mut schema = json!(Json::schema_of::<ScenarioFile>());
        schema["title"] = "scenario".into();
        schema["$defs"] = stack["$defs"].take();
        let keys = &mut schema["properties"];
        keys["model"] = model();
        for engine in ["prefill", "decode"] {
            keys[engine]["properties"]["kv_transfer_config"] = json!({"$ref": stack["$ref"]});
        }
        // This fails only for a repeated key, which a `Value` cannot have.
        Json::deserialize(schema).unwrap_or_default()
    }
}

fn model() -> Value {
    let mut described = part::<InlineModel>();
    let layers = json!({"oneOf": [
        layer::<AttentionLayer>("attention"),
        layer::<MlaLayer>("mla"),
        layer::<Mamba2Layer>("mamba2"),
        layer::<GdnLayer>("gdn"),
        layer::<RingLayer>("ring"),
    ]});
    described["properties"]["drafter"]["properties"]["layers"]["items"] = layers.clone();
    described["properties"]["layers"]["items"] = layers;
    let path = json!({"type": "string", "description": "The path of a Hugging Face config.json."});
    json!({"oneOf": [path, described, part::<PublishedModel>()]})
}

fn layer<T: JsonSchema>(kind: &str) -> Value {
    let mut layer = part::<T>();
    layer["properties"]["kind"] = json!({"const": kind});
    layer["properties"]["count"] = part::<Count>();
    if let Some(keys) = layer["required"].as_array_mut() {
        keys.push("kind".into());
    }
    layer
}

/// The schema of `T`, to be nested in another. The keys that are set to null here are dropped when
/// the whole becomes a `Json`.
fn part<T: JsonSchema>() -> Value {
    let mut schema = json!(Json::schema_of::<T>());
    (schema["$schema"], schema["title"]) = (Value::Null, Value::Null);
    schema
}
