//! The driver beside the engine's scheduler.
//!
//! [`Scheduler`] has the public calls. Each call goes to one of the parts below, which own their
//! state and return events for the scheduler to pass on. A module never uses one in a higher row.
//!
//! | Modules | Job |
//! |---|---|
//! | `builder`, `driver` | The public calls, and passing events between the parts |
//! | `lookup`, `loads`, `saves` | Finding a hit; running loads; running saves and leases |
//! | `active_load`, `refusal` | One load's jobs and verdict; requests that must not run |
//! | `requests`, `request` | Each request's tokens and phase |
//! | `shared` | `Shared`, which bundles the parts in the next two rows |
//! | `connectors`, `jobs` | The stack; the jobs on the ranks, joined from their reports |
//! | `holds`, `metrics` | Pinned blocks; counts |
//! | The rest | Plain values, such as [`Hit`] and [`Verdict`] |
//!
//! A loaded block goes this way. `lookup` turns the connectors' offers into a `Hit`. In
//! `start_load`, `Loads::start` pins the engine's blocks in `Holds`, and `Jobs` puts one job for
//! each connector into the next step. On each rank, `worker::launcher` hands the job to its worker
//! connector, which submits the copies. The rank reports the job once the connector has finished it
//! and its last copy has stopped. `Jobs::poll` returns `JobEvent::Ended` when every rank has
//! reported a job. After the load's last job, `Loads` queues the verdict and releases the hold,
//! and `get_finished` gives the engine both the verdict and the unpins.

mod active_load;
mod blocks;
mod builder;
mod connectors;
mod driver;
mod hit;
mod holds;
mod internal;
mod jobs;
mod leases;
mod limits;
mod loads;
mod lookup;
mod lost_hits;
mod media;
mod metrics;
mod refusal;
mod remote_prefill;
mod request;
mod requests;
mod results;
mod saves;
mod shared;
mod stats;

pub use blocks::{BlockTables, Snapshot};
pub use builder::SchedulerBuilder;
pub use driver::Scheduler;
pub use hit::Hit;
pub(crate) use hit::from_block_starts;
pub use holds::Pins;
pub use request::Phase;
pub use requests::Request;
pub use results::{FinishReason, FinishedRequest, FinishedTransfers, LoadResult, Started, Verdict};
pub use stats::{Health, Stats, Usage};
