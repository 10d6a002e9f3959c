//! `StoreConnector`: keeps prompts' KV in a store that engines share, and that outlives them.
//!
//! Engines of any TP, PP, block size and layout read what the others wrote. Any fault of the
//! store is a counted miss.
//!
//! A directory is built in, and the features `valkey` and `s3` add those servers.
//!
//! Another backend implements [`BlockStore`], which is a map from names to bytes, and claims a URL
//! scheme with a [`Backend`] in [`register!`](kvrelay_core::register). The format, the checksums,
//! the deadlines and hybrid models are this crate's business.

mod backend;
mod client;
mod connector;
mod delivery;
mod directory;
mod format;
mod name;
mod orders;
mod scheduler;
mod server;
mod store;
mod upkeep;
mod worker;

pub use async_trait::async_trait;
pub use backend::{Backend, Location, open};
pub use connector::{StoreConfig, StoreConnector};
pub use delivery::Delivery;
#[doc(hidden)]
pub use directory::Obstacle;
pub use name::ObjectName;
pub use store::{BlockStore, Listing, ObjectInfo, Read, Write};
#[doc(hidden)]
pub use upkeep::{Condition, Inventory};
