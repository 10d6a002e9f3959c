//! Runs a scenario: a deployment of reference engines, and the traffic that they serve.
//!
//! This crate is a part of `kvrelay-testing`. Depend on that crate, whose paths are the stable ones.

mod check;
mod read_trap;
mod run;
mod scenario;

pub use check::{EngineSummary, PlanSummary, RankPlan, RankRead, ShardRead, check};
pub use read_trap::ReadTrap;
pub use run::{Engines, Latency, Launcher, RequestCounts, RunReport, run, serve_replica};
pub use scenario::{Scenario, TracePrompt};
