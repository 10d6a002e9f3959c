//! Every built-in connector, and stacks of them, under the same kit as a stranger's.

use kvrelay::registry::Registry;
use kvrelay_handoff as _;
#[cfg(feature = "nixl")]
use kvrelay_nixl as _;
use kvrelay_offload as _;
use kvrelay_testing::{Kit, conformance};
use serde_json::{Value, json};

fn kit(config: Value) -> Kit {
    Kit::config(&config.to_string(), Registry::linked().unwrap()).unwrap()
}

fn connector(name: &str, extra: Value) -> Value {
    json!({"kv_connector": name, "kv_connector_extra_config": extra})
}

fn offloading(chunk: u32) -> Value {
    connector("OffloadingConnector", json!({"cpu_bytes_to_use": 20e6, "block_size": chunk}))
}

fn multi<const N: usize>(children: [Value; N]) -> Value {
    connector("MultiConnector", json!({"connectors": children.to_vec()}))
}

/// Each run of the kit has a model of its own, so all may share one folder.
const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/conformance-store");

fn directory() -> Value {
    connector("StoreConnector", json!({"url": FOLDER}))
}

conformance!(directory_store: Kit::store(|| kvrelay_store::open(FOLDER)).quick());
conformance!(offload: kit(offloading(256)));
conformance!(tcp: kit(connector("TcpConnector", json!({}))));
conformance!(offload_store_and_tcp: kit(multi([offloading(48), directory(), connector("TcpConnector", json!({}))])).quick());
#[cfg(feature = "nixl")]
conformance!(nixl_and_offload: kit(multi([connector("NixlConnector", json!({})), offloading(256)])).quick());
