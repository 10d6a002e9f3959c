//! A connector that panics is reported, and the others serve on.

use kvrelay::LoadResult::Complete;
use kvrelay::connector::{JobResult, Status};
use kvrelay::{ErrorKind, MultiConnector, Payload, Stack};
use pretty_assertions::assert_eq;

use crate::rig::*;
use crate::script::Script;

/// Takes `a` through every hook on the scheduler and the workers, for as long as it lives.
fn exercise_a(rig: &mut Rig) {
    rig.a.offer(0..4);
    rig.a.state().link.as_ref().unwrap().tell_workers(Payload::default());
    let request = rig.add(9);
    let loads = rig.admit(&request, 0).load.is_some();
    rig.step();
    if !rig.a.state().loads.is_empty() {
        rig.a.deliver();
    }
    if loads && verdict(&rig.collect()) != Complete(4) {
        assert_eq!(rig.admit(&request, 0).load, None);
    }
    rig.a.want_save(0..8);
    rig.complete(request);
    rig.step();
    if !rig.a.state().saves.is_empty() {
        rig.a.save();
    }
    let _unpinned = rig.collect();
    rig.scheduler.reset(identity());
}

fn assert_only_b_serves(rig: &mut Rig) {
    assert_eq!(rig.unhealthy(), ["a"]);
    rig.a.offer(0..8);
    rig.b.offer(0..8);
    let request = rig.loading(9);
    rig.b.deliver();
    assert_eq!(verdict(&rig.collect()), Complete(8));
    assert_eq!(rig.complete(request), [1, 0, 0, 8]);
    rig.assert_idle();
}

fn after_a_panic_in(hook: &'static str) -> Rig {
    let mut rig = Rig::new(DENSE);
    rig.a.state().panics_in = Some(hook);
    exercise_a(&mut rig);
    rig.a.state().panics_in = None;
    rig
}

#[test]
fn a_panic_in_any_scheduler_hook_ends_that_connector_only() {
    for hook in [
        "add_request",
        "lookup",
        "start_load",
        "computed",
        "request_finished",
        "job_ended",
        "reset",
    ] {
        let mut rig = after_a_panic_in(hook);
        rig.a.state().link.as_ref().unwrap().set_status(Status::Healthy);
        let Status::Unhealthy(error) = rig.connector("a").status else { panic!("{hook}") };
        assert_eq!(error.to_string(), format!("a: it panicked in {hook}: as scripted"));
        assert_only_b_serves(&mut rig);
    }
}

#[test]
fn a_panic_in_any_worker_hook_ends_that_connector_only() {
    for hook in ["load", "save", "message"] {
        let mut rig = after_a_panic_in(hook);
        let first_failure = rig.a.state().outcomes.iter().find_map(|outcome| match outcome {
            JobResult::Failed(error) => Some(error.kind()),
            _ => None,
        });
        assert_eq!(first_failure, Some(ErrorKind::Panicked), "{hook}");
        assert_only_b_serves(&mut rig);
    }
}

#[test]
fn a_connector_that_has_panicked_does_not_keep_memory_from_moving() {
    for hook in ["lookup", "load"] {
        let mut rig = after_a_panic_in(hook);
        rig.attach(&cache(DENSE, 2 * POOL)).unwrap();
        assert_only_b_serves(&mut rig);
    }
}

#[test]
fn a_panic_on_a_rank_that_no_job_has_shown_comes_out_when_memory_moves() {
    let mut rig = Rig::new(DENSE);
    rig.a.state().panics_in = Some("message");
    rig.a.state().link.as_ref().unwrap().tell_workers(Payload::default());
    rig.step();
    rig.attach(&cache(DENSE, POOL)).unwrap();
    assert_only_b_serves(&mut rig);
}

#[test]
fn a_panic_at_start_up_is_an_error_that_names_the_connector() {
    for hook in ["scheduler", "attach"] {
        let script = Script::new(0);
        script.state().panics_in = Some(hook);
        let stack = Stack::new(MultiConnector::default().with_named("shaky", script));
        let error = Rig::around(&stack, &cache(DENSE, POOL)).err().unwrap();
        assert_eq!((error.kind(), error.connector()), (ErrorKind::Panicked, Some("shaky")));
    }
}
