//! The leases of one prefill rank.
//!
//! The rank gets each lease as a save job, which keeps the leased blocks pinned. The lease is valid
//! on this rank until the driver asks that job to stop, or the scheduler connector ends its stream.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use kvrelay_core::job::{Piece, SaveJob};
use kvrelay_core::plan::RemoteBlocks;
use kvrelay_core::{Error, Key, RemoteBlockId, Result, ensure, error};
use tokio::sync::oneshot;

use super::stream::{LeaseOrder, Part};
use crate::secret::Nonce;
use crate::wire::StreamState;

/// How many ended leases are remembered. A late reader of one is refused at once, instead of
/// waiting for the lease to arrive.
const ENDED_REMEMBERED: usize = 4096;

/// A lease on this rank. Dropping it finishes the job, which calls the engine's waker.
pub(super) struct ServedLease {
    /// The keys of the prefixes that may be read.
    prefixes: Vec<Key>,
    pub(super) job: Option<SaveJob>,
    _closes_on_drop: oneshot::Sender<Infallible>,
}

impl ServedLease {
    fn blocks(&self) -> Vec<RemoteBlocks> {
        let remote = |piece: &Piece| {
            let blocks = piece.blocks().iter().map(|block| RemoteBlockId::new(block.get()));
            RemoteBlocks::new(piece.group(), piece.tokens(), blocks.collect())
        };
        self.job.iter().flat_map(|job| job.pieces()).map(remote).collect()
    }
}

impl Drop for ServedLease {
    fn drop(&mut self) {
        if let Some(job) = self.job.take() {
            job.finish(Ok(()));
        }
    }
}

/// A lease whose request is being computed, or was.
struct StreamedLease {
    prefix: Key,
    /// Each part that has arrived, which may have ended since.
    parts: Vec<(Nonce, Range<u32>)>,
    has_last_part: bool,
}

#[derive(Default)]
pub(super) struct RankTable {
    valid: HashMap<Nonce, Arc<ServedLease>>,
    streams: HashMap<Nonce, StreamedLease>,
    ended: VecDeque<Nonce>,
}

fn lease_ended_error() -> Error {
    error!(Unavailable, "the lease has expired or was released")
}

impl RankTable {
    /// The returned channel closes when the lease is dropped.
    pub(super) fn add(
        &mut self,
        LeaseOrder { lease, prefixes, part }: LeaseOrder,
        job: SaveJob,
    ) -> oneshot::Receiver<Infallible> {
        let (_closes_on_drop, dropped) = oneshot::channel();
        let served = ServedLease { prefixes, job: Some(job), _closes_on_drop };
        self.valid.insert(lease, Arc::new(served));
        if let Some(Part { of, tokens, is_last }) = part
            && let Some(stream) = self.streams.get_mut(&of)
        {
            stream.parts.push((lease, tokens));
            stream.has_last_part |= is_last;
        }
        dropped
    }

    pub(super) fn begin_stream(&mut self, lease: Nonce, prefix: Key) {
        self.streams
            .insert(lease, StreamedLease { prefix, parts: Vec::new(), has_last_part: false });
    }

    /// Returns the lease, for the caller to drop with no lock held.
    #[must_use]
    pub(super) fn end(&mut self, lease: Nonce) -> Option<Arc<ServedLease>> {
        if self.ended.len() == ENDED_REMEMBERED {
            self.ended.pop_front();
        }
        self.ended.push_back(lease);
        self.streams.remove(&lease);
        self.valid.remove(&lease)
    }

    pub(super) fn get(&self, lease: Nonce) -> Result<Arc<ServedLease>> {
        self.valid.get(&lease).cloned().ok_or_else(lease_ended_error)
    }

    /// The lease's blocks on this rank, or `None` if the lease has yet to arrive.
    pub(super) fn open(&self, lease: Nonce, prefix: Key) -> Result<Option<Vec<RemoteBlocks>>> {
        let Some(served) = self.valid.get(&lease) else {
            return if self.ended.contains(&lease) { Err(lease_ended_error()) } else { Ok(None) };
        };
        ensure!(served.prefixes.contains(&prefix), Protocol, "the lease is for another prompt");
        Ok(Some(served.blocks()))
    }

    /// What can be read from the token `from` on, or `None` if this rank has yet to hear of the stream.
    pub(super) fn follow(
        &self,
        lease: Nonce,
        prefix: Key,
        from: u32,
    ) -> Result<Option<StreamState>> {
        let Some(stream) = self.streams.get(&lease) else {
            ensure!(
                !self.ended.contains(&lease),
                Unavailable,
                "the prefill request was aborted, or its lease has ended"
            );
            return Ok(None);
        };
        ensure!(stream.prefix == prefix, Protocol, "the lease is for another prompt");
        if self.valid.contains_key(&lease) {
            return Ok(Some(StreamState::Finished));
        }
        let mut fitting = stream.parts.iter().filter(|(_, tokens)| tokens.contains(&from));
        let part = fitting.find_map(|(part, tokens)| {
            Some(StreamState::Part {
                part: *part,
                tokens: tokens.clone(),
                blocks: self.valid.get(part)?.blocks(),
            })
        });
        Ok(Some(part.unwrap_or(StreamState::Waiting)))
    }

    /// Whether the request was preempted, and has computed nothing since.
    pub(super) fn is_preempted(&self, lease: Nonce) -> bool {
        let last_part = self.streams.get(&lease).and_then(|stream| stream.parts.last());
        last_part.is_some_and(|(part, _)| !self.valid.contains_key(part))
    }

    /// Fails if `part` has ended. Returns whether the rank is still computing the prompt of `lease`.
    pub(super) fn confirm_part(&self, lease: Nonce, part: Nonce) -> Result<bool> {
        ensure!(
            self.valid.contains_key(&part),
            Unavailable,
            "the prefill request was preempted or aborted"
        );
        let is_unfinished = self.streams.get(&lease).is_some_and(|stream| !stream.has_last_part);
        Ok(is_unfinished && !self.valid.contains_key(&lease))
    }
}
