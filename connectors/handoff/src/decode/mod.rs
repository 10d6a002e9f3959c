//! The decoder's side: pairing and claims on the scheduler, and reads on each rank.

mod claim;
mod pairing;
mod peers;
mod pull;
mod staging;
mod trap;

pub(crate) use claim::{Claim, Spares, Standing, another_prompt};
pub(crate) use pairing::Pairing;
pub(crate) use pull::{PullOrder, Puller};
pub use trap::ReadTrap;
