//! Decides who may read older objects: those that an engine stored without digests of its weights.
//!
//! Nothing in such an object says which weights made it. So the first engine with digests that
//! finds one records its own digests in the store, and engines with other digests then miss.
//! An engine with digests never writes under the older keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kvrelay_core::connector::RequestView;
use kvrelay_core::{CacheIdentity, Digests, Key, Result};

use super::search::{Keys, Searcher};
use crate::client::Client;
use crate::format::digest_record;
use crate::format::marks::Stretch;
use crate::{ObjectName, Read};

/// What an engine needs in order to ask for the older objects of its cache identity.
#[derive(Clone)]
pub(super) struct OlderObjects {
    identity: Key,
    /// A record could not be written, as in a read-only store, so no lookup tries again.
    unwritable: Arc<AtomicBool>,
}

/// Asks whether the store has older objects of one prompt, at the cost of a read or two.
pub(super) struct Probe {
    older: OlderObjects,
    first_objects: Vec<ObjectName>,
    digests: Digests,
}

impl OlderObjects {
    /// An engine whose keys are its own alone has none.
    pub(super) fn of(identity: &CacheIdentity) -> Option<Self> {
        (!identity.is_private()).then(|| Self {
            identity: identity.without_digests().fingerprint(),
            unwritable: Arc::default(),
        })
    }

    /// `None` if the request's keys are the older ones anyway.
    pub(super) fn probe(&self, request: &RequestView, searcher: &Searcher) -> Option<Probe> {
        let key = |at| Keys::Older.at(request, at);
        if key(0) == request.key(0) {
            return None;
        }
        // No hit can do without the first chunk. Where there is none, marks lead to the snapshots.
        let attention = searcher.classes.iter().filter(|class| !class.recurrent);
        let mut first_objects: Vec<_> = attention
            .filter_map(|class| Some(class.head(searcher.namespace, key(searcher.chunk)?)))
            .collect();
        if let Some((_, states)) = searcher.states() {
            let len = request.tokens().len() as u32;
            let end = if first_objects.is_empty() { len } else { searcher.chunk };
            let mark = |each: Stretch| each.mark(states, searcher.namespace, &each.tokens());
            first_objects.extend(Stretch::over(0..end, key).map(mark));
        }
        Some(Probe { older: self.clone(), first_objects, digests: request.digests().clone() })
    }
}

impl Probe {
    /// Whether there are older objects, and they count as this engine's.
    pub(super) async fn run(self, client: &Client, searcher: &Searcher) -> Result<bool> {
        let reads: Vec<_> = self.first_objects.iter().map(|name| Read::new(*name, 0..1)).collect();
        if client.get(searcher, &reads).await?.iter().all(Option::is_none) {
            return Ok(false);
        }
        let record = |(name, digest)| digest_record(self.older.identity, name, digest);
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
        if !unrecorded.is_empty() && !self.older.unwritable.load(Ordering::Relaxed) {
            let error = client.put(searcher, unrecorded).await.err();
            self.older.unwritable.fetch_or(error.is_some(), Ordering::Relaxed);
            kvrelay_core::warn_limited!(
                cannot_record = error.map(tracing::field::display),
                "the store has objects without a fingerprint of their weights, and this engine takes them as its own. If other weights wrote them, change weights_version"
            );
        }
        Ok(true)
    }
}
