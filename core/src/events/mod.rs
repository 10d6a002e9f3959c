//! Cache events, which tell a router which blocks an engine's tiers have.
//!
//! An engine turns them on with [`EventOptions`], and takes [`CacheEvent`]s from its scheduler
//! driver in each step. A connector makes them with an [`EventEmitter`].
//!
//! For each connector and cache group, the events describe a set of blocks. A block is never
//! reported as stored twice without a removal in between, and never as removed unless it was
//! stored.

mod emitter;
mod event;
mod options;
pub(crate) mod queue;

pub use emitter::{Announcement, EventEmitter, PendingAnnouncement};
pub use event::{BlockHash, CacheEvent, Change, Medium, Removed, Stored};
pub use options::EventOptions;

/// The former name of [`EventEmitter`].
#[deprecated(note = "renamed to `EventEmitter`")]
pub type Announcer = EventEmitter;

/// The former name of [`PendingAnnouncement`].
#[deprecated(note = "renamed to `PendingAnnouncement`")]
pub type Description = PendingAnnouncement;
