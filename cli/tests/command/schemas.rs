//! The schemas, the parser and the manual say the same.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use boon::{Compiler, Schemas};
use kvrelay::{CacheIdentity, CacheSpec, Dtype, Group, Retention, Stack};
use kvrelay_cli as _;
use kvrelay_testing::Scenario;
use pretty_assertions::assert_eq;
use serde_json::{Map, Value, json};

use crate::harness::{Folder, example, with};

const EXTRA: &str = "kv_connector_extra_config";
const CONFIGURATION: &str = include_str!("../../../docs/configuration.md");
const STORE: &str = include_str!("../../../docs/store.md");
const CHECKER: &str = include_str!("../../../docs/checking-an-engine.md");

fn schema(of: &str) -> Value {
    Folder::new("").kvrelay(&format!("schema {of}")).json()
}

fn validator(schema: &Value) -> impl Fn(&Value) -> Result<(), String> + use<> {
    let (mut schemas, mut compiler) = (Schemas::new(), Compiler::new());
    compiler.add_resource("urn:schema", schema.clone()).unwrap();
    let index = compiler.compile("urn:schema", &mut schemas).unwrap();
    move |value| schemas.validate(value, index).map_err(|error| format!("{error:#}"))
}

fn parse(config: &Value) -> Result<(), String> {
    let groups = [Group::new(Retention::Full, 16, 64)];
    let cache = CacheSpec::new(CacheIdentity::new("any", Dtype::Bf16), groups).unwrap();
    Stack::from_json(&config.to_string(), &cache).map(drop).map_err(|error| error.to_string())
}

fn keys(schema: &Value) -> &Map<String, Value> {
    schema["properties"].as_object().unwrap()
}

fn connectors(schema: &Value) -> Vec<&str> {
    let names = &schema["$defs"]["stack.outermost"]["properties"]["kv_connector"]["enum"];
    names.as_array().unwrap().iter().map(|name| name.as_str().unwrap()).collect()
}

/// The smallest config that names `connector`.
fn least(connector: &str) -> Value {
    let extra = match connector {
        "MultiConnector" => json!({"connectors": [{"kv_connector": "TcpConnector"}]}),
        "OffloadingConnector" => json!({"cpu_bytes_to_use": 1e6}),
        "StoreConnector" => json!({"url": "kv-store"}),
        _ => json!({}),
    };
    json!({"kv_connector": connector, EXTRA: extra})
}

/// The keys that the parser lists when it meets an unknown one in the object at `pointer`.
fn accepted(config: Value, pointer: &str) -> BTreeSet<String> {
    let error = parse(&with(config, &format!("{pointer}/unheard_of"), json!(1))).unwrap_err();
    let (_, valid) = error.split_once("(valid: ").unwrap_or_else(|| panic!("{error}"));
    valid.trim_end_matches(')').split(", ").map(str::to_owned).collect()
}

#[test]
fn a_schema_has_exactly_the_keys_that_the_parser_accepts() {
    let schema = schema("config");
    let of = |definition: &str| keys(&schema["$defs"][definition]).keys().cloned();
    assert_eq!(accepted(least("TcpConnector"), ""), of("stack.outermost").collect());
    for connector in connectors(&schema) {
        let expected = of(connector).chain(of("stack.drivers")).chain(["name".to_owned()]);
        assert_eq!(accepted(least(connector), &format!("/{EXTRA}")), expected.collect());
    }
}

#[test]
fn the_schema_and_the_parser_agree_at_each_limit_and_on_each_default() {
    let schema = schema("config");
    let validate = validator(&schema);
    for connector in connectors(&schema) {
        let definitions = [connector, "stack.drivers"].map(|name| &schema["$defs"][name]);
        for (key, rules) in definitions.into_iter().flat_map(keys) {
            let around = |limit: &str, step: f64| match rules[limit].as_f64() {
                Some(limit) => vec![json!(limit), json!(limit * (1.0 + step) + step * 2.0)],
                None => Vec::new(),
            };
            let limits = [("minimum", -0.5), ("exclusiveMinimum", -0.5), ("maximum", 0.5)];
            let values = limits.into_iter().flat_map(|(limit, step)| around(limit, step));
            for value in values.chain([json!(true)]).chain(rules.get("default").cloned()) {
                let config = with(least(connector), &format!("/{EXTRA}/{key}"), value);
                let parsed = parse(&config);
                // The schema has no rules between keys.
                if !parsed.as_ref().is_err_and(|error| error.contains("below kv_lease_duration")) {
                    assert_eq!(validate(&config).is_ok(), parsed.is_ok(), "{config}: {parsed:?}");
                }
            }
        }
    }
}

#[test]
fn the_schema_and_the_parser_agree_on_what_may_stand_where() {
    let schema = schema("config");
    let validate = validator(&schema);
    for connector in connectors(&schema) {
        let edits = [
            ("/name".to_owned(), json!("first")),
            ("/engine_id".to_owned(), json!("one")),
            ("/kv_role".to_owned(), json!("kv_consumer")),
            ("/kv_role".to_owned(), json!("consumer")),
            ("/kv_port".to_owned(), json!(1)),
            ("/kv_connector".to_owned(), json!("Unheard")),
            (format!("/{EXTRA}"), json!({})),
            (format!("/{EXTRA}/name"), json!("first")),
            (format!("/{EXTRA}/load_timeout_s"), json!(5)),
            (format!("/{EXTRA}/unheard_of"), json!(5)),
        ];
        let edited = edits.map(|(pointer, value)| with(least(connector), &pointer, value));
        for config in edited.into_iter().chain([json!({"kv_connector": connector})]) {
            let children = format!("/{EXTRA}/connectors");
            let nested = with(least("MultiConnector"), &children, json!([config]));
            for config in [config, nested] {
                let (validated, parsed) = (validate(&config), parse(&config));
                assert_eq!(validated.is_ok(), parsed.is_ok(), "{config}: {validated:?} {parsed:?}");
            }
        }
    }
}

#[test]
fn the_examples_fit_the_scenario_schema_and_a_typo_does_not() {
    let validate = validator(&schema("scenario"));
    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/scenarios").read_dir();
    for file in files.unwrap().map(|file| file.unwrap().path()) {
        let scenario = example(file.file_stem().unwrap().to_str().unwrap(), "TcpConnector");
        assert_eq!(validate(&scenario), Ok(()), "{file:?}");
    }
    for object in [
        "",
        "/model",
        "/model/layers/0",
        "/prefill",
        "/decode",
        "/workload",
        "/workload/requests/0",
        "/workload/faults/0",
    ] {
        let typo = with(example("churn", "TcpConnector"), &format!("{object}/typo"), json!(1));
        assert!(validate(&typo).is_err(), "{object}");
        assert!(Scenario::from_json(&typo.to_string()).is_err(), "{object}");
    }
    let stack = "/prefill/kv_transfer_config/kv_connector";
    assert!(validate(&with(example("churn", "TcpConnector"), stack, json!("Tcp"))).is_err());
}

/// What the manual says about a key that is left out.
#[derive(Debug, PartialEq)]
enum Absent {
    Refused,
    Is(Value),
    /// No default, or one that depends on where the key stands.
    Varies,
}

fn in_schema(schema: &Value) -> BTreeMap<String, Absent> {
    let required = schema["required"].as_array().cloned().unwrap_or_default();
    let absent = |key: &str, rules: &Value| match rules.get("default") {
        Some(default) => Absent::Is(default.clone()),
        None if required.contains(&key.into()) => Absent::Refused,
        None => Absent::Varies,
    };
    keys(schema).iter().map(|(key, rules)| (key.clone(), absent(key, rules))).collect()
}

/// The first table of keys after `heading`.
fn in_manual(page: &str, heading: &str) -> BTreeMap<String, Absent> {
    let (_, section) = page.split_once(heading).unwrap_or_else(|| panic!("no {heading}"));
    let table = section.lines().skip_while(|line| !line.starts_with("| Key | Default |")).skip(2);
    let row = |line: &str| {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        (cells[1].trim_matches('`').to_owned(), read_default(cells[2]))
    };
    table.take_while(|line| line.starts_with('|')).map(row).collect()
}

fn read_default(cell: &str) -> Absent {
    let code = cell.strip_prefix('`').and_then(|rest| rest.strip_suffix('`'));
    let mebibytes = cell.strip_suffix(" MiB").and_then(|count| count.parse::<u64>().ok());
    match (code.filter(|code| !code.contains('`')), mebibytes) {
        _ if cell == "required" => Absent::Refused,
        (Some(code), _) => Absent::Is(code.parse().unwrap_or_else(|_| code.into())),
        (_, Some(count)) => Absent::Is((count << 20).into()),
        _ => cell.replace(',', "").parse().map_or(Absent::Varies, Absent::Is),
    }
}

#[test]
fn the_manual_has_every_key_and_default_and_no_other() {
    let schema = schema("config");
    let table = |heading| in_manual(CONFIGURATION, heading);
    let handoff = || table("## TcpConnector and NixlConnector");
    for definition in connectors(&schema).into_iter().chain(["stack.outermost", "stack.drivers"]) {
        let documented = match definition {
            "stack.outermost" => table("## Every connector"),
            "stack.drivers" => table("## The drivers"),
            "MultiConnector" => table("## MultiConnector"),
            "OffloadingConnector" => table("## OffloadingConnector"),
            "TcpConnector" => handoff(),
            "NixlConnector" => {
                handoff().into_iter().chain(table("`NixlConnector` also has")).collect()
            }
            "StoreConnector" => in_manual(STORE, "## Keys"),
            "CheckingConnector" => in_manual(CHECKER, "A config names it"),
            other => panic!("no page has the keys of {other}"),
        };
        assert_eq!(documented, in_schema(&schema["$defs"][definition]), "{definition}");
    }
}
