//! Decides who may read legacy objects: those that were stored without digests of the weights, as
//! by a release that had no fingerprints.
//!
//! Nothing in such an object says which weights made it. So the first engine with digests that
//! finds one records its own digests in the store, and engines with other digests then miss. An
//! engine with digests never writes under the legacy keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kvrelay_core::connector::RequestView;
use kvrelay_core::{CacheIdentity, Digests, Key, Result};

use super::searcher::{Keys, Searcher};
use crate::client::Client;
use crate::format::digest_record;
use crate::format::marks::Stretch;
use crate::{ObjectName, Read};

/// What an engine needs in order to look for the legacy objects of its cache identity.
#[derive(Clone)]
pub(super) struct LegacyObjects {
    identity: Key,
    /// A record could not be written, as in a read-only store, so no lookup tries again.
    unwritable: Arc<AtomicBool>,
}

/// Asks whether the store has legacy objects of one prompt, at the cost of a read or two.
pub(super) struct LegacyProbe {
    legacy: LegacyObjects,
    first_objects: Vec<ObjectName>,
    digests: Digests,
}

impl LegacyObjects {
    /// `None` for a private identity, whose keys no other engine has.
    pub(super) fn of(identity: &CacheIdentity) -> Option<Self> {
        (!identity.is_private()).then(|| Self {
            identity: identity.without_digests().fingerprint(),
            unwritable: Arc::default(),
        })
    }

    /// `None` if the request has no digests, so that its own keys are the legacy keys.
    pub(super) fn probe(&self, request: &RequestView, searcher: &Searcher) -> Option<LegacyProbe> {
        let key = |at| Keys::Legacy.at(request, at);
        if key(0) == request.key(0) {
            return None;
        }
        // Every hit needs the first chunk, so that is enough to ask for. If the prompt has no chunk
        // of attention KV, ask for the marks of its snapshots instead.
        let attention = searcher.classes.iter().filter(|class| !class.recurrent);
        let mut first_objects: Vec<_> = attention
            .filter_map(|class| Some(class.head(searcher.namespace, key(searcher.rule.chunk)?)))
            .collect();
        if let Some((_, states)) = searcher.marked_class().filter(|(_, class)| class.recurrent) {
            let len = request.tokens().len() as u32;
            let end = if first_objects.is_empty() { len } else { searcher.rule.chunk };
            let mark = |each: Stretch| each.mark(states, searcher.namespace);
            first_objects.extend(Stretch::over(0..end, key).map(mark));
        }
        Some(LegacyProbe {
            legacy: self.clone(),
            first_objects,
            digests: request.digests().clone(),
        })
    }
}

impl LegacyProbe {
    /// Whether the store has legacy objects that this engine may read.
    pub(super) async fn run(self, client: &Client, searcher: &Searcher) -> Result<bool> {
        let reads: Vec<_> = self.first_objects.iter().map(|name| Read::new(*name, 0..1)).collect();
        if client.get(searcher, &reads).await?.iter().all(Option::is_none) {
            return Ok(false);
        }
        let record = |(name, digest)| digest_record(self.legacy.identity, name, digest);
        let ours = self.digests.iter().map(record).collect::<Result<Vec<_>>>()?;
        let reads: Vec<_> = ours
            .iter()
            .map(|record| Read::new(record.name, 0..record.bytes.len() as u64))
            .collect();
        let mut unrecorded = Vec::new();
        for (record, stored) in ours.into_iter().zip(client.get(searcher, &reads).await?) {
            match stored {
                None => unrecorded.push(record),
                Some(stored) if stored == record.bytes => {}
                Some(_) => {
                    searcher.link().count("older_objects_refused", 1);
                    return Ok(false);
                }
            }
        }
        if !unrecorded.is_empty() && !self.legacy.unwritable.load(Ordering::Relaxed) {
            let error = client.put(searcher, unrecorded).await.err();
            self.legacy.unwritable.fetch_or(error.is_some(), Ordering::Relaxed);
            kvrelay_core::warn_limited!(
                cannot_record = error.map(tracing::field::display),
                "the store has objects without a fingerprint of their weights, and this engine takes them as its own. If other weights wrote them, change weights_version"
            );
        }
        Ok(true)
    }
}
