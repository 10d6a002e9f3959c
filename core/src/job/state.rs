use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::Piece;
use super::written::Written;
use crate::geometry::RankLayout;
use crate::memory::{Pools, RankMemory};
use crate::plan::{Blocks, RowSet};
use crate::{Error, GroupId, Payload, Result, SourceId, ensure, error};

/// Lets the driver ask a running job to stop.
#[derive(Clone, Debug, Default)]
pub struct StopSwitch(CancellationToken);

impl StopSwitch {
    /// Asks the job to end as soon as it safely can.
    pub fn stop(&self) {
        self.0.cancel();
    }
}

/// What the driver needs to create a job on one rank.
pub struct JobOrder {
    /// The connector that runs the job.
    pub source: SourceId,
    /// The pieces that the job may read or write.
    pub pieces: Vec<Piece>,
    /// The scheduler connector's message to the worker connector.
    pub payload: Payload,
    /// The memory that holds the pieces.
    pub memory: RankMemory,
    /// The job's stop signal.
    pub stop: StopSwitch,
    /// Names the job's request and connector in logs.
    pub span: tracing::Span,
    /// Called once, when the job and all its copies and transfers have ended.
    pub report: Box<dyn FnOnce(JobEnd) + Send>,
}

/// How a job ended on one rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobEnd {
    /// Why the job failed, or `None` if it succeeded.
    pub error: Option<Error>,
    /// A device may still be writing to the job's blocks, so they must not be used again.
    pub quarantined: bool,
    /// The bytes of cache that the job wrote or read.
    pub bytes: u64,
    /// How long the job ran.
    pub elapsed: Duration,
    /// What the connector added with [`Job::count`].
    pub counters: BTreeMap<String, u64>,
    /// What the connector told its scheduler connector with [`Job::note`].
    pub notes: Vec<Payload>,
}

/// What has happened to a job so far.
pub(super) struct Progress {
    pub(super) end: JobEnd,
    written: Written,
    report: Option<Box<dyn FnOnce(JobEnd) + Send>>,
}

/// Shared by a job, its submitted copies and its [`InFlight`](super::InFlight) guards. The job is
/// reported as ended when the last of them has let go of this.
pub(super) struct JobState {
    pub(super) memory: RankMemory,
    pub(super) progress: Mutex<Progress>,
    /// The size of the submitted copies that have not been awaited to their end.
    pub(super) unawaited_bytes: Arc<AtomicU64>,
    stop: CancellationToken,
    /// What a load must have written to succeed.
    owed: Vec<(GroupId, Range<u32>)>,
}

impl JobState {
    /// Tells this job from all others that are alive.
    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(super) fn fail(&self, error: Error) {
        self.progress.lock().end.error.get_or_insert(error);
    }

    /// Whether the job has failed, or the driver has asked it to stop.
    pub(super) fn is_cancelled(&self) -> bool {
        self.stop.is_cancelled() || self.progress.lock().end.error.is_some()
    }

    pub(super) fn record_read(&self, bytes: u64) {
        self.progress.lock().end.bytes += bytes;
    }

    /// `rows` is `None` for all the rows of `group`.
    pub(super) fn record_write(&self, group: GroupId, rows: Option<RowSet>, tokens: Range<u32>) {
        self.progress.lock().written.add(group, rows, tokens);
    }
}

impl Drop for JobState {
    fn drop(&mut self) {
        let Progress { end, written, report } = self.progress.get_mut();
        let layout = self.memory.layout();
        let owed: u64 = self.owed.iter().map(|(group, tokens)| layout.bytes(*group, tokens)).sum();
        if owed > 0 {
            end.bytes = written.bytes(layout, &self.owed);
        }
        if end.error.is_none() && end.bytes < owed {
            end.error = Some(error!(
                Misuse,
                "the load reported success, but wrote {} of its {owed} bytes", end.bytes
            ));
        }
        if let Some(report) = report.take() {
            report(std::mem::take(end));
        }
    }
}

/// What a [`LoadJob`](super::LoadJob) and a [`SaveJob`](super::SaveJob) have in common.
pub struct Job {
    source: SourceId,
    pieces: Vec<Piece>,
    /// The place of each piece's first block in its block table.
    firsts: Vec<u32>,
    payload: Payload,
    span: tracing::Span,
    finished: bool,
    pub(super) state: Arc<JobState>,
}

impl Job {
    /// About how many bytes to [submit together](Self::submit_together). An accelerator's fixed cost for
    /// a batch is then a small part of its time, and it works on one batch while the next is planned.
    pub const BATCH_BYTES: u64 = 64 << 20;

    /// Checks the order against the memory. If it does not fit, reports the job as failed and
    /// returns `None`.
    pub(super) fn new(order: JobOrder, must_write: bool) -> Option<Self> {
        let JobOrder { source, pieces, payload, memory, stop, span, report } = order;
        let layout = memory.layout();
        let first = |piece: &Piece| piece.check(layout.group(piece.group())?);
        let firsts = match pieces.iter().map(first).collect() {
            Ok(firsts) => firsts,
            Err(error) => {
                report(JobEnd { error: Some(error), ..JobEnd::default() });
                return None;
            }
        };
        let owed = match must_write {
            true => pieces.iter().map(|piece| (piece.group(), piece.tokens())).collect(),
            false => Vec::new(),
        };
        let progress = Mutex::new(Progress {
            end: JobEnd::default(),
            written: Written::default(),
            report: Some(report),
        });
        Some(Self {
            source,
            pieces,
            firsts,
            payload,
            span,
            finished: false,
            state: Arc::new(JobState {
                memory,
                progress,
                unawaited_bytes: Arc::default(),
                stop: stop.0,
                owed,
            }),
        })
    }

    /// The connector that the job is for. A composite uses this to pick the child that gets it.
    pub fn source(&self) -> SourceId {
        self.source
    }

    /// The pieces that the job may read or write, sorted by group and then by first token.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The message that the scheduler connector put in the job's [`Task`](crate::connector::Task).
    pub fn payload(&self) -> &Payload {
        &self.payload
    }

    /// The rank's cache pools, which also allocate buffers to copy to and from.
    pub fn pools(&self) -> Pools {
        self.memory().pools()
    }

    /// A tracing span that names the job's request and connector.
    pub fn span(&self) -> &tracing::Span {
        &self.span
    }

    /// Whether the driver has asked the job to end: after an abort, a deadline, a reset or the
    /// end of a lease.
    pub fn stop_requested(&self) -> bool {
        self.state.stop.is_cancelled()
    }

    /// Resolves when [`stop_requested`](Self::stop_requested) turns true.
    pub fn until_stop_requested(&self) -> impl Future<Output = ()> + Send + use<> {
        self.state.stop.clone().cancelled_owned()
    }

    /// Adds to one of the connector's counters, which the scheduler sums over the ranks.
    pub fn count(&self, counter: &str, amount: u64) {
        let counters = &mut self.state.progress.lock().end.counters;
        let total = counters.entry(counter.to_owned()).or_default();
        *total = total.saturating_add(amount);
    }

    /// Sends `note` to the scheduler connector, which finds it in the
    /// [`Outcome`](crate::connector::Outcome::notes) of this job's task, even if the job fails.
    pub fn note(&self, note: Payload) {
        self.state.progress.lock().end.notes.push(note);
    }

    /// Runs `submit`, and has an accelerator make the copies that this job submits meanwhile as one
    /// batch. Otherwise each copy starts at once, and can cost a call and a wait of its own.
    ///
    /// The copies may start only when `submit` returns, so it must not wait for them.
    pub fn submit_together<T>(&self, submit: impl FnOnce() -> T) -> T {
        self.memory().executor().together(self.state.id(), submit)
    }

    /// Records the result. Dropping the [`JobState`] sends the report, after the last copy.
    pub(super) fn finish(mut self, result: Result<()>) {
        self.finished = true;
        if let Err(error) = result {
            self.state.fail(error);
        }
    }

    pub(super) fn memory(&self) -> &RankMemory {
        &self.state.memory
    }

    /// The blocks that hold `tokens`. Fails unless the tokens lie in one of the job's pieces, and
    /// `layout`, for which the caller's plan was made, is this rank's.
    pub(super) fn blocks(
        &self,
        layout: &RankLayout,
        group: GroupId,
        tokens: &Range<u32>,
    ) -> Result<Blocks<'_>> {
        ensure!(
            layout.is(self.memory().layout()),
            Misuse,
            "the plan was made for another layout than this rank's"
        );
        let next = (self.pieces)
            .partition_point(|piece| (piece.group(), piece.tokens().end) <= (group, tokens.start));
        let holds = |(piece, _): &(&Piece, &u32)| {
            piece.group() == group
                && piece.tokens().start <= tokens.start
                && tokens.end <= piece.tokens().end
        };
        let held = self.pieces.get(next).zip(self.firsts.get(next)).filter(holds);
        let held = held.filter(|_| !tokens.is_empty());
        let (piece, first) = held.ok_or_else(|| {
            error!(Misuse, "tokens {tokens:?} of group {group} are not in this job")
        })?;
        Ok(Blocks::Local { first: *first, ids: piece.blocks() })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.finished {
            return;
        }
        self.state.fail(if std::thread::panicking() {
            error!(Panicked, "the connector panicked while it held a job")
        } else {
            error!(Misuse, "the connector dropped a job without finishing it")
        });
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("source", &self.source)
            .field("pieces", &self.pieces)
            .finish_non_exhaustive()
    }
}
