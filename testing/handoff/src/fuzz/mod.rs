//! The fuzz targets, which `fuzz/` connects to libFuzzer.
//!
//! Each has a function `seeds`, which makes valid inputs to start from, and a function `run`. `run`
//! panics when it finds a fault. Otherwise it returns whether the input got all the way through,
//! rather than being refused early.

pub mod config;
mod generated_layouts;
pub mod geometry;
pub mod handle;
mod sample_layouts;
mod scripted_peer;
pub mod wire;

use std::path::Path;

use kvrelay_core::ErrorKind;
use kvrelay_core::connector::Status;

use crate::engine::Engine;
use crate::wire::Nonce;

/// Separates the messages of an input. MessagePack never uses this byte as a marker.
const SEPARATOR: [u8; 2] = [0xc1; 2];
/// An input has these in place of the random ids that a fuzzer could never guess. The target
/// substitutes the real ids.
const LEASE: Nonce = Nonce(*b"the lease's name");
const INCARNATION: Nonce = Nonce(*b"this incarnation");

/// Writes `seeds` into the folder that `KVRELAY_FUZZ_SEEDS` names, if it is set.
pub fn write_seeds(seeds: Vec<Vec<u8>>) {
    let Some(folder) = std::env::var_os("KVRELAY_FUZZ_SEEDS") else { return };
    for (number, seed) in seeds.iter().enumerate() {
        std::fs::write(Path::new(&folder).join(format!("seed-{number}")), seed).unwrap();
    }
}

fn join(header: &[u8], messages: &[Vec<u8>]) -> Vec<u8> {
    [header, &messages.join(&SEPARATOR[..])].concat()
}

fn find(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    bytes.windows(wanted.len()).position(|window| window == wanted)
}

fn split(mut bytes: &[u8]) -> Vec<Vec<u8>> {
    let mut messages = Vec::new();
    while let Some(place) = find(bytes, &SEPARATOR) {
        messages.push(bytes[..place].to_vec());
        bytes = &bytes[place + SEPARATOR.len()..];
    }
    messages.push(bytes.to_vec());
    messages
}

fn replace(bytes: &mut [u8], placeholder: Nonce, name: Nonce) {
    while let Some(place) = find(bytes, &placeholder.0) {
        bytes[place..][..name.0.len()].copy_from_slice(&name.0);
    }
}

/// Re-encodes every unsigned integer of a MessagePack message in eight bytes, so that changing one
/// byte can make the integer huge without corrupting what follows.
fn widen(mut bytes: &[u8]) -> Vec<u8> {
    let mut wide = Vec::new();
    while let [marker, rest @ ..] = bytes {
        let (head, tail) = rest.split_at(match marker {
            0xcc..=0xcf => 1 << (marker - 0xcc),
            0xa0..=0xbf => usize::from(marker - 0xa0),
            0xc4 | 0xd9 => 1 + usize::from(rest[0]),
            0xdc => 2,
            _ => 0,
        });
        match marker {
            0..=0x7f => wide.extend([0xcf, 0, 0, 0, 0, 0, 0, 0, *marker]),
            0xcc..=0xcf => wide.extend([&[0xcf], &[0; 8][head.len()..], head].concat()),
            _ => wide.extend([&[*marker], head].concat()),
        }
        bytes = tail;
    }
    wide
}

/// The drivers catch a connector's panic. libFuzzer notices it anyway, but a test would not.
fn assert_no_panic(engine: &Engine) {
    for connector in engine.scheduler.health().connectors {
        if let Status::Unhealthy(error) = connector.status {
            assert_ne!(error.kind(), ErrorKind::Panicked, "{error}");
        }
    }
}
