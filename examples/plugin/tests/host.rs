//! The host finds the backend by its scheme, and fails on a scheme that nothing has.

use std::process::Command;

const HOST: &str = env!("CARGO_BIN_EXE_kvrelay-example-plugin");

#[test]
fn the_scheme_is_found_by_name() {
    assert!(Command::new(HOST).output().unwrap().status.success());

    let typo =
        r#"{"kv_connector": "StoreConnector", "kv_connector_extra_config": {"url": "memry://kv"}}"#;
    let output = Command::new(HOST).arg(typo).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("the nearest is `memory`"));
}
