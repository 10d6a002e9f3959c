//! A NIXL that cannot be used stops the run with advice, where its bindings would abort.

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
