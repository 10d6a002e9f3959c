//! A job inside a task: it waits its turn, stops when asked, and ends after its last copy.

use std::ops::Deref;
use std::sync::{Arc, Weak};

use kvrelay_core::job::Job;
use kvrelay_core::{Error, Payload, Result, ensure, error};
use serde::de::DeserializeOwned;
use tokio::sync::{RwLock, Semaphore};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::client::Caller;
use crate::delivery::INLINE_BYTES;
use crate::orders::Note;

pub(super) struct Running<J> {
    job: Arc<J>,
    loan: Loan<J>,
    /// The worker half has been dropped.
    closed: CancellationToken,
    insists_since: Option<Instant>,
}

/// A job for a thread that may hang in the store. The job ends without waiting for that thread,
/// unless it is in the middle of a copy.
pub(super) struct Loan<J>(Arc<RwLock<Weak<J>>>);

impl<J: Deref<Target = Job>> Loan<J> {
    pub(super) fn with<T>(&self, work: impl FnOnce(&J) -> Result<T>) -> Result<T> {
        // Declared first, so that it outlives `job`.
        let lent = self.0.try_read().ok();
        let job = lent.as_ref().and_then(|job| job.upgrade()).filter(|job| !job.stop_requested());
        work(job.as_deref().ok_or_else(|| error!(Stopped, "the job was called off"))?)
    }
}

impl<J: Deref<Target = Job> + Send + Sync + 'static> Running<J> {
    pub(super) fn new(job: J, closed: CancellationToken) -> Self {
        let job = Arc::new(job);
        let loan = Loan(Arc::new(RwLock::new(Arc::downgrade(&job))));
        Self { loan, job, closed, insists_since: None }
    }

    /// Makes the job call the store even if an earlier job has just timed out.
    pub(super) fn insisting(self) -> Self {
        Self { insists_since: Some(Instant::now()), ..self }
    }

    pub(super) fn orders<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.payload().decode()
    }

    pub(super) fn lend(&self) -> Loan<J> {
        Loan(self.loan.0.clone())
    }

    pub(super) async fn in_turn(
        &self,
        turns: &Semaphore,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let _turn = tokio::select! {
            biased;
            () = self.called_off() => return Err(error!(Stopped, "the job was called off")),
            turn = turns.acquire() => turn,
        };
        work.instrument(self.span().clone()).await
    }

    /// Hashes or copies `bytes`, off the runtime's threads unless they are few.
    pub(super) async fn compute<T: Send + 'static>(
        &self,
        bytes: u64,
        work: impl FnOnce(&J) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        ensure!(!self.stop_requested(), Stopped, "the job was called off");
        if bytes <= INLINE_BYTES {
            return work(&self.job);
        }
        let job = self.lend();
        match tokio::task::spawn_blocking(move || job.with(work)).await {
            Ok(result) => result,
            Err(cause) if cause.is_panic() => Err(error!(Panicked, "a copy panicked: {cause}")),
            Err(_) => Err(error!(Stopped, "the runtime is shutting down")),
        }
    }

    pub(super) async fn end(self, finish: impl FnOnce(J)) {
        *self.loan.0.write().await = Weak::new();
        if let Some(job) = Arc::into_inner(self.job) {
            finish(job);
        }
    }
}

impl<J: Deref<Target = Job>> Deref for Running<J> {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}

impl<J: Deref<Target = Job> + Send + Sync> Caller for Running<J> {
    fn count(&self, counter: &str, amount: u64) {
        self.job.count(counter, amount);
    }

    async fn called_off(&self) {
        self.closed.run_until_cancelled(self.until_stop_requested()).await;
    }

    fn insists_since(&self) -> Option<Instant> {
        self.insists_since
    }

    fn cannot_read(&self, error: &Error) {
        self.note(Payload::encode(&Note::CannotRead(error.clone())));
    }
}
