//! Each limit admits what it promises, and refuses more without allocating for it.

use std::sync::Arc;

use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::{RegionId, Result};
use pretty_assertions::assert_eq;
use serde::de::IgnoredAny;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::allocations::measure;
use crate::config::Settings;
use crate::handle::{Handle, MAX_FIELD_BYTES, MAX_HANDLES};
use crate::lab::engine::{Engine, prompt};
use crate::lab::{self, Lab, SMALL, TICK, lease_in, local};
use crate::secret::Nonce;
use crate::tcp::{NAME, RUNS_PER_REQUEST};
use crate::wire::limits::{
    MAX_CONNECTIONS, MAX_NESTING, MAX_RANKS, MAX_REPLY_BYTES, MAX_REQUEST_BYTES, decode,
};
use crate::wire::network::Stream;
use crate::wire::{
    Client, Connection, Description, EngineRequest, Listener, RankDescription, RankRequest, Service,
};

const PORT: u16 = 1;
const RANK_PORT: u16 = 2;
/// Room for an error's text and a task, and for no buffer.
const LITTLE: usize = 4096;

fn prefiller(lab: &Lab) -> (Engine, Arc<Settings>) {
    let ports = format!(r#"{{"port": {PORT}, "first_rank_port": {RANK_PORT}}}"#);
    (lab.engine(&lab.settings(&ports, None)), lab.settings("{}", None))
}

fn is_closed(lab: &Lab, stream: &mut Stream) -> bool {
    lab.block_on(async { timeout(TICK, stream.read_to_end(&mut Vec::new())).await.is_ok() })
}

fn assert_answers(lab: &Lab, engine: &mut Connection) {
    lab.block_on(engine.send(&EngineRequest::Ping)).unwrap();
    assert!(lab.block_on(engine.receive::<Result<Nonce>>(MAX_REPLY_BYTES)).unwrap().is_ok());
}

#[test]
fn a_request_is_refused_by_its_length_and_gets_no_room_for_what_it_only_announces() {
    let lab = Lab::new();
    let (_prefiller, settings) = prefiller(&lab);
    for port in [PORT, RANK_PORT] {
        for (len, hangs_up, room) in
            [(MAX_REQUEST_BYTES + 1, true, LITTLE), (MAX_REQUEST_BYTES, false, 10 * LITTLE)]
        {
            let mut connection = lab.block_on(lab.greet(port, &settings)).unwrap();
            let (answer, allocated) = measure(|| {
                lab.block_on(async {
                    connection.write(&(len as u32).to_be_bytes()).await.unwrap();
                    connection.fill(&mut [0], TICK).await
                })
            });
            assert_eq!(answer == Ok(0), hangs_up, "{answer:?}");
            assert!(allocated < room, "{allocated} bytes for a frame of {len}");
        }
    }
}

#[test]
fn the_largest_read_fits_a_request() {
    let runs = vec![(RegionId::new(u32::MAX), u64::MAX, u64::MAX); RUNS_PER_REQUEST];
    let request = rmp_serde::to_vec(&RankRequest::Read { lease: Nonce([0; 16]), runs }).unwrap();
    assert!(request.len() <= MAX_REQUEST_BYTES, "{}", request.len());
}

#[test]
fn a_reply_is_refused_by_its_length() {
    struct Boaster;
    impl Service for Boaster {
        type Request = EngineRequest;

        async fn answer(&self, request: EngineRequest, connection: &mut Connection) -> Result<()> {
            match request {
                EngineRequest::Ping => connection.send(&Result::<()>::Ok(())).await,
                _ => connection.write(&(MAX_REPLY_BYTES as u32 + 1).to_be_bytes()).await,
            }
        }
    }
    let lab = Lab::new();
    let settings = lab.settings("{}", None);
    lab.spawn(Listener::bind(&settings, PORT).unwrap().serve(Arc::new(Boaster)));
    let client = Client::new(local(PORT), settings);
    lab.block_on(client.call::<()>(&EngineRequest::Ping)).unwrap();
    let (reply, allocated) = measure(|| lab.block_on(client.call::<()>(&EngineRequest::Describe)));
    let error = reply.unwrap_err().to_string();
    assert!(error.ends_with("a frame has 67108865 bytes, and the most is 67108864"), "{error}");
    assert!(allocated < LITTLE, "{allocated}");
}

#[test]
fn ranks_are_refused_by_their_number() {
    let (cache, rank) = SMALL.describe();
    let address = RankDescription { address: local(RANK_PORT), transport: Vec::new() };
    let description = |described: usize, served: usize| {
        let layout = (cache.identity(), 1, vec![&rank; described]);
        rmp_serde::to_vec(&(Nonce([1; 16]), NAME, layout, vec![&address; served])).unwrap()
    };
    let most: Description = decode(&description(MAX_RANKS, MAX_RANKS)).unwrap();
    assert_eq!(most.layout.ranks().len(), 1024);
    assert!(CacheLayout::new(&cache, vec![rank.clone(); MAX_RANKS + 1]).is_err());

    let (_, one_rank) = measure(|| decode::<Description>(&description(1, 1)).unwrap());
    for bytes in [description(MAX_RANKS + 1, 1), description(1, MAX_RANKS + 1)] {
        let (decoded, allocated) = measure(|| decode::<Description>(&bytes));
        assert_eq!(decoded.unwrap_err().to_string(), "it has 1025 ranks, and the most is 1024");
        assert!(allocated < one_rank + LITTLE, "{allocated}");
    }
}

#[test]
fn nesting_is_refused_at_its_first_level_too_many() {
    let nested = |levels| [vec![0x91; levels], vec![0]].concat();
    assert!(decode::<IgnoredAny>(&nested(MAX_NESTING)).is_ok());
    assert!(decode::<IgnoredAny>(&nested(MAX_NESTING + 1)).is_err());

    // A struct may come as a map, and the value of an unknown key may be anything.
    let hidden = [&b"\x81\xa1?"[..], &nested(MAX_REQUEST_BYTES)].concat();
    let (decoded, allocated) = measure(|| decode::<Description>(&hidden));
    assert_eq!(
        (decoded.unwrap_err().to_string(), allocated),
        ("depth limit exceeded".to_owned(), 0)
    );
}

#[test]
fn handles_are_refused_by_their_size_and_number_before_any_is_decoded() {
    let lab = Lab::new();
    let (mut prefiller, settings) = prefiller(&lab);
    let handle = lab::handle(lease_in(&prefiller.prefill(prompt(1)), &settings)).sign(&settings);
    let padded = |bytes: usize| format!("{handle},{}", "x".repeat(bytes - handle.len() - 1));
    let repeated = |times| vec![&*handle; times].join(",");
    for (most, more, refusal) in [
        (
            padded(MAX_FIELD_BYTES),
            padded(MAX_FIELD_BYTES + 1),
            "65537 bytes, and the most is 65536",
        ),
        (repeated(MAX_HANDLES), repeated(MAX_HANDLES + 1), "65 handles, and the most is 64"),
    ] {
        assert!(Handle::find(&lab::params(most), NAME, &settings).0.is_ok());
        let params = lab::params(more);
        let ((found, spares), allocated) = measure(|| Handle::find(&params, NAME, &settings));
        assert_eq!(found.unwrap_err().to_string(), format!("kvrelay_handle has {refusal}"));
        assert!(spares.is_empty() && allocated < LITTLE, "{allocated}");
    }
}

#[test]
fn strangers_that_fill_a_port_get_no_buffers_and_make_way_for_a_peer() {
    let lab = Lab::new();
    let (mut prefiller, settings) = prefiller(&lab);
    let (params, mut decoder) = (prefiller.prefill(prompt(1)), lab.engine(&settings));
    let (mut strangers, allocated) = measure(|| {
        let dial = |_| lab.block_on(lab.dial(PORT));
        let strangers: Vec<_> = (0..MAX_CONNECTIONS).map(dial).collect();
        lab.pass(TICK);
        strangers
    });
    assert!(allocated < MAX_CONNECTIONS * LITTLE, "{allocated}");
    assert_eq!(decoder.decode(prompt(1), &params), 39);

    let [oldest, .., newest] = &mut strangers[..] else { unreachable!() };
    assert!(is_closed(&lab, oldest) && !is_closed(&lab, newest));
    lab.pass(settings.peer_timeout);
    assert!(is_closed(&lab, newest));
}

#[test]
fn the_older_strangers_make_way_when_descriptors_run_out() {
    let lab = Lab::new();
    let (_prefiller, settings) = prefiller(&lab);
    let mut peer = lab.block_on(lab.greet(PORT, &settings)).unwrap();
    let strangers = [(); 4].map(|()| lab.block_on(lab.dial(PORT)));
    lab.network.fail_an_accept(PORT);
    let closed = strangers.map(|mut stranger| is_closed(&lab, &mut stranger));
    assert_eq!(closed, [true, true, false, false]);
    assert_answers(&lab, &mut peer);
}

#[test]
fn a_port_that_is_full_of_peers_refuses_the_next_and_serves_the_others() {
    let lab = Lab::new();
    let (_prefiller, settings) = prefiller(&lab);
    let greet = || lab.block_on(lab.greet(PORT, &settings));
    let mut peers: Vec<_> = (0..MAX_CONNECTIONS).map(|_| greet().unwrap()).collect();
    assert_eq!(lab.network.take_dialled().len(), 16_384);
    let (refused, allocated) = measure(greet);
    assert!(refused.is_err() && allocated < LITTLE, "{allocated}");
    assert_answers(&lab, &mut peers[0]);
    peers.pop();
    lab.pass(TICK);
    assert!(greet().is_ok());
}
