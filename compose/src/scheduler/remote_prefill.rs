//! Whether a request got the remote prefill that it asked for. Output stays right when a transfer
//! silently fails, so only the count `remote_prefills_missed` and its warning can show that.

use kvrelay_core::{Error, SourceId, TransferParams, error};

pub(super) enum RemotePrefill {
    /// The request asked for none, or has resumed with the prefill or with as much from elsewhere.
    Settled,
    Awaited {
        /// The connectors that offer the prefill and have not failed, with the hit that each gives.
        offered_by: Vec<(SourceId, u32)>,
        /// The first reason given why the prefill does not come.
        reason: Option<Error>,
    },
}

impl RemotePrefill {
    /// A router that sends both requests at once also asks for prompts that are too short to hand off.
    pub(super) fn asked_in(params: &TransferParams, is_long_enough: bool) -> Self {
        match params.flag(TransferParams::DO_REMOTE_PREFILL) {
            Ok(false) => Self::Settled,
            Ok(true) if !is_long_enough && params.text(TransferParams::HANDLES) == Ok(None) => {
                Self::Settled
            }
            asked => Self::Awaited { offered_by: Vec::new(), reason: asked.err() },
        }
    }

    pub(super) fn looked_up(&mut self, sources: Vec<(SourceId, u32)>, reasons: Vec<Error>) {
        if let Self::Awaited { offered_by, reason } = self {
            *offered_by = sources;
            *reason = reason.take().or(reasons.into_iter().next());
        }
    }

    pub(super) fn source_failed(&mut self, source: SourceId, error: &Error) {
        if let Self::Awaited { offered_by, reason } = self
            && offered_by.iter().any(|(other, _)| *other == source)
        {
            offered_by.retain(|(other, _)| *other != source);
            reason.get_or_insert_with(|| error.clone());
        }
    }

    pub(super) fn resumed(&mut self, tokens: u32, loaded_by: impl Fn(SourceId) -> bool) {
        let Self::Awaited { offered_by, reason } = self else { return };
        if offered_by.iter().any(|(source, reach)| tokens >= *reach || loaded_by(*source)) {
            *self = Self::Settled;
        } else if let Some((_, reach)) = offered_by.first() {
            reason.get_or_insert(error!(
                Incompatible,
                "it was on offer for {reach} tokens, and the engine resumed after {tokens}"
            ));
        }
    }

    /// Whether the remote prefill is on offer, and a hit of `tokens` takes all of it.
    pub(super) fn comes_with(&self, tokens: u32) -> bool {
        let Self::Awaited { offered_by, .. } = self else { return false };
        offered_by.iter().any(|(_, reach)| tokens >= *reach)
    }

    /// Why the remote prefill has not come, if it is still awaited.
    pub(super) fn miss(&self) -> Option<Error> {
        let Self::Awaited { reason, .. } = self else { return None };
        Some(
            reason
                .clone()
                .unwrap_or_else(|| error!(Unavailable, "no connector in the stack offered it")),
        )
    }
}
