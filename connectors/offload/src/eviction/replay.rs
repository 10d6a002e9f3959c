//! Simulates a tier without any KV, for trying capacities and policies on a trace.

use std::collections::HashSet;
use std::fmt;

use kvrelay_core::tier::{EvictionOrder, TierScheduler};
use kvrelay_core::{Result, error};

use super::{Policy, PolicyOrder};
use crate::Bytes;

/// A simulated tier that counts hits and holds no KV. It runs prompts one at a time through the
/// connector's own eviction code, and models one rank with full attention.
///
/// ```
/// use kvrelay_offload::eviction::{Policy, Replay};
///
/// let mut tier = Replay::new(Policy::LRU, 3, 1 << 20)?;
/// assert_eq!([[1, 2], [3, 4], [1, 2]].map(|prompt| tier.serve(&prompt)), [0, 0, 1]);
/// # Ok::<(), kvrelay_core::Error>(())
/// ```
pub struct Replay {
    order: PolicyOrder,
    chunks: u64,
    entry_bytes: u64,
}

impl Replay {
    /// A tier with room for `chunks` chunks, each with `chunk_bytes` of KV.
    pub fn new(policy: Policy, chunks: u64, chunk_bytes: u64) -> Result<Self> {
        let entry_bytes = chunk_bytes.saturating_add(TierScheduler::entry_overhead(1));
        let budget = Bytes::new(chunks.saturating_mul(entry_bytes)).map_err(|_| {
            error!(
                Config,
                "{chunks} chunks of {chunk_bytes} bytes are not between 1 byte and 1 PiB"
            )
        })?;
        Ok(Self { order: PolicyOrder::new(policy, budget.get()), chunks, entry_bytes })
    }

    /// The `cpu_bytes_to_use` that gives a connector this much room.
    pub fn budget(&self) -> u64 {
        self.chunks * self.entry_bytes
    }

    /// Runs one prompt: returns how many of its leading chunks hit, and saves the rest. Each number
    /// in `prompt` identifies a whole chunk together with all the chunks before it, as a block hash
    /// does in vLLM.
    pub fn serve(&mut self, prompt: &[u64]) -> usize {
        let hit = prompt.iter().take_while(|id| self.order.contains(**id)).count();
        let (mut pins, mut prefix, mut out_of_room) = (HashSet::new(), Vec::new(), false);
        for &id in prompt {
            if !self.order.contains(id) {
                out_of_room = out_of_room || !self.make_room(&pins);
                if out_of_room {
                    continue;
                }
                self.order.insert(id, self.entry_bytes);
            }
            if pins.insert(id) {
                prefix.push(id);
            }
        }
        self.order.used(&prefix, 0);
        hit
    }

    fn make_room(&mut self, pins: &HashSet<u64>) -> bool {
        if self.order.len() as u64 >= self.chunks {
            let Some(victim) = self.order.victim(&|id| pins.contains(&id)) else { return false };
            self.order.remove(victim);
        }
        true
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("chunks", &self.chunks).finish_non_exhaustive()
    }
}
