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

    /// All the tokens of the cached blocks under [`shared`](Self::shared).
    pub(super) fn shared_blocks(&self) -> Coverage {
        from_block_starts(&self.cache, &self.shared())
    }

    /// The tokens that connectors are to load. The engine must allocate fresh blocks for them.
    pub fn missing(&self) -> Coverage {
        let mut missing = self.cache.needs(self.tokens);
        missing.subtract(&driver::usable_local(&self.cache, &self.local, self.tokens));
        missing
    }

    /// Tokens just before a sliding window that connectors can load too, so that the engine's
    /// [prefix cache](CacheSpec::with_prefix_cache) later hits on the request's whole blocks. They
    /// start at the start of a block, and the last of them may share a block with the window.
    ///
    /// They are loaded as far back as the request's tables have blocks, which must be fresh ones.
    pub fn for_prefix_cache(&self) -> Coverage {
        if !self.cache.has_prefix_cache() || self.missing().is_empty() {
            return Coverage::new();
        }
        let offers: Vec<_> = self.offers.iter().map(|offer| &offer.coverage).collect();
        driver::for_prefix_cache(&self.cache, self.tokens, &self.local, &offers)
    }

    /// Drops the offers of a conversation's previous turn that lengthen the hit by too little.
    pub(super) fn without_small_gains(mut self) -> Self {
        let Some(least) = self.offers.iter().filter_map(|offer| offer.least_gain).min() else {
            return self;
        };
        let others = self.offers.iter().filter(|offer| offer.least_gain.is_none());
        let others: Vec<_> = others.map(|offer| &offer.coverage).collect();
        let without = hit::resume_point(&self.cache, &self.local, &others, self.tokens);
        if self.tokens - without < least.max(1) {
            self.offers.retain(|offer| offer.least_gain.is_none());
            self.tokens = without;
        }
        self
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

/// `tokens`, with each range extended back to the start of its first block. A recurrent state has no
/// earlier tokens to add.
pub(crate) fn from_block_starts(cache: &CacheSpec, tokens: &Coverage) -> Coverage {
    let extended = tokens.iter().filter_map(|(id, tokens)| {
        let group = cache.group(id)?;
        let size = if group.is_recurrent() { 1 } else { group.block_size() };
        Some((id, tokens.start / size * size..tokens.end))
    });
    extended.collect()
}
