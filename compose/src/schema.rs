//! The JSON Schema of a stack's config, put together from its connectors' own.

use std::time::Duration;

use kvrelay_core::config::{Json, Seconds};
use kvrelay_core::registry::Registry;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::Stack;
use crate::settings::Settings;
use crate::stack::{EXTRA, MultiConfig, TransferConfig};

const OUTERMOST: &str = "stack.outermost";
const CHILD: &str = "stack.child";
const DRIVERS: &str = "stack.drivers";

impl Stack {
    /// The JSON Schema of what [`from_config`](Self::from_config) reads with `registry`.
    ///
    /// `$defs` has the keys of each connector under its name, and the drivers' under
    /// `stack.drivers`. Rules between keys, such as the need for a secret, are not in it.
    pub fn schema(registry: &Registry) -> Json {
        let connectors: Vec<_> = registry.names().map(|name| Keys::of(name, registry)).collect();
        let mut definitions = Map::new();
        definitions.insert(OUTERMOST.into(), connector_schema(&connectors, true));
        definitions.insert(CHILD.into(), connector_schema(&connectors, false));
        definitions.insert(DRIVERS.into(), drivers_schema());
        definitions.extend(connectors.into_iter().map(|it| (it.name.into(), it.schema.into())));
        let schema = json!({
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "title": "kv_transfer_config",
            "$ref": reference(OUTERMOST)["$ref"],
            "$defs": definitions,
        });
        // Only a repeated key fails, and a value has none.
        Json::deserialize(schema).unwrap_or_default()
    }
}

/// One connector's keys.
struct Keys {
    name: &'static str,
    /// It lets other keys pass, since the stack has some in the same object.
    schema: Map<String, Value>,
    refuses_others: bool,
}

impl Keys {
    fn of(name: &'static str, registry: &Registry) -> Self {
        let schema = if name == Registry::MULTI_CONNECTOR {
            let mut schema = json!(Json::schema_of::<MultiConfig>());
            schema["properties"]["connectors"]["items"] = reference(CHILD);
            schema
        } else {
            let mut schema = json!(registry.find(name).ok().and_then(|found| found.schema()));
            // A plugin's references start at its own root, and an id keeps that a root.
            if schema.is_object() && schema.to_string().contains(r#""$ref""#) {
                schema["$id"] = format!("urn:kvrelay:connector:{name}").into();
            }
            schema
        };
        let mut schema = if let Value::Object(keywords) = schema { keywords } else { Map::new() };
        untitle(&mut schema);
        let keywords = schema.len();
        schema.retain(|keyword, value| {
            !(["additionalProperties", "unevaluatedProperties"].contains(&&**keyword)
                && *value == false)
        });
        Self { name, refuses_others: schema.len() < keywords, schema }
    }

    /// What holds where `kv_connector` names it.
    fn rule(&self, name_key: &Value, outermost: bool) -> Value {
        let parts = [self.name].into_iter().chain(outermost.then_some(DRIVERS));
        let extra = json!({
            "properties": {"name": name_key},
            "allOf": Value::from_iter(parts.map(reference)),
            "unevaluatedProperties": !self.refuses_others,
        });
        let required = self.schema.get("required").is_some_and(|keys| *keys != json!([]));
        json!({
            "if": {"properties": {"kv_connector": {"const": self.name}}, "required": ["kv_connector"]},
            "then": {"properties": {EXTRA: extra}, "required": required.then_some([EXTRA])},
        })
    }
}

fn connector_schema(connectors: &[Keys], outermost: bool) -> Value {
    let mut schema = json!(Json::schema_of::<TransferConfig>());
    schema.as_object_mut().into_iter().for_each(untitle);
    let keys = &mut schema["properties"];
    keys["kv_connector"]["enum"] = connectors.iter().map(|connector| connector.name).collect();
    if !outermost {
        keys["engine_id"] = Value::Null;
    }
    let rules = connectors.iter().map(|connector| connector.rule(&keys["name"], outermost));
    schema["allOf"] = rules.collect();
    schema
}

/// The keys that [`Settings::take_from`] takes.
fn drivers_schema() -> Value {
    let seconds = |default: Duration, about: &str| {
        let mut key = json!(Json::schema_of::<Seconds>());
        key.as_object_mut().into_iter().for_each(untitle);
        (key["default"], key["description"]) = (default.as_secs_f64().into(), about.into());
        key
    };
    let fraction = |default: f64, about: &str| {
        json!({"type": "number", "exclusiveMinimum": 0, "maximum": 1,
               "default": default, "description": about})
    };
    let defaults = Settings::default();
    json!({"properties": {
        "lookup_timeout_s":
            seconds(defaults.lookup_timeout, "How long a request waits for a slow lookup."),
        "load_timeout_s": seconds(defaults.load_timeout, "The deadline of a load."),
        "save_wait_s":
            seconds(defaults.save_wait, "How long an engine short of blocks waits for a save."),
        "save_hold_fraction":
            fraction(defaults.save_hold_fraction, "The share of the pool that saves may pin."),
        "quarantine_fraction": fraction(
            defaults.quarantine_fraction,
            "The share of the pool that one connector's abandoned loads may pin.",
        ),
        "media_on_prefiller_only": {
            "type": "boolean",
            "default": defaults.media_on_prefiller_only,
            "description": "The router gives a decoder no media, or dummies in their place.",
        },
    }})
}

/// Makes a schema that stood alone fit to stand in another.
fn untitle(schema: &mut Map<String, Value>) {
    schema.retain(|keyword, _| keyword != "$schema" && keyword != "title");
}

fn reference(definition: &str) -> Value {
    json!({"$ref": format!("#/$defs/{}", definition.replace('~', "~0").replace('/', "~1"))})
}
