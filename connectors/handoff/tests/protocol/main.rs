//! Two real engines hand off to each other on loopback.

mod engine;
mod leases;
mod one_sided;
mod params;
mod peers;
mod refusals;
