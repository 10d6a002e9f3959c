//! Named digests of what decides KV, such as a model's weights.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Result, ensure};

/// The [digests of a cache's identity](crate::CacheIdentity::digest), and for a request also
/// [that of its adapter](crate::Prompt::adapter_digest). Clones are cheap.
///
/// Keys cover all of them. Two engines are compared only on the names that both have, so one that
/// cannot fingerprint its weights, or whose release made no digests, still pairs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Digests(Arc<BTreeMap<String, String>>);

impl Digests {
    /// Each name with its digest, in order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, digest)| (name.as_str(), digest.as_str()))
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails on the first name for which the two have different digests. The error calls their
    /// owners `sides`, such as `["the prefiller", "the decoder"]`.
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
