use std::any::Any;

use serde::Serialize;

use crate::driver::{ConnectorData, LeaseTerms, Memo};
use crate::{Coverage, Error, Payload, RequestId, SourceId, TransferParams};

/// What a scheduler connector attaches to a load or a save: a message for its worker on every
/// rank, and a memo for itself. The default has neither.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Task {
    pub(crate) payload: Payload,
    pub(crate) memo: ConnectorData,
}

impl Task {
    /// A task whose jobs carry `message` as their [payload](crate::job::Job::payload).
    pub fn new<T: Serialize + ?Sized>(message: &T) -> Self {
        Self { payload: Payload::encode(message), memo: ConnectorData::default() }
    }

    /// Keeps `memo` on the scheduler until the task has ended, and gives it back in its [`Outcome`].
    #[must_use]
    pub fn with_memo(self, memo: impl Any + Send) -> Self {
        Self { memo: ConnectorData::new(memo), ..self }
    }
}

/// A connector's wish to read some of a request's KV. The scheduler pins the blocks, and gives
/// every rank a [`SaveJob`](crate::job::SaveJob).
#[derive(Debug)]
#[non_exhaustive]
pub struct Save {
    pub(crate) coverage: Coverage,
    pub(crate) task: Task,
    pub(crate) source: Option<SourceId>,
    pub(crate) lease: Option<LeaseTerms>,
}

impl Save {
    /// A best-effort save of `coverage`. Saves may pin at most `save_hold_fraction` of the pool.
    /// Further saves wait, and are discarded and counted when their request finishes.
    pub fn new(coverage: Coverage, task: Task) -> Self {
        Self { coverage, task, source: None, lease: None }
    }

    /// For a composite: records that the child `source` asked for this save. The innermost
    /// composite's record stands.
    #[must_use]
    pub fn of_child(self, source: SourceId) -> Self {
        Self { source: self.source.or(Some(source)), ..self }
    }
}

/// What a connector returns from `request_finished`: its last saves or leases, and
/// `kv_transfer_params` for the router. The default has none.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct FinishActions {
    pub(crate) saves: Vec<Save>,
    pub(crate) params: TransferParams,
}

impl FinishActions {
    /// Adds a save or a lease.
    #[must_use]
    pub fn with_save(mut self, save: Save) -> Self {
        self.saves.push(save);
        self
    }

    /// Adds `kv_transfer_params` for the engine to return to its router.
    #[must_use]
    pub fn with_params(mut self, params: TransferParams) -> Self {
        self.params.merge(params);
        self
    }

    /// For a composite: adds what its child `source` returned.
    pub fn add_child(&mut self, source: SourceId, child: Self) {
        self.saves.extend(child.saves.into_iter().map(|save| save.of_child(source)));
        self.params.merge(child.params);
    }
}

/// How a task ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobResult {
    /// The job succeeded on every rank.
    Done,
    /// The job failed on some rank.
    Failed(Error),
    /// The job never ran, was cancelled, or was part of a load whose KV the engine did not use.
    /// The connector is not at fault.
    Discarded,
}

/// The argument of `job_ended`: how one [`Task`] ended, with its memo.
#[derive(Debug)]
pub struct Outcome {
    pub(crate) source: SourceId,
    pub(crate) request: RequestId,
    pub(crate) result: JobResult,
    pub(crate) memo: Memo,
}

impl Outcome {
    /// The connector whose task it was. A composite uses this to pick the child to call.
    pub fn source(&self) -> SourceId {
        self.source
    }

    /// The request that the task was for, which may have finished since.
    pub fn request(&self) -> RequestId {
        self.request
    }

    /// How the task ended.
    pub fn result(&self) -> &JobResult {
        &self.result
    }

    /// What its jobs have [noted](crate::job::Job::note), on all ranks.
    pub fn notes(&self) -> &[Payload] {
        &self.memo.notes
    }

    /// Takes what [`Task::with_memo`] was given, if it is a `T`.
    pub fn take_memo<T: Any>(&mut self) -> Option<T> {
        self.memo.data.take()
    }
}
