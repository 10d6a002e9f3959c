//! The loads that are under way, and the verdicts of those that have ended.

use std::collections::BTreeMap;
use std::time::Instant;

use kvrelay_core::{Operation, Result, ensure, error};

use super::active_load::ActiveLoad;
use super::blocks::{BlockFinder, BlockTables};
use super::hit::Hit;
use super::jobs::{EndedJob, Failure};
use super::metrics::LossCause;
use super::request::RequestState;
use super::requests::Requests;
use super::results::Verdict;
use super::shared::Shared;
use crate::messages::{FailedLoad, JobId, LoadId};

#[derive(Default)]
pub(super) struct Loads {
    /// A load stays here until its last job has ended, which may be long after its verdict.
    active: BTreeMap<LoadId, ActiveLoad>,
    last_id: u64,
    engine_accepts_short: bool,
    /// For the next `get_finished`.
    verdicts: Vec<Verdict>,
    /// For the next step.
    failed: Vec<FailedLoad>,
}

impl Loads {
    pub(super) fn new(engine_accepts_short: bool) -> Self {
        Self { engine_accepts_short, ..Self::default() }
    }

    /// Starts the request's attempt at `hit`. Returns the load, if there is anything to load.
    pub(super) fn start(
        &mut self,
        hit: Hit,
        tables: &dyn BlockTables,
        request: &mut RequestState,
        shared: &mut Shared,
    ) -> Result<Option<LoadId>> {
        let request_id = request.view.id();
        ensure!(
            !request.attempt.has_started() && hit.attempt == (request_id, request.view.attempt()),
            Misuse,
            "the hit is not from a lookup of this attempt of request {request_id}"
        );
        request.media.check_setting()?;
        let finder = BlockFinder { cache: &shared.cache, known: [&[], &[]], tables };
        let mut wanted = hit.missing();
        for (group, tokens) in hit.for_prefix_cache().iter() {
            wanted.insert(group, finder.end_with_blocks(group, tokens));
        }
        let pieces = finder.pieces(&wanted)?;
        if pieces.is_empty() {
            request.resume(hit.tokens(), (hit.tokens(), &hit.shared_blocks()), &[], shared);
            return Ok(None);
        }
        self.last_id += 1;
        let id = LoadId(self.last_id);
        let load = ActiveLoad::start(id, hit, pieces, self.engine_accepts_short, request, shared);
        self.active.insert(id, load);
        self.end_if_idle(id, Some(request), shared);
        Ok(Some(id))
    }

    pub(super) fn job_ended(
        &mut self,
        id: LoadId,
        job: EndedJob,
        mut request: Option<&mut RequestState>,
        shared: &mut Shared,
    ) {
        if let Some(load) = self.active.get_mut(&id) {
            load.job_ended(job, request.as_deref_mut(), shared);
            self.end_if_idle(id, request, shared);
        }
    }

    /// Fails a load now, although `jobs` may still be writing. Its blocks stay pinned.
    pub(super) fn quarantine(
        &mut self,
        id: LoadId,
        jobs: &[JobId],
        failure: Failure,
        mut request: Option<&mut RequestState>,
        shared: &mut Shared,
    ) {
        if let Some(load) = self.active.get_mut(&id) {
            load.quarantine(jobs, failure, request.as_deref_mut(), shared);
            self.decide(id, request, shared);
        }
    }

    /// Ends the request's attempt at a preemption or a finish, and cancels the attempt's load.
    pub(super) fn end_attempt(
        &mut self,
        why: &str,
        request: &mut RequestState,
        shared: &mut Shared,
    ) {
        if let Some(id) = request.end_attempt(why, shared)
            && let Some(load) = self.active.get_mut(&id)
        {
            load.cancel(why, shared);
        }
    }

    pub(super) fn cancel_all(&mut self, why: &str, shared: &mut Shared) {
        for load in self.active.values_mut() {
            load.cancel(why, shared);
        }
    }

    /// Every load has the same timeout, so the oldest one without a verdict is due first.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.active.values().find_map(|load| load.deadline)
    }

    /// Fails the loads that have not ended by `now`.
    pub(super) fn handle_timeout(
        &mut self,
        now: Instant,
        requests: &mut Requests,
        shared: &mut Shared,
    ) {
        while let Some((&id, load)) = self.active.iter().find(|(_, load)| !load.has_verdict())
            && load.deadline <= Some(now)
        {
            shared.metrics.loads_timed_out.increment();
            let timeout = shared.settings.load_timeout;
            let error = error!(TimedOut, "the load did not end within load_timeout_s, {timeout:?}");
            let (jobs, mut request) = (load.job_ids(), requests.get_mut(load.request));
            let mut error = error.during(Operation::Load);
            for source in jobs.iter().filter_map(|job| shared.jobs.loading_source(*job)) {
                error = error.in_connector(shared.connectors.name(source));
                if let Some(request) = &mut request {
                    request.lost_hits.count(source, LossCause::LoadTimeout, &shared.metrics);
                }
            }
            let failure = Failure::Fault(error);
            self.quarantine(id, &jobs, failure, request, shared);
        }
    }

    pub(super) fn tokens_under_way(&self, id: LoadId, shared: &Shared) -> BTreeMap<String, u64> {
        self.active.get(&id).map(|load| load.tokens_under_way(shared)).unwrap_or_default()
    }

    /// Takes the verdicts for the engine, which ends the phase `Loading` of their requests.
    pub(super) fn take_verdicts(&mut self, requests: &mut Requests) -> Vec<Verdict> {
        for verdict in &mut self.verdicts {
            if let Some(request) = requests.get_mut(verdict.request) {
                verdict.awaited = request.deliver_verdict(verdict.load, &verdict.result);
            }
        }
        std::mem::take(&mut self.verdicts)
    }

    pub(super) fn take_failed(&mut self) -> Vec<FailedLoad> {
        std::mem::take(&mut self.failed)
    }

    pub(super) fn has_results(&self) -> bool {
        !self.verdicts.is_empty() || !self.failed.is_empty()
    }

    /// Once a load has no job left, gives its verdict and unpins its blocks.
    fn end_if_idle(&mut self, id: LoadId, request: Option<&mut RequestState>, shared: &mut Shared) {
        if self.active.get(&id).is_some_and(ActiveLoad::has_jobs) {
            return;
        }
        self.decide(id, request, shared);
        if let Some(load) = self.active.remove(&id) {
            shared.holds.release(load.hold);
        }
    }

    fn decide(&mut self, id: LoadId, request: Option<&mut RequestState>, shared: &mut Shared) {
        if let Some(load) = self.active.get_mut(&id)
            && let Some((result, failed)) = load.decide(request, shared)
        {
            self.verdicts.push(Verdict { load: id, request: load.request, result, awaited: false });
            self.failed.extend(failed);
        }
    }
}
