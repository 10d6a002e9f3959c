//! `max_load_tokens` and `max_offload_tokens`.

use kvrelay::connector::JobResult::Discarded;
use kvrelay::{FinishReason, TransferParams};
use pretty_assertions::assert_eq;

use crate::rig::*;

fn hit_with(rig: &mut Rig, json: &str) -> u32 {
    let request = rig.add_with(20, TransferParams::from_json(json));
    rig.scheduler.lookup(&request, &cover([(0, 0..4)])).unwrap().unwrap().tokens()
}

#[test]
fn tiers_load_at_most_so_many_tokens_beyond_the_local_hit() {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..8);
    rig.b.offer(8..16);
    let limits = [
        ("null", 16),
        ("0", 4),
        ("7", 11),
        ("7.0", 11),
        ("1e30", 16),
        ("-1", 4),
        ("7.5", 4),
        ("\"7\"", 4),
    ];
    for (limit, tokens) in limits {
        assert_eq!(
            hit_with(&mut rig, &format!(r#"{{"max_load_tokens": {limit}}}"#)),
            tokens,
            "{limit}"
        );
    }
}

#[test]
fn a_request_that_skips_loading_waits_for_no_tier_and_still_takes_its_remote_prefill() {
    let mut rig = Rig::new(DENSE);
    rig.a.state().pending = true;
    assert_eq!(hit_with(&mut rig, r#"{"max_load_tokens": 0}"#), 4);
    rig.b.offer(0..19);
    rig.b.state().is_prefiller = true;
    assert_eq!(hit_with(&mut rig, r#"{"max_load_tokens": 0, "do_remote_prefill": true}"#), 19);
}

#[test]
fn nothing_beyond_the_limit_is_saved_but_all_is_handed_off() {
    let mut rig = Rig::new(DENSE);
    rig.a.state().hands_off = true;
    let request =
        rig.add_with(13, TransferParams::for_prefill().with_number("max_offload_tokens", 5));
    assert_eq!(rig.admit(&request, 0).load, None);
    rig.b.want_save(0..4);
    rig.b.want_save(4..8);
    assert_eq!(rig.compute(&request, 13), [0]);
    assert_eq!(rig.b.state().available, cover([(0, 0..5)]));

    rig.b.want_save(8..12);
    assert_eq!(blocks(&rig.finish(request, FinishReason::Completed).pins), [0, 1, 2]);
    assert_eq!(rig.b.state().outcomes, [Discarded, Discarded]);
}
