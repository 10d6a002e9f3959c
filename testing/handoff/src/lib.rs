//! Tools for the tests and the fuzz targets of the prefill-to-decode handoff.
//!
//! They drive the handoff from outside: through its public API, and through the bytes of its
//! protocol.

pub mod allocations;
pub mod engine;
pub mod fuzz;
pub mod lab;
mod memory_network;
pub mod wire;
