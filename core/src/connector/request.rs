use std::ops::Range;

use parking_lot::Mutex;

use crate::events::BlockHash;
use crate::key::{KeyChain, Placeholder};
use crate::{Coverage, Digests, Key, RequestId, SourceId, TransferParams};

/// A request, as connectors see it.
#[derive(Debug)]
pub struct RequestView {
    pub(crate) id: RequestId,
    pub(crate) name: String,
    pub(crate) attempt: u32,
    pub(crate) prompt_len: u32,
    pub(crate) chain: KeyChain,
    /// The engine's hashes of its blocks, if the engine gives them for cache events.
    pub(crate) block_hashes: Vec<BlockHash>,
    pub(crate) params: TransferParams,
}

impl RequestView {
    /// The driver's id for the request, which is never reused.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// The engine's id for the request, for logs, which another request may have too.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How often the request has started over, after a preemption or a failed load.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The number of tokens in the prompt.
    pub fn prompt_len(&self) -> u32 {
        self.prompt_len
    }

    /// The tokens so far: the prompt, then what was generated.
    pub fn tokens(&self) -> &[u32] {
        self.chain.tokens()
    }

    /// The key under which to keep the KV of the first `position` tokens. `None` if the request
    /// has too few tokens, counting the lookahead that a drafter needs.
    pub fn key(&self, position: u32) -> Option<Key> {
        self.chain.key(position)
    }

    /// The key that an engine without [`digests`](Self::digests) has for the same tokens. Engines
    /// with other weights have this key too, so use the key only where the digests are compared in another way.
    pub fn key_without_digests(&self, position: u32) -> Option<Key> {
        self.chain.key_without_digests(position)
    }

    /// A copy of the request's tokens that computes its keys, for a lookup on another thread.
    pub fn keys(&self) -> RequestKeys {
        RequestKeys(Mutex::new(self.chain.clone()))
    }

    /// The request's [cache salt](crate::Prompt::salt). It may be a secret, so do not store or log it.
    pub fn salt(&self) -> Option<&str> {
        self.chain.salt()
    }

    /// The salt whose KV a tier that one engine owns must drop now, if the request has
    /// [`TransferParams::DROP_CACHE_SALT`].
    pub fn salt_to_drop(&self) -> Option<&str> {
        self.salt().filter(|_| self.params.flag(TransferParams::DROP_CACHE_SALT) == Ok(true))
    }

    /// The digests that the request's keys include: the cache identity's and the LoRA adapter's.
    pub fn digests(&self) -> &Digests {
        self.chain.digests()
    }

    /// The media that were given by [`Prompt::placeholder`](crate::Prompt::placeholder), in order.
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

    /// The request's `kv_transfer_params`.
    pub fn params(&self) -> &TransferParams {
        &self.params
    }

    /// The hash that events carry for `block`. If the engine gave any hashes, our keys never fill
    /// in for the rest, since a router could not follow a chain of both kinds.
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

/// A request's keys, as of [`RequestView::keys`]. Threads may share it.
#[derive(Debug)]
pub struct RequestKeys(Mutex<KeyChain>);

impl RequestKeys {
    /// See [`RequestView::key`].
    pub fn key(&self, position: u32) -> Option<Key> {
        self.0.lock().key(position)
    }

    /// See [`RequestView::key_without_digests`].
    pub fn key_without_digests(&self, position: u32) -> Option<Key> {
        self.0.lock().key_without_digests(position)
    }
}

/// What a connector returns from `add_request`: whether the request is part of a handoff. A tier
/// returns the default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Intent {
    pub(crate) hand_off: bool,
    prefilled_with: Option<Vec<Placeholder>>,
}

impl Intent {
    /// The connector will lease the request's KV to a decoder. The driver then tells the engine where to
    /// stop, and holds what the decoder will need until [`FinishInfo::handoff`].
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

/// The argument of `computed`: which of a request's KV is final once the step has run.
#[derive(Debug)]
pub struct Progress<'a> {
    pub(crate) tokens: Range<u32>,
    pub(crate) available: &'a Coverage,
    pub(crate) handoff: Option<u32>,
}

impl<'a> Progress<'a> {
    /// The tokens that the step computes. The first step of an attempt starts after its hit.
    pub fn tokens(&self) -> Range<u32> {
        self.tokens.clone()
    }

    /// If the request is to be handed off, the token count after which its decoder will resume.
    pub fn handoff(&self) -> Option<u32> {
        self.handoff
    }

    /// What can be saved now, however it came into the cache. A sliding window's older tokens
    /// drop out in later calls, and a recurrent state's snapshot is in this call only.
    pub fn available(&self) -> &'a Coverage {
        self.available
    }
}

/// The argument of `request_finished`: which of the request's KV can still be saved or handed off.
#[derive(Debug)]
pub struct FinishInfo<'a> {
    pub(crate) available: &'a Coverage,
    pub(crate) handoff: Option<u32>,
    pub(crate) end: Option<u32>,
}

impl<'a> FinishInfo<'a> {
    /// What can still be saved, in every group. It is empty for a request that never ran.
    pub fn available(&self) -> &'a Coverage {
        self.available
    }

    /// After how many tokens a decoder can resume, if the request was to be handed off and has
    /// got that far. Everything that the cache [needs](crate::CacheSpec::needs) at that position
    /// is then available.
    pub fn handoff(&self) -> Option<u32> {
        self.handoff
    }

    /// The last position that has KV and a key, if the request has run to its end. A conversation's
    /// next turn can resume there, if what the cache needs is [`available`](Self::available).
    pub fn end(&self) -> Option<u32> {
        self.end
    }
}
