//! Tests of whole engines that need the crate's private types, to speak its protocol by hand.

mod allocations;
mod fake_peer;
mod lifecycle;
mod limits;
mod strangers;
