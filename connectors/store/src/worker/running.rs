//! A job while its task runs it: waiting for a permit, cancellation, and the job's end.

use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Instant;

use kvrelay_core::job::Job;
use kvrelay_core::{Error, Payload, Result, ensure, error};
use serde::de::DeserializeOwned;
use tokio::sync::{RwLock, Semaphore};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::client::Caller;
use crate::delivery::INLINE_BYTES;
use crate::messages::JobNote;

/// A load or a save, as the caller of the store's [`Client`](crate::client::Client).
pub(super) struct RunningJob<J> {
    job: Arc<J>,
    weak: WeakJob<J>,
    /// Cancelled when the worker connector is dropped.
    closed: CancellationToken,
    ignores_backoff_since: Option<Instant>,
}

/// A handle on a job for a backend's thread, which may hang in a read. The job can end without
/// that thread, and waits for it only while it is inside [`with`](Self::with).
pub(super) struct WeakJob<J>(Arc<RwLock<Weak<J>>>);

impl<J: Deref<Target = Job>> WeakJob<J> {
    /// Runs `work`, unless the job has ended or has been asked to stop.
    pub(super) fn with<T>(&self, work: impl FnOnce(&J) -> Result<T>) -> Result<T> {
        // Declared first, so that it outlives `job`.
        let guard = self.0.try_read().ok();
        let job = guard.as_ref().and_then(|job| job.upgrade()).filter(|job| !job.stop_requested());
        work(job.as_deref().ok_or_else(|| error!(Stopped, "the job was cancelled"))?)
    }
}

impl<J: Deref<Target = Job> + Send + Sync + 'static> RunningJob<J> {
    pub(super) fn new(job: J, closed: CancellationToken) -> Self {
        let job = Arc::new(job);
        let weak = WeakJob(Arc::new(RwLock::new(Arc::downgrade(&job))));
        Self { weak, job, closed, ignores_backoff_since: None }
    }

    /// Makes the job call the store even if an earlier job has just timed out.
    pub(super) fn ignoring_backoff(self) -> Self {
        Self { ignores_backoff_since: Some(kvrelay_core::time::now()), ..self }
    }

    pub(super) fn orders<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.payload().decode()
    }

    pub(super) fn downgrade(&self) -> WeakJob<J> {
        WeakJob(self.weak.0.clone())
    }

    /// Runs `work` once it has one of `permits`, unless the job is cancelled first.
    pub(super) async fn run_with_permit(
        &self,
        permits: &Semaphore,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let _permit = tokio::select! {
            biased;
            () = self.cancelled() => return Err(error!(Stopped, "the job was cancelled")),
            permit = permits.acquire() => permit,
        };
        work.instrument(self.span().clone()).await
    }

    /// Runs `work`, which allocates or hashes `bytes`, off the runtime's threads unless the bytes
    /// are few.
    pub(super) async fn off_runtime<T: Send + 'static>(
        &self,
        bytes: u64,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        ensure!(!self.stop_requested(), Stopped, "the job was cancelled");
        if bytes <= INLINE_BYTES {
            return Ok(work());
        }
        tokio::task::spawn_blocking(work).await.map_err(|cause| match cause.is_panic() {
            true => error!(Panicked, "the work on an object failed").with_source(cause),
            false => error!(Stopped, "the runtime is shutting down"),
        })
    }

    /// Revokes the [`WeakJob`]s, and gives the job to `finish`.
    pub(super) async fn end(self, finish: impl FnOnce(J)) {
        *self.weak.0.write().await = Weak::new();
        if let Some(job) = Arc::into_inner(self.job) {
            finish(job);
        }
    }
}

impl<J> Deref for RunningJob<J> {
    type Target = J;

    fn deref(&self) -> &J {
        &self.job
    }
}

impl<J: Deref<Target = Job> + Send + Sync> Caller for RunningJob<J> {
    fn count(&self, counter: &str, amount: u64) {
        self.job.count(counter, amount);
    }

    async fn cancelled(&self) {
        self.closed.run_until_cancelled(self.until_stop_requested()).await;
    }

    fn ignores_backoff_since(&self) -> Option<Instant> {
        self.ignores_backoff_since
    }

    fn cannot_read(&self, error: &Error) {
        self.note(Payload::encode(&JobNote::CannotRead(error.clone())));
    }
}
