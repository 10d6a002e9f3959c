//! A server that hangs, stops or fills up costs hits only while it does.

use std::time::{Duration, Instant};

use kvrelay_testing::RunReport;
use pretty_assertions::assert_eq;
use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Cluster, S3, Server, Valkey};
use crate::{CHUNK, TOKEN_BYTES, dense, loaded, run, run_with, scenario, store, try_run};

const IO_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// So many chunks that every node of a cluster has some.
const TOKENS: u64 = 12 * CHUNK;

/// Serves each of `texts` on one engine.
fn serve(url: &str, texts: &[u64], before: impl FnMut(u64)) -> RunReport {
    let keys = json!({"url": url, "io_timeout_s": IO_TIMEOUT.as_secs(), "retry_after_s": RETRY_AFTER.as_secs_f64()});
    let prompts: Vec<_> = texts.iter().map(|text| (*text, TOKENS + 1)).collect();
    let report = run_with(scenario(dense(), store(keys), &prompts), before);
    assert_eq!(report.bytes_verified, loaded(&report) * TOKEN_BYTES);
    assert_eq!(report.warnings, [""; 0], "it must end healthy");
    report
}

/// Saves a prompt and hits it, checks that it misses during an outage, then saves and hits a
/// second prompt after the recovery.
fn outage<S: Server>(server: &mut S, name: &str, fail: fn(&mut S), heal: fn(&mut S)) -> RunReport {
    let (mut failed, mut waited) = (Instant::now(), Duration::MAX);
    let report = serve(&server.url(name), &[1, 1, 1, 2, 2], |request| match request {
        2 => {
            fail(server);
            failed = Instant::now();
        }
        3 => {
            waited = failed.elapsed();
            heal(server);
            server.wait_until_ready();
            std::thread::sleep(RETRY_AFTER);
        }
        _ => {}
    });
    assert_eq!((loaded(&report), report.counter("lookups_failed")), (2 * TOKENS, 1), "{report:#?}");
    // One deadline for the lookup and one for the saves, and some time for a busy machine.
    assert!(waited < 3 * IO_TIMEOUT, "{name}: {waited:?}");
    report
}

fn hangs_and_stops(mut server: impl Server) {
    let hung = outage(
        &mut server,
        "hung",
        |server| server.process().signal(Signal::STOP),
        |server| server.process().signal(Signal::CONT),
    );
    // The lookup, and each of the saves that run at once.
    let timeouts = hung.counter("store_timeouts");
    assert!((2..=5).contains(&timeouts) && hung.counter("store_errors") == 0, "{hung:#?}");

    let stopped = outage(
        &mut server,
        "stopped",
        |server| server.process().kill(),
        |server| server.process().start_again(),
    );
    assert!(stopped.counter("store_errors") >= 2, "{stopped:#?}");
    assert_eq!(stopped.counter("store_timeouts"), 0, "{stopped:#?}");
}

/// `node` refuses writes during the second to fourth of six requests.
fn fills_up(url: &str, node: &Valkey) {
    let report = serve(url, &[1, 1, 2, 2, 3, 3], |request| match request {
        1 => node.ask("CONFIG SET maxmemory 1"),
        4 => node.ask("CONFIG SET maxmemory 0"),
        _ => {}
    });
    // What it had still hits. Of the second text, other nodes may have taken the first chunks.
    assert!((2 * TOKENS..3 * TOKENS).contains(&loaded(&report)), "{report:#?}");
    assert_eq!(report.counter("lookups_failed") + report.counter("store_timeouts"), 0);
    assert!(report.counter("store_errors") >= 2, "{report:#?}");
}

#[test]
fn valkey() {
    let server = Valkey::start();
    fills_up(&server.url("full"), &server);
    hangs_and_stops(server);
}

#[test]
fn cluster() {
    let cluster = Cluster::start();
    fills_up(&cluster.url("full"), &cluster.nodes[0]);
    hangs_and_stops(cluster);
}

#[test]
fn s3() {
    hangs_and_stops(S3::start());
}

#[test]
fn a_server_that_is_frozen_under_load_fails_only_the_loads_in_flight() {
    const AT_ONCE: u64 = 8;
    const REQUESTS: u64 = 200;
    let mut server = Valkey::start();
    let keys = json!({"url": server.url("frozen"), "io_timeout_s": IO_TIMEOUT.as_secs(), "retry_after_s": 600});
    let mut load = scenario(dense(), store(keys), &[(1, 1500); REQUESTS as usize]);
    run(scenario(dense(), load["decode"]["kv_transfer_config"].clone(), &[(1, 1500)]));
    load["workload"]["concurrency"] = AT_ONCE.into();
    load["decode"]["kv_transfer_config"]["kv_load_failure_policy"] = "fail".into();

    let (process, mut was_frozen) = (server.process(), false);
    let freeze = |ended| {
        if ended >= 50 && !std::mem::replace(&mut was_frozen, true) {
            process.signal(Signal::STOP);
            std::thread::sleep(IO_TIMEOUT + Duration::from_millis(500));
            process.signal(Signal::CONT);
        }
    };
    let report = try_run(load, freeze).unwrap();
    assert!(report.requests.failed <= AT_ONCE, "{report:#?}");
    assert_eq!(
        (report.requests.completed + report.requests.failed, report.bytes_wrong),
        (REQUESTS, 0)
    );
    assert!(loaded(&report) >= 50 * 5 * CHUNK, "{report:#?}");
}

/// Lookups only read, so the scheduler meets no fault and only the rank times out.
#[test]
fn a_rank_that_has_timed_out_alone_fails_no_later_request() {
    let server = Valkey::start();
    let keys = json!({"url": server.url("paused"), "io_timeout_s": IO_TIMEOUT.as_secs(), "retry_after_s": 600});
    let prompts = [1, 2, 1, 1, 1].map(|text| (text, CHUNK + 1));
    let mut requests = scenario(dense(), store(keys), &prompts);
    requests["decode"]["kv_transfer_config"]["kv_load_failure_policy"] = "fail".into();
    let report = run_with(requests, |request| match request {
        1 => server.ask("CLIENT PAUSE 600000 WRITE"),
        2 => server.ask("CLIENT UNPAUSE"),
        _ => {}
    });
    // The third request is computed and carries the probe. The last two hit.
    let counts = ["store_timeouts", "offers_withheld"].map(|name| report.counter(name));
    assert_eq!((loaded(&report), counts), (2 * CHUNK, [1, 1]), "{report:#?}");
    assert_eq!(report.bytes_verified, 2 * CHUNK * TOKEN_BYTES);
}

#[test]
fn a_connection_that_the_server_closed_costs_no_hit() {
    let server = Valkey::start();
    let report = serve(&server.url("idle"), &[1, 1, 1], |request| {
        if request == 2 {
            assert_eq!(server.ask::<u64>("CLIENT KILL TYPE normal"), 2);
        }
    });
    assert_eq!((loaded(&report), report.counter("store_errors")), (2 * TOKENS, 0));
}

#[test]
fn an_engine_starts_while_its_server_is_down() {
    let servers: [Box<dyn Server>; 3] =
        [Box::new(Valkey::with_password()), Box::new(Cluster::start()), Box::new(S3::start())];
    for mut server in servers {
        server.process().kill();
        let report = serve(&server.url("late"), &[1, 2, 2], |request| {
            if request == 1 {
                server.process().start_again();
                server.wait_until_ready();
            }
        });
        assert_eq!((loaded(&report), report.counter("lookups_failed")), (TOKENS, 1), "{report:#?}");
    }
}
