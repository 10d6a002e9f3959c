//! The planner. Given two layouts, it works out the copies between them, or fails with an error
//! that names the field in which they differ.
//!
//! It only intersects shards and tokens and combines strides, so it knows no model, and TP or DCP
//! sizes need not divide each other. There are three kinds of plan:
//!
//! | Plan | Copies between a rank's cache and | Used by |
//! |---|---|---|
//! | [`Packing`] | A buffer in the cache's own order | A host tier |
//! | [`Row`]s | A buffer that an engine of any layout can read | A store |
//! | [`PeerPlan`] | The cache of another engine | A handoff |
//!
//! A plan names no blocks, so its size does not depend on the pool's. A [job](crate::job) binds it
//! to the blocks of one request.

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
