//! Named hashes of things that affect the KV, such as a model's weights.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Result, ensure};

/// A map from names, such as `weights`, to hashes of things that affect the KV. It holds the
/// [digests of a cache's identity](crate::CacheIdentity::digest), and for a request also [the
/// digest of its adapter](crate::Prompt::adapter_digest). Clones are cheap.
///
/// Every digest enters the request's keys. A handoff is less strict, and compares only the names
/// that both engines have. So an engine that cannot fingerprint its weights, or that runs a release
/// without digests, can still hand off with one that has them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Digests(Arc<BTreeMap<String, String>>);

impl Digests {
    /// Each name with its digest, in order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, digest)| (name.as_str(), digest.as_str()))
    }

    /// Whether there are no digests.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails if `self` and `other` both have some name, with different digests. `sides` names their
    /// two owners in the error, as in `["the prefiller", "the decoder"]`.
    pub fn check_agrees(&self, other: &Self, sides: [&str; 2]) -> Result<()> {
        for (name, ours) in self.iter() {
            let theirs = other.0.get(name).map_or(ours, String::as_str);
            ensure!(
                ours == theirs,
                Incompatible,
                "the digest of {name:.64} is `{ours:.64}` on {} and `{theirs:.64}` on {}",
                sides[0],
                sides[1]
            );
        }
        Ok(())
    }

    pub(crate) fn insert(&mut self, name: String, digest: String) {
        Arc::make_mut(&mut self.0).insert(name, digest);
    }
}
