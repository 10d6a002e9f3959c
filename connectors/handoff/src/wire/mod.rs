//! The wire protocol: an authenticated greeting, then requests and replies in frames.

mod address;
mod client;
mod connection;
pub(crate) mod limits;
mod messages;
pub(crate) mod network;
mod off_thread;
mod server;
mod strangers;

pub(crate) use address::{Address, is_loopback};
pub(crate) use client::Client;
pub(crate) use connection::Connection;
pub(crate) use messages::{Description, EngineRequest, RankDescription, RankRequest};
pub(crate) use off_thread::without_stalling;
pub(crate) use server::{Listener, Service};
pub(crate) use strangers::Strangers;

/// The version of the protocol and of the handle. It is independent of any release's.
pub(crate) const VERSION: u32 = 1;
