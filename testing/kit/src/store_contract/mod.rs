//! Tests a `BlockStore` against the contract on its trait, with no connector in between.

mod blocking;
mod handle;
mod listing;
mod reads;
mod writers;

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

pub(crate) use blocking::never_blocks;
use handle::Handle;
pub(crate) use handle::with_handles;
use kvrelay_store::ObjectName;
pub(crate) use listing::listing;
use reads::expect;
pub(crate) use reads::reads_and_writes;
pub(crate) use writers::{atomic_writes, several_writers};

const WHOLE: Range<u64> = 0..u64::MAX;

/// A name that no store has yet.
fn new_name() -> ObjectName {
    ObjectName::from_bytes(std::array::from_fn(|place| RandomState::new().hash_one(place) as u8))
}

fn object(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
