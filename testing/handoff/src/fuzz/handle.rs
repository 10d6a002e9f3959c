//! Gives the input to a real decoder as `kv_transfer_params`, while a real prefiller keeps two
//! leases.
//!
//! The first byte of an input holds flags that say whether the engines share a secret, and what the
//! rest of the input is.

use std::net::IpAddr;

use kvrelay_core::TransferParams;
use serde_json::json;

use super::{INCARNATION, LEASE, assert_no_panic, join, replace, split, widen};
use crate::engine::prompt;
use crate::lab::{self, Lab, local};
use crate::wire::{Handle, LeaseRef, NO_SECRET, encode, params, sign_body};

const PORT: u16 = 1;
const WITH_SECRET: u8 = 1;
/// The rest of the input is bodies of handles, which the target signs as a prefiller would. Without
/// this flag it is JSON text.
const SIGNED: u8 = 2;
/// The decoder turns the request away before admission.
const REJECTED: u8 = 4;

/// A genuine handle: alone, among others, and in a router's JSON.
pub fn seeds() -> Vec<Vec<u8>> {
    let ours = lab::handle(LeaseRef { address: local(PORT), incarnation: INCARNATION, id: LEASE });
    let twin = Handle { connector: "twin".to_owned(), ..ours.clone() };
    let other = Handle { transport: "NixlConnector".to_owned(), ..ours.clone() };
    let json = params(ours.sign(NO_SECRET))
        .with_flag(TransferParams::DO_REMOTE_DECODE, false)
        .with_number("remote_port", PORT.into());
    vec![
        join(&[SIGNED], &[encode(&ours)]),
        join(&[SIGNED | WITH_SECRET], &[widen(&encode(&ours))]),
        join(&[SIGNED | WITH_SECRET], &[encode(&other), encode(&twin), encode(&ours)]),
        join(&[SIGNED | REJECTED], &[encode(&ours)]),
        join(&[0], &[json.to_json().into_bytes()]),
    ]
}

/// Whatever is loaded must be right, an unsigned handle must cause no connection, and the other
/// lease must still work. An input gets through if the decoder connects to the prefiller.
pub fn run(input: &[u8]) -> bool {
    let [mode, rest @ ..] = input else { return false };
    let (with_secret, signed) = (mode & WITH_SECRET != 0, mode & SIGNED != 0);
    let secret = if with_secret { "the-fuzzer-s-shared-secret" } else { NO_SECRET };
    let lab = Lab::with_secret(secret);
    let (mut prefiller, mut decoder) = (lab.engine(json!({"port": PORT})), lab.engine(json!({})));
    let lease = Handle::of(&prefiller.prefill(prompt(1))).lease;
    let bystander = prefiller.prefill(prompt(2));

    let sign = |mut body: Vec<u8>| {
        replace(&mut body, LEASE, lease.id);
        replace(&mut body, INCARNATION, lease.incarnation);
        sign_body(body, secret)
    };
    let params = if signed {
        params(split(rest).into_iter().map(sign).collect::<Vec<_>>().join(","))
    } else {
        TransferParams::from_json(&String::from_utf8_lossy(rest))
    };
    if mode & REJECTED != 0 {
        decoder.scheduler.reject(params);
    } else if params.flag(TransferParams::DO_REMOTE_DECODE) != Ok(true) {
        let loaded = decoder.decode(prompt(1), &params);
        assert!(signed || loaded == 0, "a lease was read without its name");
    }
    lab.pass(lab::TICK);
    let dialled = lab.network.take_dialled();
    let allowed = |host: &str| if with_secret { signed } else { is_loopback(host) };
    assert!(dialled.iter().all(|(host, _)| allowed(host)), "{dialled:?}");

    assert_eq!(decoder.decode(prompt(2), &bystander), 39);
    decoder.until_unpinned();
    assert_no_panic(&prefiller);
    assert_no_panic(&decoder);
    dialled.contains(&("127.0.0.1".to_owned(), PORT))
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}
