//! Replicas that are frozen, restarted and killed, and a run that is.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use pretty_assertions::assert_eq;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;

use crate::harness::{Folder, TRANSPORTS, assert_figures, example, run, with};
use crate::scenarios::kv_bytes;

#[test]
fn handoffs_resume_after_a_restart_and_stop_after_a_kill() {
    let workload = json!({
        "requests": [{"prompt_tokens": 100, "count": 7}],
        "faults": [
            {"after_requests": 2, "action": "restart", "engine": "prefill"},
            {"after_requests": 5, "action": "kill", "engine": "prefill"},
        ],
    });
    for transport in TRANSPORTS {
        let scenario = with(example("window-edges", transport), "/workload", workload.clone());
        let report = run(&scenario).flawless_report();
        let bytes = 5 * 99 * 2 * kv_bytes(4, 16);
        assert_figures(&report, &[(transport, 5 * 99)], 5 + 2 * 100, bytes);
    }
}

#[test]
fn replicas_end_when_their_run_is_killed() {
    let workload = json!({"requests": [{"prompt_tokens": 100, "count": 100_000}], "faults": [
        {"after_requests": 1, "action": "restart", "engine": "decode"},
    ]});
    let folder = Folder::new(with(example("window-edges", "TcpConnector"), "/workload", workload));
    let mut command = folder.command("run scenario.json --json");
    command.env("KVRELAY_LOG", "kvrelay_handoff=debug").stderr(Stdio::piped());
    let mut run = command.spawn().unwrap();

    // With this filter only replicas log, first when the restart breaks a connection. They share
    // the pipe, so it closes when the last of them has exited.
    let mut log = BufReader::new(run.stderr.take().unwrap()).lines();
    let first_line = log.next();
    run.kill().unwrap();
    let (ended, end) = mpsc::channel();
    std::thread::spawn(move || ended.send(log.count()));
    let all_ended = end.recv_timeout(Duration::from_secs(60)).is_ok();
    let _ = kill_process_group(Pid::from_child(&run), Signal::KILL);
    assert_eq!(run.wait().unwrap().code(), None, "the run ended by itself: {first_line:?}");
    assert!(all_ended, "a replica outlived its run");
}

#[test]
fn a_request_that_fails_makes_the_exit_status_1() {
    let workload = json!({
        "requests": [{"prompt_tokens": 100, "count": 2, "route": "decode"}],
        "faults": [{"after_requests": 1, "action": "kill", "engine": "decode"}],
    });
    let folder = Folder::new(with(example("window-edges", "TcpConnector"), "/workload", workload));
    let output = folder.command("run scenario.json --json").output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(report["requests"], json!({"completed": 1, "aborted": 0, "failed": 1}));
}
