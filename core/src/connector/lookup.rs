use std::any::Any;

use crate::driver::ConnectorData;
use crate::{Coverage, Error, SourceId};

/// The token ranges of each cache group that one connector could load for a request.
///
/// A connector does not decide the hit. The scheduler combines all offers with the engine's own
/// prefix cache, and then asks each connector for only the ranges that are needed.
#[derive(Debug)]
#[non_exhaustive]
pub struct Offer {
    pub(crate) coverage: Coverage,
    pub(crate) source: Option<SourceId>,
    pub(crate) from_prefiller: bool,
    pub(crate) provisional: bool,
    pub(crate) least_gain: Option<u32>,
    pub(crate) guard: ConnectorData,
}

impl Offer {
    /// Offers `coverage`. Offering more than a hit can use does no harm.
    pub fn new(coverage: Coverage) -> Self {
        Self {
            coverage,
            source: None,
            from_prefiller: false,
            provisional: false,
            least_gain: None,
            guard: ConnectorData::default(),
        }
    }

    /// Keeps `guard` alive until the offer is declined or its load has ended. A tier uses a guard
    /// to keep the offered entries from eviction, and reads it back with [`Load::guard`].
    #[must_use]
    pub fn keeping(self, guard: impl Any + Send) -> Self {
        Self { guard: ConnectorData::new(guard), ..self }
    }

    /// Marks the offer as the remote prefill that the request asked for.
    #[must_use]
    pub fn of_remote_prefill(self) -> Self {
        Self { from_prefiller: true, ..self }
    }

    /// Marks the offer as KV that a decoder kept from the conversation's previous turn. The offer is
    /// used only if it lengthens the hit by at least `least_gain` tokens. A decoder may free those
    /// blocks at any time, so a failed load is recomputed whatever `kv_load_failure_policy` says.
    #[must_use]
    pub fn of_previous_turn(self, least_gain: u32) -> Self {
        Self { least_gain: Some(least_gain), ..self }
    }

    /// Marks the offer as still being checked. The request waits as for a pending lookup, and takes the
    /// offer if the wait runs out.
    #[must_use]
    pub fn provisional(self) -> Self {
        Self { provisional: true, ..self }
    }
}

/// A connector's answer to a lookup: a miss, "ask again", or an [`Offer`] (use `offer.into()`).
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Lookup {
    pub(crate) offers: Vec<Offer>,
    pub(crate) pending: bool,
    pub(crate) awaits_prefill: bool,
    pub(crate) expected: Coverage,
    pub(crate) reasons: Vec<Error>,
    /// In a composite's answer, the children whose answers are not final.
    unanswered: Vec<SourceId>,
}

impl Lookup {
    /// The connector has nothing for the request.
    pub fn miss() -> Self {
        Self::default()
    }

    /// A miss for a request that asked for a remote prefill. The driver logs `reason`.
    pub fn miss_because(reason: Error) -> Self {
        Self { reasons: vec![reason], ..Self::default() }
    }

    /// The connector does not know yet. The driver asks again in later steps, for at most
    /// `lookup_timeout_s`, and not at all once other connectors give the longest possible hit.
    pub fn pending() -> Self {
        Self { pending: true, ..Self::default() }
    }

    /// The request's remote prefill has not started yet. The request waits without blocks and without
    /// `lookup_timeout_s`, unless other sources have as much as the prefill would bring. So the connector
    /// must end the wait itself, and then [wake](super::Link::wake) the engine.
    pub fn awaiting_prefill() -> Self {
        Self { awaits_prefill: true, ..Self::default() }
    }

    /// The connector is still searching, as for [`pending`](Self::pending). The request takes this
    /// answer's offer if the wait runs out.
    #[must_use]
    pub fn and_pending(self) -> Self {
        Self { pending: true, ..self }
    }

    /// The connector will soon have `coverage` too, as when a save of it is running. The request waits
    /// as for a [`pending`](Self::pending) lookup, but only if those tokens would lengthen its hit.
    #[must_use]
    pub fn expecting(self, coverage: Coverage) -> Self {
        Self { expected: coverage, ..self }
    }

    /// For a composite: adds the answer of its child `source`. Add children in order of preference.
    pub fn add_child(&mut self, source: SourceId, mut child: Self) {
        self.unanswered.extend(child.take_unanswered(source));
        self.offers.extend(
            child
                .offers
                .into_iter()
                .map(|offer| Offer { source: offer.source.or(Some(source)), ..offer }),
        );
        self.pending |= child.pending;
        self.awaits_prefill |= child.awaits_prefill;
        self.expected.extend(child.expected.iter());
        self.reasons.extend(child.reasons);
    }

    /// The connectors whose answers are not final, if this is the answer of `source`.
    pub(crate) fn take_unanswered(&mut self, source: SourceId) -> Vec<SourceId> {
        let is_final = !self.pending
            && self.expected.is_empty()
            && self.offers.iter().all(|offer| !offer.provisional);
        if self.unanswered.is_empty() && !is_final {
            return vec![source];
        }
        std::mem::take(&mut self.unanswered)
    }
}

impl From<Offer> for Lookup {
    fn from(offer: Offer) -> Self {
        Self { offers: vec![offer], ..Self::default() }
    }
}

/// The part of an [`Offer`] that the scheduler asks its connector to load.
#[derive(Debug)]
pub struct Load<'a> {
    pub(crate) source: SourceId,
    pub(crate) coverage: &'a Coverage,
    pub(crate) guard: &'a ConnectorData,
}

impl<'a> Load<'a> {
    /// The connector that made the offer. A composite uses this to pick the child to call.
    pub fn source(&self) -> SourceId {
        self.source
    }

    /// The token ranges to load.
    pub fn coverage(&self) -> &'a Coverage {
        self.coverage
    }

    /// What [`Offer::keeping`] was given, if it is a `T`.
    pub fn guard<T: Any>(&self) -> Option<&'a T> {
        self.guard.get()
    }
}
