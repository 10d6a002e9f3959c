//! What `Scheduler::phase`, `Verdict::awaited` and an error's operation tell an engine.

use std::error::Error as _;

use kvrelay::{FailurePolicy, FinishReason, LoadResult, Operation, Phase, Request};
use pretty_assertions::assert_eq;

use crate::rig::*;

fn phase(rig: &mut Rig, request: &Request) -> Phase {
    rig.scheduler.phase(request).unwrap()
}

#[test]
fn a_request_is_loading_until_the_engine_has_taken_its_verdict() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..8);
    let request = rig.add(10);
    assert_eq!(phase(&mut rig, &request), Phase::Waiting);
    let load = rig.admit(&request, 0).load.unwrap();
    rig.step();
    rig.a.deliver();
    for worker in &mut rig.workers {
        rig.scheduler.handle_report(worker.take_report().unwrap());
    }
    assert_eq!(phase(&mut rig, &request), Phase::Loading(load));

    assert!(rig.scheduler.get_finished().loads[0].awaited);
    assert_eq!(phase(&mut rig, &request), Phase::Running(8));
    rig.compute(&request, 10);
    assert_eq!(phase(&mut rig, &request), Phase::Running(10));
    rig.scheduler.preempt(&request).unwrap();
    assert_eq!(phase(&mut rig, &request), Phase::Waiting);
}

#[test]
fn a_failed_load_leaves_its_request_as_the_policy_says() {
    for policy in [FailurePolicy::Recompute, FailurePolicy::Fail] {
        let mut rig = Setup { policy: Some(policy), ..Setup::default() }.start();
        rig.a.offer(0..8);
        let request = rig.loading(9);
        rig.a.fail();
        let LoadResult::Failed(error, _) = verdict(&rig.collect()) else { panic!("it loaded") };
        assert_eq!((error.connector(), error.operation()), (Some("a"), Some(Operation::Load)));
        assert!(error.source().is_some_and(|source| source.is::<kvrelay::Error>()));
        let expected =
            if policy == FailurePolicy::Fail { Phase::Failed(error) } else { Phase::Waiting };
        assert_eq!(phase(&mut rig, &request), expected);
    }
}

#[test]
fn the_verdict_of_an_earlier_attempt_is_not_awaited() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..8);
    let request = rig.loading(9);
    rig.scheduler.preempt(&request).unwrap();
    let second = rig.admit(&request, 5).load.unwrap();
    rig.a.deliver();
    let finished = rig.collect();
    assert_eq!(Vec::from_iter(finished.loads.iter().map(|verdict| verdict.awaited)), [false]);
    assert_eq!(phase(&mut rig, &request), Phase::Loading(second));

    rig.step();
    let _no_pins = rig.finish(request, FinishReason::Aborted);
    rig.a.deliver();
    let finished = rig.collect();
    assert_eq!((finished.loads[0].load, finished.loads[0].awaited), (second, false));
    rig.assert_idle();
}
