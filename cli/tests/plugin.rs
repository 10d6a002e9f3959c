//! A stranger's command: this program links two connectors of its own, and runs itself as `kvrelay`.

use std::process::{Command, ExitCode};

use boon::{Compiler, Schemas};
use kvrelay::Result;
use kvrelay::config::{Bounded, Json};
use kvrelay::registry::{FromConfig, Registration, Role};
use kvrelay_offload::OffloadingConnector;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

const AS_COMMAND: &str = "KVRELAY_TEST_AS_COMMAND";

kvrelay::register!(Registration::building::<Described, OffloadingConnector>("Described"));
kvrelay::register!(Registration::building::<Silent, OffloadingConnector>("Silent"));

/// A tier that comes in segments.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Described {
    megabytes: Bounded<1, 1000>,
    /// Its schema refers to itself.
    more: Option<Box<Described>>,
}

impl FromConfig<OffloadingConnector> for Described {
    type Config = Self;

    fn schema() -> Option<Json> {
        Some(Json::schema_of::<Self>())
    }

    fn from_config(config: Self, _: Role) -> Result<OffloadingConnector> {
        let segments = std::iter::successors(Some(&config), |segment| segment.more.as_deref());
        OffloadingConnector::new(segments.map(|segment| segment.megabytes.get() << 20).sum())
    }
}

struct Silent;

impl FromConfig<OffloadingConnector> for Silent {
    type Config = Json;

    fn from_config(_: Json, _: Role) -> Result<OffloadingConnector> {
        OffloadingConnector::new(1 << 20)
    }
}

fn main() -> ExitCode {
    if std::env::var_os(AS_COMMAND).is_some() {
        return kvrelay_cli::main();
    }
    it_is_listed();
    its_keys_are_in_the_schema();
    it_runs();
    ExitCode::SUCCESS
}

fn kvrelay(arguments: &[&str]) -> Value {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(arguments).env(AS_COMMAND, "1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn stack(connector: &str, extra: Value) -> Value {
    json!({"kv_connector": connector, "kv_connector_extra_config": extra})
}

fn it_is_listed() {
    let linked = kvrelay(&["connectors", "--json"]);
    for (name, about) in [("Described", "A tier that comes in segments."), ("Silent", "")] {
        let entry = json!({"name": name, "about": about});
        assert!(linked["connectors"].as_array().unwrap().contains(&entry), "{linked}");
    }
}

fn its_keys_are_in_the_schema() {
    let (mut schemas, mut compiler) = (Schemas::new(), Compiler::new());
    compiler.add_resource("urn:schema", kvrelay(&["schema"])).unwrap();
    let index = compiler.compile("urn:schema", &mut schemas).unwrap();
    for (connector, extra, valid) in [
        ("Described", json!({"megabytes": 1, "more": {"megabytes": 2}, "load_timeout_s": 5}), true),
        ("Described", json!({"megabytes": 1, "more": {"megabytes": 0}}), false),
        ("Described", json!({"megabytes": 1, "megabites": 1}), false),
        ("Silent", json!({"anything": 1}), true),
        ("Silent", json!({"load_timeout_s": 0}), false),
    ] {
        let config = stack(connector, extra);
        assert_eq!(schemas.validate(&config, index).is_ok(), valid, "{config}");
    }
}

fn it_runs() {
    let scenario = json!({
        "model": {"name": "tiny", "layers": [{"kind": "attention", "kv_heads": 2, "head_dim": 8}]},
        "decode": {
            "prefix_caching": false,
            "kv_transfer_config": stack("Described", json!({"megabytes": 1})),
        },
        "workload": {"requests": [{"prompt_tokens": 600, "text": 1, "count": 2}]},
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, scenario.to_string()).unwrap();
    let report = kvrelay(&["run", file.path().to_str().unwrap(), "--json"]);
    assert_eq!(report["engines"]["decode"]["by_connector"], json!({"Described": 512}));
}
