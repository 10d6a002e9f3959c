//! From several offers to one hit, and who is credited with it.

use std::time::Duration;

use kvrelay::Coverage;
use kvrelay::LoadResult::Complete;
use pretty_assertions::assert_eq;
use serde_json::json;

use crate::rig::*;

#[test]
fn offers_chain_onto_the_local_cache_and_the_first_child_wins_an_overlap() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(4..10);
    rig.b.offer(8..16);
    let request = rig.add(19);
    let hit = rig.scheduler.lookup(&request, &cover([(0, 0..4)])).unwrap().unwrap();
    assert_eq!((hit.tokens(), hit.local_tokens()), (16, 4));
    assert_eq!((hit.shared(), hit.missing()), (cover([(0, 0..4)]), cover([(0, 4..16)])));
    assert_eq!(rig.scheduler.tokens_on_offer(&hit), [("a".into(), 6), ("b".into(), 6)].into());
    let started = rig.scheduler.start_load(&request, hit, &tables(0)).unwrap();
    assert_eq!(blocks(&started.pins), [1, 2, 3]);

    rig.step();
    rig.b.deliver();
    assert_nothing(rig.collect());
    rig.a.deliver();
    assert_eq!(verdict(&rig.collect()), Complete(16));
    assert_eq!(
        rig.bytes(0, 0..4),
        Vec::from_iter([STALE; 4].into_iter().chain(104..110).chain(210..216))
    );
    assert_eq!(rig.complete(request), [3, 4, 6, 6]);
    assert_eq!(by_source(&rig.scheduler.stats().usage), [3, 4, 6, 6]);
}

#[test]
fn a_hit_ends_at_a_gap_and_before_the_last_token() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..6);
    rig.b.offer(7..30);
    let (long, short) = (rig.add(20), rig.add(6));
    assert_eq!([rig.hit(&long).tokens(), rig.hit(&short).tokens()], [6, 5]);
    assert_eq!((rig.a.live_offers(), rig.b.live_offers()), (0, 0));
}

#[test]
fn a_recurrent_hit_lies_exactly_at_a_state_that_another_child_may_have() {
    let mut rig = Rig::new(RECURRENT);
    rig.a.offer(0..14);
    rig.b.state().offer = cover([(1, 3..4), (1, 11..12), (1, 15..16)]);
    let request = rig.add(20);
    assert_eq!(rig.hit(&request).at_most(11).tokens(), 4);
    assert_eq!(blocks(&rig.admit(&request, 0).pins), [0, 1, 2, 12]);
    rig.step();
    rig.a.deliver();
    rig.b.deliver();
    assert_eq!(verdict(&rig.collect()), Complete(12));
    assert_eq!(rig.bytes(1, 12..13), [211; 4]);
    assert_eq!(rig.complete(request), [8, 0, 12, 0]);
}

#[test]
fn an_engine_resumes_only_where_it_can() {
    let mut rig = Setup { resume_step: 4, ..Setup::default() }.start();
    rig.a.offer(0..11);
    let request = rig.add(20);
    assert_eq!(rig.hit(&request).tokens(), 8);
}

#[test]
fn a_slow_child_is_awaited_for_a_bounded_time() {
    let mut rig = Setup { settings: json!({"lookup_timeout_s": 2}), ..Setup::default() }.start();
    rig.a.state().pending = true;
    rig.b.offer(0..8);
    let request = rig.add(20);
    for wait in [1999, 1] {
        assert!(rig.scheduler.lookup(&request, &Coverage::new()).unwrap().is_none());
        rig.clock.advance(Duration::from_millis(wait));
    }
    assert_eq!([rig.hit(&request).tokens(), rig.hit(&request).tokens()], [8, 8]);
    assert_eq!(rig.scheduler.stats().lookups_timed_out, 1);
}

#[test]
fn a_slow_child_is_not_awaited_when_it_could_add_nothing() {
    let mut rig = Rig::new(DENSE);
    rig.a.state().pending = true;
    rig.b.offer(0..8);
    let request = rig.add(9);
    assert_eq!((rig.hit(&request).tokens(), rig.scheduler.stats().lookups_timed_out), (8, 0));
}
