//! The hits that a pair must give, worked out apart from kvrelay's hit rule.

use std::ops::RangeInclusive;

use crate::draw::Pair;
use crate::layers::Needs;

impl Pair {
    /// The hit on a prompt that nobody has seen. It is 0, unless the model has only chunks and
    /// rings, and they all end at once within the prompt.
    pub(crate) fn hit_without_kv(&self, prompt: u32) -> u32 {
        let needs_nothing = |tokens: &u32| {
            self.needs.iter().all(|needs| match needs {
                Needs::TokensOfAChunk(size) | Needs::Ring(size) => tokens.is_multiple_of(*size),
                Needs::Tokens | Needs::State => false,
            })
        };
        (0..prompt).rfind(needs_nothing).unwrap_or(0)
    }

    /// The hit that a tier gives on `prompt` tokens, of which an engine with logical blocks of
    /// `writer_block` has computed the first `saved`.
    pub(crate) fn tier_hit(
        &self,
        saved: u32,
        prompt: u32,
        writer_block: u32,
    ) -> RangeInclusive<u32> {
        // A draft layer's KV for the last saved token depends on a token that was not in the prompt.
        let usable = saved - u32::from(self.drafter);
        // No tier keeps a ring.
        let needs_no_ring = |tokens: &u32| {
            self.needs.iter().all(|needs| match needs {
                Needs::Ring(period) => tokens.is_multiple_of(*period),
                _ => true,
            })
        };
        let recurrent = self.needs.contains(&Needs::State);
        // A recurrent model keeps each snapshot and its last state, with the tokens before them.
        let is_kept = |tokens: &u32| match recurrent {
            true => *tokens == saved || tokens.is_multiple_of(writer_block),
            false => tokens.is_multiple_of(self.chunk),
        };
        let hit = (0..=usable).filter(needs_no_ring).rfind(is_kept).unwrap_or(0);
        let last_chunk = usable / self.chunk * self.chunk;
        match self.needs.contains(&Needs::Tokens) {
            _ if recurrent => hit..=hit,
            // Where a ring rules out the last chunk's end, a position within a chunk may serve.
            true => hit..=last_chunk,
            false => {
                hit.max(self.hit_without_kv(prompt))..=last_chunk.max(self.hit_without_kv(prompt))
            }
        }
    }
}
