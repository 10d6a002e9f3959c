//! How a connector announces the blocks that it has.

use std::ops::Range;
use std::sync::Arc;

use super::queue::{AnnounceResult, EventQueue, TierEpoch};
use super::{BlockHash, Medium, Stored};
use crate::connector::{Link, RequestView};
use crate::{GroupId, Retention};

/// An upper bound on the memory for one announced block: the longest hash, its entry in an
/// [`Announcement`], and its entry in a half-empty node of the queue's B-tree.
const BLOCK_BYTES: u64 = 192;
const ANNOUNCEMENT_BYTES: u64 = 256;

/// Makes the cache events of one connector. A tier gets it from
/// [`SchedulerContext::event_emitter`], and uses it in three steps:
///
/// 1. When it asks for a save, and still has the request, it calls [`describe`](Self::describe).
/// 2. When the save has ended, it calls [`announce`](PendingAnnouncement::announce) on the result,
///    and keeps the [`Announcement`] with the saved entry.
/// 3. When it evicts the entry, it drops the announcement, which reports the blocks as removed.
///
/// Announcements may overlap: a block is reported as removed only when the last one that has it is
/// dropped. After a reset the driver reports every tier as cleared, and ignores older
/// announcements.
///
/// [`SchedulerContext::event_emitter`]: crate::connector::SchedulerContext::event_emitter
#[derive(Clone, Debug)]
pub struct EventEmitter {
    queue: Arc<EventQueue>,
    tier: usize,
    link: Link,
}

impl EventEmitter {
    pub(crate) fn new(queue: Arc<EventQueue>, connector: &str, medium: Medium, link: Link) -> Self {
        Self { tier: queue.tier(connector, medium), queue, link }
    }

    /// Prepares to announce the blocks of `group` whose last token is among `tokens`. Returns
    /// `None` if there are no such blocks.
    ///
    /// In an attention group, a block that starts before `tokens` is included only if a request
    /// needs some of it to resume at the end of `tokens`. In a recurrent group, only the last block
    /// is included.
    pub fn describe(
        &self,
        request: &RequestView,
        group: GroupId,
        tokens: Range<u32>,
    ) -> Option<PendingAnnouncement> {
        let (size, retention) = (self.queue.block_size, *self.queue.retentions.get(group.index())?);
        let (mut first, end) = (tokens.start / size, tokens.end / size);
        first = first.max(match retention {
            Retention::Recurrent => end.saturating_sub(1),
            _ => (retention.first_needed(tokens.end) / size).min(tokens.start.div_ceil(size)),
        });
        let hashes: Vec<_> = (first..end).map_while(|at| request.block_hash(at, size)).collect();
        if hashes.is_empty() {
            return None;
        }
        let span = (first * size) as usize..(first as usize + hashes.len()) * size as usize;
        let own = request.tokens().get(span.clone())?;
        let after = request.tokens()[span.end..].iter().take(request.lookahead() as usize);
        let blocks = Stored {
            group,
            retention,
            hashes,
            parent: first.checked_sub(1).and_then(|before| request.block_hash(before, size)),
            first_token: first * size,
            block_size: size,
            tokens: if retention == Retention::Recurrent { Vec::new() } else { own.to_vec() },
            lookahead: after.copied().collect(),
            adapter: request.adapter().map(str::to_owned),
        };
        Some(PendingAnnouncement {
            emitter: self.clone(),
            epoch: self.queue.epoch(self.tier),
            blocks,
        })
    }

    /// An upper bound on the memory that an announcement of `tokens` takes, for a tier that counts
    /// it against a budget.
    pub fn bytes_kept_for(&self, tokens: &Range<u32>) -> u64 {
        let size = self.queue.block_size;
        let blocks = (tokens.end / size).saturating_sub(tokens.start / size);
        ANNOUNCEMENT_BYTES + u64::from(blocks) * BLOCK_BYTES
    }
}

/// Blocks that a connector is saving and has not announced yet. It has copies of their hashes and
/// tokens, so it can be kept after their request has finished.
#[derive(Debug)]
#[must_use = "nothing is said until it is announced"]
pub struct PendingAnnouncement {
    emitter: EventEmitter,
    epoch: TierEpoch,
    blocks: Stored,
}

impl PendingAnnouncement {
    /// Reports the blocks as stored. Returns `None`, and reports nothing, if the event queue is
    /// full or the cache has been reset since [`EventEmitter::describe`].
    pub fn announce(self) -> Option<Announcement> {
        let Self { emitter, epoch, blocks } = self;
        match emitter.queue.store(epoch, &blocks) {
            AnnounceResult::Announced => emitter.link.wake(),
            AnnounceResult::Outdated => return None,
            AnnounceResult::QueueFull => {
                emitter.link.count("events_dropped", 1);
                return None;
            }
        }
        let Stored { group, mut hashes, .. } = blocks;
        hashes.shrink_to_fit();
        Some(Announcement { emitter, epoch, group, hashes })
    }
}

/// A guard for blocks that have been reported as stored. Dropping it reports them as removed, so a
/// tier keeps it for as long as it can load them.
#[derive(Debug)]
#[must_use = "dropping it says that the blocks are gone"]
pub struct Announcement {
    emitter: EventEmitter,
    epoch: TierEpoch,
    group: GroupId,
    hashes: Vec<BlockHash>,
}

impl Drop for Announcement {
    fn drop(&mut self) {
        self.emitter.queue.remove(self.epoch, self.group, std::mem::take(&mut self.hashes));
        self.emitter.link.wake();
    }
}
