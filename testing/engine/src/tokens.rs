//! The "model": a request's tokens, the hashes that stand for their KV, and the next token.

use super::control::Words;
use super::shape::Shape;
use crate::mix::mix;

#[derive(Debug)]
pub(super) struct Text {
    words: Words,
    /// A token's KV depends on the next token too.
    looks_ahead: bool,
    /// The hash of the first `n` tokens, at `n`.
    hashes: Vec<u64>,
}

impl Text {
    pub(super) fn new(shape: &Shape, mut words: Words) -> Self {
        let tokens = std::mem::take(&mut words.tokens);
        // The golden store holds the values of a plain request, so those never change.
        let mut identity = format!("{:?}", (&shape.model.name, shape.dtype, &words.salt));
        if shape.weights > 0 || shape.drafter || words.adapter.is_some() {
            identity += &format!("{:?}", (shape.weights, shape.drafter, &words.adapter));
        }
        let root = identity.bytes().fold(0, |hash, byte| mix(hash ^ u64::from(byte)));
        let mut text = Self { words, looks_ahead: shape.drafter, hashes: vec![root] };
        text.hashes.reserve(tokens.len());
        tokens.iter().for_each(|token| text.push(*token));
        for _ in 0..std::mem::take(&mut text.words.answered) {
            text.sample();
        }
        text
    }

    pub(super) fn len(&self) -> u32 {
        self.hashes.len() as u32 - 1
    }

    pub(super) fn words(&self) -> &Words {
        &self.words
    }

    fn push(&mut self, token: u32) {
        self.hashes.push(self.hash_with(token));
        self.words.tokens.push(token);
    }

    fn hash_with(&self, token: u32) -> u64 {
        let media = self.words.media.filter(|(at, _)| *at == self.len());
        mix(self.hashes[self.len() as usize]
            ^ u64::from(token)
            ^ media.map_or(0, |(_, digest)| mix(digest)))
    }

    fn predict(&self) -> u32 {
        (self.hashes[self.len() as usize] >> 47) as u32
    }

    /// The hash of all that the KV of the first `tokens` tokens depends on.
    pub(super) fn kv_hash(&self, tokens: u32) -> u64 {
        let known = self.hashes.get(tokens as usize + usize::from(self.looks_ahead)).copied();
        known.unwrap_or_else(|| self.hash_with(self.predict()))
    }

    /// Appends the token that the "model" predicts.
    pub(super) fn sample(&mut self) -> u32 {
        let token = self.predict();
        self.push(token);
        token
    }
}
