//! A real decoder is given `kv_transfer_params` while a real prefiller keeps two leases.
//!
//! An input's first byte says whether the engines share a secret, and what the rest is.

use kvrelay_core::TransferParams;

use super::{INCARNATION, LEASE, assert_no_panic, encode, join, replace, split, widen};
use crate::handle::{Handle, LeaseRef};
use crate::lab::engine::prompt;
use crate::lab::{self, Lab, lease_in, local};
use crate::wire::is_loopback;

const PORT: u16 = 1;
const WITH_SECRET: u8 = 1;
/// The rest is handles' bodies, which are signed as a prefiller would. Else it is JSON text.
const SIGNED: u8 = 2;
/// The decoder turns the request away before admission.
const REJECTED: u8 = 4;

/// A genuine handle: alone, among others, and in a router's JSON.
pub fn seeds() -> Vec<Vec<u8>> {
    let ours =
        lab::handle(LeaseRef { address: local(PORT), incarnation: INCARNATION, lease: LEASE });
    let twin = Handle { connector: "twin".to_owned(), ..ours.clone() };
    let other = Handle { transport: "NixlConnector".to_owned(), ..ours.clone() };
    let json = lab::params(ours.sign(&Lab::new().settings("{}", None)))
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

/// What is loaded must be right, what is not signed must cause no dialling, and the other lease
/// must still serve. An input gets through if the decoder dials the prefiller.
pub fn run(input: &[u8]) -> bool {
    let [mode, rest @ ..] = input else { return false };
    let (with_secret, signed) = (mode & WITH_SECRET != 0, mode & SIGNED != 0);
    let (lab, secret) = (Lab::new(), with_secret.then_some("the-fuzzer-s-shared-secret"));
    let settings = lab.settings("{}", secret);
    let mut prefiller = lab.engine(&lab.settings(&format!(r#"{{"port": {PORT}}}"#), secret));
    let mut decoder = lab.engine(&settings);
    let at = lease_in(&prefiller.prefill(prompt(1)), &settings);
    let bystander = prefiller.prefill(prompt(2));

    let sign = |mut body: Vec<u8>| {
        replace(&mut body, LEASE, at.lease);
        replace(&mut body, INCARNATION, at.incarnation);
        Handle::sign_body(body, &settings)
    };
    let params = match signed {
        true => lab::params(split(rest).into_iter().map(sign).collect::<Vec<_>>().join(",")),
        false => TransferParams::from_json(&String::from_utf8_lossy(rest)),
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
    assert!(dialled.iter().all(|address| allowed(&address.host)), "{dialled:?}");

    assert_eq!(decoder.decode(prompt(2), &bystander), 39);
    decoder.until_unpinned();
    [&prefiller, &decoder].into_iter().for_each(assert_no_panic);
    dialled.contains(&at.address)
}
