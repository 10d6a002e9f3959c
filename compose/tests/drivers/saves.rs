//! Saves: their holds, their fence and their budget.

use kvrelay::connector::JobResult::{Discarded, Done, Failed};
use kvrelay::{BlockId, ErrorKind, FinishReason, GroupId, RegionId, Snapshot, error};
use pretty_assertions::assert_eq;
use serde_json::json;

use crate::rig::*;

#[test]
fn a_save_pins_at_once_and_reads_only_after_its_step() {
    let mut rig = Rig::new(DENSE);
    let request = rig.running(9);
    rig.b.want_save(2..8);
    assert_eq!(rig.compute(&request, 9), [0, 1]);
    let fences = rig.begin_step();
    rig.step();
    assert!(rig.b.state().saves.is_empty());
    rig.memory[1].write(0, 0, [1, 2, 3, 4]);
    rig.memory[1].write(0, 1, [5, 6, 7, 8]);
    rig.end_step(fences);

    assert_eq!(rig.b.save_on(1), [3, 4, 5, 6, 7, 8]);
    assert!(rig.finish(request, FinishReason::Aborted).pins.is_empty());
    assert_nothing(rig.collect());
    assert_eq!(rig.b.save_on(0), [STALE; 6]);
    assert_eq!(blocks(&rig.collect().unpins), [1, 0]);
    assert_eq!(rig.connector("b").counters["bytes_saved"], 2 * 6);
    assert_eq!((&rig.a.state().outcomes[..], &rig.b.state().outcomes[..]), (&[][..], &[Done][..]));
    rig.assert_idle();
}

#[test]
fn a_save_at_the_finish_waits_for_the_last_step_that_computed() {
    let mut rig = Rig::new(RECURRENT);
    let request = rig.running(6);
    rig.compute(&request, 6);
    let fences = rig.begin_step();
    rig.a.state().wanted_saves.push(cover([(0, 0..6), (1, 5..6)]));
    let state = Snapshot::new(GroupId::new(1), BlockId::new(20), 6);
    let finished =
        rig.scheduler.request_finished(request, FinishReason::Completed, &tables(0), &[state]);
    assert_eq!(blocks(&finished.pins), [0, 1, 20]);
    rig.step();
    assert!(rig.a.state().saves.is_empty());
    rig.memory[0].write(1, 20, [1, 2, 3, 4]);
    rig.end_step(fences);
    assert_eq!(rig.a.save_on(0)[6..], [1, 2, 3, 4]);
}

#[test]
fn a_save_of_a_local_hit_waits_for_the_step_that_may_be_computing_it() {
    let mut rig = Rig::new(DENSE);
    let request = rig.add(9);
    let hit = rig.scheduler.lookup(&request, &cover([(0, 0..8)])).unwrap().unwrap();
    assert_eq!(rig.scheduler.start_load(&request, hit, &tables(0)).unwrap().load, None);
    rig.a.want_save(0..4);
    assert_eq!(blocks(&rig.finish(request, FinishReason::Aborted).pins), [0]);
    let fences = rig.begin_step();
    assert!(rig.a.state().saves.is_empty());
    rig.memory[0].write(0, 0, [1, 2, 3, 4]);
    rig.end_step(fences);
    assert_eq!(rig.a.save_on(0), [1, 2, 3, 4]);
}

#[test]
fn two_saves_of_one_block_each_have_a_pin_that_outlives_preemption() {
    let mut rig = Rig::new(DENSE);
    let request = rig.running(9);
    rig.a.want_save(0..8);
    rig.b.want_save(4..8);
    assert_eq!(rig.compute(&request, 9), [0, 1, 1]);
    rig.scheduler.preempt(&request).unwrap();
    rig.step();
    assert_nothing(rig.collect());
    rig.b.save();
    assert_eq!(blocks(&rig.collect().unpins), [1]);
    rig.a.save_on(0);
    rig.a.take_save(1).finish(Err(error!(Unavailable, "full")));
    assert_eq!(blocks(&rig.collect().unpins), [1, 0]);
    assert_eq!(
        rig.a.state().outcomes,
        [Failed(error!(Unavailable, "rank 1: full").in_connector("a"))]
    );
    rig.assert_idle();
}

#[test]
fn past_the_budget_a_save_waits_while_its_request_lives() {
    let two_blocks = json!({"save_hold_fraction": 2.0 / f64::from(POOL)});
    let mut rig = Setup { settings: two_blocks, ..Setup::default() }.start();
    let request = rig.running(26);
    [0..8, 8..16, 16..24].into_iter().for_each(|tokens| rig.a.want_save(tokens));
    assert_eq!(rig.compute(&request, 24), [0, 1]);
    assert_eq!(rig.compute(&request, 25), [0; 0]);
    rig.step();
    rig.a.save();
    assert_eq!(blocks(&rig.collect().unpins), [1, 0]);
    assert_eq!((rig.compute(&request, 26), rig.scheduler.stats().saves_dropped), (vec![2, 3], 0));

    assert!(rig.finish(request, FinishReason::Completed).pins.is_empty());
    assert_eq!(rig.a.state().outcomes, [Done, Discarded]);
    assert_eq!(
        (rig.scheduler.stats().saves_dropped, rig.connector("a").counters["saves_dropped"]),
        (1, 1)
    );
}

#[test]
fn a_save_that_can_never_fit_holds_up_no_other() {
    let two_blocks = json!({"save_hold_fraction": 2.0 / f64::from(POOL)});
    let mut rig = Setup { settings: two_blocks, ..Setup::default() }.start();
    let request = rig.running(26);
    [0..8, 8..24, 12..16].into_iter().for_each(|tokens| rig.a.want_save(tokens));
    assert_eq!(rig.compute(&request, 24), [0, 1]);
    rig.step();
    rig.a.save();
    assert_eq!(blocks(&rig.collect().unpins), [1, 0]);
    assert_eq!(rig.compute(&request, 25), [3]);
}

#[test]
fn what_is_not_final_or_has_left_the_window_is_not_saved() {
    let mut rig = Rig::new(WINDOWED);
    let request = rig.running(20);
    rig.compute(&request, 12);
    rig.a.state().wanted_saves =
        vec![cover([(0, 12..17)]), cover([(1, 7..12)]), cover([(1, 8..16)])];
    assert_eq!(rig.compute(&request, 16), [12, 13]);
    assert_eq!(rig.a.state().outcomes, [Discarded, Discarded]);
}

#[test]
fn what_one_child_loads_another_may_save() {
    let mut rig = Rig::new(DENSE);
    rig.b.offer(0..4);
    let request = rig.loading(5);
    rig.b.deliver();
    let _loaded = rig.collect();
    rig.a.want_save(0..4);
    assert_eq!(rig.compute(&request, 5), [0]);
    rig.step();
    assert_eq!(rig.a.save_on(1), [200, 201, 202, 203]);
}

#[test]
fn a_wrong_declaration_is_refused_and_changes_nothing() {
    let mut rig = Rig::new(RECURRENT);
    let request = rig.running(9);
    rig.compute(&request, 4);
    let state =
        |group, position| vec![Snapshot::new(GroupId::new(group), BlockId::new(20), position)];
    for (tokens, states) in
        [(3, vec![]), (10, vec![]), (8, state(0, 8)), (8, state(1, 9)), (8, state(1, 0))]
    {
        let refusal = rig.scheduler.computed(&request, tokens, &tables(0), &states).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Misuse);
    }
    assert_eq!(rig.compute(&request, 5), [0; 0]);
}

#[test]
fn the_rest_of_a_page_can_be_read_raw_only_once_the_request_has_finished() {
    for finished in [false, true] {
        let mut rig = Rig::new(DENSE);
        let request = rig.running(9);
        rig.compute(&request, 2);
        rig.a.want_save(0..2);
        if finished {
            assert_eq!(blocks(&rig.finish(request, FinishReason::Completed).pins), [0]);
        } else {
            assert_eq!(rig.compute(&request, 2), [0]);
        }
        rig.step();
        let job = rig.a.take_save(0);
        let can_read = |bytes| job.read_runs([(RegionId::new(0), 0, bytes)], &mut [0; 8]).is_ok();
        assert_eq!([2, 4, 5].map(can_read), [true, finished, false]);
    }
}

#[test]
fn a_block_that_two_saves_hold_counts_once_in_the_budget() {
    let mut rig = Setup {
        settings: json!({"save_hold_fraction": 2.0 / f64::from(POOL)}),
        ..Setup::default()
    }
    .start();
    let request = rig.running(9);
    rig.a.want_save(0..8);
    rig.b.want_save(0..8);
    assert_eq!(rig.compute(&request, 9), [0, 1, 0, 1]);
}

#[test]
fn an_engine_short_of_blocks_waits_for_a_save_only_so_long() {
    let mut rig = Rig::new(DENSE);
    let request = rig.running(9);
    rig.b.want_save(0..8);
    assert_eq!(rig.compute(&request, 9), [0, 1]);
    rig.step();
    rig.clock.advance(std::time::Duration::from_millis(249));
    assert!(rig.scheduler.frees_expected());
    rig.clock.advance(std::time::Duration::from_millis(1));
    assert!(rig.scheduler.has_pending_work() && !rig.scheduler.frees_expected());
}
