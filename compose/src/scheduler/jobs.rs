//! The jobs that are on the ranks. A job ends when every rank has reported it.
//!
//! Reports are matched by job and rank, never counted, so a repeated report changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashMap;
use kvrelay_core::connector::{JobResult, Task};
use kvrelay_core::driver::{self, JobEnd, Memo};
use kvrelay_core::job::Piece;
use kvrelay_core::{Error, ErrorKind, Operation, RankId, RequestId, SourceId, error};

use super::connectors::Connectors;
use super::holds::PoolShare;
use super::metrics::{GaugeGuard, Metrics, Transfer};
use crate::messages::{JobId, JobKind, JobSpec, LoadId, Step, StepId};

/// Why the scheduler started a job, which decides who hears of its end.
#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    /// One connector's part of a load.
    Load(LoadId),
    /// Zeroing what a load leaves unwritten in its blocks.
    Zero(LoadId),
    Save,
    Lease,
    /// A lease with which a decoder keeps a finished request for the next turn.
    DecoderLease,
}

impl Purpose {
    fn transfer(self) -> Option<Transfer> {
        match self {
            Self::Load(_) => Some(Transfer::Load),
            Self::Zero(_) => None,
            Self::Save => Some(Transfer::Save),
            Self::Lease | Self::DecoderLease => Some(Transfer::Lease),
        }
    }

    /// The value of the log's field `operation`. A job that zeroes blocks is logged as a load.
    fn name(self) -> &'static str {
        self.transfer().unwrap_or(Transfer::Load).label()
    }

    fn operation(self) -> Operation {
        match self {
            Self::Load(_) | Self::Zero(_) => Operation::Load,
            Self::Save | Self::Lease | Self::DecoderLease => Operation::Save,
        }
    }
}

/// Why a job or a load did not succeed.
#[derive(Clone, Debug)]
pub(super) enum Failure {
    /// The scheduler cancelled the work, so nobody is blamed and no failure is counted.
    Cancelled(Error),
    Fault(Error),
}

impl Failure {
    pub(super) fn cancelled(why: &str) -> Self {
        Self::Cancelled(error!(Stopped, "{why}"))
    }

    pub(super) fn error(&self) -> &Error {
        let (Self::Cancelled(error) | Self::Fault(error)) = self;
        error
    }

    pub(super) fn as_fault(&self) -> Option<&Error> {
        match self {
            Self::Cancelled(_) => None,
            Self::Fault(error) => Some(error),
        }
    }

    /// What the job's connector is told.
    pub(super) fn job_result(&self) -> JobResult {
        self.as_fault().cloned().map_or(JobResult::Discarded, JobResult::Failed)
    }
}

/// A connector's error for work that the scheduler did not cancel. Engines take the kind `Stopped`
/// for a cancellation, so such an error gets another kind.
pub(super) fn not_cancelled(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Stopped => Error::new(ErrorKind::Unavailable, error),
        _ => error,
    }
}

/// A job to start on every rank.
pub(super) struct NewJob<'a> {
    pub(super) purpose: Purpose,
    pub(super) kind: JobKind,
    pub(super) source: SourceId,
    pub(super) request: RequestId,
    pub(super) request_name: &'a str,
    /// The job starts when the device has finished this step.
    pub(super) after: StepId,
    pub(super) pieces: Vec<Piece>,
    pub(super) task: Task,
}

pub(super) enum JobEvent {
    /// No rank touches the job's blocks any more.
    Ended(EndedJob),
    /// A job of `load` has failed, and a device may still be writing to its blocks.
    Quarantined { job: JobId, load: LoadId, request: RequestId, failure: Failure },
}

pub(super) struct EndedJob {
    pub(super) id: JobId,
    pub(super) purpose: Purpose,
    pub(super) source: SourceId,
    pub(super) request: RequestId,
    pub(super) failure: Option<Failure>,
    pub(super) memo: Memo,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OnRank {
    Running,
    /// The rank has reported the job, but a device may still be writing.
    Quarantined,
    Ended,
}

struct RunningJob {
    purpose: Purpose,
    source: SourceId,
    request: RequestId,
    request_name: String,
    memo: Memo,
    /// The step that carries the job.
    sent_in: StepId,
    ranks: Vec<OnRank>,
    /// The first one that a rank reported.
    failure: Option<Failure>,
    bytes: u64,
    /// On the slowest rank.
    elapsed: Duration,
    asked_to_stop: bool,
    /// What the job keeps pinned after its load has been failed.
    quarantined: Option<PoolShare>,
    gauges: Vec<GaugeGuard>,
}

pub(super) struct Jobs {
    running: BTreeMap<JobId, Box<RunningJob>>,
    last_id: u64,
    /// The jobs to start and to stop that the ranks have yet to hear of.
    next_step: Step,
    ranks: usize,
    ranks_gone: BTreeSet<RankId>,
    device_failure: Option<Error>,
    quarantined_jobs: u64,
    quarantined_by_source: HashMap<SourceId, PoolShare>,
}

impl Jobs {
    pub(super) fn new() -> Self {
        Self {
            running: BTreeMap::new(),
            last_id: 0,
            next_step: Step { id: StepId(1), ..Step::default() },
            ranks: 0,
            ranks_gone: BTreeSet::new(),
            device_failure: None,
            quarantined_jobs: 0,
            quarantined_by_source: HashMap::default(),
        }
    }

    /// Starts afresh with `ranks` working ranks. No job may be running.
    pub(super) fn set_ranks(&mut self, ranks: usize) {
        self.ranks = ranks;
        self.ranks_gone.clear();
        self.device_failure = None;
    }

    /// Puts a job into the next step.
    pub(super) fn start(&mut self, job: NewJob<'_>, metrics: &Metrics) -> JobId {
        let NewJob { purpose, kind, source, request, request_name, after, pieces, task } = job;
        self.last_id += 1;
        let id = JobId(self.last_id);
        let (payload, memo) = driver::split_task(task);
        let blocks = pieces.iter().map(|piece| piece.blocks().len()).sum();
        let gauges = purpose.transfer().map(|transfer| metrics.track_job(source, transfer, blocks));
        let running = RunningJob {
            purpose,
            source,
            request,
            request_name: request_name.to_owned(),
            memo,
            sent_in: self.next_step.id,
            ranks: vec![OnRank::Running; self.ranks],
            failure: None,
            bytes: 0,
            elapsed: Duration::ZERO,
            asked_to_stop: false,
            quarantined: None,
            gauges: gauges.unwrap_or_default(),
        };
        self.running.insert(id, Box::new(running));
        let request = request_name.to_owned();
        self.next_step.jobs.push(JobSpec { id, kind, source, request, after, pieces, payload });
        id
    }

    /// Asks every rank to end a job soon. The job still ends only when they have reported it.
    pub(super) fn stop(&mut self, id: JobId) {
        if let Some(job) = self.running.get_mut(&id).filter(|job| !job.asked_to_stop) {
            job.asked_to_stop = true;
            self.next_step.stops.push(id);
        }
    }

    pub(super) fn stop_all(&mut self) {
        for id in Vec::from_iter(self.running.keys().copied()) {
            self.stop(id);
        }
    }

    /// The step that the engine is scheduling now.
    pub(super) fn step_id(&self) -> StepId {
        self.next_step.id
    }

    pub(super) fn take_step(&mut self) -> Step {
        let next = Step { id: StepId(self.next_step.id.0 + 1), ..Step::default() };
        std::mem::replace(&mut self.next_step, next)
    }

    /// Records that a job has ended on `rank`. Follow with [`poll`](Self::poll).
    pub(super) fn handle_end(
        &mut self,
        id: JobId,
        rank: RankId,
        end: JobEnd,
        connectors: &mut Connectors,
    ) {
        let Some(job) = self.running.get_mut(&id) else { return };
        let Some(state @ OnRank::Running) = job.ranks.get_mut(rank.index()) else { return };
        *state = if end.quarantined { OnRank::Quarantined } else { OnRank::Ended };
        job.bytes = job.bytes.saturating_add(end.bytes);
        job.elapsed = job.elapsed.max(end.elapsed);
        job.memo.notes.extend(end.notes);
        for (counter, amount) in &end.counters {
            connectors.count(job.source, counter, *amount);
        }
        let Some(cause) = end.error else { return };
        let error = Error::new(cause.kind(), format_args!("rank {rank}")).with_source(cause);
        if error.kind() == ErrorKind::Panicked {
            connectors.take_out_of_service(job.source, error.clone());
        }
        job.fail(error, connectors);
    }

    /// Ends every job on `rank`, and returns the jobs to [`poll`](Self::poll).
    pub(super) fn handle_rank_gone(&mut self, rank: RankId, connectors: &Connectors) -> Vec<JobId> {
        let mut changed = Vec::new();
        if rank.index() < self.ranks {
            self.ranks_gone.insert(rank);
            for (id, job) in &mut self.running {
                if job.ranks[rank.index()] != OnRank::Ended {
                    job.ranks[rank.index()] = OnRank::Ended;
                    job.fail(error!(Unavailable, "rank {rank} is gone"), connectors);
                    changed.push(*id);
                }
            }
        }
        changed
    }

    pub(super) fn handle_device_failure(&mut self, rank: RankId, error: Error) {
        self.device_failure = Some(error.context(format_args!("rank {rank}")));
    }

    /// What the reports so far mean for the job's load, save or lease.
    pub(super) fn poll(
        &mut self,
        id: JobId,
        connectors: &Connectors,
        metrics: &Metrics,
    ) -> Option<JobEvent> {
        let job = self.running.get(&id)?;
        if job.ranks.iter().all(|rank| *rank == OnRank::Ended) {
            return self.remove(id, connectors, metrics).map(JobEvent::Ended);
        }
        let failure = job.failure.clone()?;
        let event = match job.purpose {
            Purpose::Load(load) if job.ranks.contains(&OnRank::Quarantined) => {
                Some(JobEvent::Quarantined { job: id, load, request: job.request, failure })
            }
            _ => None,
        };
        // A job that has failed on one rank is of no use on the others.
        self.stop(id);
        event
    }

    fn remove(
        &mut self,
        id: JobId,
        connectors: &Connectors,
        metrics: &Metrics,
    ) -> Option<EndedJob> {
        let job = *self.running.remove(&id)?;
        let RunningJob { purpose, source, request, failure, memo, bytes, elapsed, .. } = job;
        if let Some(Failure::Fault(error)) = &failure {
            kvrelay_core::warn_limited!(
                request = job.request_name,
                connector = connectors.name(source),
                operation = purpose.name(),
                %error,
                "a job failed"
            );
        }
        if let Some(pinned) = job.quarantined {
            kvrelay_core::__log_limited!(
                INFO,
                request = job.request_name,
                connector = connectors.name(source),
                "a job's quarantine has ended"
            );
            self.quarantined_jobs -= 1;
            *self.quarantined_by_source.entry(source).or_default() -= pinned;
        }
        match purpose {
            Purpose::Load(_) if failure.is_none() => {
                metrics.record_duration(source, Transfer::Load, elapsed);
                connectors.count(source, "bytes_loaded", bytes);
                connectors.count(source, "load_microseconds", elapsed.as_micros() as u64);
            }
            Purpose::Save if failure.is_none() => {
                metrics.record_duration(source, Transfer::Save, elapsed);
                connectors.count(source, "bytes_saved", bytes);
            }
            _ => {}
        }
        Some(EndedJob { id, purpose, source, request, failure, memo })
    }

    /// Charges `pinned` to the job's connector until the job ends, and returns that connector.
    /// A job is charged only once.
    pub(super) fn quarantine(
        &mut self,
        id: JobId,
        pinned: PoolShare,
        metrics: &Metrics,
    ) -> Option<SourceId> {
        let job = self.running.get_mut(&id).filter(|job| job.quarantined.is_none())?;
        job.quarantined = Some(pinned);
        job.gauges.extend(metrics.quarantine(job.source));
        self.quarantined_jobs += 1;
        *self.quarantined_by_source.entry(job.source).or_default() += pinned;
        Some(job.source)
    }

    pub(super) fn quarantined_share(&self, source: SourceId) -> PoolShare {
        self.quarantined_by_source.get(&source).copied().unwrap_or_default()
    }

    pub(super) fn quarantined_jobs(&self) -> u64 {
        self.quarantined_jobs
    }

    /// Why some rank cannot run a new job.
    pub(super) fn outage(&self) -> Option<Error> {
        let gone = self.ranks_gone.first().map(|rank| error!(Unavailable, "rank {rank} is gone"));
        gone.or_else(|| self.device_failure.clone())
    }

    pub(super) fn ranks_gone(&self) -> u32 {
        self.ranks_gone.len() as u32
    }

    /// The connector of a running load job. A job that only zeroes has none.
    pub(super) fn loading_source(&self, id: JobId) -> Option<SourceId> {
        self.running
            .get(&id)
            .filter(|job| matches!(job.purpose, Purpose::Load(_)))
            .map(|job| job.source)
    }

    pub(super) fn contains(&self, job: JobId) -> bool {
        self.running.contains_key(&job)
    }

    /// The request of each running job.
    pub(super) fn requests(&self) -> impl Iterator<Item = RequestId> {
        self.running.values().map(|job| job.request)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// Whether a rank still owes a report. A job that only sits in quarantine owes none.
    ///
    /// Nor does a decoder lease that stands, once it has surely started. For that the ranks must have
    /// ended its step, which some do only as the next step begins.
    pub(super) fn awaits_reports(&self) -> bool {
        let is_idle = |job: &RunningJob| {
            matches!(job.purpose, Purpose::DecoderLease)
                && !job.asked_to_stop
                && self.next_step.id.0 > job.sent_in.0 + 1
        };
        self.running.values().any(|job| !is_idle(job) && job.ranks.contains(&OnRank::Running))
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.next_step.is_empty()
    }
}

impl RunningJob {
    fn fail(&mut self, error: Error, connectors: &Connectors) {
        let error = if self.asked_to_stop { error } else { not_cancelled(error) };
        let error =
            error.in_connector(connectors.name(self.source)).during(self.purpose.operation());
        let failure = match error.kind() {
            ErrorKind::Stopped => Failure::Cancelled(error),
            _ => Failure::Fault(error),
        };
        self.failure.get_or_insert(failure);
    }
}
