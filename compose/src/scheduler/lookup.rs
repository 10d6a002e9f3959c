//! From the connectors' offers to one hit.

use kvrelay_core::connector::{Lookup, Offer, SchedulerConnector};
use kvrelay_core::{CacheSpec, Coverage, RequestId, Result, SourceId, ensure, hit};

use super::holds::PoolShare;
use super::limits::first_tokens;
use super::request::{Phase, Tracked};
use super::{Request, Scheduler};

/// How far a request can resume. Connectors keep what they have offered until it is dropped.
#[derive(Debug)]
pub struct Hit {
    pub(super) request: (RequestId, u32),
    pub(super) offers: Vec<Offer>,
    pub(super) local: Coverage,
    /// The engine asked no connector, so a remote prefill is unwanted and not missed.
    pub(super) local_only: bool,
    /// A connector's pending lookup was not waited for, since the hit could not grow.
    pub(super) skipped_a_lookup: bool,
    cache: CacheSpec,
    tokens: u32,
}

impl Hit {
    /// The tokens that the request can skip, from the engine's own cache and from connectors.
    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// The tokens that it could skip with the engine's own cache alone.
    pub fn local_tokens(&self) -> u32 {
        hit::resume_point(&self.cache, &self.local, &[], self.tokens)
    }

    /// Takes less than was offered: the longest valid hit of at most `tokens`. With windows or
    /// recurrent state that may be much shorter.
    #[must_use]
    pub fn at_most(mut self, tokens: u32) -> Self {
        self.shorten(tokens);
        self
    }

    /// What the engine's own blocks supply of this hit. It must share these with the request.
    pub fn shared(&self) -> Coverage {
        let mut shared = self.cache.needs(self.tokens);
        shared.subtract(&self.missing());
        shared
    }

    /// What is to be loaded. The engine must allocate fresh blocks under it.
    pub fn missing(&self) -> Coverage {
        let mut missing = self.cache.needs(self.tokens);
        missing.subtract(&hit::usable_local(&self.cache, &self.local, self.tokens));
        missing
    }

    fn shorten(&mut self, limit: u32) {
        let offers: Vec<_> = self.offers.iter().map(|offer| &offer.coverage).collect();
        self.tokens = hit::resume_point(&self.cache, &self.local, &offers, limit.min(self.tokens));
    }
}

impl Scheduler {
    /// Finds the longest hit, given what the engine's `local` cache has of the request: whole
    /// blocks, and state snapshots. It may be asked as often as the engine likes.
    ///
    /// `None` means that a connector has not answered yet: ask again in a later step. After
    /// `lookup_timeout_s` the others go ahead without it.
    pub fn lookup(&mut self, request: &Request, local: &Coverage) -> Result<Option<Hit>> {
        self.with_request(request, |this, tracked| {
            let mut hit = this.open_hit(tracked, local)?;
            let mut answer = Lookup::miss();
            if this.accepts_jobs() {
                answer.add_child(this.root.source, this.root.lookup(&tracked.view));
            }
            answer
                .offers
                .retain(|offer| offer.source.is_some_and(|source| this.may_load(source, tracked)));
            let longest = hit.tokens;
            if let Some(more) = tracked.limits.load {
                let reach = hit::resume_point(&this.cache, local, &[], longest) + more;
                for offer in answer.offers.iter_mut().filter(|offer| !offer.from_prefiller) {
                    offer.coverage =
                        first_tokens(&offer.coverage, if more == 0 { 0 } else { reach });
                }
                answer.pending &= more > 0;
            }
            hit.offers = answer.offers;
            hit.shorten(longest);

            let can_grow = longest - hit.tokens >= this.cache.resume_step();
            let undecided =
                (answer.pending && can_grow) || hit.offers.iter().any(|offer| offer.provisional);
            if undecided && this.keeps_waiting(tracked) {
                return Ok(None);
            }
            this.time_the_wait(tracked);
            hit.skipped_a_lookup = answer.pending && !tracked.attempt.lookup_timed_out;
            let reach = |offer: &Offer| {
                let end = offer.coverage.iter().map(|(_, tokens)| tokens.end).max().unwrap_or(0);
                end.min(longest) / this.cache.resume_step() * this.cache.resume_step()
            };
            let offered_by = hit
                .offers
                .iter()
                .filter(|offer| offer.from_prefiller && !offer.coverage.is_empty())
                .filter_map(|offer| Some((offer.source?, reach(offer))));
            tracked.remote_prefill.looked_up(offered_by.collect(), answer.reasons);
            Ok(Some(hit))
        })
    }

    /// The hit from the engine's own cache alone, at once. It is for a request that must compute
    /// the rest of its prompt, as for prompt logprobs, and may still be saved or handed off.
    pub fn local_hit(&mut self, request: &Request, local: &Coverage) -> Result<Hit> {
        self.with_request(request, |this, tracked| {
            Ok(Hit { local_only: true, ..this.open_hit(tracked, local)? }.at_most(u32::MAX))
        })
    }

    /// A hit of the greatest length, which has yet to be shortened to what there is.
    fn open_hit(&self, tracked: &Tracked, local: &Coverage) -> Result<Hit> {
        let id = tracked.view.id();
        ensure!(
            tracked.attempt.phase == Phase::Waiting,
            Misuse,
            "request {id} has started; preempt it before another lookup"
        );
        Ok(Hit {
            request: (id, tracked.view.attempt()),
            offers: Vec::new(),
            local: local.clone(),
            local_only: false,
            skipped_a_lookup: false,
            cache: self.cache.clone(),
            tokens: self.longest_hit(tracked),
        })
    }

    pub(super) fn accepts_jobs(&self) -> bool {
        self.draining.is_none() && self.ledger.outage().is_none()
    }

    pub(super) fn may_load(&self, source: SourceId, tracked: &Tracked) -> bool {
        !self.broken.contains(&source)
            && !tracked.failed_sources.contains(&source)
            && self.holds.quarantined(source)
                < PoolShare::fraction(self.settings.quarantine_fraction)
    }

    fn longest_hit(&self, tracked: &Tracked) -> u32 {
        match tracked.handoff {
            // Past the decoder's resume point, the window that it needs would already be gone.
            Some(point) => self.cache.longest_hit(point.stop).min(point.resume),
            None => self.cache.longest_hit(tracked.len()),
        }
    }

    fn time_the_wait(&self, tracked: &mut Tracked) {
        if let Some(since) = tracked.attempt.pending_since
            && !std::mem::replace(&mut tracked.attempt.wait_is_timed, true)
        {
            self.meters.lookup_wait.record(self.clock.now().saturating_duration_since(since));
        }
    }

    fn keeps_waiting(&mut self, tracked: &mut Tracked) -> bool {
        let (attempt, now) = (&mut tracked.attempt, self.clock.now());
        let waits = now.saturating_duration_since(*attempt.pending_since.get_or_insert(now))
            < self.settings.lookup_timeout;
        if !waits && !std::mem::replace(&mut attempt.lookup_timed_out, true) {
            self.stats.lookups_timed_out += 1;
            self.meters.lookups_timed_out.increment(1);
            kvrelay_core::warn_limited!(
                request = tracked.view.name(),
                "a connector did not answer a lookup in time"
            );
        }
        waits
    }
}
