//! The prefiller's side. Its scheduler keeps the leases, and each of its ranks serves the leased
//! blocks.

mod grantor;
mod lease_server;
mod lease_table;
mod rank_server;
mod rank_table;
mod stream;
mod transfer_table;

pub(crate) use grantor::Grantor;
pub(crate) use lease_server::LeaseServer;
pub(crate) use rank_server::RankServer;
