//! Simulates a tier without any KV, for trying capacities and policies on a trace.

use std::fmt;

use foldhash::HashSet;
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

    /// Runs one prompt: returns how many of its leading chunks hit, and saves what the policy admits
    /// of the rest. Each number in `prompt` identifies a whole chunk together with all the chunks
    /// before it, as a block hash does in vLLM.
    pub fn serve(&mut self, prompt: &[u64]) -> usize {
        let hit = prompt.iter().take_while(|id| self.order.contains(**id)).count();
        let (mut pins, mut prefix, mut declined) = (HashSet::default(), Vec::new(), Vec::new());
        let (mut allowance, mut out_of_room) = (None, false);
        for &id in prompt {
            if !self.order.contains(id) {
                let chunks = allowance.get_or_insert_with(|| self.allowance(prompt, &pins));
                if *chunks == 0 && !out_of_room {
                    declined.push(id);
                } else {
                    out_of_room = out_of_room || !self.make_room(&pins);
                    if out_of_room {
                        continue;
                    }
                    *chunks -= 1;
                }
                self.order.insert(id, self.entry_bytes);
            }
            if pins.insert(id) {
                prefix.push(id);
            }
        }
        self.order.used(&prefix, 0);
        declined.into_iter().rev().for_each(|id| self.order.remove(id));
        hit
    }

    /// How many new chunks the policy lets a prompt save.
    fn allowance(&mut self, prompt: &[u64], pins: &HashSet<u64>) -> u64 {
        let missing = prompt.iter().filter(|id| !self.order.contains(**id)).count() as u64;
        let free = self.chunks - self.order.len() as u64;
        if missing <= free {
            return u64::MAX;
        }
        let entries: Vec<_> = prompt.iter().map(|id| (*id, self.entry_bytes)).collect();
        let wanted = (missing - free) * self.entry_bytes;
        let room = self.order.room_for(&entries, wanted, &|id| pins.contains(&id));
        if room >= wanted { u64::MAX } else { free + room / self.entry_bytes }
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
