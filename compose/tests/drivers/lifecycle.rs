//! The life of a request's handle and of the drivers themselves.

use std::time::Duration;

use kvrelay::ErrorKind::{Config, Misuse, Stopped};
use kvrelay::FailurePolicy::Recompute;
use kvrelay::LoadResult::Complete;
use kvrelay::connector::JobResult::Discarded;
use kvrelay::{Coverage, FinishReason, Prompt, Scheduler, Stack, TransferParams, Worker};
use pretty_assertions::{assert_eq, assert_ne};

use crate::rig::*;
use crate::script::Script;

#[test]
fn a_reused_name_is_a_new_request() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..4);
    let old = rig.loading(5);
    let old_id = old.id();
    let _aborted = rig.finish(old, FinishReason::Aborted);
    let new = rig.add(5);
    let _pinned = rig.admit(&new, 5);
    rig.step();
    rig.a.fail();
    assert_eq!(rig.collect().loads[0].request, old_id);
    rig.a.deliver();
    assert_eq!(verdict(&rig.collect()), Complete(4));
    assert_ne!(new.id(), old_id);
    assert_eq!(rig.complete(new), [1, 0, 4, 0]);
}

#[test]
fn a_dropped_handle_finishes_its_request_once() {
    let mut rig = Rig::new(DENSE);
    drop(rig.running(5));
    assert!(rig.scheduler.has_pending_work());
    rig.assert_idle();
    assert_eq!(rig.b.state().finished, ["chat-1"]);
}

#[test]
fn a_handle_or_a_hit_from_elsewhere_is_refused() {
    let (mut rig, mut other) = (Rig::new(DENSE), Rig::new(DENSE));
    let (ours, sibling, theirs) = (rig.add(5), rig.add(5), other.add(5));
    assert_eq!(rig.scheduler.lookup(&theirs, &Coverage::new()).unwrap_err().kind(), Misuse);
    let _ignored = rig.finish(theirs, FinishReason::Completed);
    assert_eq!(rig.a.state().finished.len(), 0);

    let hits = [rig.hit(&sibling), rig.hit(&ours)];
    rig.scheduler.preempt(&ours).unwrap();
    for hit in hits {
        assert_eq!(rig.scheduler.start_load(&ours, hit, &()).unwrap_err().kind(), Misuse);
    }
    let empty = rig.scheduler.add_request("empty", Prompt::new([]), TransferParams::default());
    assert_eq!(empty.unwrap_err().kind(), Misuse);
}

#[test]
fn a_request_counts_once_however_often_it_is_preempted() {
    let mut rig = Rig::new(DENSE);
    let request = rig.running(9);
    rig.compute(&request, 9);
    rig.scheduler.append_tokens(&request, &[1, 2, 3, 4]).unwrap();
    rig.scheduler.preempt(&request).unwrap();
    let hit = rig.scheduler.lookup(&request, &cover([(0, 0..12)])).unwrap().unwrap();
    assert_eq!(hit.tokens(), 12);
    assert_eq!(rig.scheduler.start_load(&request, hit, &()).unwrap().load, None);
    rig.compute(&request, 13);
    assert_eq!(by_source(&rig.scheduler.stats().usage), [9, 0, 0, 0]);
}

#[test]
fn a_rewind_stops_at_what_is_final_and_voids_keys_and_hits() {
    let mut rig = Rig::new(DENSE);
    let request = rig.running(5);
    rig.compute(&request, 5);
    rig.scheduler.append_tokens(&request, &[7, 8]).unwrap();
    assert_eq!(rig.scheduler.rewind(&request, 4).unwrap_err().kind(), Misuse);
    rig.scheduler.rewind(&request, 5).unwrap();
    assert!(rig.scheduler.computed(&request, 6, &tables(0), &[]).is_err());

    rig.scheduler.preempt(&request).unwrap();
    let old_hit = rig.hit(&request);
    rig.scheduler.rewind(&request, 3).unwrap();
    rig.scheduler.append_tokens(&request, &[7, 8]).unwrap();
    assert!(rig.scheduler.start_load(&request, old_hit, &()).is_err());
    rig.hit(&request);
    let keys = &rig.a.state().first_keys;
    assert_eq!(keys[0], keys[1]);
    assert_ne!(keys[1], keys[2]);
}

#[test]
fn a_reset_calls_off_loads_changes_keys_and_saves_nothing_old() {
    let mut rig = Rig::new(DENSE);
    let running = rig.running(9);
    rig.a.offer(0..4);
    let (loading, waiting) = (rig.loading(5), rig.add(5));
    let old_hit = rig.hit(&waiting);
    rig.scheduler.reset(identity().weights_version("2"));

    assert!(rig.scheduler.start_load(&waiting, old_hit, &tables(5)).is_err());
    rig.a.deliver();
    assert_eq!(failure(&rig.collect()), (Stopped, Recompute));
    assert_eq!(rig.hit(&loading).tokens(), 0);
    let keys = rig.a.state().first_keys.clone();
    assert_ne!(keys.first(), keys.last());

    rig.b.want_save(0..4);
    assert_eq!(rig.compute(&running, 9), [0; 0]);
    assert!(rig.finish(running, FinishReason::Completed).pins.is_empty());
    rig.assert_idle();
}

#[test]
fn a_drain_starts_nothing_and_stops_the_rest_at_its_deadline() {
    let mut rig = Rig::new(DENSE);
    let running = rig.running(9);
    rig.a.offer(0..4);
    let loading = rig.loading(5);
    rig.scheduler.drain(Duration::from_secs(3));
    rig.b.want_save(0..4);
    assert_eq!(rig.compute(&running, 9), [0; 0]);
    assert_eq!(rig.b.state().outcomes, [Discarded]);

    for stopped in [false, true] {
        rig.step();
        assert_eq!(rig.a.state().loads[0].1.stop_requested(), stopped);
        assert!(rig.scheduler.has_pending_work());
        rig.clock.advance(Duration::from_secs(3));
    }
    rig.a.deliver();
    assert_eq!(failure(&rig.collect()), (Stopped, Recompute));
    rig.assert_idle();
    assert_eq!(rig.hit(&loading).tokens(), 0);
    rig.scheduler.resume();
    assert_eq!(rig.hit(&loading).tokens(), 4);
}

#[test]
fn a_pool_can_grow_once_no_job_runs() {
    let (mut rig, grown) = (Rig::new(DENSE), cache(DENSE, 2 * POOL));
    rig.a.offer(0..4);
    let _request = rig.loading(5);
    assert_eq!(rig.attach(&grown).unwrap_err().kind(), Misuse);
    let hellos = rig.workers.iter().map(Worker::hello).collect();
    assert_eq!(rig.scheduler.attach(hellos).unwrap_err().kind(), Misuse);
    rig.a.deliver();
    let _loaded = rig.collect();

    rig.attach(&grown).unwrap();
    let request = rig.add(5);
    assert_eq!(blocks(&rig.admit(&request, 40).pins), [40]);
    rig.step();
    rig.a.deliver();
    assert_eq!(
        (verdict(&rig.collect()), rig.bytes(0, 40..41)),
        (Complete(4), vec![100, 101, 102, 103])
    );
}

#[test]
fn ranks_that_do_not_match_the_scheduler_are_refused() {
    let mut rig = Rig::new(DENSE);
    let [first, second] = [0, 1].map(|rank| rig.workers[rank].hello());
    let other_stack = Scheduler::builder(&Stack::new(Script::new(0)), &cache(DENSE, POOL))
        .build(vec![first.clone(), second.clone()]);
    assert_eq!(other_stack.unwrap_err().kind(), Config);
    for hellos in [vec![], vec![second], vec![first.clone(), first]] {
        assert_eq!(rig.scheduler.attach(hellos).unwrap_err().kind(), Config);
    }
    assert_eq!(rig.attach(&cache(WINDOWED, POOL)).unwrap_err().kind(), Config);
}

#[tokio::test]
async fn the_drivers_start_and_end_inside_a_runtime_and_stop_their_jobs() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..4);
    let _request = rig.loading(5);
    let job = rig.a.take_load(0);
    assert!(!job.stop_requested());
    drop(rig);
    assert!(job.stop_requested());
}
