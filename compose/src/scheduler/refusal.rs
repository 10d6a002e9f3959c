//! Requests that a decoder must end with an error, because it may not compute their prompts.

use kvrelay_core::{Error, Result, ensure, error};

use super::hit::Hit;
use super::media::Media;
use super::request::RequestState;
use super::shared::Shared;
use crate::FailurePolicy;

/// Why the request may not run from `hit`. `hands_off` says that the stack could have loaded a
/// remote prefill.
pub(super) fn refusal(
    hit: &Hit,
    hands_off: bool,
    request: &mut RequestState,
    shared: &mut Shared,
) -> Option<Error> {
    request.failure = check_hit(hit, hands_off, request, shared).err();
    let reason = request.failure.clone()?;
    if !request.refusal_counted {
        request.refusal_counted = true;
        request.lost_hits.count_passed_over(&shared.metrics);
        let miss = request.remote_prefill.miss();
        // A request that has run before was counted then, if it missed.
        if request.usage.is_none() {
            request.count_missed_prefill(miss.as_ref().unwrap_or(&reason), shared);
        }
        kvrelay_core::warn_limited!(
            request = request.view.name(),
            connector = miss.as_ref().and_then(Error::connector),
            operation = "load",
            %reason,
            "a request is refused"
        );
    }
    Some(reason)
}

fn check_hit(hit: &Hit, hands_off: bool, request: &RequestState, shared: &Shared) -> Result<()> {
    request.media.check_setting()?;
    let awaited = &request.remote_prefill;
    let miss =
        awaited.miss().filter(|_| request.usage.is_none() && !awaited.comes_with(hit.tokens()));

    let end = request.media.first_computable_token();
    if hit.tokens() < end {
        let cause = match miss {
            _ if hit.local_only => "the request must compute its own prompt".to_owned(),
            _ if request.usage.is_some() => "the request was preempted".to_owned(),
            Some(reason) => reason.to_string(),
            None => "a decoder computes the end of a prompt itself".to_owned(),
        };
        return Err(error!(
            Unavailable,
            "media_on_prefiller_only is set, the prompt has media up to token {end}, and this decoder has KV for {} tokens: {cause}",
            hit.tokens()
        ));
    }

    // KV that is found without a handle, as in push mode, does not say where the media are either.
    ensure!(
        request.media != Media::Unknown,
        Unavailable,
        "media_on_prefiller_only is set, and without a handle for this prompt a decoder cannot tell whether it has media{}",
        miss.map_or(String::new(), |reason| format!(": {reason}"))
    );
    let Some(reason) = miss else { return Ok(()) };
    let needs_prefill = hands_off && !hit.local_only && !is_whole(hit, request);
    ensure!(
        shared.failure_policy() == FailurePolicy::Recompute || !needs_prefill,
        Unavailable,
        "the request got no remote prefill, and kv_load_failure_policy is fail: {reason}"
    );
    Ok(())
}

/// Whether `hit` lacks no whole block, which is the most that a prefix cache can give.
fn is_whole(hit: &Hit, request: &RequestState) -> bool {
    let block = hit.cache.groups().map(|(_, group)| group.block_size()).min().unwrap_or(1);
    let lacks = hit.cache.longest_hit(request.len()).saturating_sub(hit.tokens());
    lacks == 0 || (hit.tokens() > 0 && lacks < block)
}
