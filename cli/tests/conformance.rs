//! Every built-in connector, and stacks of them, under the same kit as a stranger's.

use kvrelay::registry::Registry;
use kvrelay_handoff::TcpConnector;

use kvrelay_offload as _;
use kvrelay_testing::kit::CaseOutcome;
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

/// The same connector as for chat: a tier keeps replies, and a handoff runs both ways.
fn for_chat(mut connector: Value) -> Value {
    let is_handoff =
        ["TcpConnector", "NixlConnector"].map(Value::from).contains(&connector["kv_connector"]);
    let key = if is_handoff { "bidirectional_kv_xfer" } else { "offload_prompt_only" };
    connector["kv_connector_extra_config"][key] = is_handoff.into();
    connector
}

conformance!(directory_store: Kit::store(|| kvrelay_store::open(FOLDER)).quick());
conformance!(offload: kit(offloading(256)));
conformance!(tcp: kit(connector("TcpConnector", json!({}))));
conformance!(tcp_push: kit(connector("TcpConnector", json!({"transfer_mode": "push"}))).quick());
conformance!(offload_store_and_tcp: kit(multi([offloading(48), directory(), connector("TcpConnector", json!({}))])).quick());
conformance!(offload_with_replies: kit(for_chat(offloading(64))).quick());
conformance!(store_with_replies: kit(for_chat(directory())).quick());
conformance!(bidirectional_tcp: kit(for_chat(connector("TcpConnector", json!({})))).quick());
conformance!(offload_on_a_simulated_device: kit(offloading(256)).quick().on_simulated_device());
conformance!(tcp_on_a_simulated_device: Kit::transport(TcpConnector::transport).quick().on_simulated_device());
conformance!(store_on_a_simulated_device: Kit::store(|| kvrelay_store::open(FOLDER)).quick().on_simulated_device());
#[cfg(feature = "nixl")]
conformance!(nixl_and_offload: kit(multi([connector("NixlConnector", json!({})), offloading(256)].map(for_chat))).quick());

/// The cases that inject faults into the transport itself, which a config cannot give the kit.
fn pass_in_flight(kit: Kit) {
    let cases = [
        "k03_a_read_lands_after_its_abort",
        "k03_a_load_lands_after_its_deadline",
        "k03_sglang_35049",
        "k04_a_read_outlasts_its_lease",
        "k05_the_transport_fails",
        "k13_dynamo_9344",
    ];
    for case in cases {
        let report = kit.run_case(case).unwrap();
        report.assert_not_failed();
        assert!(matches!(report.outcome, CaseOutcome::Passed { .. }), "{report:?}");
    }
}

#[test]
fn the_tcp_transport_survives_faults_in_flight() {
    pass_in_flight(Kit::transport(TcpConnector::transport));
}

#[cfg(feature = "nixl")]
#[test]
fn the_nixl_transport_survives_faults_in_flight() {
    let config = serde_json::from_str("{}").unwrap();
    pass_in_flight(
        Kit::transport(move |context| kvrelay_nixl::NixlConnector::transport(&config, context))
            .quick(),
    );
}

/// These cases use the policy `fail`, and let simulated time leap while the store may be reading.
#[test]
fn a_store_beside_a_bidirectional_handoff_passes_under_the_policy_fail() {
    let config = multi([directory(), connector("TcpConnector", json!({}))].map(for_chat));
    for case in ["k04_a_decoder_s_handle_is_of_no_use", "k04_a_decoder_lease_ends_during_the_read"]
    {
        let report = kit(config.clone()).quick().run_case(case).unwrap();
        assert!(matches!(report.outcome, CaseOutcome::Passed { .. }), "{report:#?}");
    }
}

/// The case's tail ends within a chunk of the first store, and on a whole chunk of the second.
#[test]
fn two_stores_with_unequal_chunks_may_lose_a_replaced_tail() {
    let folder = tempfile::tempdir().unwrap();
    let stores = [64, 32].map(|chunk| {
        let url = folder.path().join(chunk.to_string());
        for_chat(connector("StoreConnector", json!({"url": url, "block_size": chunk})))
    });
    let case = "k07_a_next_turn_overtakes_an_edited_one";
    let report = kit(multi(stores)).quick().run_case(case).unwrap();
    assert!(matches!(report.outcome, CaseOutcome::Passed { .. }), "{report:#?}");
}

#[test]
fn a_directory_with_max_bytes_keeps_its_budget() {
    for case in ["k06_lmcache_4133", "k15_twice_the_budget", "k15_lmcache_4546"] {
        let folder = tempfile::tempdir().unwrap();
        let config = connector("StoreConnector", json!({"url": folder.path(), "max_bytes": 6e6}));
        let report = kit(config).quick().run_case(case).unwrap();
        assert!(matches!(report.outcome, CaseOutcome::Passed { .. }), "{report:#?}");
    }
}

#[test]
fn shared_memory_passes_as_a_store_and_keeps_its_budget() {
    let passed = Kit::cases().filter(|case| {
        let mount = tempfile::tempdir_in("/dev/shm").unwrap();
        let url = format!("shm://kv?mount={}", mount.path().display());
        let max_bytes = if case.starts_with("k15") { 6e6 } else { 40e6 };
        let config =
            for_chat(connector("StoreConnector", json!({"url": url, "max_bytes": max_bytes})));
        let mut report = kit(config).quick().run_case(case).unwrap();
        // The cases that inject a store's faults need the backend itself.
        if case.starts_with("k14") {
            report.assert_not_failed();
            kit(connector("StoreConnector", json!({"url": url, "max_bytes": max_bytes})))
                .quick()
                .run_case("k07_a_prompt_hits_again")
                .unwrap();
            report = Kit::store(move || kvrelay_store::open(&url)).quick().run_case(case).unwrap();
        }
        report.assert_not_failed();
        matches!(report.outcome, CaseOutcome::Passed { .. })
    });
    assert!(passed.count() > Kit::cases().len() / 2);
}
