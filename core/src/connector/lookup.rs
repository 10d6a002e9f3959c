use std::any::Any;

use super::Keepsake;
use crate::{Coverage, Error, SourceId};

/// What one connector could load for a request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Offer {
    #[doc(hidden)]
    pub coverage: Coverage,
    #[doc(hidden)]
    pub source: Option<SourceId>,
    #[doc(hidden)]
    pub from_prefiller: bool,
    #[doc(hidden)]
    pub provisional: bool,
    guard: Keepsake,
}

impl Offer {
    /// Offers `coverage`. It may be more than any hit can use.
    pub fn new(coverage: Coverage) -> Self {
        Self {
            coverage,
            source: None,
            from_prefiller: false,
            provisional: false,
            guard: Keepsake::default(),
        }
    }

    /// Keeps `guard` until the offer is turned down, or every job that loads it has ended. A tier
    /// pins its entries with it, and finds them again in [`Load::guard`].
    #[must_use]
    pub fn keeping(self, guard: impl Any + Send) -> Self {
        Self { guard: Keepsake::new(guard), ..self }
    }

    /// Marks it as the remote prefill that the request asked for.
    #[must_use]
    pub fn of_remote_prefill(self) -> Self {
        Self { from_prefiller: true, ..self }
    }

    /// Marks it as still being checked. The request waits as for a pending lookup, and takes the
    /// offer if the wait runs out.
    #[must_use]
    pub fn provisional(self) -> Self {
        Self { provisional: true, ..self }
    }
}

/// A connector's answer to a lookup.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Lookup {
    #[doc(hidden)]
    pub offers: Vec<Offer>,
    #[doc(hidden)]
    pub pending: bool,
    #[doc(hidden)]
    pub reasons: Vec<Error>,
}

impl Lookup {
    /// It has nothing.
    pub fn miss() -> Self {
        Self::default()
    }

    /// It cannot serve the remote prefill that the request asked for. The driver logs `reason`.
    pub fn miss_because(reason: Error) -> Self {
        Self { reasons: vec![reason], ..Self::default() }
    }

    /// It does not know yet. The driver asks again, for a bounded time.
    pub fn pending() -> Self {
        Self { pending: true, ..Self::default() }
    }

    /// For a composite: adds the answer of its child `source`, after those that it prefers.
    pub fn add_child(&mut self, source: SourceId, child: Self) {
        self.offers.extend(
            child
                .offers
                .into_iter()
                .map(|offer| Offer { source: offer.source.or(Some(source)), ..offer }),
        );
        self.pending |= child.pending;
        self.reasons.extend(child.reasons);
    }
}

impl From<Offer> for Lookup {
    fn from(offer: Offer) -> Self {
        Self { offers: vec![offer], ..Self::default() }
    }
}

/// The share of an offer that its connector is to load.
#[derive(Debug)]
pub struct Load<'a> {
    source: SourceId,
    coverage: &'a Coverage,
    offer: &'a Offer,
}

impl<'a> Load<'a> {
    #[doc(hidden)]
    pub fn new(source: SourceId, coverage: &'a Coverage, offer: &'a Offer) -> Self {
        Self { source, coverage, offer }
    }

    /// The connector that made the offer. A composite passes the call on by this.
    pub fn source(&self) -> SourceId {
        self.source
    }

    /// What to load.
    pub fn coverage(&self) -> &'a Coverage {
        self.coverage
    }

    /// What [`Offer::keeping`] was given, if it is a `T`.
    pub fn guard<T: Any>(&self) -> Option<&'a T> {
        self.offer.guard.get()
    }
}
