//! No engine's death, freeze or restart ends or stalls another.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::harness::{Folder, count_from, number};

/// A longer mix is cut into runs of this many faults, since only a run's end can show a leak.
const FAULTS_PER_RUN: u64 = 100;
const PROMPT_TOKENS: u64 = 200;
/// Requests that are sure to be left after the last fault.
const LAST_REQUESTS: u64 = 40;
const SIDES: [&str; 2] = ["prefill", "decode"];

fn scenario(engine: Value, workload: Value) -> Value {
    let model =
        json!({"name": "m", "layers": [{"kind": "attention", "kv_heads": 4, "head_dim": 16}]});
    json!({"model": model, "prefill": engine, "decode": engine, "workload": workload})
}

/// The report of a run in which no replica died unasked, no request stalled, no byte was wrong and
/// no block stayed pinned.
#[track_caller]
fn sound_report(scenario: &Value, ucx_transports: &str) -> Value {
    let folder = Folder::new(scenario);
    let mut command = folder.command("run scenario.json --json");
    let outcome = folder.finish(command.env("UCX_TLS", ucx_transports));
    let report = outcome.sound_report();
    // The report misses a replica that aborts just before it is killed.
    let signs = ["Fatal:", "Assertion", "==== backtrace"];
    assert!(!signs.into_iter().any(|sign| outcome.mentions(sign)), "{outcome:?}");
    report
}

/// UCX's emulation of reads over TCP aborts the prefiller in most of these runs.
#[cfg(feature = "nixl")]
#[test]
fn a_decoder_that_restarts_while_its_prefiller_is_frozen_in_a_read_does_not_abort_it() {
    let engine = json!({"kv_transfer_config": {
        "kv_connector": "NixlConnector",
        "kv_connector_extra_config": {"kv_lease_duration": 2},
    }});
    let workload = json!({
        "concurrency": 8,
        "stall_seconds": 20,
        "requests": [{"prompt_tokens": 500, "count": 29}],
        "faults": [
            {"after_requests": 5, "action": "freeze", "seconds": 1, "engine": "prefill", "during_read": true},
            {"after_requests": 5, "action": "restart", "engine": "decode"},
        ],
    });
    let scenario = scenario(engine, workload);
    for run in 0..count_from("KVRELAY_RESTART_RUNS", 3) {
        let report = sound_report(&scenario, "tcp");
        assert_eq!(number(&report, "/requests/completed"), 29, "run {run}");
        assert!(loaded_after_fault(&report, 1) >= 499, "run {run}: {report:#}");
        let counter = |name| number(&report, &format!("/counters/{name}"));
        assert!(counter("bytes_pulled_over_tcp") >= counter("bytes_loaded"), "{report:#}");
    }
}

#[test]
fn a_mix_of_faults_over_tcp() {
    run_mix("TcpConnector", "all");
}

#[cfg(feature = "nixl")]
#[test]
fn a_mix_of_faults_over_nixl_with_shared_memory() {
    run_mix("NixlConnector", "all");
}

#[cfg(feature = "nixl")]
#[test]
fn a_mix_of_faults_over_nixl_with_only_tcp() {
    run_mix("NixlConnector", "tcp");
}

fn run_mix(connector: &str, ucx_transports: &str) {
    let engine = json!({"replicas": 2, "audit": true, "kv_transfer_config": {
        "kv_connector": connector,
        "kv_connector_extra_config": {"kv_lease_duration": 1, "peer_timeout_s": 1, "load_timeout_s": 1},
    }});
    let total = count_from("KVRELAY_FAULTS", 20);
    for seed in 0..total.div_ceil(FAULTS_PER_RUN) {
        let faults = draw_faults(seed, FAULTS_PER_RUN.min(total - seed * FAULTS_PER_RUN));
        // A fault that waits for a read holds up the later ones, so there are requests to spare.
        let last_due = number(&faults[faults.len() - 1], "/after_requests");
        let requests = last_due + 2 * faults.len() as u64 + LAST_REQUESTS;
        let workload = json!({
            "concurrency": 8,
            "stall_seconds": 20,
            "seed": seed,
            "requests": [{"prompt_tokens": PROMPT_TOKENS, "count": requests}],
            "faults": faults,
        });
        println!("{connector} with UCX_TLS={ucx_transports}, seed {seed}");
        let report = sound_report(&scenario(engine.clone(), workload), ucx_transports);

        assert_eq!(number(&report, "/requests/completed"), requests);
        assert_eq!(report["faults"].as_array().unwrap().len(), faults.len(), "{report:#}");
        let decode = |tokens| number(&report, &format!("/engines/decode/{tokens}"));
        let percent = 100 * decode("external_kv_transfer") / decode("prompt_tokens");
        println!(
            "{} faults in {requests} requests: {percent}% of the tokens loaded, {} failed loads",
            faults.len(),
            report["failed_loads"]
        );
        assert!(percent >= 33, "{report:#}");
        // A prefiller that dies as UCX connects must not pass for one without shared memory.
        let fell_back = report["counters"].get("bytes_pulled_over_tcp").is_some();
        assert_eq!(fell_back, ucx_transports == "tcp", "{report:#}");
        assert!(loaded_after_fault(&report, faults.len() - 1) >= PROMPT_TOKENS - 1, "{report:#}");
    }
}

fn loaded_after_fault(report: &Value, fault: usize) -> u64 {
    number(report, "/engines/decode/external_kv_transfer")
        - number(report, &format!("/faults/{fault}/decode/external_kv_transfer"))
}

/// Faults for two replicas a side, of which one at least is always alive.
fn draw_faults(seed: u64, count: u64) -> Vec<Value> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut is_dead, mut after_requests) = ([[false; 2]; 2], 0);
    let draw = |_| {
        after_requests += random.u64(1..=6);
        let (side, replica) = (random.usize(..2), random.usize(..2));
        let action = match random.u8(..4) {
            _ if is_dead[side][replica] => "restart",
            0 | 1 => "freeze",
            2 if !is_dead[side][1 - replica] => "kill",
            _ => "restart",
        };
        let mut fault = json!({
            "after_requests": after_requests,
            "action": action,
            "engine": SIDES[side],
            "replica": replica,
            "during_read": !is_dead[side][replica] && random.u8(..3) == 0,
        });
        if action == "freeze" {
            // A few outlast the lease and both timeouts.
            let milliseconds = if random.u8(..16) == 0 { 1500 } else { random.u32(5..100) };
            fault["seconds"] = (f64::from(milliseconds) / 1000.0).into();
        }
        is_dead[side][replica] = action == "kill";
        fault
    };
    (0..count).map(draw).collect()
}
