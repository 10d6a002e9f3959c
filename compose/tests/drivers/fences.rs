//! Steps that end when the device has caught up, with no further call from the engine.

use std::sync::mpsc::{self, Sender};

use kvrelay::connector::JobResult;
use kvrelay::{Request, Result, Step, error};
use pretty_assertions::assert_eq;

use crate::rig::*;

/// A request whose save waits for a step, and for each rank the device's word on that step.
fn saving() -> (Rig, Request, Vec<Sender<Result<()>>>) {
    let mut rig = Rig::new(DENSE);
    let request = rig.running(5);
    rig.b.want_save(0..4);
    rig.compute(&request, 5);
    let fences = rig.begin_step();
    let devices = rig.workers.iter_mut().zip(fences).map(|(worker, fence)| {
        let (device, reached) = mpsc::channel();
        worker.end_step_after(fence, move || reached.recv().expect("the device has vanished"));
        device
    });
    let devices = devices.collect();
    (rig, request, devices)
}

/// Waits run in order, so an empty step's comes after all the others'.
fn until_waits_have_run(rig: &mut Rig) {
    for worker in &mut rig.workers {
        let (fence, (ran, has_run)) = (worker.begin_step(Step::default()), mpsc::channel());
        worker.end_step_after(fence, move || {
            ran.send(()).map_err(|cause| error!(Stopped, "{cause}"))
        });
        has_run.recv().unwrap();
    }
}

#[test]
fn a_save_and_a_later_load_start_when_the_device_has_caught_up() {
    let (mut rig, _request, devices) = saving();
    rig.a.offer(0..4);
    let later = rig.add(5);
    let _started = rig.admit(&later, 4);
    rig.step();
    assert!(rig.b.state().saves.is_empty() && rig.a.state().loads.is_empty());

    rig.memory[1].write(0, 0, [1, 2, 3, 4]);
    devices.iter().for_each(|device| device.send(Ok(())).unwrap());
    until_waits_have_run(&mut rig);
    assert_eq!(rig.b.save_on(1), [1, 2, 3, 4]);
    rig.a.deliver();
    assert_eq!(rig.bytes(0, 4..5), [100, 101, 102, 103]);
}

#[test]
fn a_wait_that_fails_or_panics_fails_the_jobs_unread() {
    for (word, cause) in
        [(Some(error!(Unavailable, "it fell off the bus")), "bus"), (None, "panicked")]
    {
        let (mut rig, _request, devices) = saving();
        for device in devices {
            word.iter().for_each(|error| device.send(Err(error.clone())).unwrap());
        }
        until_waits_have_run(&mut rig);
        assert_eq!(blocks(&rig.collect().unpins), [0]);
        assert!(!rig.scheduler.health().is_healthy());
        rig.a.offer(0..4);
        let later = rig.add(5);
        assert_eq!(rig.hit(&later).tokens(), 0);
        let state = rig.b.state();
        assert!(state.saves.is_empty());
        assert!(
            matches!(&state.outcomes[..], [JobResult::Failed(error)] if error.to_string().contains(cause)),
            "{:?}",
            state.outcomes
        );
    }
}

#[test]
fn a_dropped_fence_fails_the_jobs_behind_it_and_shows_in_the_health() {
    let mut rig = Rig::new(DENSE);
    let request = rig.running(5);
    rig.b.want_save(0..4);
    rig.compute(&request, 5);
    drop(rig.begin_step());
    assert_eq!(blocks(&rig.collect().unpins), [0]);
    assert!(rig.b.state().saves.is_empty());
    let status = format!("{:?}", rig.scheduler.health().connectors[0].status);
    assert!(status.contains("dropped its Fence"), "{status}");
}

#[test]
fn dropping_a_worker_does_not_wait_for_its_device() {
    let (mut rig, _request, devices) = saving();
    let (ran, has_run) = mpsc::channel();
    for mut worker in rig.workers.drain(..) {
        let (fence, ran) = (worker.begin_step(Step::default()), ran.clone());
        worker.end_step_after(fence, move || ran.send(()).map_err(|it| error!(Stopped, "{it}")));
    }
    for device in devices {
        device.send(Ok(())).unwrap();
        has_run.recv().unwrap();
    }
    assert!(rig.b.state().saves.is_empty());
}
