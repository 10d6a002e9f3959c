//! The JSON Schema of a scenario file.

use kvrelay::Stack;
use kvrelay::config::Json;
use kvrelay::registry::Registry;
use kvrelay_testing_model::{AttentionLayer, Count, Described, GdnLayer, Mamba2Layer, MlaLayer};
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
        // Only a repeated key fails, and a value has none.
        Json::deserialize(schema).unwrap_or_default()
    }
}

fn model() -> Value {
    let mut described = part::<Described>();
    described["properties"]["layers"]["items"] = json!({"oneOf": [
        layer::<AttentionLayer>("attention"),
        layer::<MlaLayer>("mla"),
        layer::<Mamba2Layer>("mamba2"),
        layer::<GdnLayer>("gdn"),
    ]});
    let path = json!({"type": "string", "description": "The path of a Hugging Face config.json."});
    json!({"oneOf": [path, described]})
}

fn layer<T: JsonSchema>(kind: &str) -> Value {
    let mut layer = part::<T>();
    layer["properties"]["kind"] = json!({"const": kind});
    layer["properties"]["count"] = part::<Count>();
    layer["required"].as_array_mut().into_iter().for_each(|keys| keys.push("kind".into()));
    layer
}

/// A schema that is to stand in another. Its nulls go when that is read.
fn part<T: JsonSchema>() -> Value {
    let mut schema = json!(Json::schema_of::<T>());
    (schema["$schema"], schema["title"]) = (Value::Null, Value::Null);
    schema
}
