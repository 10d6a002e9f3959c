//! What the passing of time does to leases, reads and peers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kvrelay_core::plan::RemoteBlocks;
use kvrelay_core::{Clock, Coverage, ErrorKind, RegionId, RemoteBlockId, Result, TransferParams};
use pretty_assertions::assert_eq;

use super::fake_peer::{FakeDesk, INCARNATION, description, reply};
use crate::ReadTrap;
use crate::handle::LeaseRef;
use crate::lab::engine::{GROUP, prompt};
use crate::lab::{self, Lab, SMALL, TICK, lease_in, local};
use crate::secret::Nonce;
use crate::wire::{Client, Connection, EngineRequest, Listener, RankRequest, Service};

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[test]
fn a_dead_decoder_s_claim_keeps_the_blocks_for_one_lease_duration_and_no_longer() {
    let lab = Lab::new();
    let settings = lab.settings(r#"{"kv_lease_duration": 30}"#, None);
    let mut prefiller = lab.engine(&settings);
    let LeaseRef { address, lease, .. } = lease_in(&prefiller.prefill(prompt(1)), &settings);
    lab.pass(seconds(20));
    let claim = EngineRequest::Claim { lease, claim: Nonce([1; 16]), prefix: lab::prefix() };
    assert_eq!(lab.block_on(Client::new(address, settings).call(&claim)), Ok(seconds(30)));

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

/// They are one test because a process has one trap.
#[test]
fn a_read_that_is_half_done_survives_only_what_leaves_its_lease_standing() {
    const PORTS: &str = r#"{"port": 77, "first_rank_port": 78}"#;
    for (event, outcome) in [
        ("the prefiller drains for long enough", Ok(())),
        ("the prefiller's drain ends", Err("the lease has expired or was released")),
        ("the prefiller restarts on its old ports", Err("the lease has expired or was released")),
        ("the prefiller is reset", Err("the lease has expired or was released")),
        ("the decoder drains for long enough", Ok(())),
        ("the decoder's drain ends", Err("the engine is draining")),
    ] {
        let lab = Lab::new();
        let mut prefiller = lab.engine(&lab.settings(PORTS, None));
        let mut decoder = lab.engine(&lab.settings("{}", None));
        let admitted = decoder.admit(prompt(1), &prefiller.prefill(prompt(1)));
        let hit = decoder.lookup(&admitted, &Coverage::default());
        let (sprung, landed) =
            (Arc::new(AtomicBool::new(false)), 39 * SMALL.token_bytes() as u64 / 2);
        let tell = sprung.clone();
        let trap = ReadTrap::set(vec![prefiller.endpoint()], move |bytes, _| {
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
                prefiller = lab.engine(&lab.settings(PORTS, None));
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
        drop(trap);

        match (decoder.verdict(), outcome) {
            (Ok(39), Ok(())) => drop(decoder.complete(admitted, 39)),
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
    let lab = Lab::new();
    let settings = lab.settings("{}", None);
    let (mut prefiller, mut decoder) = (lab.engine(&settings), lab.engine(&settings));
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
    struct Silent;
    impl Service for Silent {
        type Request = RankRequest;

        async fn answer(&self, request: RankRequest, connection: &mut Connection) -> Result<()> {
            let blocks = [1, 2, 3].map(RemoteBlockId::new).into();
            if let RankRequest::Open { .. } = request {
                return reply(connection, [RemoteBlocks::new(GROUP, 0..39, blocks)]).await;
            }
            reply(connection, ()).await?;
            connection.write(&[0; 100]).await
        }
    }
    let lab = Lab::new();
    let settings = lab.settings(r#"{"peer_timeout_s": 2}"#, None);
    let desk = FakeDesk(serde_json::json!(description(SMALL, local(2))));
    lab.spawn(Listener::bind(&settings, 1).unwrap().serve(Arc::new(desk)));
    lab.spawn(Listener::bind(&settings, 2).unwrap().serve(Arc::new(Silent)));
    let handle = lab::handle(LeaseRef {
        address: local(1),
        incarnation: INCARNATION,
        lease: Nonce([2; 16]),
    });
    let mut decoder = lab.engine(&settings);
    let admitted = decoder.admit(prompt(1), &lab::params(handle.sign(&settings)));
    let error = decoder.load(&admitted).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().ends_with("no byte came within peer_timeout_s, 2s"), "{error}");
    assert_eq!(decoder.scheduler.stats().pins, 0);
}

/// Every client, and so every plan, channel and connection of a peer, refers to the settings.
#[test]
fn a_decoder_frees_what_it_kept_for_a_dead_peer_after_engine_ttl() {
    let lab = Lab::new();
    let settings = lab.settings(r#"{"engine_ttl": 40}"#, None);
    let mut decoder = lab.engine(&settings);
    lab.pass(TICK);
    let without_peers = Arc::strong_count(&settings);
    let mut prefiller = lab.engine(&lab.settings("{}", None));
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
    drop(prefiller);

    // The scheduler has a client for the peer's engine, and the rank has that and one for its rank.
    lab.pass(seconds(39));
    assert_eq!(Arc::strong_count(&settings), without_peers + 3);
    lab.pass(seconds(12));
    assert_eq!(Arc::strong_count(&settings), without_peers);
}

#[test]
fn a_prefiller_closes_a_connection_that_neither_asks_nor_reads_after_engine_ttl() {
    let lab = Lab::new();
    let keys =
        r#"{"engine_ttl": 40, "peer_timeout_s": 1, "kv_lease_duration": 99, "first_rank_port": 2}"#;
    let settings = lab.settings(keys, None);
    let mut prefiller = lab.engine(&settings);
    let lease = lease_in(&prefiller.prefill(prompt(1)), &settings).lease;
    let without_peers = Arc::strong_count(&settings);
    let [_idle, mut frozen] = [(); 2].map(|()| lab.block_on(lab.greet(2, &settings)).unwrap());
    // More than the connection's window.
    let runs = vec![(RegionId::new(0), 31 * 1024, 1024); 1000];
    lab.block_on(frozen.send(&RankRequest::Read { lease, runs })).unwrap();

    lab.pass(seconds(39));
    assert_eq!(Arc::strong_count(&settings), without_peers + 2);
    lab.pass(seconds(3));
    assert_eq!(Arc::strong_count(&settings), without_peers);
}
