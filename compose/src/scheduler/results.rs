//! What the scheduler's calls take from the engine and return to it.

use kvrelay_core::{Error, RequestId, TransferParams};

use super::holds::Pins;
use super::stats::Usage;
use crate::FailurePolicy;
use crate::messages::{LoadId, Pin};

/// What [`Scheduler::start_load`](crate::Scheduler::start_load) did.
#[derive(Debug)]
#[must_use = "the engine must put the pins on"]
#[non_exhaustive]
pub struct Started {
    /// The blocks that the load writes to.
    pub pins: Pins,
    /// The load to wait for. With none, the request can run at once.
    pub load: Option<LoadId>,
}

/// How a load ended. The enum is exhaustive, because an engine must handle every case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LoadResult {
    /// The request resumes after this many tokens, as its hit said.
    Complete(u32),
    /// Part of the load failed. The request resumes after this many tokens, in the same blocks.
    /// Only an engine that [accepts short loads](crate::SchedulerBuilder::accept_short_loads) sees
    /// this.
    Short(u32),
    /// The blocks hold nothing of use. The engine frees them and follows the policy. A load that
    /// was cancelled, for example by an abort, has an error of kind
    /// [`Stopped`](crate::ErrorKind::Stopped).
    Failed(Error, FailurePolicy),
}

/// The result of one load on all ranks. Every load gets exactly one verdict.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// The load.
    pub load: LoadId,
    /// The request that the load was for.
    pub request: RequestId,
    /// How the load ended.
    pub result: LoadResult,
    /// Whether the request was still waiting for this load. If not, the request has finished or
    /// been preempted since, and the engine must not apply the result to it.
    pub awaited: bool,
}

/// The loads and pins that have ended since the last call of
/// [`Scheduler::get_finished`](crate::Scheduler::get_finished).
#[derive(Debug, Default)]
#[must_use = "the engine must act on every verdict and unpin"]
#[non_exhaustive]
pub struct FinishedTransfers {
    /// One verdict for each load that has ended, also for requests that have finished since.
    pub loads: Vec<Verdict>,
    /// Pins to take off. The last block of a load or a save comes first, so that the engine's LRU
    /// keeps the start of a prefix the longest.
    pub unpins: Vec<Pin>,
    /// Requests that had blocks when their handles were dropped.
    pub(crate) aborted: Vec<RequestId>,
}

/// Why a request has finished. The former name, `Ending`, still works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The request ran to its end. Only such a request is handed off.
    Completed,
    /// The request was aborted, or failed.
    Aborted,
}

/// What [`Scheduler::request_finished`](crate::Scheduler::request_finished) returns: the blocks
/// that must outlive the request, and what to put in its response.
#[derive(Debug, Default)]
#[must_use = "the engine must put the pins on before it frees the request's blocks"]
#[non_exhaustive]
pub struct FinishedRequest {
    /// The blocks that saves and leases still have to read.
    pub pins: Pins,
    /// What to return to the router, after a prefill that is handed off, or from a decoder that keeps
    /// the request for the next turn.
    pub kv_transfer_params: Option<TransferParams>,
    /// Where the prompt's KV came from. `None` if the request never ran.
    pub usage: Option<Usage>,
}
