//! `StoreConnector`: keeps prompts' KV in a store that engines share, and that outlives them.
//!
//! Engines of any TP, PP, block size and layout can read what the others wrote. Any fault of the
//! store becomes a miss, and is counted.
//!
//! A directory and shared memory (`shm://`) are built in, and the features `valkey` and `s3` add those servers.
//!
//! To add a backend, implement [`BlockStore`], which is a map from names to bytes, and claim a URL
//! scheme by passing a [`Backend`] to [`register!`](kvrelay_core::register). This crate takes care
//! of the format, checksums, deadlines and hybrid models.
//!
//! To list, check or prune a store from a tool, open an [`Inventory`].

mod abilities;
mod backend;
mod blocking;
mod capped;
mod client;
mod connector;
mod delivery;
mod directory;
mod format;
mod maintenance;
mod messages;
mod name;
mod pinned;
mod scheduler;
mod server;
mod shm;
mod store;
mod worker;

pub use abilities::Abilities;
pub use async_trait::async_trait;
pub use backend::{Backend, Location, open};
pub use connector::{StoreConfig, StoreConnector};
pub use delivery::Delivery;
pub use directory::Obstacle;
pub use format::{Label, Tenant};
pub use maintenance::{Condition, Inventory};
pub use name::ObjectName;
pub use store::{BlockStore, Listing, ObjectInfo, Read, Write};
