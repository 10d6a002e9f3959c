use std::ops::Range;

use crate::events::BlockHash;
use crate::key::{KeyChain, Placeholder};
use crate::{CacheIdentity, Coverage, Digests, Key, Prompt, RequestId, SourceId, TransferParams};

/// A request, as connectors see it.
#[derive(Debug)]
pub struct RequestView {
    id: RequestId,
    name: String,
    attempt: u32,
    prompt_len: u32,
    chain: KeyChain,
    /// The engine's own, if it gives them and wants events.
    block_hashes: Vec<BlockHash>,
    params: TransferParams,
}

impl RequestView {
    /// The driver's id for it.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// The engine's name for it, which another request may have too.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How often it has started over, after a preemption or a failed load.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The tokens of its prompt.
    pub fn prompt_len(&self) -> u32 {
        self.prompt_len
    }

    /// Its tokens so far: the prompt, then what was generated.
    pub fn tokens(&self) -> &[u32] {
        self.chain.tokens()
    }

    /// The key of its first `position` tokens, unless it is too short for that.
    pub fn key(&self, position: u32) -> Option<Key> {
        self.chain.key(position)
    }

    /// The key that an engine without [`digests`](Self::digests) has for the same tokens. It may
    /// name other weights' KV, so use it only where the digests are compared in another way.
    pub fn key_without_digests(&self, position: u32) -> Option<Key> {
        self.chain.key_without_digests(position)
    }

    /// The digests that its keys cover: those of the cache's identity, and its adapter's.
    pub fn digests(&self) -> &Digests {
        self.chain.digests()
    }

    /// The media that were given by [`Prompt::placeholder`], in order.
    pub fn placeholders(&self) -> Vec<Placeholder> {
        self.chain.placeholders()
    }

    /// The same request as it would have arrived under `id` with other placeholders.
    #[must_use]
    pub fn with_placeholders(&self, id: RequestId, placeholders: &[Placeholder]) -> Self {
        Self {
            id,
            name: self.name.clone(),
            attempt: 0,
            prompt_len: self.prompt_len,
            chain: self.chain.with_placeholders(placeholders),
            block_hashes: Vec::new(),
            params: self.params.clone(),
        }
    }

    /// Its `kv_transfer_params`.
    pub fn params(&self) -> &TransferParams {
        &self.params
    }

    /// A chain of the engine's hashes that went on in our keys would be of no use to a router.
    pub(crate) fn block_hash(&self, block: u32, block_size: u32) -> Option<BlockHash> {
        match &self.block_hashes[..] {
            [] => self.key((block + 1) * block_size).map(BlockHash::from),
            hashes => hashes.get(block as usize).cloned(),
        }
    }

    pub(crate) fn adapter(&self) -> Option<&str> {
        self.chain.adapter()
    }

    pub(crate) fn lookahead(&self) -> u32 {
        self.chain.lookahead()
    }
}

#[doc(hidden)]
impl RequestView {
    pub fn new(
        id: RequestId,
        name: String,
        identity: &CacheIdentity,
        prompt: Prompt,
        params: TransferParams,
    ) -> Self {
        Self {
            id,
            name,
            attempt: 0,
            prompt_len: prompt.tokens().len() as u32,
            chain: KeyChain::new(identity, prompt),
            block_hashes: Vec::new(),
            params,
        }
    }

    pub fn next_attempt(&mut self) {
        self.attempt = self.attempt.wrapping_add(1);
    }

    pub fn rekey(&mut self, identity: &CacheIdentity) {
        self.chain.rekey(identity);
    }

    pub fn extend(&mut self, tokens: &[u32]) {
        self.chain.extend(tokens);
    }

    pub fn block_hashes(&mut self) -> &mut Vec<BlockHash> {
        &mut self.block_hashes
    }

    /// How many blocks end, with their lookahead, within its tokens.
    pub fn settled_blocks(&self, block_size: u32) -> usize {
        self.tokens().len().saturating_sub(self.lookahead() as usize) / block_size as usize
    }

    pub fn truncate(&mut self, len: u32) {
        self.chain.truncate(len);
        self.prompt_len = self.prompt_len.min(len);
    }
}

/// What a connector means to do with a new request. The default is nothing special.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Intent {
    #[doc(hidden)]
    pub hand_off: bool,
    prefilled_with: Option<Vec<Placeholder>>,
}

impl Intent {
    /// It will lease the request's KV to a decoder. The driver then tells the engine where to
    /// stop, and holds what the decoder will need until [`Finish::handoff`].
    pub fn hand_off() -> Self {
        Self { hand_off: true, ..Self::default() }
    }

    /// Says that the remote prefill that the request asks for is of the request's own tokens, and
    /// that the prefiller had these `placeholders`. If they are not the request's, the driver
    /// finishes the request at once, and adds it again with them under a new id.
    #[must_use]
    pub fn prefilled_with(self, placeholders: Vec<Placeholder>) -> Self {
        Self { prefilled_with: Some(placeholders), ..self }
    }

    /// What [`prefilled_with`](Self::prefilled_with) was given.
    pub fn prefillers_placeholders(&self) -> Option<&[Placeholder]> {
        self.prefilled_with.as_deref()
    }

    /// For a composite: adds the intent of its child `_source`.
    pub fn add_child(&mut self, _source: SourceId, child: Self) {
        self.hand_off |= child.hand_off;
        self.prefilled_with = self.prefilled_with.take().or(child.prefilled_with);
    }
}

/// What a step makes final.
#[derive(Debug)]
pub struct Progress<'a> {
    tokens: Range<u32>,
    available: &'a Coverage,
}

impl<'a> Progress<'a> {
    #[doc(hidden)]
    pub fn new(tokens: Range<u32>, available: &'a Coverage) -> Self {
        Self { tokens, available }
    }

    /// The tokens that the step computes. The first step of an attempt starts after its hit.
    pub fn tokens(&self) -> Range<u32> {
        self.tokens.clone()
    }

    /// What can be saved now, however it came into the cache. A window moves on, and a state
    /// snapshot is there for this call only.
    pub fn available(&self) -> &'a Coverage {
        self.available
    }
}

/// How a request ended.
#[derive(Debug)]
pub struct Finish<'a> {
    available: &'a Coverage,
    handoff: Option<u32>,
}

impl<'a> Finish<'a> {
    #[doc(hidden)]
    pub fn new(available: &'a Coverage, handoff: Option<u32>) -> Self {
        Self { available, handoff }
    }

    /// What can still be saved, in every group. It is empty for a request that never ran.
    pub fn available(&self) -> &'a Coverage {
        self.available
    }

    /// After how many tokens a decoder can resume, if the request was to be handed off and has
    /// got that far. All that [`CacheSpec::needs`](crate::CacheSpec::needs) there is available.
    pub fn handoff(&self) -> Option<u32> {
        self.handoff
    }
}
