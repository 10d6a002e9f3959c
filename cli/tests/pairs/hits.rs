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
                Needs::Tokens | Needs::Sinks { .. } | Needs::State => false,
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
        if recurrent {
            return hit..=hit;
        }
        // A hit may also end within a chunk, as where a ring rules out the last chunk's end. It may
        // even end later, if no layer needs tokens there that only a later chunk would have.
        let furthest = |needs: &Needs| match *needs {
            Needs::Tokens => last_chunk,
            Needs::Sinks { end, slides: true } => last_chunk.max(end),
            _ => prompt - 1,
        };
        let has_sinks = self.needs.iter().any(|needs| matches!(needs, Needs::Sinks { .. }));
        let free = self.hit_without_kv(prompt);
        let most = self.needs.iter().map(furthest).min().filter(|_| has_sinks);
        hit.max(free)..=most.unwrap_or(last_chunk.max(free))
    }
}
