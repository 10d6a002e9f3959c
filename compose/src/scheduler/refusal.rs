//! Requests that a decoder must end with an error, because it may not compute their prompts.

use kvrelay_core::connector::{Intent, RequestView};
use kvrelay_core::{Error, Result, TransferParams, ensure, error};

use super::request::Tracked;
use super::{Hit, Request, Scheduler};
use crate::FailurePolicy;

/// What a decoder knows of the media behind a request's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Media {
    /// The request has its own, or needs none.
    Here,
    /// Only the prefiller has them. Their last placeholder ends at this token.
    OnPrefiller { end: u32 },
    /// The router gives media to the prefiller only, and no handle says what this prompt had.
    Unknown,
    /// The prefiller had other media, and the config does not expect that.
    Unexpected,
}

impl Media {
    pub(super) fn of(request: &RequestView, intent: &Intent, on_prefiller_only: bool) -> Self {
        let asks = request.params().flag(TransferParams::DO_REMOTE_PREFILL) != Ok(false);
        match intent.prefillers_placeholders() {
            // Even media with the prefiller's digests may be dummies that a router has named so.
            Some(theirs) if on_prefiller_only => {
                Self::OnPrefiller { end: theirs.iter().map(|it| it.tokens.end).max().unwrap_or(0) }
            }
            Some(theirs) if *theirs != request.placeholders() => Self::Unexpected,
            None if on_prefiller_only && asks => Self::Unknown,
            _ => Self::Here,
        }
    }

    pub(super) fn first_computable_token(self) -> u32 {
        if let Self::OnPrefiller { end } = self { end } else { 0 }
    }

    pub(super) fn check_setting(self) -> Result<()> {
        ensure!(
            self != Self::Unexpected,
            Config,
            "the prefiller had other media for these tokens than this decoder was given. If the router gives media to the prefiller only, set media_on_prefiller_only to true in the decoder's kv_connector_extra_config"
        );
        Ok(())
    }
}

impl Scheduler {
    /// Why the request must end with an error instead of running from `hit`, if it must. Ask after
    /// each lookup, with the hit that the engine would take. The reason is logged and counted once.
    ///
    /// A request is refused if it gets no remote prefill although it asked for one, and
    /// `kv_load_failure_policy` is `fail`. Whatever the policy, it is refused if the engine would
    /// compute [placeholders](crate::Prompt::placeholder) whose media only the prefiller has.
    pub fn refusal(&mut self, request: &Request, hit: &Hit) -> Result<Option<Error>> {
        self.with_request(request, |this, tracked| {
            let refusal = this.check_hit(tracked, hit).err();
            if let Some(reason) = &refusal
                && !std::mem::replace(&mut tracked.refused, true)
            {
                // One that has run before was counted then, if it missed.
                if tracked.usage.is_none() {
                    this.stats.remote_prefills_missed += 1;
                    this.meters.remote_prefills_missed.increment(1);
                }
                kvrelay_core::warn_limited!(request = tracked.view.name(), %reason, "a request is refused");
            }
            Ok(refusal)
        })
    }

    fn check_hit(&self, tracked: &Tracked, hit: &Hit) -> Result<()> {
        tracked.media.check_setting()?;
        let awaited = &tracked.remote_prefill;
        let miss = awaited.miss().filter(|_| tracked.usage.is_none() && !awaited.comes_with(hit));

        let end = tracked.media.first_computable_token();
        if hit.tokens() < end {
            let cause = match miss {
                _ if hit.local_only => "the request must compute its own prompt".to_owned(),
                _ if tracked.usage.is_some() => "the request was preempted".to_owned(),
                Some(reason) => reason.to_string(),
                None => "a decoder computes the end of a prompt itself".to_owned(),
            };
            return Err(error!(
                Unavailable,
                "media_on_prefiller_only is set, the prompt has media up to token {end}, and this decoder has KV for {} tokens: {cause}",
                hit.tokens()
            ));
        }

        let Some(reason) = miss else { return Ok(()) };
        ensure!(
            tracked.media != Media::Unknown,
            Unavailable,
            "media_on_prefiller_only is set, and without a handle for this prompt a decoder cannot tell whether it has media: {reason}"
        );
        let policy = self.settings.failure_policy.unwrap_or(self.abilities.failure_policy);
        let needs_it = self.hands_off && !hit.local_only && !self.is_whole(tracked, hit);
        ensure!(
            policy == FailurePolicy::Recompute || !needs_it,
            Unavailable,
            "the request got no remote prefill, and kv_load_failure_policy is fail: {reason}"
        );
        Ok(())
    }

    /// Whether `hit` lacks no whole block, which is the most that a prefix cache can give.
    fn is_whole(&self, tracked: &Tracked, hit: &Hit) -> bool {
        let block = self.cache.groups().map(|(_, group)| group.block_size()).min().unwrap_or(1);
        let lacks = self.cache.longest_hit(tracked.len()).saturating_sub(hit.tokens());
        lacks == 0 || (hit.tokens() > 0 && lacks < block)
    }
}
