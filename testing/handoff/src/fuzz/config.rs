//! Reads the input as a `kv_transfer_config`, starts an engine with it, and serves requests.

use std::sync::Arc;
use std::time::Duration;

use kvrelay::Stack;
use kvrelay_core::config::Json;
use kvrelay_core::registry::{FromConfig, Registration, Registry, Role};
use kvrelay_core::{ErrorKind, Result, TransferParams};
use kvrelay_handoff::unstable::isolated_tcp_connector;
use kvrelay_handoff::{HandoffConfig, HandoffConnector};
use kvrelay_offload::OffloadingConnector;
use serde_json::json;

use super::assert_no_panic;
use crate::engine::prompt;
use crate::lab::{Lab, MemoryNetwork, SMALL};
use crate::wire::TCP_CONNECTOR;

/// Longer than any time that a config can give.
const EIGHT_DAYS: Duration = Duration::from_secs(8 * 24 * 3600);

/// A `TcpConnector` that no input can make open a socket or read a file.
struct IsolatedTcp;

impl FromConfig<HandoffConnector> for IsolatedTcp {
    type Config = HandoffConfig;

    fn from_config(config: HandoffConfig, role: Role) -> Result<HandoffConnector> {
        isolated_tcp_connector(config, role, Arc::new(MemoryNetwork::default()))
    }
}

/// Each connector with every key that it has, alone and nested.
pub fn seeds() -> Vec<Vec<u8>> {
    let connector = |name, extra| json!({"kv_connector": name, "kv_connector_extra_config": extra});
    let offload = connector(
        "OffloadingConnector",
        json!({"cpu_bytes_to_use": 1e5, "block_size": 16, "eviction_policy": "lru", "name": "cpu"}),
    );
    let times = connector(
        TCP_CONNECTOR,
        json!({"kv_lease_duration": 1.5, "kv_lease_max_duration": 9, "peer_timeout_s": 2, "engine_ttl": 60}),
    );
    let addresses = connector(
        TCP_CONNECTOR,
        json!({
            "bind_host": "0.0.0.0", "advertised_host": "node.example", "port": 5600,
            "first_rank_port": 5700, "data_parallel_index": 1, "peers": ["[::1]:5601", "localhost:9"],
            "shared_secret_file": "the-old-shared-secret\nthe-new-shared-secret",
        }),
    );
    let inner = connector("MultiConnector", json!({"connectors": [times, offload]}));
    let outer = json!({
        "kv_connector": "MultiConnector", "kv_role": "kv_both", "engine_id": "one", "name": "all",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "lookup_timeout_s": 1, "load_timeout_s": 5, "save_hold_fraction": 0.5,
            "quarantine_fraction": 0.25,
            "connectors": [inner, {"kv_connector": TCP_CONNECTOR, "kv_role": "kv_producer"}],
        },
    });
    let consumer = json!({"kv_connector": TCP_CONNECTOR, "kv_role": "kv_consumer", "name": null});
    [offload, times, addresses, inner, outer, consumer].map(|seed| seed.to_string().into()).into()
}

/// Either the input is refused with a config error, or its engine serves a prompt twice with the
/// right bytes and then unpins every block.
pub fn run(input: &[u8]) -> bool {
    let mut registry = Registry::default();
    registry.register(OffloadingConnector::REGISTRATION).unwrap();
    registry.register(Registration::building::<IsolatedTcp, _>(TCP_CONNECTOR)).unwrap();
    let start = || {
        let json = Json::parse(&String::from_utf8_lossy(input))?;
        Lab::default().start(SMALL, Stack::from_config(&json, &registry, &SMALL.describe().0)?)
    };
    let mut engine = match start() {
        Ok(engine) => engine,
        Err(error) => {
            assert!(
                matches!(error.kind(), ErrorKind::Config | ErrorKind::Incompatible),
                "{error:?}"
            );
            return false;
        }
    };
    let prefilled = engine.admit(prompt(1), &TransferParams::for_prefill());
    assert_eq!(engine.load(&prefilled), Ok(0));
    let params = engine.complete(prefilled, 0).unwrap_or_default();
    engine.decode(prompt(1), &params);
    engine.clock.advance(EIGHT_DAYS);
    engine.until_unpinned();
    assert_no_panic(&engine);
    true
}
