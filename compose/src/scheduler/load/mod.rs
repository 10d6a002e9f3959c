//! A load, from its hit until its last job has ended.

mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use kvrelay_core::connector::{JobResult, Keepsake, Load, Offer, SchedulerConnector};
use kvrelay_core::job::Piece;
use kvrelay_core::{
    CacheSpec, Coverage, Error, ErrorKind, Payload, RequestId, Result, SourceId, ensure, error, hit,
};
pub use verdict::{LoadResult, Verdict};

use super::blocks::{BlockFinder, coverage_of};
use super::holds::{Hold, PoolShare};
use super::ledger::{Purpose, failure, not_called_off};
use super::request::{Phase, Tracked};
use super::{BlockTables, Deadline, Hit, Pins, Request, Scheduler, Usage};
use crate::messages::{JobId, JobKind, JobSpec, LoadId, StepId};

/// What [`Scheduler::start_load`] did.
#[derive(Debug)]
#[must_use = "the engine must put the pins on"]
#[non_exhaustive]
pub struct Started {
    /// The blocks that the load writes to.
    pub pins: Pins,
    /// The load to wait for. With none, the request can run at once.
    pub load: Option<LoadId>,
}

/// One connector's part in a load.
pub(super) struct Share {
    pub(super) source: SourceId,
    pub(super) coverage: Coverage,
    pub(super) memo: Keepsake,
}

pub(super) struct ActiveLoad {
    id: LoadId,
    request: RequestId,
    name: String,
    tokens: u32,
    local_tokens: u32,
    /// A short load must reach this far, since the engine cannot compute the tokens before.
    least_tokens: u32,
    /// The engine accepts short loads, and every connector has answered the lookup. Otherwise a
    /// new attempt is better: a store that had yet to answer may have all that this load lacks.
    may_be_short: bool,
    shared: Coverage,
    pieces: Vec<Piece>,
    /// Kept to the end: they pin what is being read, and may take over from one that fails.
    offers: Vec<Offer>,
    hold: Hold,
    deadline: Instant,
    jobs: BTreeSet<JobId>,
    delivered: Vec<Share>,
    failure: Option<Error>,
    /// Its verdict is out, and only its hold remains.
    decided: bool,
}

impl ActiveLoad {
    /// Where `coverage` lies. It must be within the load's own blocks, so that all is found.
    fn pieces_of(&self, cache: &CacheSpec, coverage: &Coverage) -> Vec<Piece> {
        BlockFinder { cache, known: [&self.pieces, &[]], tables: &() }
            .pieces(coverage)
            .unwrap_or_default()
    }
}

impl Scheduler {
    /// Starts an attempt at `hit`, and loads what is [missing](Hit::missing) into the blocks that
    /// `tables` name. Call it for every admission. On an error, nothing has started.
    pub fn start_load(
        &mut self,
        request: &Request,
        hit: Hit,
        tables: &dyn BlockTables,
    ) -> Result<Started> {
        let load = self.with_request(request, |this, tracked| {
            let current = tracked.attempt.phase == Phase::Waiting
                && hit.request == (request.id(), tracked.view.attempt());
            ensure!(
                current,
                Misuse,
                "the hit is not from a lookup of this attempt of request {}",
                request.id()
            );
            tracked.media.check_setting()?;
            let missing = hit.missing();
            let pieces =
                BlockFinder { cache: &this.cache, known: [&[], &[]], tables }.pieces(&missing)?;
            if missing.is_empty() {
                this.resume_at(tracked, hit.tokens(), hit.tokens(), &[]);
                return Ok(None);
            }
            let mut load = this.open_load(tracked, hit, pieces);
            this.dispatch(&mut load, tracked, missing);
            this.zero_the_rest(&mut load);
            Ok(Some(load))
        })?;
        let id = load.as_ref().map(|load| load.id);
        load.into_iter().for_each(|load| self.settle(load));
        Ok(Started { pins: self.holds.take_pins(), load: id })
    }

    /// The tokens that each connector is loading, for an engine that counts a hit as it starts.
    /// What arrives is in [`Farewell::usage`](crate::Farewell::usage).
    pub fn tokens_under_way(&self, load: LoadId) -> BTreeMap<String, u64> {
        let Some(load) = self.loads.get(&load) else { return BTreeMap::new() };
        let shares = load.jobs.iter().filter_map(|job| self.ledger.share_of(*job));
        let shares: Vec<_> = shares.map(|(source, share)| (self.name(source), share)).collect();
        Usage::of_hit(&self.cache, load.local_tokens..load.tokens, &shares).by_connector
    }

    fn open_load(&mut self, tracked: &mut Tracked, hit: Hit, pieces: Vec<Piece>) -> ActiveLoad {
        let id = LoadId(self.new_id());
        tracked.attempt.phase = Phase::Loading(id);
        tracked.attempt.position = hit.tokens();
        ActiveLoad {
            id,
            request: tracked.view.id(),
            name: tracked.view.name().to_owned(),
            tokens: hit.tokens(),
            local_tokens: hit.local_tokens(),
            least_tokens: tracked.media.first_computable_token(),
            may_be_short: self.abilities.short_loads && !hit.skipped_a_lookup,
            shared: hit.shared(),
            hold: self.holds.take(&pieces),
            pieces,
            offers: hit.offers,
            deadline: self.set_deadline(self.settings.load_timeout, Deadline::Load(id)),
            jobs: BTreeSet::new(),
            delivered: Vec::new(),
            failure: None,
            decided: false,
        }
    }

    /// Gives `wanted` to the offers that still stand, and fails the load if they fall short.
    fn dispatch(&mut self, load: &mut ActiveLoad, tracked: &mut Tracked, mut wanted: Coverage) {
        let mut last_error = error!(Stopped, "the engine starts no jobs now");
        while self.accepts_jobs() && !wanted.is_empty() {
            let Some(shares) = hit::assign(&self.cache, &wanted, &self.standing(load, tracked))
            else {
                break;
            };
            for (place, share) in
                shares.into_iter().enumerate().filter(|(_, share)| !share.is_empty())
            {
                let source = load.offers[place].source.unwrap_or(self.root.source);
                match self
                    .root
                    .start_load(&tracked.view, &Load::new(source, &share, &load.offers[place]))
                {
                    Ok(task) => {
                        wanted.subtract(&share);
                        self.launch_for(
                            load,
                            JobKind::Load,
                            source,
                            share,
                            task.payload,
                            task.memo,
                        );
                    }
                    Err(error) => {
                        let error = not_called_off(error);
                        self.hub.link(source).count("jobs_failed", 1);
                        kvrelay_core::warn_limited!(request = load.name, %error, "a connector could not start a load");
                        blame(tracked, source, &error);
                        last_error = error;
                    }
                }
            }
        }
        if !wanted.is_empty() {
            self.fail(load, last_error);
        }
    }

    /// The coverage of each offer, or none for a connector that may not load any more.
    fn standing<'a>(&self, load: &'a ActiveLoad, tracked: &Tracked) -> Vec<&'a Coverage> {
        static NOTHING: Coverage = Coverage::new();
        let stands =
            |offer: &Offer| offer.source.is_some_and(|source| self.may_load(source, tracked));
        load.offers
            .iter()
            .map(|offer| if stands(offer) { &offer.coverage } else { &NOTHING })
            .collect()
    }

    /// A kernel may read a whole block, and stale bytes that it masks can still be NaN.
    fn zero_the_rest(&mut self, load: &mut ActiveLoad) {
        let mut rest = Coverage::new();
        for (id, tokens) in coverage_of(&load.pieces) {
            if let Some(group) = self.cache.group(id).filter(|group| !group.is_recurrent()) {
                let (span, size) = (group.table_span(&tokens), group.block_size());
                rest.extend([
                    (id, span.start * size..tokens.start),
                    (id, tokens.end..span.end * size),
                ]);
            }
        }
        if !rest.is_empty() && !load.jobs.is_empty() {
            self.launch_for(
                load,
                JobKind::Zero,
                self.root.source,
                rest,
                Payload::default(),
                Keepsake::default(),
            );
        }
    }

    fn launch_for(
        &mut self,
        load: &mut ActiveLoad,
        kind: JobKind,
        source: SourceId,
        share: Coverage,
        payload: Payload,
        memo: Keepsake,
    ) {
        let pieces = load.pieces_of(&self.cache, &share);
        let id = JobId(self.new_id());
        // An earlier step may still be writing to these blocks for their last owner.
        let after = StepId(self.next_step.id.0 - 1);
        let purpose = if kind == JobKind::Zero {
            Purpose::Zero { load: load.id }
        } else {
            Purpose::Load { load: load.id, share }
        };
        load.jobs.insert(id);
        self.launch(
            JobSpec { id, kind, source, request: load.name.clone(), after, pieces, payload },
            load.request,
            purpose,
            memo,
        );
    }

    pub(super) fn share_ended(&mut self, id: LoadId, job: JobId, share: Share, result: Result<()>) {
        let Some(mut load) = self.loads.remove(&id) else { return };
        load.jobs.remove(&job);
        match result {
            Ok(()) if load.decided => {
                self.tell_outcome(share.source, load.request, JobResult::Discarded, share.memo)
            }
            Ok(()) => load.delivered.push(share),
            Err(error) => {
                self.tell_outcome(share.source, load.request, failure(error.clone()), share.memo);
                if error.kind() != ErrorKind::Stopped
                    && let Some(tracked) = self.requests.get_mut(&load.request)
                {
                    blame(tracked, share.source, &error);
                }
                if load.failure.is_none() && !self.take_over(&mut load, share.coverage) {
                    self.fail(&mut load, error);
                }
            }
        }
        self.settle(load);
    }

    /// Every writer of the failed share has stopped, so another connector may write there.
    fn take_over(&mut self, load: &mut ActiveLoad, share: Coverage) -> bool {
        let taken = self.with_id(load.request, |this, tracked| {
            let possible = this.accepts_jobs()
                && hit::assign(&this.cache, &share, &this.standing(load, tracked)).is_some();
            if possible {
                this.stats.loads_taken_over += 1;
                this.meters.loads_taken_over.increment(1);
                this.dispatch(load, tracked, share);
            }
            possible
        });
        taken.unwrap_or(false)
    }

    pub(super) fn zeroing_ended(&mut self, id: LoadId, job: JobId, result: Result<()>) {
        let Some(mut load) = self.loads.remove(&id) else { return };
        load.jobs.remove(&job);
        result.unwrap_or_else(|error| self.fail(&mut load, error));
        self.settle(load);
    }

    /// Marks the load as failing. Its other jobs run on only if a short load could use them.
    fn fail(&mut self, load: &mut ActiveLoad, error: Error) {
        if !load.may_be_short || error.kind() == ErrorKind::Stopped {
            load.jobs.iter().for_each(|job| self.stop_job(*job));
        }
        load.failure.get_or_insert(error);
    }

    pub(super) fn call_off(&mut self, id: LoadId, why: Error) {
        if let Some(mut load) = self.loads.remove(&id) {
            load.failure = None;
            self.fail(&mut load, why);
            self.loads.insert(id, load);
        }
    }

    pub(super) fn load_timed_out(&mut self, id: LoadId) {
        let Some(load) = self.loads.get(&id) else { return };
        let silent: Vec<_> = load.jobs.iter().copied().collect();
        self.stats.loads_timed_out += 1;
        self.meters.loads_timed_out.increment(1);
        self.give_up(
            id,
            &silent,
            error!(
                TimedOut,
                "the load did not end within load_timeout_s, {:?}", self.settings.load_timeout
            ),
        );
    }

    pub(super) fn load_quarantined(&mut self, id: LoadId, job: JobId, error: Error) {
        self.give_up(id, &[job], error);
    }

    /// Fails a load now, although `stranded` jobs may still be writing. Its blocks stay pinned.
    fn give_up(&mut self, id: LoadId, stranded: &[JobId], error: Error) {
        let Some(mut load) = self.loads.remove(&id) else { return };
        let pinned = PoolShare::of(&self.cache, &coverage_of(&load.pieces).collect());
        for job in stranded {
            if let (Some(source), Some(tracked)) =
                (self.strand(*job, pinned), self.requests.get_mut(&load.request))
            {
                blame(tracked, source, &error);
            }
        }
        load.jobs.iter().for_each(|job| self.stop_job(*job));
        load.failure.get_or_insert(error);
        self.decide(&mut load);
        self.settle(load);
    }

    /// Puts a load back, or ends it if its last job has.
    fn settle(&mut self, mut load: ActiveLoad) {
        if load.jobs.is_empty() {
            self.decide(&mut load);
            self.holds.release(load.hold);
        } else {
            self.loads.insert(load.id, load);
        }
    }
}

fn blame(tracked: &mut Tracked, source: SourceId, error: &Error) {
    tracked.failed_sources.push(source);
    tracked.remote_prefill.source_failed(source, error);
}
