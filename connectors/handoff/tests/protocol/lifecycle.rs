//! What the passing of time does to leases, reads and peers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kvrelay_core::plan::RemoteBlocks;
use kvrelay_core::{Clock, Coverage, ErrorKind, RemoteBlockId, TransferParams};
use kvrelay_testing_handoff::engine::{GROUP, prompt};
use kvrelay_testing_handoff::lab::{self, Lab, SMALL, TICK};
use kvrelay_testing_handoff::wire::{EngineRequest, Handle, Nonce, RankRequest, encode, frame};
use kvrelay_testing_runner::ReadTrap;
use pretty_assertions::assert_eq;
use serde_json::json;

use crate::fake_peer::{FakeRank, start_fake};

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[test]
fn a_dead_decoder_s_claim_keeps_the_blocks_for_one_lease_duration_and_no_longer() {
    let lab = Lab::default();
    let mut prefiller = lab.engine(json!({"kv_lease_duration": 30, "port": 1}));
    let lease = Handle::of(&prefiller.prefill(prompt(1))).lease.id;
    lab.pass(seconds(20));
    let claim = EngineRequest::Claim { lease, claim: Nonce([1; 16]), prefix: lab::prefix(1) };
    assert_eq!(lab.call(1, &claim), Ok(seconds(30)));

    // Leases are looked at four times a second.
    for (time, pins) in [(seconds(30) - TICK, 3), (4 * TICK, 0)] {
        lab.pass(time);
        prefiller.step();
        lab.block_on(tokio::task::yield_now());
        prefiller.step();
        assert_eq!(prefiller.scheduler.stats().pins, pins);
    }
    assert_eq!(prefiller.counter("leases_expired"), 1);
}

#[test]
fn a_read_that_is_half_done_survives_only_what_leaves_its_lease_standing() {
    let ports = json!({"port": 77, "first_rank_port": 78});
    for (event, outcome) in [
        ("the prefiller drains for long enough", Ok(())),
        ("the prefiller's drain ends", Err("the lease has expired or was released")),
        ("the prefiller restarts on its old ports", Err("the lease has expired or was released")),
        ("the prefiller is reset", Err("the lease has expired or was released")),
        ("the decoder drains for long enough", Ok(())),
        ("the decoder's drain ends", Err("the engine is draining")),
    ] {
        let lab = Lab::default();
        let mut prefiller = lab.engine(ports.clone());
        let trap = ReadTrap::default();
        let mut decoder = trap.install(|| lab.engine(json!({})));
        let admitted = decoder.admit(prompt(1), &prefiller.prefill(prompt(1)));
        let hit = decoder.lookup(&admitted, &Coverage::default());
        let (sprung, landed) =
            (Arc::new(AtomicBool::new(false)), 39 * SMALL.token_bytes() as u64 / 2);
        let tell = sprung.clone();
        trap.arm(vec![prefiller.endpoint()], move |bytes, _| {
            tell.store(bytes == landed, Ordering::SeqCst)
        });
        assert!(decoder.start_load(&admitted, hit));
        decoder.until(|_| sprung.load(Ordering::SeqCst).then_some(()));

        match event {
            "the prefiller drains for long enough" => prefiller.scheduler.drain(seconds(60)),
            "the prefiller's drain ends" => prefiller.scheduler.drain(seconds(1)),
            "the prefiller restarts on its old ports" => {
                drop(prefiller);
                lab.pass(TICK);
                prefiller = lab.engine(ports.clone());
                // The same blocks now hold another prompt.
                prefiller.prefill(prompt(2));
            }
            "the prefiller is reset" => {
                prefiller.scheduler.reset(SMALL.describe().0.identity().clone())
            }
            "the decoder drains for long enough" => decoder.scheduler.drain(seconds(60)),
            _ => decoder.scheduler.drain(seconds(1)),
        }
        for _ in 0..20 {
            prefiller.step();
            decoder.step();
            lab.pass(TICK);
        }
        // Whatever has happened, the blocks that the read may still write are not given back.
        assert!(
            decoder.scheduler.stats().pins > 0 && decoder.scheduler.has_pending_work(),
            "{event}"
        );
        trap.release();

        match (decoder.verdict(), outcome) {
            (Ok(39), Ok(())) => {
                decoder.complete(admitted, 39);
            }
            (Err(error), Err(cause)) if error.to_string().ends_with(cause) => {
                assert_eq!(decoder.serve(admitted), 0, "{event}")
            }
            (verdict, _) => panic!("{event}: {verdict:?}"),
        }
        for engine in [&mut decoder, &mut prefiller] {
            engine.until(|engine| (!engine.scheduler.has_pending_work()).then_some(()));
            assert_eq!(engine.scheduler.stats().pins, 0, "{event}");
            engine.scheduler.resume();
        }
        assert_eq!(decoder.decode(prompt(3), &prefiller.prefill(prompt(3))), 39, "{event}");
    }
}

#[test]
fn a_draining_prefiller_grants_no_lease_and_ends_the_others_at_its_deadline() {
    let lab = Lab::default();
    let (mut prefiller, mut decoder) = (lab.engine(json!({})), lab.engine(json!({})));
    let [early, late] = [1, 2].map(|text| prefiller.prefill(prompt(text)));
    let (clock, within) = (Clock::from(prefiller.clock.clone()), seconds(5));
    let deadline = clock.now() + within;
    prefiller.scheduler.drain(within);
    let too_late = prefiller.admit(prompt(3), &TransferParams::for_prefill());
    assert_eq!(prefiller.load(&too_late), Ok(0));
    assert_eq!(prefiller.complete(too_late, 0), None);
    assert_eq!(decoder.decode(prompt(1), &early), 39);
    prefiller.until(|prefiller| (!prefiller.scheduler.has_pending_work()).then_some(()));
    assert!((deadline..deadline + 3 * TICK).contains(&clock.now()));
    assert_eq!((prefiller.scheduler.stats().pins, decoder.decode(prompt(2), &late)), (0, 0));
}

#[test]
fn a_peer_that_falls_silent_in_a_read_fails_it_after_peer_timeout_s() {
    let lab = Lab::default();
    let blocks = RemoteBlocks::new(GROUP, 0..39, [1, 2, 3].map(RemoteBlockId::new).into());
    let params = start_fake(&lab, 1, FakeRank::FallsSilent(blocks), |_| ());
    let mut decoder = lab.engine(json!({"peer_timeout_s": 2}));
    let admitted = decoder.admit(prompt(1), &params);
    let error = decoder.load(&admitted).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().ends_with("no byte came within peer_timeout_s, 2s"), "{error}");
    assert_eq!(decoder.scheduler.stats().pins, 0);
}

#[test]
fn a_read_that_fails_before_half_way_leaves_the_trap_for_the_next_read() {
    let lab = Lab::default();
    let blocks = RemoteBlocks::new(GROUP, 0..39, [1, 2, 3].map(RemoteBlockId::new).into());
    let from_silent_peer = start_fake(&lab, 1, FakeRank::FallsSilent(blocks), |_| ());
    let (trap, paused) = (ReadTrap::default(), Arc::new(AtomicBool::new(false)));
    let mut decoder = trap.install(|| lab.engine(json!({"peer_timeout_s": 2})));
    let (tell, resume) = (paused.clone(), trap.clone());
    trap.arm(Vec::new(), move |_, _| {
        tell.store(true, Ordering::SeqCst);
        resume.release();
    });

    let admitted = decoder.admit(prompt(1), &from_silent_peer);
    assert_eq!(decoder.load(&admitted).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(decoder.serve(admitted), 0);
    assert!(!paused.load(Ordering::SeqCst));

    let mut prefiller = lab.engine(json!({}));
    assert_eq!(decoder.decode(prompt(2), &prefiller.prefill(prompt(2))), 39);
    assert!(paused.load(Ordering::SeqCst));
}

/// A peer's connections are freed together with its plans and channels, so they stand for all of those.
#[test]
fn a_decoder_frees_what_it_kept_for_a_dead_peer_after_engine_ttl() {
    let lab = Lab::default();
    let (mut prefiller, mut decoder) =
        (lab.engine(json!({})), lab.engine(json!({"engine_ttl": 40})));
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
    lab.pass(TICK);
    drop(prefiller);

    // The scheduler is connected to the peer's scheduler, and the rank to that and to the peer's rank.
    lab.pass(seconds(39));
    assert_eq!(lab.network.open_client_ends(), 3);
    lab.pass(seconds(12));
    assert_eq!(lab.network.open_client_ends(), 0);
}

#[test]
fn a_prefiller_closes_a_connection_that_neither_asks_nor_reads_after_engine_ttl() {
    let lab = Lab::default();
    let mut prefiller = lab.engine(json!({"engine_ttl": 40, "peer_timeout_s": 1, "kv_lease_duration": 99, "first_rank_port": 2}));
    let lease = Handle::of(&prefiller.prefill(prompt(1))).lease.id;
    let [_idle, mut frozen] = [(); 2].map(|()| lab.block_on(lab.greet(2)).unwrap());
    // More than the connection can buffer.
    let runs = vec![(0, 31 * 1024, 1024); 1000];
    lab.block_on(frozen.write(&frame(&encode(&RankRequest::Read { lease, runs })))).unwrap();

    lab.pass(seconds(39));
    assert_eq!(lab.network.open_server_ends(), 2);
    lab.pass(seconds(3));
    assert_eq!(lab.network.open_server_ends(), 0);
}
