//! The prefiller's side. Its scheduler keeps the leases, and each of its ranks serves the leased
//! blocks.

mod lease_server;
mod lease_table;
mod rank_server;

pub(crate) use lease_server::LeaseServer;
pub(crate) use lease_table::{ClientCall, LeasePurpose};
pub(crate) use rank_server::RankServer;
