//! What a connector implements.
//!
//! A [`Connector`] is a checked configuration. It builds one [`SchedulerConnector`], which says
//! what it has, and a [`WorkerConnector`] for each rank, which moves bytes. The drivers in the
//! `kvrelay` crate do the rest: the hit rule, pins, joining the ranks, deadlines and counting.
//!
//! No lifecycle method has a default body, so a wrapper cannot forget one. Most plugins need less
//! than these traits. A host-memory tier can take its scheduler connector from [`tier`](crate::tier),
//! and a backend for one full-attention group may implement [`SingleGroupConnector`].
//!
//! # The calls for two requests
//!
//! A tier keeps chunks of 256 tokens, and the same prompt of 300 tokens comes twice:
//!
//! | The engine | The scheduler connector | Each worker connector |
//! |---|---|---|
//! | Adds the first request | `add_request` returns the default [`Intent`] | |
//! | Looks the request up | `lookup` returns [`Lookup::miss`] | |
//! | Schedules the prefill | `computed` returns a [`Save`] of `0..256` | |
//! | Finishes the forward pass | | `save` gets a [`SaveJob`], copies, and calls `finish` |
//! | Takes the ranks' reports | `job_ended` gets [`JobResult::Done`], and indexes the chunk | |
//! | Finishes the request | `request_finished` returns nothing | |
//! | Adds and looks up the second request | `lookup` returns an [`Offer`] of `0..256` | |
//! | Allocates blocks | `start_load` returns a [`Task`] that names the chunk | |
//! | Begins the next step | | `load` gets a [`LoadJob`], copies, and calls `finish` |
//! | Takes the ranks' reports, and computes `256..300` | `job_ended` gets [`JobResult::Done`] | |
//!
//! # Example
//!
//! The scheduler connector of that table. To stay short, it keeps only the first chunk of each
//! prompt, serves one cache group, and never evicts. The [`job`](crate::job) module has an example
//! of a worker connector's copies.
//!
//! ```
//! use std::collections::HashSet;
//!
//! use kvrelay_core::connector::*;
//! use kvrelay_core::geometry::CacheLayout;
//! use kvrelay_core::{CacheIdentity, Coverage, GroupId, Key, Payload, Result};
//!
//! const CHUNK: u32 = 256;
//!
//! fn first_chunk() -> Coverage {
//!     [(GroupId::new(0), 0..CHUNK)].into_iter().collect()
//! }
//!
//! /// The keys of the chunks that every rank has saved.
//! struct FirstChunks(HashSet<Key>);
//!
//! impl SchedulerConnector for FirstChunks {
//!     fn attach(&mut self, _: &CacheLayout, _: &[Payload]) -> Result<()> {
//!         Ok(())
//!     }
//!
//!     fn add_request(&mut self, _: &RequestView) -> Intent {
//!         Intent::default()
//!     }
//!
//!     fn lookup(&mut self, request: &RequestView) -> Lookup {
//!         match request.key(CHUNK) {
//!             Some(key) if self.0.contains(&key) => Offer::new(first_chunk()).into(),
//!             _ => Lookup::miss(),
//!         }
//!     }
//!
//!     fn start_load(&mut self, request: &RequestView, _: &Load<'_>) -> Result<Task> {
//!         // The job's pieces tell the workers which tokens to write, and into which blocks.
//!         Ok(Task::new(&request.key(CHUNK)))
//!     }
//!
//!     fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
//!         let completes_chunk = progress.tokens().contains(&(CHUNK - 1));
//!         let Some(key) = request.key(CHUNK).filter(|_| completes_chunk) else { return Vec::new() };
//!         // The workers get the key as the job's payload, and `job_ended` gets it as the memo.
//!         vec![Save::new(first_chunk(), Task::new(&Some(key)).with_memo(key))]
//!     }
//!
//!     fn request_finished(&mut self, _: &RequestView, _: &FinishInfo<'_>) -> FinishActions {
//!         // The driver keeps the blocks of a running save pinned, so nothing is left to do.
//!         FinishActions::default()
//!     }
//!
//!     fn job_ended(&mut self, mut outcome: Outcome) {
//!         // Only now may the chunk be offered: a save can fail, or be dropped before it runs.
//!         if *outcome.result() == JobResult::Done {
//!             self.0.extend(outcome.take_memo::<Key>());
//!         }
//!     }
//!
//!     fn reset(&mut self, _: &CacheIdentity) {
//!         self.0.clear();
//!     }
//! }
//! ```

mod capabilities;
pub(crate) mod context;
mod link;
mod lookup;
mod metric;
mod request;
mod runtime;
mod single_group;
mod task;

use std::fmt::Debug;

pub use capabilities::Capabilities;
pub use context::{Context, SchedulerContext, WorkerContext};
use dyn_clone::DynClone;
pub use link::{Lease, Link, SourceStatus, Status};
pub use lookup::{Load, Lookup, Offer};
pub use metric::{Gauge, Metric};
pub use request::{FinishInfo, Intent, Progress, RequestKeys, RequestView};
pub use runtime::{Background, Runtime};
pub use single_group::{Prefix, SingleGroup, SingleGroupConnector, SingleGroupScheduler};
pub use task::{FinishActions, JobResult, Outcome, Save, Task};

use crate::geometry::CacheLayout;
use crate::job::{LoadJob, SaveJob};
pub use crate::key::Placeholder;
use crate::memory::Pools;
pub use crate::tier::{SavePoints, split_into_saves};
use crate::{CacheIdentity, Payload, Result, SourceId};

/// The former name of [`FinishInfo`].
#[deprecated(note = "renamed to `FinishInfo`")]
pub type Finish<'a> = FinishInfo<'a>;

/// The former name of [`FinishActions`].
#[deprecated(note = "renamed to `FinishActions`")]
pub type Parting = FinishActions;

/// A checked configuration that builds a scheduler connector and worker connectors, like
/// the two roles of a vLLM connector. Clones share no cached data.
pub trait Connector: DynClone + Debug + Send + Sync {
    /// The connector's name in reports and errors, unless the config gives it another.
    fn name(&self) -> &str;

    /// What the connector promises, which the conformance kit then tests.
    fn capabilities(&self) -> Capabilities;

    /// Builds the side that runs beside the engine's scheduler.
    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>>;

    /// Builds the side that runs on one rank.
    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>>;
}

dyn_clone::clone_trait_object!(Connector);

#[deny(clippy::missing_trait_methods)]
impl Connector for Box<dyn Connector> {
    fn name(&self) -> &str {
        (**self).name()
    }

    fn capabilities(&self) -> Capabilities {
        (**self).capabilities()
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        (**self).scheduler(context)
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        (**self).worker(context)
    }
}

/// The side of a connector that runs beside the engine's scheduler, and decides what to load and
/// save. Every call is on the engine's scheduler thread and must return at once.
///
/// For each request the connector sees `add_request`, then any number of attempts (`lookup`s, perhaps
/// `start_load`, `computed`s), then `request_finished`. Each [`Task`] that it returns comes back
/// exactly once through `job_ended`, perhaps after its request has finished.
pub trait SchedulerConnector: Send {
    /// Learns the engine's layout, and what each rank's [`WorkerConnector::attach`] returned.
    /// Called before any request, and again whenever the cache's memory has moved.
    fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()>;

    /// A request has arrived. The engine may never schedule it.
    fn add_request(&mut self, request: &RequestView) -> Intent;

    /// Says what the connector could load for the request. The engine may ask often, and need not
    /// load anything afterwards.
    fn lookup(&mut self, request: &RequestView) -> Lookup;

    /// Starts to load part of an offer. The task becomes a [`LoadJob`] on every rank. After
    /// an error, as after a failed job, another connector's offer takes over.
    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task>;

    /// More of the request's KV is final. Each save becomes a [`SaveJob`] on every rank.
    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save>;

    /// The request has ended, in whatever state. Called once, for all groups together.
    fn request_finished(&mut self, request: &RequestView, finish: &FinishInfo<'_>)
    -> FinishActions;

    /// A task has ended on every rank, or will never run.
    fn job_ended(&mut self, outcome: Outcome);

    /// The weights have changed: nothing cached so far may be offered again. Jobs that are still
    /// running are asked to stop, and still end through `job_ended`.
    fn reset(&mut self, identity: &CacheIdentity);
}

/// The side of a connector that runs on one rank, and moves bytes. Every call is on the engine's
/// worker thread and must return at once, so keep a job and finish it later. Dropping the
/// connector must end its threads, and with them its jobs.
pub trait WorkerConnector: Send {
    /// Learns this rank's memory, and returns what the scheduler connector should know of this rank.
    /// Called before any job, and again, with no job running, whenever the memory has moved.
    fn attach(&mut self, pools: &Pools) -> Result<Payload>;

    /// Starts a load.
    fn load(&mut self, job: LoadJob);

    /// Starts a save, or starts to serve a lease.
    fn save(&mut self, job: SaveJob);

    /// Receives what [`Link::tell_workers`] sent from the connector `source`. Messages keep their
    /// order, and come before the jobs of the same step.
    fn message(&mut self, source: SourceId, message: &Payload);
}
