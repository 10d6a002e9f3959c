//! Runs the real `kvrelay` binary, as an operator would.

mod bad_input;
mod check;
mod churn;
mod conversations;
mod discovery;
mod faults;
mod harness;
mod isolation;
mod metrics;
mod mid_read;
#[cfg(feature = "nixl")]
mod nixl;
mod push;
mod repeated_warnings;
mod saved_files;
mod scenarios;
mod schemas;
mod secrets;
mod shared_memory;
mod traces;
