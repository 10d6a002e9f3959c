//! The cache's identity after a reset, which depends on whether the weights have changed.

use kvrelay::CacheIdentity;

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
    pub(crate) fn identity(self, loaded: &CacheIdentity) -> CacheIdentity {
        match self {
            // A reset to an equal identity would make a store private. Peers that have this digest
            // have the same one, so it keeps none from pairing.
            Self::Unchecked => loaded.clone().digest("reset", "unchecked"),
            Self::AsLoaded => loaded.clone(),
            Self::Updated if *loaded == loaded.without_digests() => loaded.clone().private(),
            // It pairs with other updated engines only. Nothing shows whether they had one update.
            Self::Updated => loaded.clone().digest(UPDATES, "updated").private(),
        }
    }
}
