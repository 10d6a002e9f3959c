//! A request's `max_load_tokens` and `max_offload_tokens`. They limit tiers, and not a handoff.

use std::borrow::Cow;

use kvrelay_core::{Coverage, MAX_TOKENS, TransferParams};

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The most tokens to load beyond the engine's own hit.
    pub(super) load: Option<u32>,
    /// The most tokens to save, from the first.
    pub(super) save: Option<u32>,
}

impl Limits {
    /// A limit that cannot be read allows nothing: it may have been meant to keep a prompt private.
    pub(super) fn of(params: &TransferParams) -> Self {
        if params.flag(TransferParams::DROP_CACHE_SALT) == Ok(true) {
            return Self { load: Some(0), save: Some(0) };
        }
        let limit = |key| {
            let limit = params.number(key).unwrap_or_else(|error| {
                kvrelay_core::warn_limited!(%error, "{key} is taken as 0");
                Some(0)
            });
            limit.map(|tokens| tokens.min(MAX_TOKENS.into()) as u32)
        };
        Self {
            load: limit(TransferParams::MAX_LOAD_TOKENS),
            save: limit(TransferParams::MAX_OFFLOAD_TOKENS),
        }
    }

    /// The part of `readable` that may be saved.
    pub(super) fn savable<'a>(&self, readable: &'a Coverage) -> Cow<'a, Coverage> {
        self.save.map_or(Cow::Borrowed(readable), |most| Cow::Owned(first_tokens(readable, most)))
    }

    pub(super) fn allow_saving(&self, wanted: &Coverage) -> bool {
        self.save.is_none_or(|most| wanted.iter().all(|(_, tokens)| tokens.end <= most))
    }
}

pub(super) fn first_tokens(coverage: &Coverage, count: u32) -> Coverage {
    coverage
        .iter()
        .map(|(group, tokens)| (group, tokens.start.min(count)..tokens.end.min(count)))
        .collect()
}
