//! `kvrelay conform`, as an operator runs it.

use std::process::{Command, Output};

use kvrelay_testing::Kit;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

fn conform(config: impl ToString, arguments: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvrelay"));
    command
        .current_dir(&folder)
        .args(["conform", "config.json"])
        .args(arguments.split_whitespace());
    command.env_remove("KVRELAY_SEED").output().unwrap()
}

#[track_caller]
fn report(output: &Output, status: i32) -> Value {
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn offload(bytes: f64) -> Value {
    json!({"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": bytes, "block_size": 64}})
}

#[test]
fn the_report_has_the_counts_and_every_case() {
    let report = report(&conform(offload(1e9), "--json --quick"), 0);
    let cases = report["cases"].as_array().unwrap();
    let count = |outcome: &str| cases.iter().filter(|case| case["outcome"] == outcome).count();
    assert_eq!(
        [&report["passed"], &report["failed"], &report["skipped"]],
        [count("passed"), 0, count("skipped")]
    );
    assert_eq!(
        cases.iter().map(|case| &case["name"]).collect::<Vec<_>>(),
        Kit::cases().collect::<Vec<_>>()
    );

    let case = |name: &str| cases.iter().find(|case| case["name"] == name).unwrap();
    assert_eq!(case("k07_a_prompt_hits_again")["setups"], 4);
    assert_eq!(case("k02_vllm_41269")["reason"], "the connector's capabilities lack hands_off");
}

#[test]
fn a_failed_case_makes_the_exit_status_1() {
    let report = report(&conform(offload(1e5), "--json --only hits_again --seed 5"), 1);
    assert_eq!(report["failed"], 1);
    let case = &report["cases"][0];
    assert_eq!((&case["rule"], &case["seed"]), (&json!("K7 Faithful saves"), &json!(5)));

    let text = String::from_utf8(conform(offload(1e5), "--only hits_again").stdout).unwrap();
    assert!(
        text.contains("docs/contract.md#k7-faithful-saves")
            && text.ends_with("0 passed, 1 failed, 0 skipped\n"),
        "{text}"
    );
}

#[test]
fn a_deployment_s_role_port_and_peers_are_set_aside() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    taken.set_nonblocking(true).unwrap();
    let address = taken.local_addr().unwrap();
    let extra = json!({"port": address.port(), "peers": [address.to_string()]});
    let config = json!({"kv_connector": "TcpConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": extra});
    assert_eq!(report(&conform(config, "--json --quick --only 36547"), 0)["passed"], 1);
    assert!(taken.accept().is_err(), "the deployment's peer was dialled");
}

#[test]
fn a_soak_serves_the_requests_that_it_is_asked_for() {
    let children = json!({"connectors": [offload(1e7), {"kv_connector": "TcpConnector"}]});
    let config = json!({"kv_connector": "MultiConnector", "kv_connector_extra_config": children});
    let report = report(&conform(config, "--json --soak 4000"), 0);
    let number = |key: &str| report[key].as_u64().unwrap();
    assert!(
        number("requests") >= 4000 && number("faults") > 1000 && number("hits_checked") > 400,
        "{report}"
    );
    assert!(number("short_loads") > 0, "{report}");
    assert_eq!(report["resident_bytes"].as_array().unwrap().len(), 15);
}

#[test]
fn a_soak_has_handoffs_in_push_mode_if_the_config_has() {
    let config = include_str!("../../examples/configs/conversations-and-push.json");
    let report = report(&conform(config, "--json --soak 2000"), 0);
    assert!(report["push_hits_checked"].as_u64().unwrap() > 20, "{report}");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let refused = [
        (json!("{"), "", "config.json: "),
        (json!({"kv_connector": "TcpConector"}), "", "the nearest is `TcpConnector`"),
        (json!({"kv_connector": "TcpConnector", "kv_role": "both"}), "", "kv_role"),
        (offload(100.0), "", "one chunk of 64 tokens takes"),
        (offload(1e9), "--only k19", "no case has `k19` in its name"),
    ];
    for (config, arguments, cause) in refused {
        let output = conform(config, arguments);
        let named = String::from_utf8_lossy(&output.stderr).contains(cause);
        assert!(
            output.status.code() == Some(2) && output.stdout.is_empty() && named,
            "{cause}: {output:?}"
        );
    }
}
