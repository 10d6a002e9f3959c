//! Loads that fail, are taken over, end short or are cancelled.

use kvrelay::ErrorKind::{Misuse, Stopped, Unavailable};
use kvrelay::FailurePolicy::{Fail, Recompute};
use kvrelay::LoadResult::{Complete, Short};
use kvrelay::connector::JobResult;
use kvrelay::{FailurePolicy, FinishReason, error};
use pretty_assertions::assert_eq;

use crate::rig::*;

fn with_policy(policy: FailurePolicy) -> Rig {
    Setup { policy: Some(policy), ..Setup::default() }.start()
}

#[test]
fn another_child_takes_over_in_place_once_every_writer_has_stopped() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..8);
    rig.b.offer(0..8);
    let request = rig.loading(9);
    rig.a.fail_on(0);
    assert_nothing(rig.collect());
    rig.step();
    assert!(rig.a.state().loads[0].1.stop_requested() && rig.b.state().loads.is_empty());

    rig.a.deliver_on(1);
    assert_nothing(rig.collect());
    rig.step();
    rig.b.deliver();
    let finished = rig.collect();
    assert_eq!((verdict(&finished), blocks(&finished.unpins)), (Complete(8), vec![1, 0]));
    assert_eq!(rig.bytes(0, 0..2), Vec::from_iter(200..208));
    assert_eq!(rig.complete(request), [1, 0, 0, 8]);
    let stats = rig.scheduler.stats();
    assert_eq!((stats.loads_taken_over, stats.failed_loads), (1, 0));
    assert_eq!(rig.connector("a").counters["jobs_failed"], 1);
    rig.assert_idle();
}

#[test]
fn a_child_that_cannot_start_is_passed_over() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..8);
    rig.a.state().refuses_loads = Some(error!(Unavailable, "evicted"));
    rig.b.offer(0..8);
    let request = rig.loading(9);
    rig.b.deliver();
    assert_eq!(verdict(&rig.collect()), Complete(8));
    assert_eq!(rig.complete(request), [1, 0, 0, 8]);
}

#[test]
fn a_shorter_offer_serves_the_next_attempt_of_that_request_only() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..8);
    rig.b.offer(0..4);
    let request = rig.loading(9);
    rig.a.fail();
    let finished = rig.collect();
    assert_eq!(
        (failure(&finished), blocks(&finished.unpins)),
        ((Unavailable, Recompute), vec![1, 0])
    );

    assert_eq!(blocks(&rig.admit(&request, 5).pins), [5]);
    rig.step();
    rig.b.deliver();
    assert_eq!(verdict(&rig.collect()), Complete(4));
    assert_eq!(rig.complete(request), [5, 0, 0, 4]);
    let other = rig.add(9);
    assert_eq!(rig.hit(&other).tokens(), 8);
}

#[test]
fn the_next_attempt_is_offered_nothing_by_any_child_that_failed() {
    for (second_error, next_hit) in
        [(error!(Unavailable, "down"), 0), (error!(Stopped, "as asked"), 8)]
    {
        let mut rig = Rig::new(DENSE);
        rig.a.offer(0..4);
        rig.b.offer(4..8);
        let request = rig.loading(9);
        rig.a.fail();
        assert_nothing(rig.collect());
        rig.step();
        (0..RANKS).for_each(|rank| rig.b.take_load(rank).finish(Err(second_error.clone())));
        assert_eq!(failure(&rig.collect()), (Unavailable, Recompute));
        rig.b.offer(0..8);
        assert_eq!(rig.hit(&request).tokens(), next_hit);
    }
}

#[test]
fn a_failure_carries_the_policy_and_reaches_every_worker_once() {
    let mut rig = with_policy(Fail);
    rig.b.offer(0..8);
    let _request = rig.loading(9);
    rig.b.deliver_on(0);
    rig.b.fail_on(1);
    let finished = rig.collect();
    let cause = error!(Unavailable, "rank 1: the disk is gone").in_connector("b");
    assert_eq!(verdict(&finished), kvrelay::LoadResult::Failed(cause, Fail));
    assert!(rig.scheduler.has_pending_work());

    rig.step();
    for worker in &rig.workers {
        let [failed] = worker.failed_loads() else { panic!("{:?}", worker.failed_loads()) };
        assert_eq!((failed.load, &*failed.request), (finished.loads[0].load, "chat-1"));
        assert_eq!(blocks(&failed.blocks), [0, 1]);
    }
    rig.assert_idle();
    assert_eq!(rig.workers[0].failed_loads(), []);
}

#[test]
fn a_connector_cannot_pass_its_failure_off_as_a_call_off() {
    for at_start in [true, false] {
        let (mut rig, excuse) = (with_policy(Fail), error!(Stopped, "my threads have ended"));
        rig.a.offer(0..4);
        rig.a.state().refuses_loads = at_start.then(|| excuse.clone());
        let _request = rig.loading(5);
        rig.a.state().loads.drain(..).for_each(|(_, job)| job.finish(Err(excuse.clone())));
        assert_eq!(failure(&rig.collect()), (Unavailable, Fail));
        assert_eq!(rig.scheduler.stats().failed_loads, 1);
    }
}

#[test]
fn a_job_fails_if_it_is_dropped_or_claims_success_without_writing() {
    for end in [drop, |job: kvrelay::job::LoadJob| job.finish(Ok(()))] {
        let mut rig = Rig::new(DENSE);
        rig.a.offer(0..4);
        let _request = rig.loading(5);
        rig.a.deliver_on(0);
        end(rig.a.take_load(1));
        assert_eq!(failure(&rig.collect()), (Misuse, Recompute));
    }
}

/// `a` delivers a block and a half, after `b` has failed the rest.
fn half_delivered(setup: Setup) -> (Rig, kvrelay::Request) {
    let mut rig = setup.start();
    rig.a.offer(0..6);
    rig.b.offer(6..12);
    let request = rig.loading(13);
    rig.b.fail();
    assert_nothing(rig.collect());
    rig.a.deliver();
    (rig, request)
}

#[test]
fn a_short_load_keeps_its_whole_blocks() {
    let (mut rig, request) = half_delivered(Setup {
        abilities: |engine| engine.accept_short_loads(),
        ..Setup::default()
    });
    let finished = rig.collect();
    assert_eq!((verdict(&finished), blocks(&finished.unpins)), (Short(4), vec![2, 1, 0]));
    assert_eq!(rig.bytes(0, 0..1), [100, 101, 102, 103]);
    rig.step();
    assert_eq!(blocks(&rig.workers[1].failed_loads()[0].blocks), [1, 2]);
    assert_eq!(rig.complete(request), [9, 0, 4, 0]);
}

#[test]
fn a_load_is_not_short_if_a_skipped_lookup_may_have_more() {
    let mut rig =
        Setup { abilities: |engine| engine.accept_short_loads(), ..Setup::default() }.start();
    // One answer can be pending and have an offer: that of a composite with a slow child.
    rig.a.offer(0..4);
    rig.a.state().has_a_slow_child = true;
    rig.b.offer(0..12);
    let _request = rig.loading(13);
    rig.a.deliver();
    rig.b.fail();
    assert_eq!(failure(&rig.collect()), (Unavailable, Recompute));
}

#[test]
fn a_load_is_short_only_if_the_engine_and_the_policy_allow_it() {
    let failing = Setup {
        policy: Some(Fail),
        abilities: |engine| engine.accept_short_loads(),
        ..Setup::default()
    };
    for (setup, policy) in [(Setup::default(), Recompute), (failing, Fail)] {
        let (mut rig, _request) = half_delivered(setup);
        assert_eq!(failure(&rig.collect()), (Unavailable, policy));
        assert_eq!(rig.a.state().outcomes, [JobResult::Discarded]);
    }
}

#[test]
fn a_request_that_leaves_while_loading_keeps_its_pins_and_gets_one_verdict() {
    for way in ["abort", "preempt", "drop"] {
        let mut rig = with_policy(Fail);
        rig.a.offer(0..8);
        let request = rig.loading(9);
        match way {
            "abort" => assert_eq!(rig.finish(request, FinishReason::Aborted).usage, None),
            "preempt" => rig.scheduler.preempt(&request).unwrap(),
            _ => drop(request),
        }
        rig.step();
        assert!(rig.a.state().loads.iter().all(|(_, job)| job.stop_requested()), "{way}");
        assert_nothing(rig.collect());

        rig.a.deliver();
        let finished = rig.collect();
        assert_eq!(
            (failure(&finished), blocks(&finished.unpins)),
            ((Stopped, Recompute), vec![1, 0])
        );
        assert_eq!(rig.a.state().outcomes, [JobResult::Discarded]);
        assert_eq!(rig.scheduler.stats().failed_loads, 0);
        rig.assert_idle();
    }
}

#[test]
fn a_load_called_off_before_its_step_never_reaches_the_connector() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..6);
    let request = rig.add(9);
    let _pinned = rig.admit(&request, 0);
    drop(request);
    rig.step();
    assert_eq!(failure(&rig.collect()), (Stopped, Recompute));
    assert_eq!((rig.a.state().loads.len(), rig.bytes(0, 0..2)), (0, vec![STALE; 8]));
    rig.assert_idle();
}

#[test]
fn the_late_end_of_an_old_attempt_leaves_the_new_one_alone() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..4);
    let request = rig.loading(5);
    rig.scheduler.preempt(&request).unwrap();
    let second = rig.admit(&request, 5).load;
    rig.step();
    rig.a.deliver();
    let old = rig.collect();
    assert_eq!((failure(&old), blocks(&old.unpins)), ((Stopped, Recompute), vec![0]));
    rig.a.deliver();
    let new = rig.collect();
    assert_eq!((verdict(&new), Some(new.loads[0].load)), (Complete(4), second));
    assert_eq!(rig.complete(request), [1, 0, 4, 0]);
}

#[test]
fn the_engine_s_policy_holds_unless_the_config_has_one() {
    for (policy, expected) in [(None, Fail), (Some(Recompute), Recompute)] {
        let mut rig = Setup {
            policy,
            abilities: |engine| engine.default_failure_policy(Fail),
            ..Setup::default()
        }
        .start();
        rig.a.offer(0..4);
        let _request = rig.loading(5);
        rig.a.fail();
        assert_eq!(failure(&rig.collect()), (Unavailable, expected));
    }
}

#[test]
fn workers_are_not_told_of_a_failure_that_nobody_awaits() {
    let mut rig = Setup::default().start();
    rig.a.offer(0..4);
    let request = rig.loading(5);
    rig.scheduler.preempt(&request).unwrap();
    rig.a.fail();
    assert_eq!(blocks(&rig.collect().unpins), [0]);
    rig.step();
    assert_eq!(rig.workers[0].failed_loads(), []);
}
