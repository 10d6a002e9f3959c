//! The stand-in for a model: the hash that each token's KV is made from, and the next token.

use super::control::PromptSpec;
use super::shape::CacheShape;
use crate::mix::mix;

#[derive(Debug)]
pub(super) struct TokenHashes {
    prompt: PromptSpec,
    /// Whether some layer's KV for a token depends on the next token too, as a draft layer's does.
    looks_ahead: bool,
    /// `hashes[n]` is the hash of the first `n` tokens.
    hashes: Vec<u64>,
}

impl TokenHashes {
    pub(super) fn new(shape: &CacheShape, mut prompt: PromptSpec) -> Self {
        let tokens = std::mem::take(&mut prompt.tokens);
        // The store's compatibility test keeps KV that was made from this string. So the string
        // must not change for a request with no weights version, drafter or adapter.
        let mut identity = format!("{:?}", (&shape.model.name, shape.dtype, &prompt.salt));
        let looks_ahead = shape.has_drafter();
        if shape.weights > 0 || looks_ahead || prompt.adapter.is_some() {
            identity += &format!("{:?}", (shape.weights, looks_ahead, &prompt.adapter));
        }
        let updates = u64::from(shape.unnamed_updates);
        let root = identity.bytes().fold(updates, |hash, byte| mix(hash ^ u64::from(byte)));
        let mut text = Self { prompt, looks_ahead, hashes: vec![root] };
        text.hashes.reserve(tokens.len());
        for token in &tokens {
            text.push(*token);
        }
        for _ in 0..std::mem::take(&mut text.prompt.answered) {
            text.sample();
        }
        text
    }

    pub(super) fn len(&self) -> u32 {
        self.hashes.len() as u32 - 1
    }

    pub(super) fn prompt(&self) -> &PromptSpec {
        &self.prompt
    }

    pub(super) fn push(&mut self, token: u32) {
        self.hashes.push(self.hash_with(token));
        self.prompt.tokens.push(token);
    }

    fn hash_with(&self, token: u32) -> u64 {
        let media = self.prompt.media.filter(|(at, _)| *at == self.len());
        mix(self.hashes[self.len() as usize]
            ^ u64::from(token)
            ^ media.map_or(0, |(_, digest)| mix(digest)))
    }

    fn predict(&self) -> u32 {
        (self.hashes[self.len() as usize] >> 47) as u32
    }

    /// The hash of the first `tokens` tokens. The last may be the one that is yet to be sampled.
    pub(super) fn hash(&self, tokens: u32) -> u64 {
        self.hashes.get(tokens as usize).copied().unwrap_or_else(|| self.hash_with(self.predict()))
    }

    /// The hash of all that the KV of the first `tokens` tokens depends on.
    pub(super) fn kv_hash(&self, tokens: u32) -> u64 {
        self.hash(tokens + u32::from(self.looks_ahead))
    }

    /// Whether the drafter guesses the next token, which it does three times in four.
    pub(super) fn next_is_guessed(&self) -> bool {
        !mix(self.hash(self.len())).is_multiple_of(4)
    }

    /// Appends the token that the "model" predicts.
    pub(super) fn sample(&mut self) -> u32 {
        let token = self.predict();
        self.push(token);
        token
    }
}
