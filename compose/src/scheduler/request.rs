//! A request's handle, what the driver keeps for it, and its attempts.

use std::sync::Arc;
use std::time::Instant;

use kvrelay_core::connector::{Finish, Intent, Placeholder, RequestView, Save, SchedulerConnector};
use kvrelay_core::hit::HandoffPoint;
use kvrelay_core::job::Piece;
use kvrelay_core::{
    Coverage, MAX_TOKENS, Prompt, RequestId, Result, SourceId, TransferParams, error,
};
use parking_lot::Mutex;

use super::holds::Hold;
use super::limits::Limits;
use super::refusal::Media;
use super::remote_prefill::RemotePrefill;
use super::{Ending, Scheduler, Usage};
use crate::messages::{LoadId, StepId};

/// A request that a [`Scheduler`] knows. [`Scheduler::request_finished`] consumes it, and
/// dropping it aborts the request.
#[derive(Debug)]
#[must_use = "dropping it aborts the request"]
pub struct Request {
    id: RequestId,
    stop_at: u32,
    /// The scheduler's list of dropped handles, until this one is finished.
    dropped: Option<Arc<Mutex<Vec<RequestId>>>>,
}

impl Request {
    /// The driver's id for it.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// How many prompt tokens the engine is to compute: all, unless the request is handed off and
    /// has recurrent state, which must be taken exactly where the decoder resumes.
    pub fn stop_at(&self) -> u32 {
        self.stop_at
    }

    pub(super) fn defuse(mut self) {
        self.dropped = None;
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(dropped) = &self.dropped {
            dropped.lock().push(self.id);
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Waiting,
    Loading(LoadId),
    Running,
}

/// One run of a request, from its lookup until it is preempted, fails to load or finishes.
#[derive(Default)]
pub(super) struct Attempt {
    pub(super) phase: Phase,
    pub(super) pending_since: Option<Instant>,
    pub(super) lookup_timed_out: bool,
    pub(super) wait_is_timed: bool,
    /// The tokens that are final, and the step after which they all are.
    pub(super) position: u32,
    pub(super) final_after: StepId,
    /// Where each attention group's blocks hold real KV.
    pub(super) filled: Coverage,
    /// Its hit, to be counted if this is the attempt that first computes.
    pub(super) hit: Usage,
    /// Its tokens when it could first run. Drafts may follow before its first step is declared.
    pub(super) len_at_start: u32,
    /// What a handoff will need and the engine would let go before then.
    pub(super) kept: Vec<Piece>,
    pub(super) kept_hold: Hold,
    pub(super) waiting_saves: Vec<Save>,
    /// It began under an earlier cache identity.
    pub(super) stale: bool,
}

pub(super) struct Tracked {
    pub(super) view: RequestView,
    pub(super) span: tracing::Span,
    pub(super) handoff: Option<HandoffPoint>,
    pub(super) limits: Limits,
    pub(super) attempt: Attempt,
    /// Connectors that have failed it, and are not asked to load for it again.
    pub(super) failed_sources: Vec<SourceId>,
    pub(super) remote_prefill: RemotePrefill,
    pub(super) media: Media,
    /// A refusal has been logged and counted.
    pub(super) refused: bool,
    pub(super) usage: Option<Usage>,
    pub(super) finishing: bool,
}

impl Tracked {
    pub(super) fn len(&self) -> u32 {
        self.view.tokens().len() as u32
    }
}

impl Scheduler {
    /// Adds a request. `name` is the engine's own, for logs, and need not be unique. Malformed
    /// `params` cost it its transfer and nothing more.
    pub fn add_request(
        &mut self,
        name: impl Into<String>,
        prompt: Prompt,
        params: TransferParams,
    ) -> Result<Request> {
        let tokens = prompt.tokens().len();
        if !(1..=MAX_TOKENS as usize).contains(&tokens) {
            let error = error!(Misuse, "the prompt has {tokens} tokens, outside 1 to {MAX_TOKENS}");
            return Err(self.refuse(error));
        }
        let id = RequestId::new(self.new_id());
        let view = RequestView::new(id, name.into(), self.cache.identity(), prompt, params);
        let (view, span, Intent { hand_off, .. }, media) = self.introduce(view);
        let handoff = self.cache.handoff_point(view.prompt_len()).filter(|_| hand_off);
        let id = view.id();
        let request = Request {
            id,
            stop_at: handoff.map_or(view.prompt_len(), |point| point.stop),
            dropped: Some(self.dropped.clone()),
        };
        let remote_prefill = RemotePrefill::asked_in(view.params());
        let tracked = Tracked {
            limits: span.in_scope(|| Limits::of(view.params())),
            view,
            span,
            handoff,
            attempt: Attempt::default(),
            failed_sources: Vec::new(),
            remote_prefill,
            media,
            refused: false,
            usage: None,
            finishing: false,
        };
        self.requests.insert(id, Box::new(tracked));
        Ok(request)
    }

    /// Tells the connectors of a new request. If its prefiller had other media, the request takes
    /// those, so that the KV that arrives is cached under the keys of what it was computed from.
    fn introduce(&mut self, view: RequestView) -> (RequestView, tracing::Span, Intent, Media) {
        let span_of = |view: &RequestView| tracing::info_span!("request", id = %view.id(), name = view.name());
        let span = span_of(&view);
        let intent = span.in_scope(|| self.root.add_request(&view));
        let media = Media::of(&view, &intent, self.settings.media_on_prefiller_only);
        let Some(theirs) =
            intent.prefillers_placeholders().filter(|it| **it != view.placeholders())
        else {
            return (view, span, intent, media);
        };
        // Connectors may have started lookups with the request's own keys.
        let parting = self.root.request_finished(&view, &Finish::new(&Coverage::new(), None));
        for save in parting.saves {
            self.drop_save(view.id(), save, "the request has computed nothing");
        }
        let view = view.with_placeholders(RequestId::new(self.new_id()), theirs);
        let span = span_of(&view);
        let intent = span.in_scope(|| self.root.add_request(&view));
        (view, span, intent, media)
    }

    /// The placeholders that are in the request's keys: its prefiller's, if the prefiller had
    /// other media. The engine's own prefix cache must then go by these too.
    pub fn placeholders(&mut self, request: &Request) -> Result<Vec<Placeholder>> {
        Ok(self.tracked(request)?.view.placeholders())
    }

    /// Adds generated tokens.
    pub fn append_tokens(&mut self, request: &Request, tokens: &[u32]) -> Result<()> {
        let tracked = self.tracked(request)?;
        let len = tracked.view.tokens().len() + tokens.len();
        if len > MAX_TOKENS as usize {
            let error =
                error!(Misuse, "the request would have {len} tokens, and the most is {MAX_TOKENS}");
            return Err(self.refuse(error));
        }
        tracked.view.extend(tokens);
        Ok(())
    }

    /// Keeps only the first `tokens` tokens, as after a rejected draft. To go back past what has
    /// been declared final, [`preempt`](Self::preempt) first.
    pub fn rewind(&mut self, request: &Request, tokens: u32) -> Result<()> {
        let event_block_size = self.event_block_size();
        let tracked = self.tracked(request)?;
        let least = tracked.attempt.position.max(1);
        if tokens < least {
            let error = error!(
                Misuse,
                "the request cannot be rewound to {tokens} tokens: {least} are final"
            );
            return Err(self.refuse(error));
        }
        if tokens < tracked.view.prompt_len() {
            tracked.handoff = None;
        }
        // A hit that was found for the old tokens no longer holds.
        if tracked.attempt.phase == Phase::Waiting && tokens < tracked.len() {
            tracked.view.next_attempt();
        }
        let shrinks = tokens < tracked.len();
        tracked.view.truncate(tokens);
        if let Some(size) = event_block_size.filter(|_| shrinks) {
            let blocks = tracked.view.settled_blocks(size);
            tracked.view.block_hashes().truncate(blocks);
        }
        Ok(())
    }

    /// Says that the engine has freed the request's blocks and will look it up again. Pins stay
    /// until their jobs end, and a load under way still gets its verdict.
    pub fn preempt(&mut self, request: &Request) -> Result<()> {
        self.tracked(request)?;
        self.start_over(request.id, "the request was preempted");
        Ok(())
    }

    /// Lets a prefiller free what it keeps for a request that this engine has refused to admit.
    pub fn reject(&mut self, params: TransferParams) {
        if let Ok(request) = self.add_request("rejected", Prompt::new([0]), params) {
            let _no_blocks = self.request_finished(request, Ending::Aborted, &(), &[]);
        }
    }

    pub(super) fn tracked(&mut self, request: &Request) -> Result<&mut Tracked> {
        let ours = request.dropped.as_ref().is_some_and(|list| Arc::ptr_eq(list, &self.dropped));
        let foreign = || error!(Misuse, "request {} belongs to another scheduler", request.id);
        if !ours {
            return Err(self.refuse(foreign()));
        }
        self.requests.get_mut(&request.id).map(Box::as_mut).ok_or_else(foreign)
    }

    /// Runs `work` with the request's record taken out, so that it can use the rest of the driver.
    pub(super) fn with_request<T>(
        &mut self,
        request: &Request,
        work: impl FnOnce(&mut Self, &mut Tracked) -> Result<T>,
    ) -> Result<T> {
        self.tracked(request)?;
        self.with_id(request.id, work)
            .unwrap_or_else(|| Err(error!(Misuse, "request {} has finished", request.id)))
            .map_err(|error| self.refuse(error))
    }

    pub(super) fn with_id<T>(
        &mut self,
        id: RequestId,
        work: impl FnOnce(&mut Self, &mut Tracked) -> T,
    ) -> Option<T> {
        let mut tracked = self.requests.remove(&id)?;
        let result = tracked.span.clone().in_scope(|| work(self, &mut tracked));
        self.requests.insert(id, tracked);
        Some(result)
    }

    pub(super) fn start_over(&mut self, id: RequestId, why: &str) {
        self.with_id(id, |this, tracked| {
            this.end_attempt(tracked, why);
            tracked.view.next_attempt();
        });
    }

    pub(super) fn end_attempt(&mut self, tracked: &mut Tracked, why: &str) {
        let attempt = std::mem::take(&mut tracked.attempt);
        if let Phase::Loading(load) = attempt.phase {
            self.call_off(load, error!(Stopped, "{why}"));
        }
        self.holds.release(attempt.kept_hold);
        attempt
            .waiting_saves
            .into_iter()
            .for_each(|save| self.drop_save(tracked.view.id(), save, why));
    }

    /// Moves a request to the new cache identity. What it has computed so far is of the old one.
    pub(super) fn rekey(&mut self, id: RequestId) {
        self.with_id(id, |this, tracked| {
            tracked.view.rekey(this.cache.identity());
            tracked.attempt.stale = tracked.attempt.phase == Phase::Running;
            if tracked.attempt.phase == Phase::Waiting {
                tracked.view.next_attempt();
            }
            // It will not be handed off, and an engine may refuse to reset while a block is pinned.
            tracked.attempt.kept.clear();
            this.holds.release(std::mem::take(&mut tracked.attempt.kept_hold));
            let waiting = std::mem::take(&mut tracked.attempt.waiting_saves);
            waiting.into_iter().for_each(|save| this.drop_save(id, save, "the cache was reset"));
        });
    }
}
