//! Jobs: the only right that a connector has to touch the cache.
//!
//! A worker half is handed a [`LoadJob`], which may write its [`Piece`]s, or a [`SaveJob`], which
//! may read them. Their blocks stay pinned until the job has ended on every rank. A job offers
//! copies and never references, because pieces interleave within a block. `finish` consumes it,
//! and dropping it reports a failure, so every job ends exactly once.
//!
//! Copies block until the device is done. Run them on a thread of the connector's own.
//! [`LoadJob::write_rows`] may run on several at once.

mod in_flight;
mod load;
mod piece;
mod row_plans;
mod save;
pub(crate) mod state;
mod writers;
mod written;

pub use in_flight::InFlight;
pub use load::LoadJob;
pub use piece::Piece;
pub use save::SaveJob;
pub use state::Job;
use state::JobOrder;
