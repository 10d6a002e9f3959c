//! Replicas that are killed, frozen or restarted when half of a read has landed.
//!
//! Each run has prompts of 100 tokens, one at a time, so that every count is exact.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::harness::{Folder, assert_figures, example, number, run, with};
use crate::scenarios::kv_bytes;

const LOADED_BYTES: u64 = 99 * 2 * kv_bytes(4, 16);
/// A healthy step of a handoff takes milliseconds. This leaves it room on a busy machine.
const WAIT_SECONDS: u64 = 5;

/// A connector, the transports that UCX may use under it, and whether UCX emulates reads over TCP.
type Path = (&'static str, &'static str, bool);

/// Over shared memory a NIXL read needs nothing of the prefiller's process, and over TCP it does.
const PATHS: &[Path] = &[
    ("TcpConnector", "all", false),
    #[cfg(feature = "nixl")]
    ("NixlConnector", "all", false),
    #[cfg(feature = "nixl")]
    ("NixlConnector", "tcp", false),
    #[cfg(feature = "nixl")]
    ("NixlConnector", "tcp", true),
];

/// The runs go in parallel, since they mostly wait.
fn on_every_path(test: impl Fn(Path) + Sync) {
    std::thread::scope(|scope| {
        for path in PATHS {
            let thread = std::thread::Builder::new().name(format!("{path:?}"));
            thread.spawn_scoped(scope, || test(*path)).unwrap();
        }
    });
}

fn scenario((connector, _, is_emulated): Path, requests: u64, faults: Value) -> Value {
    let workload =
        json!({"requests": [{"prompt_tokens": 100, "count": requests}], "faults": faults});
    let scenario = with(example("window-edges", connector), "/workload", workload);
    let emulation = if is_emulated { json!({"ucx_tcp_emulation": true}) } else { json!({}) };
    with_keys(with_keys(scenario, "decode", emulation), "decode", json!({"lookup_timeout_s": 60}))
}

fn with_keys(mut scenario: Value, side: &str, keys: Value) -> Value {
    for (key, value) in keys.as_object().unwrap() {
        scenario[side]["kv_transfer_config"]["kv_connector_extra_config"][key] = value.clone();
    }
    scenario
}

fn during_read(action: &str, engine: &str, after_requests: u64) -> Value {
    json!({"after_requests": after_requests, "during_read": true, "action": action, "engine": engine})
}

/// The report of a sound run in which one fault struck with a read half done.
#[track_caller]
fn report_of((_, ucx, _): Path, scenario: &Value) -> Value {
    let folder = Folder::new(scenario);
    let outcome = folder.finish(folder.command("run scenario.json --json").env("UCX_TLS", ucx));
    let report = outcome.sound_report();
    let reads = report["faults"].as_array().unwrap().iter().map(|fault| &fault["read"]);
    let [read] = reads.filter(|read| !read.is_null()).collect::<Vec<_>>()[..] else {
        panic!("{report:#}")
    };
    assert!((1..number(read, "/bytes")).contains(&number(read, "/bytes_landed")), "{read}");
    report
}

#[track_caller]
fn assert_costs_one_recompute((connector, ..): Path, report: &Value, requests: u64, expired: u64) {
    let counts = ["/failed_loads", "/remote_prefills_missed", "/leases_expired"];
    assert_eq!(counts.map(|count| number(report, count)), [1, 1, expired], "{report:#}");
    assert_eq!(report["requests"], json!({"completed": requests, "aborted": 0, "failed": 0}));
    let handoffs = requests - 1;
    assert_figures(report, &[(connector, handoffs * 99)], handoffs + 100, handoffs * LOADED_BYTES);
}

#[test]
fn a_killed_prefiller_costs_one_recompute_and_the_other_serves_on() {
    on_every_path(|path| {
        let scenario = scenario(path, 6, json!([during_read("kill", "prefill", 1)]));
        let report = report_of(path, &with(scenario, "/prefill/replicas", json!(2)));
        assert_costs_one_recompute(path, &report, 6, 0);
        // The second request went to the other replica, and sprang no trap.
        assert_eq!(number(&report, "/faults/0/decode/external_kv_transfer"), 2 * 99);
    });
}

#[test]
fn a_prefiller_restarted_on_its_old_port_costs_one_recompute_and_serves_again() {
    on_every_path(|path| {
        let report =
            report_of(path, &scenario(path, 5, json!([during_read("restart", "prefill", 2)])));
        assert_costs_one_recompute(path, &report, 5, 0);
        assert_eq!(number(&report, "/faults/0/decode/external_kv_transfer"), 2 * 99);
    });
}

#[test]
fn a_prefiller_frozen_past_its_lease_costs_one_recompute_and_serves_again() {
    on_every_path(|path| {
        let freeze = with(during_read("freeze", "prefill", 2), "/seconds", json!(2 * WAIT_SECONDS));
        let scenario = scenario(path, 5, json!([freeze]));
        let scenario = with_keys(scenario, "prefill", json!({"kv_lease_duration": WAIT_SECONDS}));
        let scenario = with_keys(scenario, "decode", json!({"load_timeout_s": WAIT_SECONDS}));
        let report = report_of(path, &scenario);
        assert_costs_one_recompute(path, &report, 5, 1);
        assert_eq!(number(&report, "/faults/0/decode/external_kv_transfer"), 2 * 99);
    });
}

/// The read is inside the transport when the prefiller dies, and NIXL cannot cancel it.
#[test]
fn a_read_that_hangs_on_a_frozen_prefiller_lets_go_when_that_is_killed() {
    on_every_path(|path| {
        let freeze = with(during_read("freeze", "prefill", 0), "/seconds", json!(3600));
        let kill = json!({"after_requests": 1, "action": "kill", "engine": "prefill"});
        // At a concurrency of 1 the run would wait for the thaw.
        let scenario =
            with(scenario(path, 1, json!([freeze, kill])), "/workload/concurrency", json!(2));
        let scenario = with_keys(scenario, "decode", json!({"load_timeout_s": WAIT_SECONDS}));
        let report = report_of(path, &scenario);
        assert_eq!(number(&report, "/failed_loads"), 1);
        assert_figures(&report, &[], 100, 0);
    });
}

#[test]
fn a_killed_decoder_s_claim_lapses_and_frees_the_prefiller_s_blocks() {
    const LONGEST_LEASE: u64 = 600;
    on_every_path(|path @ (connector, ..)| {
        // A restarted decoder knows no peer, so it reads only once its claim stands.
        let restart = json!({"after_requests": 0, "action": "restart", "engine": "decode"});
        let scenario = scenario(path, 3, json!([restart, during_read("kill", "decode", 0)]));
        let lease =
            json!({"kv_lease_duration": WAIT_SECONDS, "kv_lease_max_duration": LONGEST_LEASE});
        let scenario = with(with_keys(scenario, "prefill", lease), "/decode/replicas", json!(2));
        let report = report_of(path, &scenario);

        // The other decoder took the request over under the same lease, and released its own claim.
        assert_figures(&report, &[(connector, 3 * 99)], 3, 3 * LOADED_BYTES);
        // So the dead decoder's claim kept the lease, and only until that claim expired.
        let counts = ["/counters/leases_granted", "/leases_expired", "/failed_loads"];
        assert_eq!(counts.map(|count| number(&report, count)), [3, 1, 0], "{report:#}");
        // The rest of the run takes well under a second, and this leaves it room on a busy machine.
        assert!(report["seconds"].as_f64().unwrap() < 6.0 * WAIT_SECONDS as f64, "{report:#}");
    });
}

#[test]
fn a_fault_that_no_read_comes_for_is_reported() {
    let scenario = scenario(PATHS[0], 2, json!([during_read("kill", "prefill", 0)]));
    let report =
        run(&with(scenario, "/workload/requests/0/route", json!("decode"))).flawless_report();
    assert_eq!(report["faults"], json!([]));
    let warning = report["warnings"][0].as_str().unwrap();
    assert!(warning.starts_with("prefill replica 0: no read came for its fault"), "{warning}");
}
