//! The planner: from two descriptions to copies, or to a refusal that names the field.
//!
//! It intersects shard ranges and refines strides. It knows no model and no divisibility rule.
//! A [`Packing`] moves a rank's tokens to and from a buffer, and a [`PeerPlan`] moves them from
//! another engine. Neither grows with the pool; jobs bind them to block ids. [`Row`]s are for a
//! buffer that engines of any layout must read.

mod bind;
mod compact;
mod moves;
mod nest;
mod packing;
mod peer;
mod route;
mod rows;
mod run;

pub(crate) use bind::Blocks;
pub(crate) use moves::Moves;
pub use nest::Loop;
pub(crate) use nest::Nest;
pub use packing::Packing;
pub use peer::PeerPlan;
pub use route::{Cost, Fabric, RemoteBlocks, Route, Share};
pub use rows::Row;
pub(crate) use rows::{RowSet, Rows};
pub use run::Run;
pub(crate) use run::RunList;
