//! The drivers' part in a handoff: what a prefiller holds, and what a decoder counts.

use kvrelay::{BlockId, FinishReason, GroupId, Request, Retention, Snapshot, TransferParams};
use pretty_assertions::assert_eq;

use crate::rig::*;
use crate::script::LEASE_LIFE;

fn prefill(groups: &'static [Retention], tokens: u32) -> (Rig, Request) {
    let mut rig = Rig::new(groups);
    rig.b.state().hands_off = true;
    let request = rig.add_with(tokens, TransferParams::for_prefill());
    assert_eq!(rig.admit(&request, 0).load, None);
    (rig, request)
}

#[test]
fn the_window_that_a_decoder_needs_is_held_after_the_engine_frees_it() {
    let (mut rig, request) = prefill(WINDOWED, 12);
    assert_eq!(request.stop_at(), 12);
    assert_eq!(rig.compute(&request, 12), [11, 12]);
    rig.memory[0].write(1, 11, [1, 2, 3, 4]);

    let mut slid: Vec<Vec<_>> =
        tables(0).into_iter().map(|table| table.into_iter().map(Some).collect()).collect();
    slid[1][..2].fill(None);
    let finished = rig.scheduler.request_finished(request, FinishReason::Completed, &slid, &[]);
    assert_eq!(blocks(&finished.pins), [0, 1, 2, 11, 12]);
    assert_eq!(finished.kv_transfer_params.unwrap().to_json(), r#"{"resume":11}"#);
    assert_eq!(blocks(&rig.collect().unpins), [12, 11]);
    rig.step();
    assert_eq!(rig.b.save_on(0)[11..], [4, STALE, STALE, STALE]);
}

#[test]
fn a_prefiller_with_recurrent_state_stops_where_the_decoder_resumes() {
    for (position, pins, missed) in [(8, vec![0, 1, 20], 0), (9, vec![], 1)] {
        let (mut rig, request) = prefill(RECURRENT, 9);
        assert_eq!(request.stop_at(), 8);
        rig.compute(&request, position);
        let state = Snapshot::new(GroupId::new(1), BlockId::new(20), position);
        let finished =
            rig.scheduler.request_finished(request, FinishReason::Completed, &tables(0), &[state]);
        assert_eq!((blocks(&finished.pins), rig.scheduler.stats().handoffs_missed), (pins, missed));
    }
}

#[test]
fn a_lease_is_stopped_when_it_is_dropped_or_too_old() {
    for expires in [false, true] {
        let (mut rig, request) = prefill(DENSE, 9);
        rig.complete(request);
        rig.step();
        assert!(!rig.b.state().saves[0].1.stop_requested());
        if expires {
            rig.clock.advance(LEASE_LIFE)
        } else {
            rig.b.state().lease = None
        }
        rig.step();
        assert!(rig.b.state().saves.iter().all(|(_, job)| job.stop_requested()));
        assert_nothing(rig.collect());
        rig.b.save();
        assert_eq!(blocks(&rig.collect().unpins), [1, 0]);
        rig.assert_idle();
    }
}

#[test]
fn a_prefill_that_will_not_be_handed_off_gives_its_window_back() {
    for way in ["abort", "preempt", "reset"] {
        let (mut rig, request) = prefill(WINDOWED, 12);
        assert_eq!(rig.compute(&request, 12), [11, 12]);
        match way {
            "abort" => {
                assert_eq!(rig.finish(request, FinishReason::Aborted).kv_transfer_params, None)
            }
            "preempt" => rig.scheduler.preempt(&request).unwrap(),
            _ => rig.scheduler.reset(identity()),
        }
        assert_eq!(blocks(&rig.collect().unpins), [12, 11], "{way}");
        rig.assert_idle();
    }
}

fn decode(rig: &mut Rig) -> Request {
    let request = rig.add_with(10, TransferParams::from_json(r#"{"do_remote_prefill": true}"#));
    let _pinned = rig.admit(&request, 0);
    rig.step();
    request
}

fn misses_after(mut rig: Rig, request: Request) -> u64 {
    rig.complete(request);
    rig.scheduler.stats().remote_prefills_missed
}

#[test]
fn a_remote_prefill_that_arrives_or_is_not_needed_is_no_miss() {
    for first_child_has_it in [false, true] {
        let mut rig = Rig::new(DENSE);
        rig.b.state().is_prefiller = true;
        rig.b.offer(0..8);
        rig.a.offer(0..if first_child_has_it { 8 } else { 0 });
        let request = decode(&mut rig);
        if first_child_has_it {
            rig.a.deliver()
        } else {
            rig.b.deliver()
        }
        let _loaded = rig.collect();
        assert_eq!(misses_after(rig, request), 0);
    }
}

#[test]
fn a_remote_prefill_that_nobody_offers_or_that_is_malformed_is_a_miss() {
    for params in [r#"{"do_remote_prefill": true}"#, r#"{"do_remote_prefill": "yes"}"#, "{"] {
        let mut rig = Rig::new(DENSE);
        rig.b.state().is_prefiller = true;
        let request = rig.add_with(10, TransferParams::from_json(params));
        assert_eq!(rig.admit(&request, 0).load, None);
        assert_eq!(misses_after(rig, request), 1, "{params}");
    }
}

#[test]
fn a_remote_prefill_that_fails_is_a_miss() {
    let mut rig = Rig::new(DENSE);
    rig.b.state().is_prefiller = true;
    rig.b.offer(0..9);
    let request = decode(&mut rig);
    rig.b.fail();
    let _failed = rig.collect();
    assert_eq!(rig.admit(&request, 0).load, None);
    assert_eq!(misses_after(rig, request), 1);
}

#[test]
fn a_remote_prefill_at_which_the_engine_cannot_resume_is_a_miss() {
    let mut rig = Setup { groups: RECURRENT, resume_step: 4, ..Setup::default() }.start();
    rig.b.state().is_prefiller = true;
    rig.b.state().offer = cover([(0, 0..9), (1, 8..9)]);
    let request = decode(&mut rig);
    assert!(rig.b.state().loads.is_empty());
    assert_eq!(misses_after(rig, request), 1);
}

#[test]
fn a_rejected_request_reaches_the_connectors_and_counts_for_nothing() {
    let mut rig = Rig::new(DENSE);
    rig.scheduler.reject(TransferParams::from_json(r#"{"do_remote_prefill": true}"#));
    assert_eq!(rig.b.state().finished, ["rejected"]);
    assert_eq!(rig.scheduler.stats(), kvrelay::Stats::default());
}
