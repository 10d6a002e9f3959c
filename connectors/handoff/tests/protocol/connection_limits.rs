//! A port's limits on connections and on the size of a request. What exceeds them is refused
//! without allocating for it.

use std::time::Duration;

use kvrelay_handoff::unstable::Stream;
use kvrelay_testing_handoff::allocations::measure;
use kvrelay_testing_handoff::engine::{Engine, prompt};
use kvrelay_testing_handoff::lab::{Lab, TICK};
use kvrelay_testing_handoff::wire::{Connection, EngineRequest, Nonce};
use pretty_assertions::assert_eq;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

const PORT: u16 = 1;
const RANK_PORT: u16 = 2;
const MAX_CONNECTIONS: usize = 16_384;
const MAX_REQUEST_BYTES: usize = 1 << 20;
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// Room for an error's text and a task, but not for a buffer.
const LITTLE: usize = 4096;

fn prefiller(lab: &Lab) -> Engine {
    lab.engine(json!({"port": PORT, "first_rank_port": RANK_PORT}))
}

fn is_closed(lab: &Lab, stream: &mut Stream) -> bool {
    lab.block_on(async { timeout(TICK, stream.read_to_end(&mut Vec::new())).await.is_ok() })
}

fn assert_answers(lab: &Lab, engine: &mut Connection) {
    lab.block_on(engine.call::<Nonce>(&EngineRequest::Ping)).unwrap();
}

#[test]
fn a_request_is_refused_by_its_length_and_gets_no_room_for_what_it_only_announces() {
    let lab = Lab::default();
    let _prefiller = prefiller(&lab);
    for port in [PORT, RANK_PORT] {
        for (len, hangs_up, room) in
            [(MAX_REQUEST_BYTES + 1, true, LITTLE), (MAX_REQUEST_BYTES, false, 10 * LITTLE)]
        {
            let mut connection = lab.block_on(lab.greet(port)).unwrap();
            let (answer, allocated) = measure(|| {
                lab.block_on(async {
                    connection.write(&(len as u32).to_be_bytes()).await.unwrap();
                    connection.fill(&mut [0], TICK).await
                })
            });
            assert_eq!(answer == Some(0), hangs_up, "{answer:?}");
            assert!(allocated < room, "{allocated} bytes for a frame of {len}");
        }
    }
}

#[test]
fn unauthenticated_connections_that_fill_a_port_get_no_buffers_and_make_way_for_a_peer() {
    let lab = Lab::default();
    let mut prefiller = prefiller(&lab);
    let (params, mut decoder) = (prefiller.prefill(prompt(1)), lab.engine(json!({})));
    let (mut silent, allocated) = measure(|| {
        let dial = |_| lab.block_on(lab.dial(PORT));
        let silent: Vec<_> = (0..MAX_CONNECTIONS).map(dial).collect();
        lab.pass(TICK);
        silent
    });
    assert!(allocated < MAX_CONNECTIONS * LITTLE, "{allocated}");
    assert_eq!(decoder.decode(prompt(1), &params), 39);

    let [oldest, .., newest] = &mut silent[..] else { unreachable!() };
    assert!(is_closed(&lab, oldest) && !is_closed(&lab, newest));
    lab.pass(DEFAULT_PEER_TIMEOUT);
    assert!(is_closed(&lab, newest));
}

#[test]
fn the_older_unauthenticated_connections_make_way_when_descriptors_run_out() {
    let lab = Lab::default();
    let _prefiller = prefiller(&lab);
    let mut peer = lab.block_on(lab.greet(PORT)).unwrap();
    let silent = [(); 4].map(|()| lab.block_on(lab.dial(PORT)));
    lab.network.fail_an_accept(PORT);
    let closed = silent.map(|mut stream| is_closed(&lab, &mut stream));
    assert_eq!(closed, [true, true, false, false]);
    assert_answers(&lab, &mut peer);
}

#[test]
fn a_port_that_is_full_of_peers_refuses_the_next_and_serves_the_others() {
    let lab = Lab::default();
    let _prefiller = prefiller(&lab);
    let greet = || lab.block_on(lab.greet(PORT));
    let mut peers: Vec<_> = (0..MAX_CONNECTIONS).map(|_| greet().unwrap()).collect();
    assert_eq!(lab.network.take_dialled().len(), 16_384);
    let (refused, allocated) = measure(greet);
    assert!(refused.is_err() && allocated < LITTLE, "{allocated}");
    assert_answers(&lab, &mut peers[0]);
    peers.pop();
    lab.pass(TICK);
    assert!(greet().is_ok());
}
