//! What only the drivers in the `kvrelay` crate use. **Unstable: any release may change it.**
//!
//! A connector cannot make a job, an [`Outcome`] or a [`RequestView`](crate::connector::RequestView),
//! and cannot look inside another connector's answer. The drivers must do both, and they live in
//! another crate, so those abilities are collected here. Engines and plugins need none of them.

mod answers;
mod connector_data;
mod hits;
mod link_receiver;
mod part_index;
mod request;

use std::ops::Range;

pub use answers::{
    FinishAnswer, LeaseTerms, LookupAnswer, SourcedOffer, SourcedSave, offered, split_task,
    wants_handoff,
};
pub use connector_data::ConnectorData;
pub use hits::{HandoffPoint, assign, handoff_point, usable_local};
pub(crate) use link_receiver::{Exported, State};
pub use link_receiver::{LinkMessages, LinkReceiver};
pub use part_index::PartIndex;
pub use request::OwnedRequest;

pub use crate::config::syntax::syntax_error;
pub use crate::connector::context::EngineContext;
use crate::connector::{FinishInfo, JobResult, Outcome, Progress, SchedulerContext};
pub use crate::events::queue::EventQueue;
pub use crate::job::state::{JobEnd, JobOrder, StopSwitch};
use crate::job::{LoadJob, Piece, SaveJob};
pub use crate::log_limit::LogMeter;
pub use crate::memory::executor::host_copy_threads;
use crate::memory::{Device, RankMemory};
pub use crate::whole_blocks::{for_any_decoder, for_prefix_cache};
use crate::{BlockId, Coverage, Group, GroupId, Payload, RequestId, Result, SourceId};

/// Sets [`SchedulerContext::failed_loads_end_requests`].
pub fn set_failed_loads_end_requests(context: &mut SchedulerContext, value: bool) {
    context.fails_requests = value;
}

/// The [`Device::fast_paths_off`] of the memory's device.
pub fn fast_paths_off(memory: &RankMemory) -> u32 {
    let ask = std::panic::AssertUnwindSafe(|| memory.device().fast_paths_off());
    // A device may be a plugin's.
    std::panic::catch_unwind(ask).unwrap_or(0)
}

/// The device that holds the memory.
pub fn device(memory: &RankMemory) -> &dyn Device {
    memory.device()
}

/// The argument of a connector's `computed`.
pub fn progress(tokens: Range<u32>, available: &Coverage, handoff: Option<u32>) -> Progress<'_> {
    Progress { tokens, available, handoff }
}

/// The argument of a connector's `request_finished`.
pub fn finish(available: &Coverage, handoff: Option<u32>, end: Option<u32>) -> FinishInfo<'_> {
    FinishInfo { available, handoff, end }
}

/// The argument of a connector's `job_ended`.
pub fn outcome(source: SourceId, request: RequestId, result: JobResult, memo: Memo) -> Outcome {
    Outcome { source, request, result, memo }
}

/// What the scheduler keeps of a task while its job runs, to return in the [`Outcome`].
#[derive(Debug, Default)]
pub struct Memo {
    pub(crate) data: ConnectorData,
    /// What the ranks have passed to [`Job::note`](crate::job::Job::note).
    pub notes: Vec<Payload>,
}

/// A piece of `group`. It is an error if `blocks` are not as many as `tokens` span.
pub fn piece(
    id: GroupId,
    group: &Group,
    tokens: Range<u32>,
    blocks: Vec<BlockId>,
) -> Result<Piece> {
    Piece::new(id, group, tokens, blocks)
}

/// The load job for `order`. An invalid order gives none, and is reported as failed.
pub fn load_job(order: JobOrder) -> Option<LoadJob> {
    LoadJob::new(order)
}

/// The save job for `order`. An invalid order gives none, and is reported as failed.
/// `sealed` says that the request has finished, so nothing writes its blocks.
pub fn save_job(order: JobOrder, sealed: bool) -> Option<SaveJob> {
    SaveJob::new(order, sealed)
}

/// Has the copy executor zero the pieces of `order`. The job is reported once that is done.
pub fn zero(order: JobOrder) {
    LoadJob::zero(order);
}

/// `cache`, for an engine that saves a request only once it has freed all but the last window. Tiers
/// then also keep the chunk in which that window starts, although the chunk's first tokens are gone.
pub fn keeping_partial_windows(cache: &crate::CacheSpec) -> crate::CacheSpec {
    let mut cache = cache.clone();
    cache.keeps_partial_windows = true;
    cache
}
