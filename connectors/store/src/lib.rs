//! Keeps prompts' KV in a store that engines share.

mod name;
mod store;

pub use async_trait::async_trait;
pub use name::ObjectName;
pub use store::{BlockStore, Listing, ObjectInfo, Read};
