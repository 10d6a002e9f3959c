//! Bad input exits with 2, says where and why, and leaves standard output empty.

use serde_json::{Value, json};

use crate::harness::{Folder, example, example_text, with};

const CHILDREN: &str = "/decode/kv_transfer_config/kv_connector_extra_config/connectors";

fn stacked() -> Value {
    example("chained-hits", "TcpConnector")
}

#[track_caller]
fn assert_both_commands_refuse(scenario: impl ToString, causes: &[&str]) {
    let folder = Folder::new(scenario);
    for command in ["run scenario.json --json", "check scenario.json --json"] {
        folder.kvrelay(command).assert_refused(&[&["scenario.json"], causes].concat());
    }
}

#[test]
fn a_mistyped_name_gets_its_path_and_the_nearest_valid_one() {
    let (offload, tcp) = (format!("{CHILDREN}/0"), format!("{CHILDREN}/1"));
    let extra = format!("{offload}/kv_connector_extra_config");
    let top = "/prefill/kv_transfer_config";
    for (parent, key, value, path, nearest) in [
        ("", "worklaod", json!({}), "worklaod", "workload"),
        ("/decode", "blok_size", json!(16), "decode", "block_size"),
        ("/decode", "layout", json!("k_transpose"), "decode.layout", "k_transposed"),
        ("/model", "dtype", json!("bf17"), "model.dtype", "bf16"),
        ("/model/layers/0", "kind", json!("atention"), "model.layers[0].kind", "attention"),
        ("/model/layers/0", "windw", json!(8), "model.layers[0]", "window"),
        ("/workload/requests/1", "route", json!("decod"), "requests[1].route", "decode"),
        (top, "kv_connector", json!("TcpConector"), "prefill.kv_transfer_config", "TcpConnector"),
        (top, "kv_role", json!("kv_bot"), "prefill.kv_transfer_config.kv_role", "kv_both"),
        (&offload, "kv_connector", json!("OffloadConnector"), "[0]", "OffloadingConnector"),
        (&extra, "blok_size", json!(1), "connectors[0].kv_connector_extra_config", "block_size"),
        (
            &tcp,
            "kv_connector_extra_config",
            json!({"kv_lease_duraton": 5}),
            "connectors[1].kv_connector_extra_config",
            "kv_lease_duration",
        ),
    ] {
        let scenario = with(stacked(), &format!("{parent}/{key}"), value);
        assert_both_commands_refuse(scenario, &[path, &format!("the nearest is `{nearest}`")]);
    }
}

#[test]
fn a_zero_or_absurd_size_gets_its_path() {
    let budget = format!("{CHILDREN}/0/kv_connector_extra_config/cpu_bytes_to_use");
    for (pointer, path) in [
        ("/model/layers/0/kv_heads", "model.layers[0].kv_heads"),
        ("/model/layers/0/head_dim", "model.layers[0].head_dim"),
        ("/model/layers/0/count", "model.layers[0].count"),
        ("/prefill/tp", "prefill.tp"),
        ("/decode/replicas", "decode.replicas"),
        ("/decode/block_size", "decode.block_size"),
        ("/decode/num_blocks", "decode.num_blocks"),
        ("/workload/concurrency", "workload.concurrency"),
        ("/workload/requests/0/prompt_tokens", "workload.requests[0].prompt_tokens"),
        (&budget, "connectors[0].kv_connector_extra_config.cpu_bytes_to_use"),
    ] {
        for size in [json!(0), json!(-1), json!(1.5), json!(u64::MAX), json!(1e300)] {
            assert_both_commands_refuse(with(stacked(), pointer, size), &[path]);
        }
    }
}

#[test]
fn heads_that_do_not_divide_are_named_with_the_tp() {
    let scenario = with(stacked(), "/prefill/tp", json!(3));
    assert_both_commands_refuse(scenario, &["prefill", "kv_heads is 8 and tp is 3"]);
}

#[test]
fn deep_nesting_is_refused() {
    let nested = |depth| {
        let open = r#"{"kv_connector": "MultiConnector", "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": ["#;
        let leaf = r#"{"kv_connector": "TcpConnector", "kv_role": "kv_both"}"#;
        let stack = [&open.repeat(depth), leaf, &"]}}".repeat(depth)].concat();
        let scenario = with(stacked(), "/decode/kv_transfer_config", json!("STACK"));
        scenario.to_string().replace(r#""STACK""#, &stack)
    };
    assert_both_commands_refuse(nested(30), &["connectors[0]", "deep"]);
    assert_both_commands_refuse(nested(10_000), &["line"]);
    assert_both_commands_refuse("[".repeat(100_000), &["line 1"]);
}

#[test]
fn broken_json_gets_its_line() {
    assert_both_commands_refuse("{\n\"model\": {},\n\"decode\" {}}", &["line 3"]);
    assert_both_commands_refuse("", &["line 1"]);
}

#[test]
fn a_missing_file_or_a_bad_argument_is_named() {
    let folder = Folder::new(example_text("trace-offload"))
        .with_file("no-model.json", with(stacked(), "/model", json!("absent.json")).to_string())
        .with_file("blank.jsonl", "\n\n");
    for (arguments, cause) in [
        ("run absent.json", "cannot read absent.json"),
        ("check absent.json", "cannot read absent.json"),
        ("check --model absent.json", "cannot read absent.json"),
        ("run no-model.json", "cannot read absent.json"),
        ("run scenario.json --trace absent.jsonl", "cannot read absent.jsonl"),
        ("run scenario.json --trace blank.jsonl", "blank.jsonl has no requests"),
        ("run scenario.json", "give a trace"),
        ("run scenario.json --limit 0", "--limit"),
        ("run scenario.json --trase a", "--trace"),
    ] {
        folder.kvrelay(&format!("{arguments} --json")).assert_refused(&[cause]);
    }
}

#[cfg(not(feature = "nixl"))]
#[test]
fn a_build_without_nixl_says_how_to_get_it() {
    assert_both_commands_refuse(example_text("multi-offload-nixl"), &["--features nixl"]);
}

#[cfg(not(any(feature = "s3", feature = "valkey")))]
#[test]
fn a_build_without_a_store_backend_names_its_feature() {
    for (url, feature) in [("s3://bucket", "`s3`"), ("rediss://localhost", "`valkey`")] {
        let scenario = example_text("store-write").replace("kv-store", url);
        assert_both_commands_refuse(scenario, &["turn on the feature", feature]);
    }
}
