//! The driver's metrics while things go wrong, as a host's own recorder sees them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvrelay::{Coverage, RankId, TransferParams, error};
use metrics::{
    Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder,
    SharedString, Unit,
};
use parking_lot::Mutex;
use pretty_assertions::assert_eq;

use crate::rig::*;

/// Every amount that a series has been given.
#[derive(Default)]
struct Series(Mutex<Vec<f64>>);

impl CounterFn for Series {
    fn increment(&self, value: u64) {
        self.record(value as f64);
    }

    fn absolute(&self, _: u64) {
        unreachable!("counters only add");
    }
}

impl GaugeFn for Series {
    fn increment(&self, value: f64) {
        self.record(value);
    }

    fn decrement(&self, value: f64) {
        self.record(-value);
    }

    fn set(&self, value: f64) {
        let now: f64 = self.0.lock().iter().sum();
        self.record(value - now);
    }
}

impl HistogramFn for Series {
    fn record(&self, value: f64) {
        self.0.lock().push(value);
    }
}

/// By name and label values, without the prefix.
#[derive(Default)]
struct Book(Mutex<BTreeMap<String, Arc<Series>>>);

impl Book {
    fn around_a_rig() -> (Self, Rig) {
        let book = Self::default();
        let rig = metrics::with_local_recorder(&book, || Rig::new(DENSE));
        (book, rig)
    }

    fn series(&self, key: &Key) -> Arc<Series> {
        let words = [&key.name()["kvrelay_".len()..]]
            .into_iter()
            .chain(key.labels().map(|label| label.value()));
        self.0.lock().entry(words.collect::<Vec<_>>().join(" ")).or_default().clone()
    }

    fn sums<const N: usize>(&self, names: [&str; N]) -> [u64; N] {
        names.map(|name| self.0.lock()[name].0.lock().iter().sum::<f64>() as u64)
    }

    /// The series of `kvrelay_hits_lost_total` that are not 0.
    fn lost_hits(&self) -> Vec<String> {
        let describe = |(name, series): (&String, &Arc<Series>)| {
            let (labels, sum) =
                (name.strip_prefix("hits_lost_total ")?, series.0.lock().iter().sum::<f64>());
            (sum > 0.0).then(|| format!("{labels}: {sum}"))
        };
        self.0.lock().iter().filter_map(describe).collect()
    }

    fn updates(&self) -> usize {
        self.0.lock().values().map(|series| series.0.lock().len()).sum()
    }
}

impl Recorder for Book {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.series(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.series(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(self.series(key))
    }
}

#[test]
fn a_load_that_is_taken_over_counts_for_both_connectors_and_idle_steps_for_nothing() {
    let (book, mut rig) = Book::around_a_rig();
    [&rig.a, &rig.b].into_iter().for_each(|script| script.offer(0..8));
    let request = rig.loading(9);
    assert_eq!(book.sums(["holds a load", "held_blocks a load", "holds b load"]), [1, 2, 0]);
    (0..RANKS).for_each(|rank| rig.a.take_load(rank).finish(Err(error!(Unavailable, "down"))));
    drop(rig.collect());
    assert_eq!(book.sums(["holds a load", "held_blocks a load", "holds b load"]), [0, 0, 1]);
    rig.step();
    (0..RANKS).for_each(|rank| rig.b.deliver_on(rank));
    drop(rig.collect());
    rig.complete(request);
    assert_eq!(
        book.sums(["job_failures_total a", "load_takeovers_total", "load_failures_total"]),
        [1, 1, 0]
    );
    assert_eq!(
        book.sums(["loaded_tokens_total a", "loaded_tokens_total b", "loaded_bytes_total b"]),
        [0, 8, 16]
    );
    assert_eq!(book.lost_hits(), ["a load_failure: 1"]);

    let before = book.updates();
    rig.assert_idle();
    assert_eq!(book.updates(), before);
}

#[test]
fn a_load_past_its_deadline_is_in_quarantine_until_its_ranks_are_gone() {
    let (book, mut rig) = Book::around_a_rig();
    rig.a.offer(0..8);
    let _request = rig.loading(9);
    rig.clock.advance(Duration::from_secs(60));
    drop(rig.collect());
    let names = [
        "load_timeouts_total",
        "load_failures_total",
        "quarantined_jobs a",
        "held_blocks a load",
        "ranks_gone",
    ];
    assert_eq!(book.sums(names), [1, 1, 1, 2, 0]);
    (0..RANKS as u32).for_each(|rank| rig.scheduler.rank_gone(RankId::new(rank)));
    assert_eq!(book.sums(names), [1, 1, 0, 0, 2]);
    assert_eq!(book.sums(["healthy MultiConnector", "healthy a"]), [0, 1]);
    assert_eq!(book.lost_hits(), ["a load_timeout: 1"]);
}

#[test]
fn a_slow_lookup_is_timed_once() {
    let (book, mut rig) = Book::around_a_rig();
    rig.a.state().pending = true;
    let request = rig.add(9);
    for answered in [false, true, true] {
        assert_eq!(rig.scheduler.lookup(&request, &Coverage::new()).unwrap().is_some(), answered);
        rig.clock.advance(Duration::from_secs(3));
    }
    assert_eq!(book.sums(["lookup_wait_seconds", "lookup_timeouts_total"]), [3, 1]);
    drop(rig.admit(&request, 0));
    rig.complete(request);
    assert_eq!(book.lost_hits(), ["a lookup_timeout: 1"]);
}

#[test]
fn a_late_answer_loses_no_hit_if_the_request_is_still_queued() {
    let (book, mut rig) = Book::around_a_rig();
    rig.a.state().pending = true;
    let request = rig.add(9);
    assert!(rig.scheduler.lookup(&request, &Coverage::new()).unwrap().is_none());
    rig.clock.advance(Duration::from_secs(3));
    assert_eq!(rig.hit(&request).tokens(), 0);

    rig.a.state().pending = false;
    rig.a.offer(0..8);
    drop(rig.admit(&request, 0));
    rig.step();
    rig.a.deliver();
    drop(rig.collect());
    assert_eq!(rig.complete(request), [1, 0, 8, 0]);
    assert_eq!((book.sums(["lookup_timeouts_total"]), book.lost_hits()), ([1], vec![]));
}

#[test]
fn a_stalled_job_that_zeroes_blocks_is_no_lost_hit() {
    let (book, mut rig) = Book::around_a_rig();
    rig.a.offer(0..6);
    let request = rig.add(7);
    drop(rig.admit(&request, 0));
    let _step_that_no_rank_gets = rig.scheduler.build_step();
    rig.clock.advance(Duration::from_secs(60));
    drop(rig.scheduler.get_finished());
    assert_eq!(book.sums(["quarantined_jobs a", "quarantined_jobs MultiConnector"]), [1, 1]);
    assert_eq!(book.lost_hits(), ["a load_timeout: 1"]);
}

#[test]
fn misses_drops_refusals_and_panics_show() {
    let (book, mut rig) = Book::around_a_rig();
    for flag in ["do_remote_prefill", "do_remote_decode"] {
        let request = rig.add_with(5, TransferParams::from_json(&format!(r#"{{"{flag}": true}}"#)));
        drop(rig.admit(&request, 0));
        rig.scheduler.rewind(&request, 0).unwrap_err();
        rig.a.want_save(0..8);
        rig.complete(request);
    }
    assert_eq!(book.sums(["remote_prefills_missed_total", "handoffs_missed_total"]), [1, 1]);
    assert_eq!(book.sums(["saves_dropped_total a", "calls_refused_total"]), [2, 2]);
    assert_eq!(book.lost_hits(), ["MultiConnector no_remote_prefill: 1"]);

    rig.b.state().panics_in = Some("lookup");
    let _request = rig.running(5);
    assert_eq!(book.sums(["healthy a", "healthy b"]), [1, 0]);
}

#[test]
fn an_offer_that_is_ignored_during_a_quarantine_is_a_lost_hit() {
    let (book, mut rig) = Book::around_a_rig();
    rig.a.offer(0..8);
    let mut requests = Vec::new();
    loop {
        let request = rig.add(9);
        if rig.scheduler.lookup(&request, &Coverage::new()).unwrap().unwrap().tokens() == 0 {
            drop(rig.admit(&request, 100));
            rig.complete(request);
            break;
        }
        requests.push(rig.loading(9));
        rig.clock.advance(Duration::from_secs(60));
        drop(rig.collect());
    }
    let timeouts = format!("a load_timeout: {}", requests.len());
    assert_eq!(book.lost_hits(), [timeouts.as_str(), "a offer_ignored: 1"]);
}
