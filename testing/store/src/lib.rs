//! The fuzz targets for stored objects and for the shared segment, which `fuzz/` connects to libFuzzer.
//!
//! Each has a function `seeds`, which makes inputs to start from, and a function `run`, which panics
//! when it finds a fault.

mod engine;
pub mod object;
pub mod segment;
