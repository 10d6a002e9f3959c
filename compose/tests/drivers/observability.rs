//! What the logs and the counts say.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use kvrelay::{Prompt, TransferParams};
use parking_lot::Mutex;

use crate::rig::*;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The lines that `work` logs on this thread.
fn log_of(work: impl FnOnce()) -> Vec<String> {
    // While only one subscriber exists, tracing lets a thread that has none switch a call site
    // off for all threads.
    static SECOND: OnceLock<tracing::Dispatch> = OnceLock::new();
    SECOND.get_or_init(|| tracing_subscriber::registry().into());

    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(move || writer.clone());
    tracing::subscriber::with_default(subscriber.finish(), work);
    String::from_utf8_lossy(&log.0.lock()).lines().map(str::to_owned).collect()
}

#[track_caller]
fn assert_line(log: &[String], parts: &[&str]) {
    let found = log.iter().any(|line| parts.iter().all(|part| line.contains(part)));
    assert!(found, "no line has {parts:?} in {log:#?}");
}

#[test]
fn a_connectors_events_name_the_request_and_the_connector() {
    let log = log_of(|| {
        let mut rig = Rig::new(DENSE);
        rig.b.offer(0..4);
        let _request = rig.loading(5);
        rig.b.take_load(1).span().in_scope(|| tracing::info!("copying"));
    });
    assert_line(
        &log,
        &["looking up", r#"name="chat-1""#, r#"connector{name="b" operation="lookup"}"#],
    );
    assert_line(&log, &["copying", r#"job{request="chat-1" connector="b" kind=Load rank=1}"#]);
}

#[test]
fn a_missed_remote_prefill_is_logged_with_its_reason() {
    let log = log_of(|| {
        let mut rig = Rig::new(DENSE);
        let request = rig.add_with(5, TransferParams::from_json(r#"{"do_remote_prefill": 1}"#));
        let _nothing = rig.admit(&request, 0);
        rig.complete(request);
    });
    assert_line(&log, &["WARN", "chat-1", "got none", "do_remote_prefill must be true or false"]);
}

#[test]
fn a_failed_job_is_logged_with_its_request_connector_and_operation() {
    let log = log_of(|| {
        let mut rig = Rig::new(DENSE);
        rig.b.offer(0..4);
        let _request = rig.loading(5);
        rig.b.fail();
        let _verdict = rig.collect();
    });
    assert_line(
        &log,
        &["WARN", "a job failed", r#"request="chat-1" connector="b" operation="load""#],
    );
}

#[test]
fn a_refused_call_is_counted_once_and_its_error_is_kept() {
    let (mut rig, mut other) = (Rig::new(DENSE), Rig::new(DENSE));
    let (request, foreign) = (rig.running(5), other.add(5));
    assert_eq!(rig.scheduler.stats().last_refusal, None);
    let scheduler = &mut rig.scheduler;
    let errors = [
        scheduler.add_request("empty", Prompt::new([]), TransferParams::default()).unwrap_err(),
        scheduler.rewind(&request, 0).unwrap_err(),
        scheduler.computed(&foreign, 5, &(), &[]).unwrap_err(),
        scheduler.computed(&request, 6, &(), &[]).unwrap_err(),
    ];
    let stats = scheduler.stats();
    assert_eq!((stats.calls_refused, stats.last_refusal.as_ref()), (4, errors.last()));
}

#[test]
fn a_rank_that_is_gone_is_logged_once() {
    let log = log_of(|| {
        let mut rig = Rig::new(DENSE);
        (0..2).for_each(|_| rig.scheduler.rank_gone(kvrelay::RankId::new(1)));
    });
    assert_line(&log[1..], &["WARN", "a connector is unhealthy", "rank 1 is gone"]);
    assert_eq!(log.len(), 2, "{log:#?}");
}

#[test]
fn one_line_at_start_up_describes_the_engine() {
    let log = log_of(|| drop(Rig::new(DENSE)));
    let version = concat!("version=\"", env!("CARGO_PKG_VERSION"));
    let stack = r#"stack="MultiConnector [a, MultiConnector#2 [b]]""#;
    assert_line(&log, &["INFO", "kvrelay has started", version, stack, "ranks=2", "identity="]);
    assert_eq!(log.len(), 1, "{log:#?}");
}
