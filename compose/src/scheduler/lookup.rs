//! From the connectors' offers and the engine's own cache to one hit.

use std::cell::LazyCell;

use kvrelay_core::connector::SchedulerConnector;
use kvrelay_core::driver::{self, LookupAnswer};
use kvrelay_core::{Coverage, Result, SourceId, ensure, hit};

use super::hit::Hit;
use super::limits::first_tokens;
use super::metrics::LossCause;
use super::remote_prefill::RemotePrefill;
use super::request::{LookupWait, RequestState};
use super::shared::Shared;

/// The longest hit, or `None` while a connector that could lengthen it has yet to answer.
pub(super) fn lookup(
    local: &Coverage,
    request: &mut RequestState,
    shared: &mut Shared,
) -> Result<Option<Hit>> {
    let mut hit = longest_possible_hit(local, request, shared)?;
    let longest = hit.tokens;
    request.lost_hits.begin_lookup();
    let answer = ask_connectors(local, longest, request, shared);
    hit.offers = answer.offers;
    let mut hit = hit.at_most(longest).without_small_gains();

    if answer.awaits_prefill {
        let point = driver::handoff_point(&shared.cache, request.view.prompt_len());
        if point.is_some_and(|point| hit.tokens < point.resume) {
            return Ok(None);
        }
        request.remote_prefill = RemotePrefill::Settled;
    }
    let can_grow = longest - hit.tokens >= shared.cache.resume_step();
    let is_provisional = hit.offers.iter().any(|offer| offer.provisional);
    let is_worth_a_wait =
        can_grow && (answer.pending || would_lengthen(&answer.expected, &hit, longest));
    if (is_worth_a_wait || is_provisional)
        && keeps_waiting(&answer.unanswered, &hit, request, shared)
    {
        return Ok(None);
    }
    let timed_out = end_wait(request, shared);
    hit.skipped_a_lookup = answer.pending && !timed_out;
    request.remote_prefill.looked_up(remote_prefills(&hit, longest), answer.reasons);
    Ok(Some(hit))
}

/// The hit from the engine's own cache alone.
pub(super) fn local_hit(local: &Coverage, request: &RequestState, shared: &Shared) -> Result<Hit> {
    let hit = Hit { local_only: true, ..longest_possible_hit(local, request, shared)? };
    Ok(hit.at_most(u32::MAX))
}

/// A hit with no offers yet, which the caller must shorten to what is there.
fn longest_possible_hit(local: &Coverage, request: &RequestState, shared: &Shared) -> Result<Hit> {
    let id = request.view.id();
    ensure!(
        !request.attempt.has_started(),
        Misuse,
        "request {id} has started; preempt it before another lookup"
    );
    let tokens = match request.handoff {
        Some(point) if shared.accepts_hits_up_to_stop && point.stop == point.resume => point.stop,
        // After a longer hit, the start of the window that the decoder needs would be missing.
        Some(point) => shared.cache.longest_hit(point.stop).min(point.resume),
        None => shared.cache.longest_hit(request.len()),
    };
    Ok(Hit {
        attempt: (id, request.view.attempt()),
        offers: Vec::new(),
        local: local.clone(),
        local_only: false,
        skipped_a_lookup: false,
        cache: shared.cache.clone(),
        tokens,
    })
}

/// The offers that the request may use, with tiers cut to its `max_load_tokens`.
fn ask_connectors(
    local: &Coverage,
    longest: u32,
    request: &mut RequestState,
    shared: &mut Shared,
) -> LookupAnswer {
    if !shared.accepts_jobs() {
        return LookupAnswer::default();
    }
    let root = &mut shared.connectors.root;
    let mut answer = LookupAnswer::new(root.source, root.lookup(&request.view));
    let hit_with = |offers: &[&Coverage]| hit::resume_point(&shared.cache, local, offers, longest);
    let local_hit = LazyCell::new(|| hit_with(&[]));
    answer.offers.retain(|offer| {
        let may_load = request.may_load_from(offer.source, shared);
        let is_wanted = offer.from_prefiller || request.limits.load != Some(0);
        if !may_load && is_wanted && hit_with(&[&offer.coverage]) > *local_hit {
            request.lost_hits.pass_over(offer.source, LossCause::OfferIgnored);
        }
        may_load
    });
    if let Some(limit) = request.limits.load {
        let end = if limit == 0 { 0 } else { *local_hit + limit };
        for offer in answer.offers.iter_mut().filter(|offer| !offer.from_prefiller) {
            offer.coverage = first_tokens(&offer.coverage, end);
        }
        answer.pending &= limit > 0;
        answer.expected = first_tokens(&answer.expected, end);
    }
    answer
}

/// Whether the hit would be longer if `expected` were on offer too.
fn would_lengthen(expected: &Coverage, hit: &Hit, longest: u32) -> bool {
    !expected.is_empty() && {
        let offers = hit.offers.iter().map(|offer| &offer.coverage).chain([expected]);
        hit::resume_point(&hit.cache, &hit.local, &Vec::from_iter(offers), longest) > hit.tokens
    }
}

/// Records the attempt's wait, and returns whether it had timed out. A request that then stays in the
/// engine's queue may wait again, unless this wait has timed out.
fn end_wait(request: &mut RequestState, shared: &Shared) -> bool {
    let Some(wait) = &mut request.attempt.lookup_wait else { return false };
    if !std::mem::replace(&mut wait.recorded, true) {
        shared.metrics.lookup_wait.record(shared.clock.now().saturating_duration_since(wait.since));
    }
    request.attempt.lookup_wait.take_if(|wait| !wait.timed_out).is_none()
}

/// Whether the attempt has waited for less than `lookup_timeout_s` for the connectors `unanswered`.
fn keeps_waiting(
    unanswered: &[SourceId],
    hit: &Hit,
    request: &mut RequestState,
    shared: &mut Shared,
) -> bool {
    let now = shared.clock.now();
    let first = LookupWait { since: now, timed_out: false, recorded: false };
    let wait = request.attempt.lookup_wait.get_or_insert(first);
    if now.saturating_duration_since(wait.since) < shared.settings.lookup_timeout {
        return true;
    }
    // An offer that is still being checked is loaded all the same.
    let is_being_checked =
        |source| hit.offers.iter().any(|offer| offer.source == source && offer.provisional);
    for source in unanswered.iter().filter(|source| !is_being_checked(**source)) {
        request.lost_hits.pass_over(*source, LossCause::LookupTimeout);
    }
    if !wait.timed_out {
        wait.timed_out = true;
        shared.metrics.lookups_timed_out.increment();
        for source in unanswered {
            kvrelay_core::warn_limited!(
                request = request.view.name(),
                connector = shared.connectors.name(*source),
                operation = "lookup",
                "a connector did not answer a lookup in time"
            );
        }
    }
    false
}

/// Each connector that offers the remote prefill, with the longest hit that its offer could give.
fn remote_prefills(hit: &Hit, longest: u32) -> Vec<(SourceId, u32)> {
    let step = hit.cache.resume_step();
    let offers = hit.offers.iter().filter(|offer| offer.from_prefiller);
    offers
        .filter_map(|offer| {
            let end = offer.coverage.iter().map(|(_, tokens)| tokens.end).max()?;
            Some((offer.source, end.min(longest) / step * step))
        })
        .collect()
}
