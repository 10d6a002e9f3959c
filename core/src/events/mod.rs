//! Cache events: what the tiers hold, for routers.
//!
//! An engine turns them on with [`EventOptions`], and takes [`CacheEvent`]s from its scheduler. A
//! connector speaks through an [`Announcer`].
//!
//! The events of one connector keep a set of blocks for each cache group. No block is stored twice
//! without a removal between, and none is removed that was not stored.

mod announcer;
mod event;
mod options;
pub(crate) mod queue;

pub use announcer::{Announcement, Announcer, Description};
pub use event::{BlockHash, CacheEvent, Change, Medium, Removed, Stored};
pub use options::EventOptions;
