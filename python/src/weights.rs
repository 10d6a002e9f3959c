//! The cache's identity after a reset, which depends on whether the weights have changed.

use kvrelay::CacheIdentity;

use crate::description::Cache;

/// `_identity.py` gives this digest as empty, unless the operator has turned digests off.
const UPDATES: &str = "updates in memory";

/// What is known of the weights since vLLM reset its connector.
#[derive(Clone, Copy)]
pub(crate) enum Weights {
    /// The ranks have not been asked yet. No request is admitted meanwhile.
    Unchecked,
    AsLoaded,
    Updated,
}

impl From<Option<bool>> for Weights {
    fn from(same: Option<bool>) -> Self {
        match same {
            None => Self::Unchecked,
            Some(true) => Self::AsLoaded,
            Some(false) => Self::Updated,
        }
    }
}

impl Weights {
    pub(crate) fn identity(self, loaded: &Cache) -> CacheIdentity {
        match self {
            // A request that arrives now claims its lease, whichever weights its prefiller has, and
            // its lookup compares them. The other digest only makes the identity differ from the
            // last, since a reset to an equal one would make a store private.
            Self::Unchecked => loaded.identity(|name| name != UPDATES).digest("reset", "unchecked"),
            Self::AsLoaded => loaded.identity(|_| true),
            Self::Updated if !loaded.has_digest(UPDATES) => loaded.identity(|_| true).private(),
            // It pairs with other updated engines only. Nothing shows whether they had one update.
            Self::Updated => loaded.identity(|_| true).digest(UPDATES, "updated").private(),
        }
    }
}
