//! When a prefiller lets go. Its clock stands still unless a test moves it, so blocks that come
//! free were released, not expired.

use std::time::Duration;

use kvrelay::{Coverage, FinishReason, Prompt, TransferParams};
use kvrelay_testing_handoff::engine::{Admitted, Engine, GROUP, pair, prompt};
use pretty_assertions::assert_eq;
use serde_json::json;

const BLOCKS_LEASED: u64 = 3;

/// A queued request whose claim stands, on a decoder that has not met the prefiller before.
fn queue(decoder: &mut Engine, params: &TransferParams) -> Admitted {
    let queued = decoder.admit(prompt(1), params);
    assert_eq!(decoder.lookup(&queued, &Coverage::default()).tokens(), 39);
    queued
}

/// Lets 40 ms pass on the prefiller so many `times`, and waits for a renewal after each.
fn renew(times: u32, prefiller: &Engine, decoder: &mut Engine) {
    for _ in 0..times {
        prefiller.clock.advance(Duration::from_millis(40));
        // The next one to be counted may have been answered before the clock moved.
        let enough = decoder.counter("claims_renewed") + 2;
        decoder.until(|decoder| (decoder.counter("claims_renewed") >= enough).then_some(()));
    }
}

#[test]
fn a_full_local_hit_releases_without_reading() {
    let (mut prefiller, mut decoder) = pair();
    let two_blocks_and_a_token = Prompt::new([7; 33]);
    let params = prefiller.prefill(two_blocks_and_a_token.clone());
    let admitted = decoder.admit(two_blocks_and_a_token, &params);
    assert_eq!(prefiller.scheduler.stats().pins, 2);
    let mut local = Coverage::default();
    local.insert(GROUP, 0..32);
    let hit = decoder.lookup(&admitted, &local);
    assert!(!decoder.start_load(&admitted, hit));
    let _pins = decoder.scheduler.computed(&admitted.request, 33, &(), &[]).unwrap();

    prefiller.until_unpinned();
    assert_eq!(decoder.counter("bytes_pulled"), 0);
    assert_eq!(decoder.scheduler.stats().remote_prefills_missed, 0);
}

#[test]
fn an_abort_releases_at_every_stage() {
    for stage in ["admitted", "looked up", "loading"] {
        let (mut prefiller, mut decoder) = pair();
        let admitted = decoder.admit(prompt(1), &prefiller.prefill(prompt(1)));
        if stage != "admitted" {
            let hit = decoder.lookup(&admitted, &Coverage::default());
            if stage == "loading" {
                assert!(decoder.start_load(&admitted, hit));
                decoder.step();
            }
        }
        let _no_pins =
            decoder.scheduler.request_finished(admitted.request, FinishReason::Aborted, &(), &[]);
        decoder.until_unpinned();
        prefiller.until_unpinned();
        assert_eq!(prefiller.counter("leases_expired"), 0, "{stage}");
    }
}

#[test]
fn a_rejection_releases_by_the_handle_alone() {
    let (mut prefiller, mut decoder) = pair();
    let params = prefiller.prefill(prompt(1));
    decoder.scheduler.reject(params.clone());
    prefiller.until_unpinned();
    assert_eq!(decoder.decode(prompt(1), &params), 0);
}

#[test]
fn the_lease_outlasts_a_sibling_that_is_served_and_one_that_is_rejected() {
    let ((mut prefiller, mut decoder), mut other) = (pair(), Engine::tcp(json!({})));
    let params = prefiller.prefill(prompt(1));
    let last = queue(&mut other, &params);
    decoder.scheduler.reject(params.clone());
    for sibling in [(); 3].map(|()| decoder.admit(prompt(1), &params)) {
        assert_eq!(decoder.serve(sibling), 39);
        prefiller.step();
        assert_eq!(prefiller.scheduler.stats().pins, BLOCKS_LEASED);
    }
    assert_eq!(other.serve(last), 39);
    prefiller.until_unpinned();
}

#[test]
fn another_prompt_of_the_same_call_leaves_the_lease_to_its_own() {
    let (mut prefiller, mut decoder) = pair();
    let params = prefiller.prefill(prompt(1));
    let other = decoder.admit(prompt(2), &params);
    assert_eq!(decoder.load(&other), Ok(0));
    let _pins = decoder.scheduler.computed(&other.request, 40, &(), &[]).unwrap();
    // By the end of a whole handoff, a release that the other prompt had sent would have arrived.
    assert_eq!(decoder.decode(prompt(3), &prefiller.prefill(prompt(3))), 39);

    assert_eq!(decoder.decode(prompt(1), &params), 39);
    prefiller.until_unpinned();
}

#[test]
fn a_queued_request_renews_its_lease_while_an_unclaimed_one_expires() {
    let mut prefiller = Engine::tcp(json!({"kv_lease_duration": 0.06}));
    let mut decoder = Engine::tcp(json!({}));
    let queued = queue(&mut decoder, &prefiller.prefill(prompt(1)));
    let unclaimed = prefiller.prefill(prompt(2));
    renew(5, &prefiller, &mut decoder);
    prefiller.until(|prefiller| (prefiller.counter("leases_expired") > 0).then_some(()));
    assert_eq!(decoder.serve(queued), 39);
    prefiller.until_unpinned();
    assert_eq!(decoder.decode(prompt(2), &unclaimed), 0);
    assert_eq!(prefiller.counter("leases_expired"), 1);
    assert_eq!(decoder.scheduler.stats().remote_prefills_missed, 1);
}

#[test]
fn renewals_do_not_keep_a_lease_past_its_longest_life() {
    let mut prefiller =
        Engine::tcp(json!({"kv_lease_duration": 0.06, "kv_lease_max_duration": 0.1}));
    let mut decoder = Engine::tcp(json!({}));
    let queued = queue(&mut decoder, &prefiller.prefill(prompt(1)));
    renew(2, &prefiller, &mut decoder);
    prefiller.clock.advance(Duration::from_millis(21));
    prefiller.until_unpinned();
    prefiller.until(|prefiller| (prefiller.counter("leases_expired") == 1).then_some(()));
    assert_eq!(decoder.serve(queued), 0);
}
