//! The wire protocol. A connection starts with a greeting, in which both ends prove that they know
//! the shared secret. Requests and replies follow, each a big-endian `u32` length and then
//! MessagePack.

mod address;
mod client;
mod connection;
pub(crate) mod limits;
mod messages;
pub(crate) mod network;
mod server;
#[cfg(test)]
mod tests;
mod unauthenticated;

pub(crate) use address::{Address, is_loopback};
pub(crate) use client::Client;
pub(crate) use connection::Connection;
pub(crate) use messages::{
    EngineDescription, EngineRequest, PrefillState, RankDescription, RankRequest, Refusal,
    StreamState,
};
pub(crate) use server::{Listener, Service};
pub(crate) use unauthenticated::UnauthenticatedConnections;

/// The version of the protocol and of the handle. It changes only when their format does, and not
/// with each release.
pub(crate) const VERSION: u32 = 1;
