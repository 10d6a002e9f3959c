//! Blocks that a device may still be writing to stay pinned, whatever their load's verdict.
#![allow(unsafe_code)]

use std::time::Duration;

use kvrelay::ErrorKind::{TimedOut, Unavailable};
use kvrelay::FailurePolicy::Recompute;
use kvrelay::{RankId, error};
use pretty_assertions::assert_eq;
use serde_json::json;

use crate::rig::*;

#[test]
fn a_deadline_fails_a_silent_load_but_only_its_end_unpins() {
    let mut rig = Setup { settings: json!({"load_timeout_s": 5}), ..Setup::default() }.start();
    rig.a.offer(0..8);
    rig.b.offer(0..8);
    let request = rig.loading(9);
    rig.a.deliver_on(0);
    rig.clock.advance(Duration::from_millis(4999));
    assert_nothing(rig.collect());
    rig.clock.advance(Duration::from_millis(1));
    let finished = rig.collect();
    assert_eq!((failure(&finished), finished.unpins.len()), ((TimedOut, Recompute), 0));
    rig.clock.advance(Duration::from_secs(86_400));
    assert_nothing(rig.collect());
    let stats = rig.scheduler.stats();
    assert_eq!((stats.loads_timed_out, stats.jobs_in_quarantine, stats.pins), (1, 1, 2));
    assert!(!rig.scheduler.frees_expected());

    let _pinned = rig.admit(&request, 5);
    rig.step();
    rig.b.deliver();
    assert_eq!(blocks(&rig.collect().unpins), [6, 5]);
    assert_eq!(rig.complete(request), [1, 0, 0, 8]);

    rig.a.deliver_on(1);
    let finished = rig.collect();
    assert_eq!((finished.loads.len(), blocks(&finished.unpins)), (0, vec![1, 0]));
    rig.assert_idle();
}

#[test]
fn a_transfer_keeps_its_job_open_until_the_device_has_stopped() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..4);
    let _request = rig.loading(5);
    let transfer = rig.a.start_transfer(0);
    rig.a.fail_on(1);
    assert_nothing(rig.collect());
    // SAFETY: no device was given the addresses.
    unsafe { transfer.stopped(Err(error!(Unavailable, "the link is down"))) };
    let finished = rig.collect();
    assert_eq!((failure(&finished), blocks(&finished.unpins)), ((Unavailable, Recompute), vec![0]));
}

#[test]
fn a_dropped_transfer_is_not_taken_over_and_stays_pinned_until_its_rank_is_gone() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..8);
    rig.b.offer(0..8);
    let _request = rig.loading(9);
    drop(rig.a.start_transfer(1));
    rig.a.deliver_on(0);
    let finished = rig.collect();
    assert_eq!((failure(&finished), finished.unpins.len()), ((Unavailable, Recompute), 0));
    rig.step();
    assert!(rig.b.state().loads.is_empty());
    assert!(!rig.scheduler.has_pending_work() && !rig.scheduler.frees_expected());

    for bystander in [0, 7] {
        rig.scheduler.rank_gone(RankId::new(bystander));
        assert_nothing(rig.collect());
    }
    rig.scheduler.rank_gone(RankId::new(1));
    let finished = rig.collect();
    assert_eq!((finished.loads.len(), blocks(&finished.unpins)), (0, vec![1, 0]));
    rig.assert_idle();
}

#[test]
fn a_source_is_skipped_while_its_quarantine_is_over_budget() {
    let three_blocks = json!({"quarantine_fraction": 3.0 / f64::from(POOL)});
    let mut rig = Setup { settings: three_blocks, ..Setup::default() }.start();
    rig.a.offer(0..8);
    rig.b.offer(0..4);
    let newcomer = rig.add(9);
    for next_hit in [8, 4] {
        let _request = rig.loading(9);
        rig.clock.advance(Duration::from_secs(60));
        assert_eq!(failure(&rig.collect()), (TimedOut, Recompute));
        assert_eq!(rig.hit(&newcomer).tokens(), next_hit);
    }
    rig.a.fail();
    assert_eq!(rig.collect().unpins.len(), 2);
    assert_eq!(rig.hit(&newcomer).tokens(), 8);
}

#[test]
fn a_rank_that_is_gone_fails_its_jobs_and_none_start_until_it_is_back() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..4);
    let _request = rig.loading(5);
    rig.scheduler.rank_gone(RankId::new(1));
    assert_nothing(rig.collect());
    rig.a.deliver();
    assert_eq!(failure(&rig.collect()), (Unavailable, Recompute));

    let newcomer = rig.add(5);
    assert_eq!(rig.hit(&newcomer).tokens(), 0);
    assert!(!rig.scheduler.health().is_healthy());
    rig.attach(&cache(DENSE, POOL)).unwrap();
    assert!(rig.scheduler.health().is_healthy());
    assert_eq!(rig.hit(&newcomer).tokens(), 4);
}
