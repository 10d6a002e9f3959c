use std::ops::Deref;

use crate::connector::RequestView;
use crate::events::BlockHash;
use crate::key::KeyChain;
use crate::{CacheIdentity, Prompt, RequestId, TransferParams};

/// A [`RequestView`] that the scheduler can change.
#[derive(Debug)]
pub struct OwnedRequest(RequestView);

impl OwnedRequest {
    /// A request in its first attempt.
    pub fn new(
        id: RequestId,
        name: String,
        identity: &CacheIdentity,
        prompt: Prompt,
        params: TransferParams,
    ) -> Self {
        Self(RequestView {
            id,
            name,
            attempt: 0,
            prompt_len: prompt.tokens().len() as u32,
            chain: KeyChain::new(identity, prompt),
            block_hashes: Vec::new(),
            params,
        })
    }

    /// The last position that has a key.
    pub fn tokens_with_keys(&self) -> u32 {
        (self.tokens().len() as u32).saturating_sub(self.lookahead())
    }

    /// Counts a new attempt.
    pub fn next_attempt(&mut self) {
        self.0.attempt = self.0.attempt.wrapping_add(1);
    }

    /// Derives the request's keys from another cache identity.
    pub fn rekey(&mut self, identity: &CacheIdentity) {
        self.0.chain.rekey(identity);
    }

    /// Appends generated tokens.
    pub fn extend(&mut self, tokens: &[u32]) {
        self.0.chain.extend(tokens);
    }

    /// Keeps the first `len` tokens. With `event_block_size`, it also drops the block hashes that
    /// depend on a later token, which includes a drafter's lookahead.
    pub fn truncate(&mut self, len: u32, event_block_size: Option<u32>) {
        self.0.chain.truncate(len);
        self.0.prompt_len = self.0.prompt_len.min(len);
        if let Some(size) = event_block_size {
            let blocks = len.saturating_sub(self.lookahead()) / size;
            self.0.block_hashes.truncate(blocks as usize);
        }
    }

    /// The engine's hashes of the request's blocks, for cache events.
    pub fn block_hashes(&mut self) -> &mut Vec<BlockHash> {
        &mut self.0.block_hashes
    }
}

impl From<RequestView> for OwnedRequest {
    fn from(view: RequestView) -> Self {
        Self(view)
    }
}

impl Deref for OwnedRequest {
    type Target = RequestView;

    fn deref(&self) -> &RequestView {
        &self.0
    }
}
