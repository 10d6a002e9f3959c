//! The jobs that are out, and the join of the ranks' reports: by job and rank, never by counting.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use kvrelay_core::connector::{JobResult, Keepsake, Outcome, SchedulerConnector, Status};
use kvrelay_core::job::JobEnd;
use kvrelay_core::{Clock, Coverage, Error, ErrorKind, RankId, RequestId, SourceId, error};

use super::holds::{Hold, PoolShare};
use super::load::Share;
use super::meters::Level;
use super::{Deadline, Scheduler};
use crate::messages::{JobId, JobSpec, LoadId};

pub(super) enum Purpose {
    /// A connector's share of a load.
    Load {
        load: LoadId,
        share: Coverage,
    },
    Zero {
        load: LoadId,
    },
    Save {
        hold: Hold,
    },
    Lease {
        hold: Hold,
        lease: u64,
        deadline: Instant,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OnRank {
    Running,
    /// It has reported, but a device may still be writing.
    Quarantined,
    Ended,
}

pub(super) struct Entry {
    pub(super) source: SourceId,
    request: RequestId,
    pub(super) purpose: Purpose,
    memo: Keepsake,
    ranks: Vec<OnRank>,
    error: Option<Error>,
    bytes: u64,
    /// On its slowest rank.
    elapsed: Duration,
    stopping: bool,
    /// What it keeps pinned after its load was given up.
    stranded: Option<PoolShare>,
    /// Its part of the gauges.
    levels: Vec<Level>,
}

#[derive(Default)]
pub(super) struct Ledger {
    jobs: BTreeMap<JobId, Box<Entry>>,
    /// When each save began.
    saves: BTreeMap<JobId, Instant>,
    stranded: u64,
    leases: HashMap<u64, JobId>,
    ranks: usize,
    gone: BTreeSet<RankId>,
    device_failure: Option<Error>,
}

impl Ledger {
    pub(super) fn set_ranks(&mut self, ranks: usize) {
        self.ranks = ranks;
        self.gone.clear();
        self.device_failure = None;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Why some rank cannot run a new job.
    pub(super) fn outage(&self) -> Option<Error> {
        let gone = self.gone.first().map(|rank| error!(Unavailable, "rank {rank} is gone"));
        gone.or_else(|| self.device_failure.clone())
    }

    pub(super) fn device_failed(&mut self, rank: RankId, failure: Option<Error>) {
        if let Some(error) = failure {
            self.device_failure = Some(error.context(format_args!("rank {rank}")));
        }
    }

    pub(super) fn knows(&self, job: JobId) -> bool {
        self.jobs.contains_key(&job)
    }

    pub(super) fn ranks_gone(&self) -> u32 {
        self.gone.len() as u32
    }

    pub(super) fn has_live_jobs(&self) -> bool {
        self.jobs.values().any(|job| job.ranks.contains(&OnRank::Running))
    }

    /// Whether a save began less than `patience` ago.
    pub(super) fn has_recent_saves(&self, clock: &Clock, patience: Duration) -> bool {
        let last = self.saves.last_key_value();
        last.is_some_and(|(_, began)| clock.now().saturating_duration_since(*began) < patience)
    }

    pub(super) fn stranded_jobs(&self) -> u64 {
        self.stranded
    }

    pub(super) fn ids(&self) -> Vec<JobId> {
        self.jobs.keys().copied().collect()
    }

    pub(super) fn share_of(&self, job: JobId) -> Option<(SourceId, &Coverage)> {
        match &**self.jobs.get(&job)? {
            Entry { source, purpose: Purpose::Load { share, .. }, .. } => Some((*source, share)),
            _ => None,
        }
    }

    pub(super) fn job_of_lease(&self, lease: u64) -> Option<JobId> {
        self.leases.get(&lease).copied()
    }

    /// Ends `rank`'s part in every job, and returns the jobs that this changes.
    pub(super) fn mark_gone(&mut self, rank: RankId) -> Vec<JobId> {
        if rank.index() >= self.ranks {
            return Vec::new();
        }
        self.gone.insert(rank);
        let unfinished =
            self.jobs.iter_mut().filter(|(_, job)| job.ranks[rank.index()] != OnRank::Ended);
        let end = |(id, job): (&JobId, &mut Box<Entry>)| {
            job.ranks[rank.index()] = OnRank::Ended;
            job.error.get_or_insert(error!(Unavailable, "rank {rank} is gone"));
            *id
        };
        unfinished.map(end).collect()
    }
}

impl Scheduler {
    pub(super) fn launch(
        &mut self,
        spec: JobSpec,
        request: RequestId,
        purpose: Purpose,
        memo: Keepsake,
    ) {
        match purpose {
            Purpose::Lease { lease, .. } => drop(self.ledger.leases.insert(lease, spec.id)),
            Purpose::Save { .. } => drop(self.ledger.saves.insert(spec.id, self.clock.now())),
            Purpose::Load { .. } | Purpose::Zero { .. } => {}
        }
        let blocks = spec.pieces.iter().map(|piece| piece.blocks().len()).sum();
        let entry = Entry {
            levels: self.meters.hold(spec.source, &purpose, blocks).into_iter().flatten().collect(),
            source: spec.source,
            request,
            purpose,
            memo,
            ranks: vec![OnRank::Running; self.ledger.ranks],
            error: None,
            bytes: 0,
            elapsed: Duration::ZERO,
            stopping: false,
            stranded: None,
        };
        self.ledger.jobs.insert(spec.id, Box::new(entry));
        self.next_step.jobs.push(spec);
    }

    pub(super) fn stop_job(&mut self, id: JobId) {
        if let Some(job) = self.ledger.jobs.get_mut(&id).filter(|job| !job.stopping) {
            job.stopping = true;
            self.next_step.stops.push(id);
        }
    }

    /// Charges a job of a load that was given up to its connector's quarantine.
    pub(super) fn strand(&mut self, id: JobId, pinned: PoolShare) -> Option<SourceId> {
        let job = self.ledger.jobs.get_mut(&id).filter(|job| job.stranded.is_none())?;
        job.stranded = Some(pinned);
        self.ledger.stranded += 1;
        job.levels.extend(self.meters.quarantine(job.source));
        self.holds.quarantine(job.source, pinned);
        Some(job.source)
    }

    pub(super) fn job_ended_on(&mut self, id: JobId, rank: RankId, end: JobEnd) {
        let Some(job) = self.ledger.jobs.get_mut(&id) else { return };
        let Some(state) =
            job.ranks.get_mut(rank.index()).filter(|state| **state == OnRank::Running)
        else {
            return;
        };
        *state = if end.quarantined { OnRank::Quarantined } else { OnRank::Ended };
        job.bytes = job.bytes.saturating_add(end.bytes);
        job.elapsed = job.elapsed.max(end.elapsed);
        job.memo.notes.extend(end.notes);
        end.counters
            .iter()
            .for_each(|(counter, amount)| self.hub.link(job.source).count(counter, *amount));
        if let Some(error) = end.error {
            let error = Error::new(error.kind(), format_args!("rank {rank}: {error}"));
            let error = if job.stopping { error } else { not_called_off(error) };
            if error.kind() == ErrorKind::Panicked {
                self.broken.insert(job.source);
                self.hub.link(job.source).set_status(Status::Unhealthy(error.clone()));
            }
            job.error.get_or_insert(error);
        }
        self.job_advanced(id);
    }

    pub(super) fn job_advanced(&mut self, id: JobId) {
        let Some(job) = self.ledger.jobs.get(&id) else { return };
        if job.ranks.iter().all(|rank| *rank == OnRank::Ended) {
            return self.close_job(id);
        }
        let Some(error) = job.error.clone() else { return };
        if let (Purpose::Load { load, .. }, true) =
            (&job.purpose, job.ranks.contains(&OnRank::Quarantined))
        {
            let (load, source) = (*load, job.source);
            self.load_quarantined(load, id, error.in_connector(self.name(source)));
        }
        // What fails on one rank is of no use on the others.
        self.stop_job(id);
    }

    fn close_job(&mut self, id: JobId) {
        let Some(job) = self.ledger.jobs.remove(&id) else { return };
        if let Some(pinned) = job.stranded {
            self.ledger.stranded -= 1;
            self.holds.end_quarantine(job.source, pinned);
        }
        let result = job
            .error
            .clone()
            .map_or(Ok(()), |error| Err(error.in_connector(self.name(job.source))));
        if result.is_ok() {
            self.count_transfer(&job);
        }
        let Entry { source, request, memo, .. } = *job;
        match job.purpose {
            Purpose::Load { load, share } => {
                return self.share_ended(load, id, Share { source, coverage: share, memo }, result);
            }
            Purpose::Zero { load } => return self.zeroing_ended(load, id, result),
            Purpose::Save { hold } => {
                self.ledger.saves.remove(&id);
                self.holds.release_save(&self.cache, hold);
            }
            Purpose::Lease { hold, lease, deadline } => {
                self.ledger.leases.remove(&lease);
                self.deadlines.remove(&(deadline, Deadline::Lease(id)));
                self.holds.release(hold);
            }
        }
        self.tell_outcome(source, request, result.map_or_else(failure, |()| JobResult::Done), memo);
    }

    fn count_transfer(&self, job: &Entry) {
        self.meters.time(job.source, &job.purpose, job.elapsed);
        let link = self.hub.link(job.source);
        match job.purpose {
            Purpose::Load { .. } => {
                link.count("bytes_loaded", job.bytes);
                link.count("load_microseconds", job.elapsed.as_micros() as u64);
            }
            Purpose::Save { .. } => link.count("bytes_saved", job.bytes),
            Purpose::Zero { .. } | Purpose::Lease { .. } => {}
        }
    }

    pub(super) fn tell_outcome(
        &mut self,
        source: SourceId,
        request: RequestId,
        result: JobResult,
        memo: Keepsake,
    ) {
        if let JobResult::Failed(error) = &result {
            self.hub.link(source).count("jobs_failed", 1);
            kvrelay_core::warn_limited!(%request, connector = self.name(source), %error, "a job failed");
        }
        self.root.job_ended(Outcome::new(source, request, result, memo));
    }
}

/// Only the driver calls work off. A connector that says so of its own has failed.
pub(super) fn not_called_off(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Stopped => Error::new(ErrorKind::Unavailable, error),
        _ => error,
    }
}

/// A job that was called off is no fault of its connector.
pub(super) fn failure(error: Error) -> JobResult {
    if error.kind() == ErrorKind::Stopped { JobResult::Discarded } else { JobResult::Failed(error) }
}
