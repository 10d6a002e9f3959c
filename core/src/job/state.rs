use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::Piece;
use super::written::{Target, Written};
use crate::geometry::RankLayout;
use crate::memory::{Pools, RankMemory};
use crate::plan::Blocks;
use crate::{Error, GroupId, Payload, Result, SourceId, ensure, error};

/// The driver's end of a job's stop signal.
#[derive(Clone, Debug, Default)]
pub struct StopSwitch(CancellationToken);

impl StopSwitch {
    /// Asks the job to end as soon as it safely can.
    pub fn stop(&self) {
        self.0.cancel();
    }
}

/// All that the driver knows of a job on one rank.
pub struct JobOrder {
    /// The connector that runs it.
    pub source: SourceId,
    /// What it may touch.
    pub pieces: Vec<Piece>,
    /// From the scheduler half.
    pub payload: Payload,
    /// Where the pieces lie.
    pub memory: RankMemory,
    /// Its stop signal.
    pub stop: StopSwitch,
    /// Its request and connector, for logs.
    pub span: tracing::Span,
    /// Called once, when nothing of the job is left.
    pub report: Box<dyn FnOnce(JobEnd) + Send>,
}

/// How a job ended on one rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobEnd {
    /// Why it failed.
    pub error: Option<Error>,
    /// A device may still be writing to its blocks.
    pub quarantined: bool,
    /// Bytes of cache that it wrote or read.
    pub bytes: u64,
    /// How long it ran.
    pub elapsed: Duration,
    /// What the connector counted.
    pub counters: BTreeMap<String, u64>,
    /// For its scheduler half.
    pub notes: Vec<Payload>,
}

pub(super) struct Ending {
    pub(super) end: JobEnd,
    written: Written,
    report: Option<Box<dyn FnOnce(JobEnd) + Send>>,
}

/// Shared by a job and its in-flight guards. The last of them to go reports the end.
pub(super) struct Shared {
    pub(super) memory: RankMemory,
    pub(super) ending: Mutex<Ending>,
    /// What a load must have written to succeed.
    owed: Vec<(GroupId, Range<u32>)>,
}

impl Shared {
    pub(super) fn fail(&self, error: Error) {
        self.ending.lock().end.error.get_or_insert(error);
    }

    pub(super) fn count(&self, bytes: u64) {
        self.ending.lock().end.bytes += bytes;
    }

    pub(super) fn record_write(&self, target: Target, tokens: Range<u32>) {
        self.ending.lock().written.add(target, tokens);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Ending { end, written, report } = self.ending.get_mut();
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
    stop: CancellationToken,
    span: tracing::Span,
    finished: bool,
    pub(super) shared: Arc<Shared>,
}

impl Job {
    /// Checks the order against the memory. If it does not fit, the job has failed and is gone.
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
        let ending = Mutex::new(Ending {
            end: JobEnd::default(),
            written: Written::default(),
            report: Some(report),
        });
        Some(Self {
            source,
            pieces,
            firsts,
            payload,
            stop: stop.0,
            span,
            finished: false,
            shared: Arc::new(Shared { memory, ending, owed }),
        })
    }

    /// The connector that it is for. A composite passes it on by this.
    pub fn source(&self) -> SourceId {
        self.source
    }

    /// What it may touch, by group and then by position.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// What the scheduler half sent with it.
    pub fn payload(&self) -> &Payload {
        &self.payload
    }

    /// The pools that its pieces lie in, which also give buffers to copy through.
    pub fn pools(&self) -> Pools {
        self.memory().pools()
    }

    /// A span that names its request and its connector.
    pub fn span(&self) -> &tracing::Span {
        &self.span
    }

    /// Whether the driver wants it to end: after an abort, a deadline, a reset or a lease's end.
    pub fn stop_requested(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Resolves when [`stop_requested`](Self::stop_requested) turns true.
    pub fn until_stop_requested(&self) -> impl Future<Output = ()> + Send + use<> {
        self.stop.clone().cancelled_owned()
    }

    /// Adds to one of the connector's counters, which the scheduler sums over the ranks.
    pub fn count(&self, counter: &str, amount: u64) {
        let counters = &mut self.shared.ending.lock().end.counters;
        let total = counters.entry(counter.to_owned()).or_default();
        *total = total.saturating_add(amount);
    }

    /// Tells the scheduler half something, in the [`Outcome`](crate::connector::Outcome::notes) of
    /// this job's task, however that ends.
    pub fn note(&self, note: Payload) {
        self.shared.ending.lock().end.notes.push(note);
    }

    pub(super) fn finish(mut self, result: Result<()>) {
        self.finished = true;
        if let Err(error) = result {
            self.shared.fail(error);
        }
    }

    pub(super) fn memory(&self) -> &RankMemory {
        &self.shared.memory
    }

    /// The blocks of `tokens`, if they are the job's and a plan for `layout` applies here.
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
        match (self.finished, std::thread::panicking()) {
            (true, _) => {}
            (false, true) => {
                self.shared.fail(error!(Panicked, "the connector panicked while it held a job"))
            }
            (false, false) => {
                self.shared.fail(error!(Misuse, "the connector dropped a job without finishing it"))
            }
        }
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
