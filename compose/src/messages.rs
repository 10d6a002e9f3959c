//! What the two drivers say to each other. The engine carries it, in any serde format.

use kvrelay_core::driver::JobEnd;
use kvrelay_core::geometry::RankLayout;
use kvrelay_core::job::Piece;
use kvrelay_core::{BlockId, Error, GroupId, Payload, RankId, SourceId};
use serde::{Deserialize, Serialize};

/// One reference that keeps the engine from reusing a block. A block may have several pins, and
/// each is taken off once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pin {
    /// The group whose table has the block, which tells its pool.
    pub group: GroupId,
    /// The block.
    pub block: BlockId,
}

/// Names a load, from [`Scheduler::start_load`](crate::Scheduler::start_load) to its verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LoadId(pub(crate) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct JobId(pub(crate) u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct StepId(pub(crate) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum JobKind {
    Load,
    Save {
        /// The request has finished, so the engine writes to none of its blocks any more.
        sealed: bool,
    },
    /// The driver's own, for the bytes of a load's blocks that no piece fills.
    Zero,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct JobSpec {
    pub(crate) id: JobId,
    pub(crate) kind: JobKind,
    pub(crate) source: SourceId,
    /// The engine's name for the request, for logs.
    pub(crate) request: String,
    /// The job starts when the device has finished this step and all before it.
    pub(crate) after: StepId,
    pub(crate) pieces: Vec<Piece>,
    pub(crate) payload: Payload,
}

/// A load that ended failed or short while its request was waiting. Every rank gets this with the
/// next step, for engines such as vLLM that must report load failures from their workers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FailedLoad {
    /// The load.
    pub load: LoadId,
    /// The engine's name for its request.
    pub request: String,
    /// The tokens that the request resumes after, in the same blocks, if the load was only short.
    pub short: Option<u32>,
    /// The blocks that do not hold what they were meant to.
    pub blocks: Vec<Pin>,
}

/// The scheduler's message to every worker for one engine step: the jobs to start and to stop.
/// The engine must deliver steps in order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    pub(crate) id: StepId,
    pub(crate) messages: Vec<(SourceId, Payload)>,
    pub(crate) jobs: Vec<JobSpec>,
    pub(crate) stops: Vec<JobId>,
    pub(crate) failed_loads: Vec<FailedLoad>,
}

impl Step {
    /// Whether the step carries nothing. An empty step that has no forward pass need not be sent.
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
            && self.jobs.is_empty()
            && self.stops.is_empty()
            && self.failed_loads.is_empty()
    }
}

/// A worker's message to the scheduler: the jobs that have ended on its rank.
/// Reports may be late, repeated or out of order, but not lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub(crate) rank: RankId,
    pub(crate) ended: Vec<(JobId, JobEnd)>,
    pub(crate) device_failure: Option<Error>,
}

/// A worker's first message to the scheduler, which describes the rank's cache and connectors.
/// A worker makes a new one whenever it registers its memory again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub(crate) rank: RankId,
    pub(crate) layout: RankLayout,
    pub(crate) connectors: Vec<String>,
    pub(crate) payload: Payload,
    pub(crate) fast_paths_off: u32,
}
