//! A copy that has been submitted to the executor, and what keeps its job and buffer alive.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use tokio::sync::oneshot;

use super::state::JobState;
use crate::memory::{Completion, CopyKind, CopyTask, StridedCopy, WriteArea};
use crate::{Result, error};

/// A submitted copy. It resolves to the copy's buffer once the device has finished with it.
///
/// The copy makes progress without being polled, and its job is not reported as ended until the
/// device has stopped. So it is safe to drop this, or to finish the job, at any time:
///
/// | | A load's copy | A save's copy |
/// |---|---|---|
/// | This is dropped | Goes on | Is cancelled, since nobody could get its bytes |
/// | The device fails or panics | Gives the error, and fails the job | Gives the error |
/// | The job has failed, or is [asked to stop](super::Job::stop_requested) | Is cancelled | Is cancelled |
///
/// A cancelled copy skips whatever has not started, and then gives [`ErrorKind::Stopped`]. After
/// any error the buffer is dropped.
///
/// [`ErrorKind::Stopped`]: crate::ErrorKind::Stopped
pub struct PendingCopy<B> {
    result: oneshot::Receiver<Result<B>>,
    bytes: u64,
    /// The job's counter. This must not hold the job itself, which would keep it from ending.
    unawaited_bytes: Arc<AtomicU64>,
}

impl<B> Future for PendingCopy<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        let result = ready!(Pin::new(&mut self.result).poll(context));
        self.unawaited_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        Poll::Ready(result.unwrap_or_else(|_| Err(error!(Panicked, "the end of a copy panicked"))))
    }
}

impl<B> fmt::Debug for PendingCopy<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingCopy").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}

/// The copies of one call on a job, which have been checked against its pieces and its buffer.
pub(super) struct CheckedCopy {
    task: CopyTask,
    effect: Effect,
}

/// What a job records when a copy has succeeded.
enum Effect {
    Wrote(WriteArea, Range<u32>),
    Read(u64),
    Zeroed,
}

impl Effect {
    fn record(self, job: &JobState) {
        match self {
            Self::Wrote(area, tokens) => job.record_write(area.group, area.rows, tokens),
            Self::Read(bytes) => job.record_read(bytes),
            Self::Zeroed => {}
        }
    }
}

impl CheckedCopy {
    /// Fills `tokens`, which lie in `area`.
    pub(super) fn load(
        job: &Arc<JobState>,
        copies: Vec<StridedCopy>,
        area: WriteArea,
        tokens: Range<u32>,
    ) -> Self {
        let task = task(job, CopyKind::Load, copies, Some(area.clone()));
        Self { task, effect: Effect::Wrote(area, tokens) }
    }

    pub(super) fn save(job: &Arc<JobState>, copies: Vec<StridedCopy>) -> Self {
        let task = task(job, CopyKind::Save, copies, None);
        Self { effect: Effect::Read(task.bytes()), task }
    }

    /// Puts the copy ahead of the tiers' saves.
    pub(super) fn for_peer(mut self) -> Self {
        self.task.serves_peer = true;
        self
    }

    /// Says that a load's source is the device's own memory.
    pub(super) fn within_device(mut self) -> Self {
        self.task.kind = CopyKind::LoadWithin;
        self
    }

    pub(super) fn zero(job: &Arc<JobState>, copies: Vec<StridedCopy>) -> Self {
        Self { task: task(job, CopyKind::Zero, copies, None), effect: Effect::Zeroed }
    }

    /// Submits the copy and waits for it.
    ///
    /// # Safety
    /// The copy was made for `job`, and its buffer is borrowed until this call returns:
    /// exclusively, if the copy writes to the buffer.
    pub(super) unsafe fn run(self, job: &JobState) -> Result<()> {
        // SAFETY: one end of the copies is the borrowed buffer. The other is in the job's pieces,
        // which only this job may write, and which are final if it reads them.
        unsafe { job.memory.executor().run(self.task) }?;
        self.effect.record(job);
        Ok(())
    }

    /// Submits the copy and returns.
    ///
    /// # Safety
    /// The copy was made for `job`. Its buffer was borrowed from `owner`, exclusively if the copy
    /// writes to the buffer, and `owner` has not been used since.
    pub(super) unsafe fn submit<B: Send + 'static>(
        self,
        job: &Arc<JobState>,
        owner: Box<B>,
    ) -> PendingCopy<B> {
        let (sender, result) = oneshot::channel();
        let bytes = self.task.bytes();
        let unawaited_bytes = job.unawaited_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let submitted = Submitted { owner, job: job.clone(), effect: self.effect, sender };
        // SAFETY: as in `run`. Until it is completed, `submitted` keeps the job from ending, and
        // keeps the buffer's owner in one place where nobody can use it.
        unsafe { job.memory.executor().submit(self.task, unawaited_bytes, Box::new(submitted)) };
        PendingCopy { result, bytes, unawaited_bytes: job.unawaited_bytes.clone() }
    }
}

fn task(
    job: &Arc<JobState>,
    kind: CopyKind,
    copies: Vec<StridedCopy>,
    area: Option<WriteArea>,
) -> CopyTask {
    CopyTask { kind, job: job.id(), copies, area, serves_peer: false }
}

/// The executor's side of a [`PendingCopy`].
struct Submitted<B> {
    owner: Box<B>,
    job: Arc<JobState>,
    effect: Effect,
    sender: oneshot::Sender<Result<B>>,
}

impl<B: Send> Completion for Submitted<B> {
    fn is_cancelled(&self) -> bool {
        match self.effect {
            Effect::Wrote(..) => self.job.is_cancelled(),
            Effect::Read(_) => self.job.is_cancelled() || self.sender.is_closed(),
            // Zeroing clears what lies outside a load's tokens in its first and last blocks. That
            // is little, so it is never cancelled.
            Effect::Zeroed => false,
        }
    }

    fn complete(self: Box<Self>, result: Result<()>) {
        let Self { owner, job, effect, sender } = *self;
        match (&result, effect) {
            (Ok(()), effect) => effect.record(&job),
            (Err(_), Effect::Read(_)) => {}
            (Err(error), _) => job.fail(error.clone()),
        }
        let result = result.map(|()| *owner);
        if sender.is_closed() {
            // Whoever hears that the job has ended can count on the buffer being released.
            drop(result);
        } else {
            // A connector that awaits all its copies then ends the job within its `finish`.
            drop(job);
            let _ = sender.send(result);
        }
    }
}
