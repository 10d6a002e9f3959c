use kvrelay_core::driver::{self, SourcedOffer};
use kvrelay_core::{CacheSpec, Coverage, RequestId, SourceId, hit};

use super::stats::Usage;

/// The result of a lookup: how many of a request's tokens need not be computed, and which of them
/// must be loaded. Connectors keep what they have offered from eviction until the hit is dropped,
/// or until the load that is started from the hit has ended.
#[derive(Debug)]
pub struct Hit {
    /// The request and the number of its attempt, so that an outdated hit can be refused.
    pub(super) attempt: (RequestId, u32),
    pub(super) offers: Vec<SourcedOffer>,
    /// What the engine's own prefix cache has.
    pub(super) local: Coverage,
    /// The engine asked no connector, so a remote prefill is unwanted and not missed.
    pub(super) local_only: bool,
    /// A connector's pending lookup was not waited for, since the hit could not grow.
    pub(super) skipped_a_lookup: bool,
    pub(super) cache: CacheSpec,
    pub(super) tokens: u32,
}

impl Hit {
    /// The tokens that the request can skip, from the engine's own cache and from connectors.
    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// The tokens that the request could skip with the engine's own cache alone.
    pub fn local_tokens(&self) -> u32 {
        hit::resume_point(&self.cache, &self.local, &[], self.tokens)
    }

    /// Takes less than was offered: the longest valid hit of at most `tokens`. With sliding
    /// windows or recurrent state, that hit may be much shorter than `tokens`.
    #[must_use]
    pub fn at_most(mut self, tokens: u32) -> Self {
        let offers: Vec<_> = self.offers.iter().map(|offer| &offer.coverage).collect();
        self.tokens = hit::resume_point(&self.cache, &self.local, &offers, tokens.min(self.tokens));
        self
    }

    /// The tokens that come from the engine's own prefix cache. The engine must put those cached
    /// blocks into the request's tables.
    pub fn shared(&self) -> Coverage {
        let mut shared = self.cache.needs(self.tokens);
        shared.subtract(&self.missing());
        shared
    }

    /// The tokens that connectors are to load. The engine must allocate fresh blocks for them.
    pub fn missing(&self) -> Coverage {
        let mut missing = self.cache.needs(self.tokens);
        missing.subtract(&driver::usable_local(&self.cache, &self.local, self.tokens));
        missing
    }

    /// The hit's tokens by source, if no load fails. `name` gives a connector's name.
    pub(super) fn usage<'a>(&self, name: impl Fn(SourceId) -> &'a str) -> Usage {
        let offers: Vec<_> = self.offers.iter().map(|offer| &offer.coverage).collect();
        let shares = driver::assign(&self.cache, &self.missing(), &offers).unwrap_or_default();
        let by_source = self.offers.iter().map(|offer| offer.source).zip(&shares);
        let loading: Vec<_> = by_source.filter(|(_, share)| !share.is_empty()).collect();
        Usage::of_hit(&self.cache, self.local_tokens()..self.tokens, &loading, name)
    }
}
