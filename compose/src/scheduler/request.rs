//! What the scheduler keeps for one request, and the request's phases.

use std::time::Instant;

use kvrelay_core::connector::{Intent, RequestView, SchedulerConnector};
use kvrelay_core::driver::{self, FinishAnswer, HandoffPoint, OwnedRequest, SourcedSave};
use kvrelay_core::events::BlockHash;
use kvrelay_core::job::Piece;
use kvrelay_core::{Coverage, Error, ErrorKind, MAX_TOKENS, RequestId, Result, SourceId, ensure};
use tracing::Span;

use super::holds::{Hold, PoolShare};
use super::limits::Limits;
use super::lost_hits::LostHits;
use super::media::Media;
use super::metrics::{LossCause, Metrics};
use super::remote_prefill::RemotePrefill;
use super::results::LoadResult;
use super::shared::Shared;
use super::stats::Usage;
use crate::FailurePolicy;
use crate::messages::{LoadId, StepId};

/// Where a request stands, as [`Scheduler::phase`](crate::Scheduler::phase) tells it. The enum is
/// exhaustive, because an engine must handle every case.
///
/// ```text
///         start_load          verdict: complete or short
/// Waiting ──────────▶ Loading ──────────────────────────▶ Running
///    │                   └─ verdict: failed ─▶ Waiting, or Failed under the policy `fail`
///    ├─ start_load, with nothing to load ─▶ Running
///    └─ refusal ─▶ Failed
/// ```
///
/// `preempt` takes a request from `Loading` or `Running` back to `Waiting`. A request has blocks
/// in those two phases only.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The request is to be looked up.
    Waiting,
    /// The request waits until `get_finished` returns the verdict of this load.
    Loading(LoadId),
    /// The request's first tokens, this many, are in its blocks. The engine computes the rest.
    Running(u32),
    /// The engine must finish the request as aborted, with this error.
    Failed(Error),
}

impl Phase {
    /// Whether the request is [`Loading`](Self::Loading) or [`Running`](Self::Running).
    pub fn has_blocks(&self) -> bool {
        matches!(self, Self::Loading(_) | Self::Running(_))
    }
}

/// One run of a request, from its lookup until it is preempted, fails to load or finishes.
#[derive(Default)]
pub(super) struct Attempt {
    /// The load that is writing to the request's blocks.
    pub(super) load: Option<LoadId>,
    /// The load, if there was one, has ended, and the engine may compute.
    pub(super) running: bool,
    pub(super) lookup_wait: Option<LookupWait>,
    /// How many tokens are final, and the step after which they all are. While the request
    /// loads, `position` is the length of its hit.
    pub(super) position: u32,
    pub(super) final_after: StepId,
    /// Where each attention group's blocks hold real KV.
    pub(super) filled: Coverage,
    /// The hit by source, to be counted if this is the first attempt that computes.
    hit: Usage,
    /// The request's length when it could first run. Drafts may be appended before its first step.
    len_at_start: u32,
    /// Blocks that the decoder will need and that the engine would free before the handoff.
    pub(super) kept_for_handoff: Vec<Piece>,
    pub(super) handoff_hold: Hold,
    /// Saves that wait for room within `save_hold_fraction`.
    pub(super) waiting_saves: Vec<SourcedSave>,
    /// The attempt began before a reset, so its KV must not be saved under the new keys.
    pub(super) stale: bool,
}

impl Attempt {
    pub(super) fn has_started(&self) -> bool {
        self.running || self.load.is_some()
    }
}

/// An attempt's wait for a connector that answered "pending".
pub(super) struct LookupWait {
    pub(super) since: Instant,
    pub(super) timed_out: bool,
    /// The wait is in the histogram. An engine may look up again after the wait has ended.
    pub(super) recorded: bool,
}

pub(super) struct RequestState {
    pub(super) view: OwnedRequest,
    pub(super) span: Span,
    /// Set if a connector will hand the request's KV to a decoder.
    pub(super) handoff: Option<HandoffPoint>,
    pub(super) limits: Limits,
    pub(super) attempt: Attempt,
    pub(super) remote_prefill: RemotePrefill,
    pub(super) media: Media,
    /// Set when the request first computes.
    pub(super) usage: Option<Usage>,
    /// A refusal has been logged and counted.
    pub(super) refusal_counted: bool,
    /// Why the engine must end the request.
    pub(super) failure: Option<Error>,
    pub(super) lost_hits: LostHits,
    /// The load whose verdict the engine has yet to take. The load itself may have ended.
    verdict_due: Option<LoadId>,
    /// Connectors that have failed to load for this request, and are not asked again.
    failed_sources: Vec<SourceId>,
}

impl RequestState {
    /// Tells the connectors of a new request.
    ///
    /// If its prefiller had other media, the request starts again under `new_id` with those, so
    /// that the KV that arrives is cached under the keys of what it was computed from.
    pub(super) fn add(
        mut view: OwnedRequest,
        new_id: impl FnOnce() -> RequestId,
        shared: &mut Shared,
    ) -> Self {
        let connectors = &mut shared.connectors;
        let (mut span, mut intent) = announce(&view, &mut connectors.root);
        let media = Media::of(&view, &intent, shared.settings.media_on_prefiller_only);
        if let Some(theirs) = intent.prefillers_placeholders()
            && *theirs != view.placeholders()
        {
            // Connectors may have started lookups with the request's own keys.
            let answer = connectors
                .root
                .request_finished(&view, &driver::finish(&Coverage::new(), None, None));
            let saves = FinishAnswer::new(connectors.root.source, answer).saves;
            connectors.drop_saves(&view, saves, "the request has computed nothing");
            view = view.with_placeholders(new_id(), theirs).into();
            (span, intent) = announce(&view, &mut connectors.root);
        }
        let handoff = driver::handoff_point(&shared.cache, view.prompt_len());
        Self {
            handoff: handoff.filter(|_| driver::wants_handoff(&intent)),
            limits: span.in_scope(|| Limits::of(view.params())),
            remote_prefill: RemotePrefill::asked_in(view.params(), handoff.is_some()),
            view,
            span,
            media,
            attempt: Attempt::default(),
            usage: None,
            refusal_counted: false,
            failure: None,
            lost_hits: LostHits::default(),
            verdict_due: None,
            failed_sources: Vec::new(),
        }
    }

    pub(super) fn len(&self) -> u32 {
        self.view.tokens().len() as u32
    }

    pub(super) fn phase(&self) -> Phase {
        match (self.verdict_due, &self.failure) {
            (Some(load), _) => Phase::Loading(load),
            _ if self.attempt.running => Phase::Running(self.attempt.position),
            (None, Some(error)) => Phase::Failed(error.clone()),
            (None, None) => Phase::Waiting,
        }
    }

    pub(super) fn begin_load(&mut self, load: LoadId, tokens: u32) {
        (self.attempt.load, self.verdict_due) = (Some(load), Some(load));
        self.attempt.position = tokens;
        self.failure = None;
    }

    /// Lets the request compute from `tokens`, after a load or with nothing to load. `cached` is
    /// what it shares of the engine's own cache, and `loaded` is what each connector delivered.
    pub(super) fn resume(
        &mut self,
        tokens: u32,
        (local_tokens, cached): (u32, &Coverage),
        loaded: &[(SourceId, &Coverage)],
        shared: &Shared,
    ) {
        self.remote_prefill.resumed(tokens, |source| loaded.iter().any(|(by, _)| *by == source));
        self.failure = None;
        self.attempt.len_at_start = self.len();
        let attempt = &mut self.attempt;
        let name = |source| shared.connectors.name(source);
        attempt.hit = Usage::of_hit(&shared.cache, local_tokens..tokens, loaded, name);
        (attempt.load, attempt.running, attempt.position) = (None, true, tokens);
        // The request may share cached blocks that this very step is still to compute.
        attempt.final_after = shared.jobs.step_id();
        // A loaded recurrent state is about to be advanced in place, so it is not final.
        attempt.filled = shared.cache.needs(tokens);
        if shared.cache.has_prefix_cache() {
            // The block in which a window starts may be whole: a cached one, or one that was loaded.
            let blocks = shared.cache.groups().map(|(id, group)| {
                let start = group.needs(tokens).start;
                (id, start / group.block_size() * group.block_size()..start)
            });
            for (id, before_window) in blocks {
                let mut sources = loaded.iter().map(|(_, coverage)| *coverage).chain([cached]);
                if sources.any(|source| source.group(id).contains(&before_window)) {
                    attempt.filled.insert(id, before_window);
                }
            }
        }
        for (id, _) in shared.cache.groups().filter(|(_, group)| group.is_recurrent()) {
            attempt.filled.remove(id, 0..tokens);
        }
    }

    /// Lets the request compute from `tokens`, which the engine has got without the stack.
    pub(super) fn resume_after_engine_load(
        &mut self,
        local_tokens: u32,
        tokens: u32,
        shared: &Shared,
    ) -> Result<()> {
        let (id, len) = (self.view.id(), self.len());
        ensure!(!self.attempt.has_started(), Misuse, "request {id} has started; preempt it first");
        ensure!(
            local_tokens <= tokens && tokens <= len,
            Misuse,
            "{tokens} tokens are declared loaded, and must be from the {local_tokens} local ones to the request's {len}"
        );
        self.media.check_setting()?;
        self.resume(tokens, (local_tokens, &Coverage::new()), &[], shared);
        Ok(())
    }

    /// Starts a new attempt after a failed load. The old one never ran, so it holds nothing.
    pub(super) fn load_failed(&mut self) {
        self.attempt = Attempt::default();
        self.view.next_attempt();
    }

    /// Records that the engine is being given a verdict, and says whether the request awaited it.
    pub(super) fn deliver_verdict(&mut self, load: LoadId, result: &LoadResult) -> bool {
        let awaited = self.verdict_due.take_if(|due| *due == load).is_some();
        if awaited && let LoadResult::Failed(error, FailurePolicy::Fail) = result {
            self.failure = Some(error.clone());
        }
        awaited
    }

    /// Ends the attempt at a preemption or a finish. Returns its load, for the caller to cancel.
    pub(super) fn end_attempt(&mut self, why: &str, shared: &mut Shared) -> Option<LoadId> {
        self.abandon_saves(why, shared);
        self.verdict_due = None;
        self.view.next_attempt();
        std::mem::take(&mut self.attempt).load
    }

    /// Moves the request to the cache's new identity. Its KV so far belongs to the old one.
    pub(super) fn rekey(&mut self, shared: &mut Shared) {
        self.view.rekey(shared.cache.identity());
        self.attempt.stale = self.attempt.running;
        if !self.attempt.has_started() {
            self.view.next_attempt();
        }
        // No handoff will follow, and an engine may refuse to reset while a block is pinned.
        self.abandon_saves("the cache was reset", shared);
    }

    fn abandon_saves(&mut self, why: &str, shared: &mut Shared) {
        self.attempt.kept_for_handoff.clear();
        shared.holds.release(std::mem::take(&mut self.attempt.handoff_hold));
        shared.connectors.drop_saves(&self.view, self.attempt.waiting_saves.drain(..), why);
    }

    pub(super) fn append_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        let len = self.view.tokens().len() + tokens.len();
        ensure!(
            len <= MAX_TOKENS as usize,
            Misuse,
            "the request would have {len} tokens, and the most is {MAX_TOKENS}"
        );
        self.view.extend(tokens);
        Ok(())
    }

    pub(super) fn append_block_hashes(&mut self, hashes: Vec<BlockHash>, size: u32) -> Result<()> {
        let (total, len) = (self.view.block_hashes().len() + hashes.len(), self.len());
        ensure!(
            total <= (len / size) as usize,
            Misuse,
            "{total} hashes are too many for {len} tokens in blocks of {size}"
        );
        self.view.block_hashes().extend(hashes);
        Ok(())
    }

    pub(super) fn rewind(&mut self, tokens: u32, event_block_size: Option<u32>) -> Result<()> {
        let least = self.attempt.position.max(1);
        ensure!(
            tokens >= least,
            Misuse,
            "the request cannot be rewound to {tokens} tokens: {least} are final"
        );
        if tokens < self.view.prompt_len() {
            self.handoff = None;
        }
        if tokens < self.len() {
            // A hit that was found for the old tokens no longer holds.
            if !self.attempt.has_started() {
                self.view.next_attempt();
            }
            self.view.truncate(tokens, event_block_size);
        }
        Ok(())
    }

    /// Whether `source` may be asked to load for this request.
    pub(super) fn may_load_from(&self, source: SourceId, shared: &Shared) -> bool {
        let budget = PoolShare::fraction(shared.settings.quarantine_fraction);
        shared.connectors.is_in_service(source)
            && !self.failed_sources.contains(&source)
            && shared.jobs.quarantined_share(source) < budget
    }

    pub(super) fn source_failed(&mut self, source: SourceId, error: &Error, metrics: &Metrics) {
        if error.kind() != ErrorKind::Stopped {
            self.lost_hits.count(source, LossCause::LoadFailure, metrics);
        }
        self.stop_using(source, error);
    }

    /// Ignores the connector's offers for the rest of the request.
    pub(super) fn stop_using(&mut self, source: SourceId, error: &Error) {
        self.failed_sources.push(source);
        self.remote_prefill.source_failed(source, error);
    }

    /// Called when the request starts to compute. Counts the offered hits that the request did not
    /// load as lost. Also counts its prompt tokens by source, but not again after a preemption.
    pub(super) fn count_run(&mut self, shared: &mut Shared) {
        self.lost_hits.count_passed_over(&shared.metrics);
        if self.usage.is_some() {
            return;
        }
        let mut usage = std::mem::take(&mut self.attempt.hit);
        let skipped = usage.local_cache_hit + usage.external_kv_transfer;
        let len = self.attempt.len_at_start;
        usage.prompt_tokens = self.handoff.map_or(len, |point| point.stop).into();
        usage.local_compute = usage.prompt_tokens.saturating_sub(skipped);
        shared.metrics.count_prompt(&usage);
        self.usage = Some(usage);

        if skipped < shared.cache.longest_hit(len).into()
            && let Some(reason) = self.remote_prefill.miss()
        {
            self.count_missed_prefill(&reason, shared);
            kvrelay_core::warn_limited!(
                request = self.view.name(),
                connector = reason.connector(),
                operation = "load",
                %reason,
                "a request asked for a remote prefill and got none"
            );
        }
    }

    pub(super) fn count_missed_prefill(&mut self, reason: &Error, shared: &mut Shared) {
        shared.metrics.remote_prefills_missed.increment();
        // A lookup that timed out gives a `reason` without a connector. That hit is already counted
        // as lost, with the cause `lookup_timeout`.
        if reason.connector().is_some() || self.lost_hits.is_empty() {
            let source = shared.connectors.source_of(reason);
            self.lost_hits.count(source, LossCause::NoRemotePrefill, &shared.metrics);
        }
    }
}

fn announce(view: &RequestView, root: &mut impl SchedulerConnector) -> (Span, Intent) {
    // At this level, a warning has the request's id under any log filter.
    let span = tracing::error_span!("request", id = %view.id(), name = view.name());
    let intent = span.in_scope(|| root.add_request(view));
    (span, intent)
}
