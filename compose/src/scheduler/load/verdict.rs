//! A load's one verdict, and what it means for the request.

use kvrelay_core::connector::JobResult;
use kvrelay_core::{CacheSpec, Coverage, Error, ErrorKind, RequestId, hit};

use super::{ActiveLoad, Share};
use crate::FailurePolicy;
use crate::messages::{FailedLoad, LoadId};
use crate::scheduler::blocks::coverage_of;
use crate::scheduler::holds::pins_of;
use crate::scheduler::request::{Phase, Tracked};
use crate::scheduler::{Deadline, Scheduler, Usage};

/// How a load ended. It is exhaustive, because an engine must handle every case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LoadResult {
    /// The request resumes after this many tokens, as its hit said.
    Complete(u32),
    /// It resumes after this many instead, in the same blocks. Only an engine that
    /// [accepts short loads](crate::SchedulerBuilder::accept_short_loads) sees this.
    Short(u32),
    /// The blocks hold nothing of use. The engine frees them and follows the policy. A load that
    /// was called off, by an abort for one, has an error of kind [`ErrorKind::Stopped`].
    Failed(Error, FailurePolicy),
}

/// The end of one load.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// The load.
    pub load: LoadId,
    /// Its request, which may have finished or started over since.
    pub request: RequestId,
    /// How it ended.
    pub result: LoadResult,
}

impl Scheduler {
    pub(super) fn decide(&mut self, load: &mut ActiveLoad) {
        if std::mem::replace(&mut load.decided, true) {
            return;
        }
        self.deadlines.remove(&(load.deadline, Deadline::Load(load.id)));
        let result = self.result_of(load);
        let resume = match result {
            LoadResult::Complete(tokens) | LoadResult::Short(tokens) => Some(tokens),
            LoadResult::Failed(..) => None,
        };
        if let Some(error) =
            load.failure.as_ref().filter(|error| error.kind() != ErrorKind::Stopped)
        {
            self.stats.failed_loads += 1;
            self.meters.failed_loads.increment(1);
            kvrelay_core::warn_limited!(request = load.name, %error, "a load failed");
        }

        let awaited = self
            .requests
            .get(&load.request)
            .is_some_and(|tracked| tracked.attempt.phase == Phase::Loading(load.id));
        // The blocks of a load that nobody awaits may be another request's by the next step.
        if awaited && load.failure.is_some() {
            self.announce_failure(load, resume);
        }
        match resume {
            Some(tokens) if awaited => drop(self.with_id(load.request, |this, tracked| {
                this.resume_at(tracked, tokens, load.local_tokens, &load.delivered)
            })),
            None if awaited => self.start_over(load.request, "its load failed"),
            _ => {}
        }
        for share in std::mem::take(&mut load.delivered) {
            let result = if resume.is_some() { JobResult::Done } else { JobResult::Discarded };
            self.tell_outcome(share.source, load.request, result, share.memo);
        }
        self.verdicts.push(Verdict { load: load.id, request: load.request, result });
    }

    fn result_of(&self, load: &ActiveLoad) -> LoadResult {
        let Some(error) = load.failure.clone() else { return LoadResult::Complete(load.tokens) };
        if error.kind() == ErrorKind::Stopped {
            return LoadResult::Failed(error, FailurePolicy::Recompute);
        }
        let policy = self.settings.failure_policy.unwrap_or(self.abilities.failure_policy);
        let may_be_short =
            load.may_be_short && load.jobs.is_empty() && policy == FailurePolicy::Recompute;
        match whole_blocks_delivered(&self.cache, load) {
            tokens if may_be_short && tokens > load.local_tokens && tokens >= load.least_tokens => {
                LoadResult::Short(tokens)
            }
            _ => LoadResult::Failed(error, policy),
        }
    }

    /// Some engines take failures only from their workers, so the next step tells every rank.
    fn announce_failure(&mut self, load: &ActiveLoad, short: Option<u32>) {
        let mut bad: Coverage = coverage_of(&load.pieces).collect();
        self.cache.groups().for_each(|(group, _)| bad.remove(group, 0..short.unwrap_or(0)));
        let pieces = load.pieces_of(&self.cache, &bad);
        self.next_step.failed_loads.push(FailedLoad {
            load: load.id,
            request: load.name.clone(),
            short,
            blocks: pins_of(&pieces).collect(),
        });
    }

    pub(super) fn resume_at(
        &mut self,
        tracked: &mut Tracked,
        tokens: u32,
        local_tokens: u32,
        delivered: &[Share],
    ) {
        let shares: Vec<_> =
            delivered.iter().map(|share| (self.name(share.source), &share.coverage)).collect();
        let loaded_by = |source| delivered.iter().any(|share| share.source == source);
        tracked.remote_prefill.resumed(tokens, loaded_by);
        tracked.attempt.len_at_start = tracked.len();
        let attempt = &mut tracked.attempt;
        attempt.hit = Usage::of_hit(&self.cache, local_tokens..tokens, &shares);
        (attempt.phase, attempt.position) = (Phase::Running, tokens);
        // The engine may share blocks with it that this very step is to compute.
        attempt.final_after = self.next_step.id;
        // A state that was loaded is about to be advanced in place, so it is not final.
        attempt.filled = self
            .cache
            .groups()
            .filter(|(_, group)| !group.is_recurrent())
            .map(|(id, group)| (id, group.needs(tokens)))
            .collect();
    }
}

fn whole_blocks_delivered(cache: &CacheSpec, load: &ActiveLoad) -> u32 {
    let delivered: Vec<_> = load.delivered.iter().map(|share| &share.coverage).collect();
    let mut tokens = hit::resume_point(cache, &load.shared, &delivered, load.tokens);
    while cache.groups().any(|(_, group)| !tokens.is_multiple_of(group.block_size())) {
        tokens -= cache.resume_step();
    }
    tokens
}
