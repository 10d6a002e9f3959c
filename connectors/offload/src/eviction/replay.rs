//! A tier without the bytes, for trying capacities and policies on a trace.

use std::collections::HashSet;
use std::fmt;

use kvrelay_core::{Result, error};

use super::{EntryId, Policy, Shelf};
use crate::{Bytes, INDEX_OVERHEAD, RANK_OVERHEAD};

/// Serves prompts one at a time through the connector's own eviction code, as for one rank with
/// full attention.
///
/// ```
/// use kvrelay_offload::eviction::{Policy, Replay};
///
/// let mut tier = Replay::new(Policy::LRU, 3, 1 << 20)?;
/// assert_eq!([[1, 2], [3, 4], [1, 2]].map(|prompt| tier.serve(&prompt)), [0, 0, 1]);
/// # Ok::<(), kvrelay_core::Error>(())
/// ```
pub struct Replay {
    shelf: Shelf<()>,
    chunks: u64,
    entry_bytes: u64,
}

impl Replay {
    /// A tier with room for `chunks` chunks, each with `chunk_bytes` of KV.
    pub fn new(policy: Policy, chunks: u64, chunk_bytes: u64) -> Result<Self> {
        let entry_bytes = chunk_bytes.saturating_add(INDEX_OVERHEAD + RANK_OVERHEAD);
        let budget = Bytes::new(chunks.saturating_mul(entry_bytes)).map_err(|_| {
            error!(
                Config,
                "{chunks} chunks of {chunk_bytes} bytes are not between 1 byte and 1 PiB"
            )
        })?;
        Ok(Self { shelf: Shelf::new(policy, budget.get()), chunks, entry_bytes })
    }

    /// The `cpu_bytes_to_use` that gives a connector this much room.
    pub fn budget(&self) -> u64 {
        self.chunks * self.entry_bytes
    }

    /// Returns how many chunks at the prompt's head were held, and saves the rest. Each number names
    /// a whole chunk together with all that comes before it.
    pub fn serve(&mut self, prompt: &[u64]) -> usize {
        let ids = prompt.iter().copied().map(EntryId);
        let hit = ids.clone().take_while(|id| self.shelf.get(*id).is_some()).count();
        let (mut pins, mut prefix, mut out_of_room) = (HashSet::new(), Vec::new(), false);
        for id in ids {
            if self.shelf.get(id).is_none() {
                out_of_room = out_of_room || !self.make_room(&pins);
                if out_of_room {
                    continue;
                }
                self.shelf.insert(id, self.entry_bytes, ());
            }
            if pins.insert(id) {
                prefix.push((id, false));
            }
        }
        self.shelf.used(prefix.into_iter());
        hit
    }

    fn make_room(&mut self, pins: &HashSet<EntryId>) -> bool {
        (self.shelf.len() as u64) < self.chunks
            || self
                .shelf
                .victim(|id, ()| pins.contains(&id))
                .map(|id| self.shelf.remove(id))
                .is_some()
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("chunks", &self.chunks).finish_non_exhaustive()
    }
}
