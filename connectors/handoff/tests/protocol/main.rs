//! Real engines hand off to each other, and meet peers and clients that misbehave.

mod access;
mod connection_limits;
mod fake_peer;
mod fuzz_seeds;
mod leases;
mod lifecycle;
mod one_sided;
mod params;
mod peers;
mod push;
mod refusals;
mod slow_copies;

use kvrelay_testing_handoff::allocations::Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
