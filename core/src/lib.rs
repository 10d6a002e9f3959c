//! The contract between an LLM inference engine and the connectors that move its KV cache.
//!
//! Plugin authors depend on this crate. Engine authors depend on `kvrelay`, which re-exports it.
//!
//! | To | Start at |
//! |---|---|
//! | Describe a cache | [`CacheSpec`], then [`geometry`] and [`memory`] |
//! | Write a connector | [`connector`], then [`job`] |
//! | Write a tier, which keeps prompts for later requests | [`tier`] |
//! | Make it known by name | [`registry`] |
//! | Tell routers what a tier holds | [`events`] |
//! | Set a timeout, or wait | [`time`] |
//! | Log a warning that may repeat | [`warn_limited!`] |
//! | See what counts as a hit | [`hit`] |
//! | See how two layouts pair | [`plan`] |
//!
//! The module [`driver`] serves the drivers in `kvrelay`, and is not stable API.

mod cache;
mod clock;
pub mod config;
pub mod connector;
mod coverage;
pub mod driver;
mod error;
pub mod events;
pub mod geometry;
pub mod hit;
mod ids;
pub mod job;
mod key;
mod log_limit;
pub mod memory;
mod params;
mod payload;
pub mod plan;
pub mod registry;
pub mod tier;
pub mod time;
mod whole_blocks;

pub use cache::{
    CacheIdentity, CacheSpec, Digests, Dtype, Group, MAX_TOKENS, Retention, SingleGroupProof,
};
pub use clock::{Clock, ManualClock};
pub use coverage::{Coverage, TokenRanges};
pub use error::{Error, ErrorKind, Operation, Result};
pub use ids::{
    BlockId, GroupId, KernelBlockId, RankId, RegionId, RemoteBlockId, RequestId, SourceId,
};
#[doc(hidden)]
pub use inventory as __inventory;
pub use key::{Key, Prompt};
#[doc(hidden)]
pub use log_limit::LogLimit;
pub use params::TransferParams;
pub use payload::Payload;

#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases,
        rng_seed: RngSeed::Fixed(36547),
        failure_persistence: None,
        ..Config::default()
    }
}
