//! Whether a request got the remote prefill that it asked for. Output stays right when a transfer
//! silently fails, so only this count can show it.

use kvrelay_core::{Error, SourceId, TransferParams, error};

use super::Hit;

pub(super) enum RemotePrefill {
    /// It asked for none, or has resumed with it or with as much from elsewhere.
    Settled,
    Awaited {
        /// The connectors whose offers of it stand, and how far each could take the request.
        offered_by: Vec<(SourceId, u32)>,
        /// The first reason given for its not coming.
        reason: Option<Error>,
    },
}

impl RemotePrefill {
    pub(super) fn asked_in(params: &TransferParams) -> Self {
        match params.flag(TransferParams::DO_REMOTE_PREFILL) {
            Ok(false) => Self::Settled,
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

    /// Whether it is on offer, and `hit` takes it.
    pub(super) fn comes_with(&self, hit: &Hit) -> bool {
        let Self::Awaited { offered_by, .. } = self else { return false };
        offered_by.iter().any(|(_, reach)| hit.tokens() >= *reach)
    }

    /// Why it has not come, if it is still awaited.
    pub(super) fn miss(&self) -> Option<Error> {
        let Self::Awaited { reason, .. } = self else { return None };
        Some(
            reason
                .clone()
                .unwrap_or_else(|| error!(Unavailable, "no connector in the stack offered it")),
        )
    }
}
