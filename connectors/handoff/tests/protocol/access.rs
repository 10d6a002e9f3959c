//! Without the shared secret or a valid lease, a client gets no data and cannot make an engine open
//! a connection.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::Duration;

use kvrelay::Stack;
use kvrelay_core::TransferParams;
use kvrelay_testing_handoff::engine::{Engine, prompt};
use kvrelay_testing_handoff::lab::{self, Lab, SMALL, TICK, local};
use kvrelay_testing_handoff::wire::{
    Connection, GREETING_BYTES, Handle, LeaseRef, NO_SECRET, Nonce, RankRequest, TAG_BYTES, encode,
    frame, key_of, params,
};
use pretty_assertions::assert_eq;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const SECRET: &str = "the-right-shared-secret";
const WRONG_SECRET: &str = "the-wrong-shared-secret";

/// A real port, which notes whether anyone has dialled it.
struct WatchedPort(TcpListener);

impl WatchedPort {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    fn was_dialled(&self) -> bool {
        !self.0.accept().is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock)
    }
}

#[test]
fn only_a_handle_signed_with_the_secret_makes_a_decoder_dial() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, SECRET).unwrap();
    let [mut prefiller, mut decoder] =
        [(); 2].map(|()| Engine::tcp(json!({"shared_secret_file": file.path()})));
    let (watched, control) = (WatchedPort::new(), WatchedPort::new());

    let genuine = prefiller.prefill(prompt(1));
    let to = |watched: &WatchedPort| {
        lab::handle(LeaseRef { address: local(watched.port()), ..Handle::of(&genuine).lease })
    };
    let field = genuine.text(TransferParams::HANDLES).unwrap().unwrap();
    // The tag is the last 43 characters, give or take a few bits.
    let (body, tag) = (to(&watched).sign(WRONG_SECRET), &field[field.len() - 43..]);
    let spliced = format!("{}{tag}", &body[..body.len() - 43]);
    let forgeries = [to(&watched).sign(WRONG_SECRET), to(&watched).sign(NO_SECRET), spliced];
    for forged in &forgeries {
        assert_eq!(decoder.decode(prompt(1), &params(forged)), 0);
        decoder.scheduler.reject(params(forged));
    }
    assert_eq!(decoder.counter("bytes_pulled"), 0);

    // Beside a genuine handle they would be spare leases, which are released. vLLM's keys that
    // give an address are not read at all.
    let mixed = params(format!("{},{field}", forgeries.join(",")))
        .with_text("remote_host", "127.0.0.1")
        .with_number("remote_port", watched.port().into());
    assert_eq!(decoder.decode(prompt(1), &mixed), 39);
    prefiller.until_unpinned();

    decoder.scheduler.reject(params(to(&control).sign(SECRET)));
    decoder.until(|_| control.was_dialled().then_some(()));
    assert!(!watched.was_dialled());
}

#[test]
fn a_replayed_or_expired_handle_gets_no_byte_and_reaches_only_its_own_prefiller() {
    for replayed in [true, false] {
        let lab = Lab::with_secret(SECRET);
        let mut prefiller = lab.engine(json!({"port": 1, "first_rank_port": 2}));
        let mut decoder = lab.engine(json!({}));
        let old = prefiller.prefill(prompt(1));
        if replayed {
            assert_eq!(decoder.decode(prompt(1), &old), 39);
        } else {
            lab.pass(Duration::from_secs(31));
        }
        prefiller.until_unpinned();
        let (pulled, other) = (decoder.counter("bytes_pulled"), prefiller.prefill(prompt(2)));
        let other = decoder.admit(prompt(2), &other);

        assert_eq!(decoder.decode(prompt(1), &old), 0);
        assert_eq!(decoder.counter("bytes_pulled"), pulled);
        let dialled = lab.network.take_dialled();
        assert!(
            dialled.iter().all(|(host, port)| host == "127.0.0.1" && [1, 2].contains(port)),
            "{dialled:?}"
        );

        // The old lease's id gets neither its former blocks nor those of the valid lease.
        let lease = Handle::of(&old).lease.id;
        for block in [31, 25] {
            let read = RankRequest::Read { lease, runs: vec![(0, block * 1024, 1024)] };
            assert_eq!(
                lab.call::<()>(2, &read).unwrap_err(),
                "the lease has expired or was released"
            );
        }
        assert_eq!(decoder.serve(other), 39);
    }
}

#[test]
fn a_rank_tells_nothing_to_one_who_knows_a_lease_and_not_the_secret() {
    let lab = Lab::with_secret(SECRET);
    let mut prefiller = lab.engine(json!({"first_rank_port": 2}));
    let params = prefiller.prefill(prompt(1));
    let lease = Handle::of(&params).lease.id;
    let read = frame(&encode(&RankRequest::Read { lease, runs: vec![(0, 31 * 1024, 1024)] }));

    for secret in [WRONG_SECRET, NO_SECRET] {
        let greeted =
            lab.block_on(async { Connection::as_client(lab.dial(2).await, secret).await });
        assert_eq!(greeted.err().unwrap().kind(), ErrorKind::PermissionDenied);
    }
    // This client echoes the rank's own greeting, and sends its request without waiting for a proof.
    let answer = lab.block_on(async {
        let (mut stream, mut greeting, mut answer) =
            (lab.dial(2).await, [0; GREETING_BYTES], Vec::new());
        stream.read_exact(&mut greeting).await.unwrap();
        stream.write_all(&[&greeting[..], &[0; 2 * TAG_BYTES], &read].concat()).await.unwrap();
        stream.read_to_end(&mut answer).await.unwrap();
        answer
    });
    assert_eq!(answer, [0; TAG_BYTES]);
    assert_eq!(lab.engine(json!({})).decode(prompt(1), &params), 39);
}

/// A peer that the decoder remembered would keep its connection open.
#[test]
fn handles_for_other_prompts_leave_nothing_behind_of_the_peers_that_they_name() {
    let lab = Lab::default();
    let (_prefiller, mut decoder) = (lab.engine(json!({"port": 1})), lab.engine(json!({})));
    for number in 0..100 {
        let (incarnation, id) = (Nonce([number; 16]), Nonce([0; 16]));
        let handle = lab::handle(LeaseRef { address: local(1), incarnation, id });
        decoder.scheduler.reject(params(handle.sign(NO_SECRET)));
    }
    lab.pass(TICK);
    assert_eq!(lab.network.take_dialled().len(), 100);
    assert_eq!(lab.network.open_client_ends(), 0);
}

#[test]
fn debug_output_has_neither_the_secret_nor_its_key_nor_a_lease_s_name() {
    let lab = Lab::with_secret(SECRET);
    let stack = Stack::new(lab.connector(json!({})));
    let mut prefiller = lab.start(SMALL, stack.clone()).unwrap();
    let lease = Handle::of(&prefiller.prefill(prompt(1))).lease.id;
    let scheduler = &prefiller.scheduler;
    let text = format!("{stack:?} {:?} {scheduler:?} {:?}", stack.connector(), scheduler.health());
    assert!(text.contains("Secrets { set: true, .. }") && !text.contains(SECRET), "{text}");
    let key = key_of(SECRET);
    for bytes in [&key[..8], &lease.0[..8]] {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let list = format!("{bytes:?}");
        assert!(!text.contains(&hex) && !text.contains(list.trim_matches(['[', ']'])), "{text}");
    }
}
