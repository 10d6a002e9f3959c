//! A NIXL that cannot be used stops the run with advice, where its bindings or UCX would abort.
//! One that has only TCP to a prefiller leaves the bytes to kvrelay's own TCP path.

use std::process::Command;

use pretty_assertions::assert_eq;
use serde_json::json;

use crate::harness::{Folder, example, run, with};

const EXTRA: &str = "/decode/kv_transfer_config/kv_connector_extra_config";

#[test]
fn a_library_that_is_missing_or_is_not_nixl_gets_install_advice() {
    let folder = Folder::new(example("window-edges", "NixlConnector")).with_file("text.so", "text");
    for (library, cause) in [
        ("./absent.so", "absent.so"),
        ("./text.so", "text.so"),
        (".", "./libnixl_capi.so"),
        ("libm.so.6", "undefined symbol: nixl_capi_"),
    ] {
        folder
            .finish(folder.command("run scenario.json --json").env("KVRELAY_NIXL_LIBRARY", library))
            .assert_refused(&["cannot load NIXL", cause, "pip install", "scripts/setup"]);
    }
}

#[test]
fn too_few_file_descriptors_are_refused_with_advice() {
    let folder = Folder::new(example("window-edges", "NixlConnector"));
    for limit in 20..=26 {
        let mut command = Command::new("sh");
        let script = format!(r#"ulimit -n {limit} && exec "$0" run scenario.json --json"#);
        command.args(["-c", &script, env!("CARGO_BIN_EXE_kvrelay")]);
        let outcome = folder.finish(folder.prepare(&mut command));
        outcome.assert_refused(&["free file descriptors", "raise `ulimit -n`"]);
    }
}

#[test]
fn reads_that_ucx_would_emulate_over_tcp_take_our_own_path_and_the_log_and_the_health_say_so() {
    for (transports, extra, reason) in [
        ("all", json!({}), None),
        ("tcp", json!({"ucx_tcp_emulation": true}), None),
        ("tcp", json!({}), Some("UCX_TLS leaves UCX only TCP")),
        // A backend for files carries no read from a peer.
        ("tcp", json!({"backends": ["UCX", "POSIX"]}), Some("UCX_TLS leaves UCX only TCP")),
        // An agent that has RDMA keeps emulation on too.
        (
            "^cma",
            json!({"ucx_backend_params": {"engine_config": "PROTO_EMULATION_ENABLE=y"}}),
            Some("UCX may emulate on this decoder"),
        ),
        // Without TCP, UCX emulates over shared memory, which is safe.
        ("posix,self", json!({"ucx_backend_params": {"ucx_error_handling_mode": "none"}}), None),
        // Only a trial read shows that UCX's other shared-memory transports are of no use.
        ("^cma", json!({}), Some("UCX has neither RDMA nor shared memory")),
    ] {
        let scenario = with(example("window-edges", "NixlConnector"), EXTRA, extra.clone());
        let folder = Folder::new(with(scenario, &EXTRA.replace("decode", "prefill"), extra));
        let mut command = folder.command("run scenario.json --json");
        let outcome = folder.finish(command.env("UCX_TLS", transports));
        let report = outcome.flawless_report();
        assert_eq!(report["engines"]["decode"]["by_connector"], json!({"NixlConnector": 1192}));
        let (counters, warnings) = (&report["counters"], &report["warnings"]);
        let over_tcp = reason.map(|_| &counters["bytes_pulled"]);
        assert_eq!(counters.get("bytes_pulled_over_tcp"), over_tcp, "{transports}");
        assert_eq!(warnings.to_string().contains("own TCP path"), reason.is_some(), "{warnings}");
        assert!(reason.is_none_or(|reason| outcome.mentions(reason)), "{outcome:?}");
    }
}

#[test]
fn its_own_keys_are_checked() {
    for (extra, cause) in [
        (json!({"library_path": "./absent.so"}), "absent.so"),
        (json!({"backend": ["UCX"]}), "the nearest is `backends`"),
        (json!({"backends": []}), "backends is empty"),
        (json!({"backends": ["UXC"]}), "could not start `UXC`"),
    ] {
        run(&with(example("window-edges", "NixlConnector"), EXTRA, extra)).assert_refused(&[cause]);
    }
}

#[test]
fn it_does_not_pair_with_tcp() {
    let decoder = "/decode/kv_transfer_config/kv_connector";
    run(&with(example("window-edges", "NixlConnector"), decoder, json!("TcpConnector")))
        .assert_refused(&["NixlConnector (kv_both) on the prefiller and TcpConnector"]);
}
