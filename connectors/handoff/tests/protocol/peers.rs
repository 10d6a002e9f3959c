//! Peers that are down, cannot pair, have another secret, or are no peers at all.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;

use kvrelay::connector::Status;
use kvrelay::{Dtype, Retention};
use kvrelay_testing_handoff::engine::{Engine, MODEL, Model, pair, prompt};
use pretty_assertions::assert_eq;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::net::TcpSocket;

use crate::one_sided;

/// Models that cannot pair with [`MODEL`], each with what a decoder of that one must say.
const UNLIKE: [(Model, &str); 4] = [
    (Model { name: "huge", ..MODEL }, "the model is `huge` on the prefiller and `tiny` on"),
    (Model { dtype: Dtype::F16, ..MODEL }, "the dtype is f16 on the prefiller and bf16 on"),
    (Model { head_dim: 16, ..MODEL }, "size (channels in a shard) is 16 on the prefiller and 8 on"),
    (
        Model { retention: Retention::Window(32), ..MODEL },
        "the retention is a window of 32 on the prefiller and full attention on",
    ),
];

#[track_caller]
fn assert_never_healthy_with(peer: &str, mut extra: Value, cause: &str) {
    extra["peers"] = json!([peer]);
    let error = Engine::tcp(extra).until_unhealthy().to_string();
    assert!(error.contains(peer) && error.contains(cause), "{error}");
}

fn greeting(version: u32) -> Vec<u8> {
    [&b"kvrelay\0"[..], &version.to_be_bytes(), &[0; 16]].concat()
}

#[test]
fn an_engine_is_not_ready_until_its_peer_is_up() {
    // Bound but not listening, it refuses connections and keeps others off the port.
    let reserved = TcpSocket::new_v4().unwrap();
    reserved.set_reuseaddr(true).unwrap();
    reserved.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = reserved.local_addr().unwrap();

    let mut decoder = Engine::tcp(json!({"peers": [address.to_string()]}));
    decoder.until(|decoder| match decoder.status() {
        Status::NotReady(why) => why.to_string().contains("cannot connect").then_some(()),
        status => panic!("it reports {status:?}"),
    });
    let mut prefiller = Engine::tcp(json!({"port": address.port()}));
    decoder.until(|decoder| (decoder.status() == Status::Healthy).then_some(()));
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
}

#[test]
fn peers_pair_and_hand_off_by_dns_name() {
    let by_name = json!({"bind_host": "127.0.0.1", "advertised_host": "localhost"});
    let mut prefiller = Engine::tcp(by_name.clone());
    assert!(prefiller.endpoint().starts_with("localhost:"));
    let mut decoder = Engine::tcp(json!({"peers": [prefiller.endpoint()]}));
    decoder.until(|decoder| (decoder.status() == Status::Healthy).then_some(()));
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
    prefiller.until_unpinned();

    let (model, cause) = UNLIKE[0];
    let unlike = Engine::of_model(model, by_name);
    let error = Engine::tcp(json!({"peers": [unlike.endpoint()]})).until_unhealthy().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn an_engine_is_never_healthy_with_a_peer_of_another_cache_or_transport() {
    for (model, cause) in UNLIKE {
        let peer = Engine::of_model(model, json!({}));
        assert_never_healthy_with(&peer.endpoint(), json!({}), cause);
    }
    let peer = one_sided::engine(Arc::default());
    let cause = "the connector is SharedMemoryConnector on the peer and TcpConnector here";
    assert_never_healthy_with(&peer.endpoint(), json!({}), cause);
}

#[test]
fn an_engine_is_never_healthy_with_a_peer_of_another_protocol() {
    for (answer, cause) in [
        (greeting(7), "the wire version is 7 on the peer and 1 here"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(), "does not speak kvrelay's handoff protocol"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let peer = std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(&answer).unwrap();
            (listener, stream)
        });
        assert_never_healthy_with(&address, json!({}), cause);
        peer.join().unwrap();
    }
}

#[test]
fn an_unknown_peer_that_cannot_pair_costs_a_recompute_and_is_let_go() {
    let (mut prefiller, mut decoder) = pair();
    for (model, _) in UNLIKE {
        let mut stranger = Engine::of_model(model, json!({}));
        // The second request meets the refusal that the first has left behind.
        for text in [1, 2] {
            assert_eq!(decoder.decode(prompt(text), &stranger.prefill(prompt(text))), 0);
        }
        stranger.until_unpinned();
        assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
    }
    let stats = decoder.scheduler.stats();
    assert_eq!((stats.remote_prefills_missed, stats.failed_loads), (2 * UNLIKE.len() as u64, 0));
    assert_eq!(decoder.status(), Status::Healthy);
}

#[test]
fn a_handle_of_another_transport_misses_and_frees_the_prefiller() {
    let (_, mut decoder) = pair();
    let mut prefiller = one_sided::engine(Arc::default());
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 0);
    assert_eq!(decoder.scheduler.stats().remote_prefills_missed, 1);
    prefiller.until_unpinned();
    assert_eq!(prefiller.scheduler.health().total("leases_expired"), 0);
}

#[test]
fn a_peer_that_was_reset_serves_new_handles_and_no_old_one() {
    let (mut prefiller, mut decoder) = pair();
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
    let old = prefiller.prefill(prompt(2));
    prefiller.scheduler.reset(MODEL.describe().0.identity().clone());
    prefiller.until_unpinned();
    assert_eq!(decoder.decode(prompt(2), &old), 0);
    assert_eq!(decoder.decode(prompt(3), &prefiller.prefill(prompt(3))), 39);
}

#[test]
fn only_the_shared_secret_opens_a_prefiller() {
    let files = ["the-right-shared-secret", "the-wrong-shared-secret"].map(|secret| {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, secret).unwrap();
        file
    });
    let [right, wrong] = files.each_ref().map(|file| json!({"shared_secret_file": file.path()}));
    let mut prefiller = Engine::tcp(right.clone());
    let params = prefiller.prefill(prompt(1));
    for extra in [wrong, json!({})] {
        let mut outsider = Engine::tcp(extra.clone());
        assert_eq!(outsider.decode(prompt(1), &params), 0);
        assert_eq!(outsider.scheduler.stats().remote_prefills_missed, 1);
        assert_never_healthy_with(&prefiller.endpoint(), extra, "another shared secret");
    }
    assert_eq!(Engine::tcp(right).decode(prompt(1), &params), 39);
}

#[test]
fn noise_on_the_port_disturbs_nothing() {
    let (mut prefiller, mut decoder) = pair();
    let params = prefiller.prefill(prompt(1));
    let connect = || TcpStream::connect(prefiller.endpoint()).unwrap();
    let _silent = [(); 20].map(|()| connect());
    for noise in [
        Vec::new(),
        b"GET /health HTTP/1.1\r\n\r\n".to_vec(),
        vec![0xff; 100_000],
        greeting(1)[..10].to_vec(),
        greeting(2),
        [greeting(1), vec![0xff; 1000]].concat(),
    ] {
        // The prefiller hangs up, and may do so before all is sent.
        let mut stream = connect();
        let _ = stream.write_all(&noise).and_then(|()| stream.shutdown(Shutdown::Write));
        let _ = stream.read_to_end(&mut Vec::new());
    }
    assert_eq!(decoder.decode(prompt(1), &params), 39);
    prefiller.until_unpinned();
    assert_eq!(prefiller.status(), Status::Healthy);
}
