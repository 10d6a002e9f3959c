//! Those without the secret or a standing lease get no data, and cannot make an engine dial.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use kvrelay::Stack;
use kvrelay_core::{RegionId, TransferParams};
use pretty_assertions::assert_eq;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::config::tests::resolve;
use crate::handle::LeaseRef;
use crate::lab::engine::{Engine, prompt};
use crate::lab::{self, Lab, SMALL, TICK, lease_in, local};
use crate::secret::{Nonce, SECRET_VARIABLE, TAG_BYTES};
use crate::wire::{Client, RankRequest};

const SECRET: &str = "the-right-shared-secret";
const WRONG_SECRET: &str = "the-wrong-shared-secret";

/// A real port, which notes whether anyone has dialled it.
struct Bait(TcpListener);

impl Bait {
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
    let [right, wrong, none] = [SECRET, WRONG_SECRET, ""]
        .map(|secret| resolve("{}", &[(SECRET_VARIABLE, secret)]).unwrap());
    let (bait, control) = (Bait::new(), Bait::new());

    let genuine = prefiller.prefill(prompt(1));
    let to = |bait: &Bait| {
        lab::handle(LeaseRef { address: local(bait.port()), ..lease_in(&genuine, &right) })
    };
    let field = genuine.text(TransferParams::HANDLES).unwrap().unwrap();
    // The tag is the last 43 characters, give or take a few bits.
    let (body, tag) = (to(&bait).sign(&wrong), &field[field.len() - 43..]);
    let spliced = format!("{}{tag}", &body[..body.len() - 43]);
    let forgeries = [to(&bait).sign(&wrong), to(&bait).sign(&none), spliced];
    for forged in &forgeries {
        assert_eq!(decoder.decode(prompt(1), &lab::params(forged)), 0);
        decoder.scheduler.reject(lab::params(forged));
    }
    assert_eq!(decoder.counter("bytes_pulled"), 0);

    // Beside a genuine handle they would be spare leases, which are released. vLLM's keys that
    // give an address are not read at all.
    let mixed = lab::params(format!("{},{field}", forgeries.join(",")))
        .with_text("remote_host", "127.0.0.1")
        .with_number("remote_port", bait.port().into());
    assert_eq!(decoder.decode(prompt(1), &mixed), 39);
    prefiller.until_unpinned();

    decoder.scheduler.reject(lab::params(to(&control).sign(&right)));
    decoder.until(|_| control.was_dialled().then_some(()));
    assert!(!bait.was_dialled());
}

#[test]
fn a_replayed_or_expired_handle_gets_no_byte_and_reaches_only_its_own_prefiller() {
    for replayed in [true, false] {
        let lab = Lab::new();
        let settings = lab.settings("{}", Some(SECRET));
        let ports = lab.settings(r#"{"port": 1, "first_rank_port": 2}"#, Some(SECRET));
        let (mut prefiller, mut decoder) = (lab.engine(&ports), lab.engine(&settings));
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
            dialled.iter().all(|address| [local(1), local(2)].contains(address)),
            "{dialled:?}"
        );

        // Nor does its name get the bytes that were its own, or those of the lease that stands.
        let (lease, rank) = (lease_in(&old, &settings).lease, Client::new(local(2), settings));
        for block in [31, 25] {
            let runs = vec![(RegionId::new(0), block * 1024, 1024)];
            let error =
                lab.block_on(rank.call::<()>(&RankRequest::Read { lease, runs })).unwrap_err();
            assert!(
                error.to_string().ends_with("the lease has expired or was released"),
                "{error}"
            );
        }
        assert_eq!(decoder.serve(other), 39);
    }
}

#[test]
fn a_rank_tells_nothing_to_one_who_knows_a_lease_and_not_the_secret() {
    let lab = Lab::new();
    let settings = lab.settings("{}", Some(SECRET));
    let mut prefiller = lab.engine(&lab.settings(r#"{"first_rank_port": 2}"#, Some(SECRET)));
    let params = prefiller.prefill(prompt(1));
    let (lease, runs) =
        (lease_in(&params, &settings).lease, vec![(RegionId::new(0), 31 * 1024, 1024)]);
    let read = rmp_serde::to_vec(&RankRequest::Read { lease, runs }).unwrap();

    for secret in [Some(WRONG_SECRET), None] {
        let refusal = lab.block_on(lab.greet(2, &lab.settings("{}", secret))).err().unwrap();
        assert_eq!(refusal.to_string(), "the peer has another shared secret");
    }
    // This one sends the rank's own greeting back, and asks without waiting to be believed.
    let answer = lab.block_on(async {
        let (mut stream, mut greeting, mut answer) = (lab.dial(2).await, [0; 28], Vec::new());
        stream.read_exact(&mut greeting).await.unwrap();
        let (proofs, len) = ([0; 2 * TAG_BYTES], (read.len() as u32).to_be_bytes());
        stream.write_all(&[&greeting[..], &proofs, &len, &read].concat()).await.unwrap();
        stream.read_to_end(&mut answer).await.unwrap();
        answer
    });
    assert_eq!(answer, [0; TAG_BYTES]);
    assert_eq!(lab.engine(&settings).decode(prompt(1), &params), 39);
}

/// Each client refers to the settings.
#[test]
fn handles_for_other_prompts_leave_nothing_behind_of_the_peers_that_they_name() {
    let lab = Lab::new();
    let settings = lab.settings("{}", None);
    let mut decoder = lab.engine(&settings);
    lab.pass(TICK);
    let without_peers = Arc::strong_count(&settings);
    for number in 0..100 {
        let (incarnation, lease) = (Nonce([number; 16]), Nonce([0; 16]));
        let handle = lab::handle(LeaseRef { address: local(1), incarnation, lease });
        decoder.scheduler.reject(lab::params(handle.sign(&settings)));
    }
    lab.pass(TICK);
    assert_eq!(lab.network.take_dialled().len(), 100);
    assert_eq!(Arc::strong_count(&settings), without_peers);
}

#[test]
fn debug_output_has_neither_the_secret_nor_its_key_nor_a_lease_s_name() {
    let lab = Lab::new();
    let settings = lab.settings("{}", Some(SECRET));
    let stack = Stack::new(lab::connector(settings.clone()));
    let mut prefiller = lab.start(SMALL, stack.clone()).unwrap();
    let handle = lab::handle(lease_in(&prefiller.prefill(prompt(1)), &settings));
    let scheduler = &prefiller.scheduler;
    let text = format!(
        "{stack:?} {:?} {handle:?} {scheduler:?} {:?}",
        stack.connector(),
        scheduler.health()
    );
    assert!(text.contains("Secrets { set: true, .. }") && !text.contains(SECRET), "{text}");
    let key = blake3::derive_key("kvrelay handoff v1 shared secret", SECRET.as_bytes());
    for bytes in [&key[..8], &handle.at.lease.0[..8]] {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let list = format!("{bytes:?}");
        assert!(!text.contains(&hex) && !text.contains(list.trim_matches(['[', ']'])), "{text}");
    }
}
