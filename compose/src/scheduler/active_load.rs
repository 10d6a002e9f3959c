//! One load, from its hit until its last job has ended.
//!
//! A load has one job for each connector that supplies part of the hit, and one that zeroes the
//! rest of its blocks. When a connector's job fails, another connector's offer takes over if it
//! can. Methods take the request as an `Option`, because a load may outlive its request.

use std::collections::BTreeMap;
use std::time::Instant;

use kvrelay_core::connector::{JobResult, SchedulerConnector, Task};
use kvrelay_core::driver::{self, Memo, SourcedOffer};
use kvrelay_core::job::Piece;
use kvrelay_core::{CacheSpec, Coverage, RequestId, SourceId, hit};

use super::blocks::{BlockFinder, coverage_of};
use super::hit::Hit;
use super::holds::{Hold, PoolShare, pins_of};
use super::jobs::{EndedJob, Failure, NewJob, Purpose, not_cancelled};
use super::request::RequestState;
use super::results::LoadResult;
use super::shared::Shared;
use super::stats::Usage;
use crate::FailurePolicy;
use crate::messages::{FailedLoad, JobId, JobKind, LoadId, StepId};

/// What one connector is to load.
struct Assignment {
    source: SourceId,
    coverage: Coverage,
}

pub(super) struct ActiveLoad {
    id: LoadId,
    pub(super) request: RequestId,
    request_name: String,
    /// The hit's length, and how much of that the engine's own cache gives.
    tokens: u32,
    local_tokens: u32,
    from_prefix_cache: Coverage,
    /// The least that a short load must deliver, or `None` if the load may not end short.
    shortest: Option<u32>,
    /// The blocks to write, which `hold` pins.
    pieces: Vec<Piece>,
    pub(super) hold: Hold,
    /// Kept to the end: they protect what is being read, and may take over from a failed job.
    offers: Vec<SourcedOffer>,
    /// The running jobs. The zeroing job has no assignment.
    jobs: BTreeMap<JobId, Option<Assignment>>,
    /// The jobs that have succeeded. Their connectors hear of them only with the verdict.
    delivered: Vec<(Assignment, Memo)>,
    failure: Option<Failure>,
    /// Some job reads what a decoder kept of the previous turn.
    reads_previous_turn: bool,
    /// When the load times out. `None` once it has its verdict.
    pub(super) deadline: Option<Instant>,
}

impl ActiveLoad {
    /// Pins `pieces`, which are the blocks to load, and starts the jobs.
    pub(super) fn start(
        id: LoadId,
        hit: Hit,
        pieces: Vec<Piece>,
        engine_accepts_short: bool,
        request: &mut RequestState,
        shared: &mut Shared,
    ) -> Self {
        request.begin_load(id, hit.tokens());
        // If a connector had yet to answer the lookup, it may have all that a short load would
        // lack, so a new attempt is better.
        let may_be_short = engine_accepts_short && !hit.skipped_a_lookup;
        let missing = coverage_of(&pieces).collect();
        let mut load = Self {
            id,
            request: request.view.id(),
            request_name: request.view.name().to_owned(),
            tokens: hit.tokens(),
            local_tokens: hit.local_tokens(),
            from_prefix_cache: hit.shared_blocks(),
            shortest: may_be_short.then(|| request.media.first_computable_token()),
            hold: shared.holds.acquire(&pieces),
            pieces,
            offers: hit.offers,
            jobs: BTreeMap::new(),
            delivered: Vec::new(),
            failure: None,
            reads_previous_turn: false,
            deadline: Some(shared.deadline(shared.settings.load_timeout)),
        };
        load.start_jobs(missing, request, shared);
        load.start_zeroing(shared);
        load
    }

    pub(super) fn has_verdict(&self) -> bool {
        self.deadline.is_none()
    }

    pub(super) fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    pub(super) fn job_ids(&self) -> Vec<JobId> {
        self.jobs.keys().copied().collect()
    }

    /// The tokens that each connector is loading now.
    pub(super) fn tokens_under_way(&self, shared: &Shared) -> BTreeMap<String, u64> {
        let assignments = self.jobs.values().flatten();
        let loading: Vec<_> = assignments.map(|job| (job.source, &job.coverage)).collect();
        let name = |source| shared.connectors.name(source);
        Usage::of_hit(&shared.cache, self.local_tokens..self.tokens, &loading, name).by_connector
    }

    /// Starts jobs for `wanted`, and fails the load if the usable offers do not cover it.
    fn start_jobs(
        &mut self,
        mut wanted: Coverage,
        request: &mut RequestState,
        shared: &mut Shared,
    ) {
        let mut last_failure = Failure::cancelled("the engine starts no jobs now");
        // A connector that cannot start is left out of the next round.
        while !wanted.is_empty() {
            let Some(by_offer) = self.assign(&wanted, request, shared) else {
                return self.fail(last_failure, shared);
            };
            for (index, coverage) in by_offer.into_iter().enumerate() {
                if coverage.is_empty() {
                    continue;
                }
                let (offer, connectors) = (&self.offers[index], &mut shared.connectors);
                let source = offer.source;
                self.reads_previous_turn |= offer.least_gain.is_some();
                match connectors.root.start_load(&request.view, &offer.load(&coverage)) {
                    Ok(task) => {
                        wanted.subtract(&coverage);
                        let job = self.start_job(JobKind::Load, source, &coverage, task, shared);
                        self.jobs.insert(job, Some(Assignment { source, coverage }));
                    }
                    Err(error) => {
                        let error = not_cancelled(error);
                        connectors.count(source, "jobs_failed", 1);
                        kvrelay_core::warn_limited!(
                            request = self.request_name,
                            connector = connectors.name(source),
                            operation = "load",
                            %error,
                            "a connector could not start a load"
                        );
                        request.source_failed(source, &error, &shared.metrics);
                        last_failure = Failure::Fault(error);
                    }
                }
            }
        }
    }

    /// Splits `wanted` among the offers whose connectors may still load for the request.
    fn assign(
        &self,
        wanted: &Coverage,
        request: &RequestState,
        shared: &Shared,
    ) -> Option<Vec<Coverage>> {
        if !shared.accepts_jobs() {
            return None;
        }
        let nothing = Coverage::new();
        let usable = self.offers.iter().map(|offer| {
            if request.may_load_from(offer.source, shared) { &offer.coverage } else { &nothing }
        });
        driver::assign(&shared.cache, wanted, &usable.collect::<Vec<_>>())
    }

    /// Zeroes what the load leaves unwritten in its first and last blocks. An attention kernel may
    /// read a whole block, and stale bytes that it masks can still be NaN.
    fn start_zeroing(&mut self, shared: &mut Shared) {
        let mut rest = Coverage::new();
        for (id, tokens) in coverage_of(&self.pieces) {
            if let Some(group) = shared.cache.group(id).filter(|group| !group.is_recurrent()) {
                let (span, size) = (group.table_span(&tokens), group.block_size());
                rest.insert(id, span.start * size..tokens.start);
                rest.insert(id, tokens.end..span.end * size);
            }
        }
        // Sinks and a window may lie in the same block.
        rest.subtract(&coverage_of(&self.pieces).collect());
        if !rest.is_empty() && self.has_jobs() {
            let root = shared.connectors.root.source;
            let job = self.start_job(JobKind::Zero, root, &rest, Task::default(), shared);
            self.jobs.insert(job, None);
        }
    }

    fn start_job(
        &self,
        kind: JobKind,
        source: SourceId,
        coverage: &Coverage,
        task: Task,
        shared: &mut Shared,
    ) -> JobId {
        let job = NewJob {
            purpose: if kind == JobKind::Zero {
                Purpose::Zero(self.id)
            } else {
                Purpose::Load(self.id)
            },
            kind,
            source,
            request: self.request,
            request_name: &self.request_name,
            // An earlier step may still be writing to these blocks for their last owner.
            after: StepId(shared.jobs.step_id().0 - 1),
            pieces: self.pieces_of(coverage, &shared.cache),
            task,
        };
        shared.jobs.start(job, &shared.metrics)
    }

    /// `coverage` must lie within the load's own blocks, so that every block is found.
    fn pieces_of(&self, coverage: &Coverage, cache: &CacheSpec) -> Vec<Piece> {
        let finder = BlockFinder { cache, known: [&self.pieces, &[]], tables: &() };
        finder.pieces(coverage).unwrap_or_default()
    }

    pub(super) fn job_ended(
        &mut self,
        job: EndedJob,
        mut request: Option<&mut RequestState>,
        shared: &mut Shared,
    ) {
        let assignment = self.jobs.remove(&job.id).flatten();
        match (assignment, job.failure) {
            (None, None) => {}
            (None, Some(failure)) => self.fail(failure, shared),
            (Some(assignment), None) if !self.has_verdict() => {
                self.delivered.push((assignment, job.memo));
            }
            (Some(_), None) => {
                shared.connectors.job_ended(job.source, job.request, JobResult::Discarded, job.memo)
            }
            (Some(Assignment { source, coverage }), Some(failure)) => {
                shared.connectors.job_ended(source, job.request, failure.job_result(), job.memo);
                if let (Some(request), Some(error)) = (&mut request, failure.as_fault()) {
                    request.source_failed(source, error, &shared.metrics);
                }
                if self.failure.is_some() {
                    return;
                }
                // The failed job has stopped on every rank, so another connector may write there.
                match request.filter(|request| self.assign(&coverage, request, shared).is_some()) {
                    Some(request) => {
                        let _entered = request.span.clone().entered();
                        shared.metrics.loads_taken_over.increment();
                        self.start_jobs(coverage, request, shared);
                    }
                    None => self.fail(failure, shared),
                }
            }
        }
    }

    /// Marks the load as failing. Its other jobs run on only if a short load could use them.
    fn fail(&mut self, failure: Failure, shared: &mut Shared) {
        if self.shortest.is_none() || failure.as_fault().is_none() {
            self.stop_jobs(shared);
        }
        self.failure.get_or_insert(failure);
    }

    /// A cancellation replaces an earlier failure, since nobody waits for the result any more.
    pub(super) fn cancel(&mut self, why: &str, shared: &mut Shared) {
        self.stop_jobs(shared);
        self.failure = Some(Failure::cancelled(why));
    }

    /// Fails the load although `jobs` may still be writing. Their connectors are charged for the
    /// load's blocks, which stay pinned until those jobs end.
    pub(super) fn quarantine(
        &mut self,
        jobs: &[JobId],
        failure: Failure,
        mut request: Option<&mut RequestState>,
        shared: &mut Shared,
    ) {
        let pinned = PoolShare::of(&shared.cache, &coverage_of(&self.pieces).collect());
        for job in jobs {
            let source = shared.jobs.quarantine(*job, pinned, &shared.metrics);
            let (Some(source), Some(request)) = (source, &mut request) else { continue };
            if shared.jobs.loading_source(*job).is_some() {
                request.source_failed(source, failure.error(), &shared.metrics);
            } else {
                // A job that only zeroes blocks has no hit to lose.
                request.stop_using(source, failure.error());
            }
        }
        self.stop_jobs(shared);
        self.failure.get_or_insert(failure);
    }

    fn stop_jobs(&self, shared: &mut Shared) {
        for job in self.jobs.keys() {
            shared.jobs.stop(*job);
        }
    }

    /// Gives the load its verdict, unless it has one, and moves a waiting request on. The
    /// [`FailedLoad`] is for engines that take failures only from their workers.
    pub(super) fn decide(
        &mut self,
        request: Option<&mut RequestState>,
        shared: &mut Shared,
    ) -> Option<(LoadResult, Option<FailedLoad>)> {
        self.deadline.take()?;
        let result = self.result(shared);
        let resume = match result {
            LoadResult::Complete(tokens) | LoadResult::Short(tokens) => Some(tokens),
            LoadResult::Failed(..) => None,
        };
        if let Some(Failure::Fault(error)) = &self.failure {
            shared.metrics.failed_loads.increment();
            kvrelay_core::warn_limited!(
                request = self.request_name,
                connector = error.connector(),
                operation = "load",
                %error,
                "a load failed"
            );
        }

        let mut failed = None;
        // If nobody waits for the load, its blocks may be another request's by the next step.
        if let Some(request) = request.filter(|request| request.attempt.load == Some(self.id)) {
            failed = self.failure.is_some().then(|| self.describe_failure(resume, &shared.cache));
            let delivered = self.delivered.iter().map(|(job, _)| (job.source, &job.coverage));
            match resume {
                Some(at) => request.resume(
                    at,
                    (self.local_tokens, &self.from_prefix_cache),
                    &Vec::from_iter(delivered),
                    shared,
                ),
                None => request.load_failed(),
            }
        }
        for (Assignment { source, .. }, memo) in self.delivered.drain(..) {
            let result = if resume.is_some() { JobResult::Done } else { JobResult::Discarded };
            shared.connectors.job_ended(source, self.request, result, memo);
        }
        Some((result, failed))
    }

    fn result(&self, shared: &Shared) -> LoadResult {
        let error = match self.failure.clone() {
            None => return LoadResult::Complete(self.tokens),
            Some(Failure::Cancelled(why)) => {
                return LoadResult::Failed(why, FailurePolicy::Recompute);
            }
            Some(Failure::Fault(error)) => error,
        };
        let policy = if self.reads_previous_turn {
            FailurePolicy::Recompute
        } else {
            shared.failure_policy()
        };
        // The engine computes on in the same blocks, so no job may still be writing to them.
        if let Some(shortest) = self.shortest
            && !self.has_jobs()
            && policy == FailurePolicy::Recompute
        {
            let tokens = self.whole_blocks_delivered(&shared.cache);
            if tokens > self.local_tokens && tokens >= shortest {
                return LoadResult::Short(tokens);
            }
        }
        LoadResult::Failed(error, policy)
    }

    fn whole_blocks_delivered(&self, cache: &CacheSpec) -> u32 {
        let delivered: Vec<_> = self.delivered.iter().map(|(job, _)| &job.coverage).collect();
        let mut tokens = hit::resume_point(cache, &self.from_prefix_cache, &delivered, self.tokens);
        while cache.groups().any(|(_, group)| !tokens.is_multiple_of(group.block_size())) {
            tokens -= cache.resume_step();
        }
        tokens
    }

    fn describe_failure(&self, short: Option<u32>, cache: &CacheSpec) -> FailedLoad {
        let mut invalid: Coverage = coverage_of(&self.pieces).collect();
        for (group, _) in cache.groups() {
            invalid.remove(group, 0..short.unwrap_or(0));
        }
        let blocks = pins_of(&self.pieces_of(&invalid, cache)).collect();
        FailedLoad { load: self.id, request: self.request_name.clone(), short, blocks }
    }
}
