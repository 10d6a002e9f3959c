//! What the targets in `fuzz/` run, and the valid inputs that they start from. None of it is
//! public API. A `run` panics on a fault, and says whether its input got all the way through.

pub mod config;
mod drawn;
pub mod geometry;
pub mod handle;
mod layouts;
mod scripted_peer;
pub mod wire;

use std::path::Path;

use kvrelay_core::ErrorKind;
use kvrelay_core::connector::Status;
use serde::Serialize;

use crate::lab::engine::Engine;
use crate::secret::Nonce;

/// Separates the messages of an input. MessagePack never uses this byte as a marker.
const SEPARATOR: [u8; 2] = [0xc1; 2];
/// They stand in an input for the random names that a fuzzer could never guess.
const LEASE: Nonce = Nonce(*b"the lease's name");
const INCARNATION: Nonce = Nonce(*b"this incarnation");

/// Writes `seeds` into the folder that `KVRELAY_FUZZ_SEEDS` names, if it is set.
pub fn write_seeds(seeds: Vec<Vec<u8>>) {
    let Some(folder) = std::env::var_os("KVRELAY_FUZZ_SEEDS") else { return };
    for (number, seed) in seeds.iter().enumerate() {
        std::fs::write(Path::new(&folder).join(format!("seed-{number}")), seed).unwrap();
    }
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(message).unwrap()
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

/// The same message with every whole number in eight bytes, so that changing one byte can make it
/// huge without breaking what follows.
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

/// The drivers contain a connector's panic. libFuzzer sees it all the same, but a test would not.
fn assert_no_panic(engine: &Engine) {
    for connector in engine.scheduler.health().connectors {
        if let Status::Unhealthy(error) = connector.status {
            assert_ne!(error.kind(), ErrorKind::Panicked, "{error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use kvrelay_offload::OffloadingConnector;

    use super::*;

    /// A seed that is refused early would leave the fuzzer to guess its way in.
    fn exercise(seeds: Vec<Vec<u8>>, run: impl Fn(&[u8]) -> bool) {
        assert!(!seeds.is_empty());
        for (number, seed) in seeds.iter().enumerate() {
            assert!(run(seed), "seed {number} does not get through");
            run(&seed[..seed.len() / 2]);
        }
        assert!(!run(&[]));
    }

    #[test]
    fn the_wire_s_seeds_get_through() {
        exercise(wire::seeds(), wire::run);
    }

    #[test]
    fn the_handle_s_seeds_get_through() {
        exercise(handle::seeds(), handle::run);
    }

    #[test]
    fn the_config_s_seeds_get_through() {
        exercise(config::seeds(), |input| config::run(input, &[OffloadingConnector::REGISTRATION]));
    }

    #[test]
    fn the_geometry_s_seeds_get_through() {
        exercise(geometry::seeds(), geometry::run);
    }

    #[test]
    fn many_drawn_geometries_get_through() {
        let gets_through = |number: &u32| {
            let mut input = [0; 256];
            blake3::Hasher::new().update(&number.to_le_bytes()).finalize_xof().fill(&mut input);
            input.iter_mut().for_each(|byte| *byte %= 32);
            input[2] |= geometry::DRAWN;
            geometry::run(&input)
        };
        let through = (0..500).filter(gets_through).count();
        assert!(through > 250, "{through}");
    }
}
