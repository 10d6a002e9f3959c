//! Runs the real `kvrelay` binary, as an operator would.

mod bad_input;
mod check;
mod faults;
mod harness;
#[cfg(feature = "nixl")]
mod nixl;
mod scenarios;
mod traces;
