//! Keys, which name the KV of a prefix. They are a chain of BLAKE3 hashes over a request's tokens,
//! and are the same in every process. `docs/architecture.md` specifies the chain.

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{CacheIdentity, Digests};

// The version of the key format is part of these strings.
const ROOT_CONTEXT: &str = "kvrelay key v1 root";
const MEDIA_CONTEXT: &str = "kvrelay key v1 media";
const DIGESTS_CONTEXT: &str = "kvrelay key v1 digests";
/// The tokens that are hashed in one link of the chain. They fill one BLAKE3 chunk of 1 KiB.
const LINK_TOKENS: usize = 256;
/// Spare capacity after the prompt, so that appending the first generated token does not reallocate
/// it.
const SPARE_TOKENS: usize = 512;

/// A hash that names the KV of a request's first so many tokens. It covers those tokens, the
/// request's salt, adapter and media, and the [`CacheIdentity`].
///
/// It plays the part of vLLM's block hash, but exists at any position, and is the same in every
/// process. A connector gets keys from [`RequestView::key`](crate::connector::RequestView::key),
/// and treats them as opaque.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(#[serde(with = "serde_bytes")] [u8; 32]);

impl Key {
    /// The hash's bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({self})")
    }
}

impl CacheIdentity {
    /// A hash of the identity. Two identities have the same hash exactly when they give every
    /// prompt the same keys.
    pub fn fingerprint(&self) -> Key {
        DigestsHash::of(self, &self.digests).apply(root(self, &Prompt::default()))
    }
}

/// A range of prompt tokens that stand in for an image, a sound or a video, with a hash of that
/// content. Their KV depends on the content, and not on their token ids.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Placeholder {
    /// The positions of the tokens in the prompt.
    pub tokens: Range<u32>,
    /// A digest of the content.
    #[serde(with = "serde_bytes")]
    pub digest: Vec<u8>,
}

impl Placeholder {
    /// The `tokens` stand for the content that has this `digest`.
    pub fn new(tokens: Range<u32>, digest: impl Into<Vec<u8>>) -> Self {
        Self { tokens, digest: digest.into() }
    }
}

#[derive(Clone, Debug)]
struct Media {
    first_token: u32,
    /// The end of its placeholder tokens, if it was given as a [`Placeholder`].
    end: Option<u32>,
    digest: Vec<u8>,
}

/// A request's tokens, with everything else about the request that affects its KV: the cache salt,
/// the LoRA adapter and any media. The request's [`Key`]s are made from it.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    tokens: Vec<u32>,
    salt: Option<String>,
    adapter: Option<String>,
    adapter_digest: Option<String>,
    /// Sorted by first token.
    media: Vec<Media>,
}

impl Prompt {
    /// A prompt of plain tokens.
    pub fn new(tokens: impl AsRef<[u32]>) -> Self {
        let mut with_spare = Vec::with_capacity(tokens.as_ref().len() + SPARE_TOKENS);
        with_spare.extend_from_slice(tokens.as_ref());
        Self { tokens: with_spare, ..Self::default() }
    }

    /// Sets vLLM's `cache_salt`: the request shares KV only with requests that have the same salt.
    #[must_use]
    pub fn salt(mut self, salt: impl Into<String>) -> Self {
        self.salt = Some(salt.into());
        self
    }

    /// Sets the LoRA adapter that the request runs with. Prefer a version or a digest to a name,
    /// because other weights can be loaded under the same name.
    #[must_use]
    pub fn adapter(mut self, version: impl Into<String>) -> Self {
        self.adapter = Some(version.into());
        self
    }

    /// Adds a digest of the adapter's weights, for an [`adapter`](Self::adapter) that was given by
    /// name. Like [an identity's digest](CacheIdentity::digest), it enters the keys, and a handoff
    /// compares it only if both engines have it.
    #[must_use]
    pub fn adapter_digest(mut self, digest: impl Into<String>) -> Self {
        self.adapter_digest = Some(digest.into());
        self
    }

    /// Adds an image, a sound or input embeddings that start at `first_token`. `digest` must be a
    /// hash of all of the content. The keys after that position depend on it.
    #[must_use]
    pub fn media(self, first_token: u32, digest: impl Into<Vec<u8>>) -> Self {
        self.with_media(Media { first_token, end: None, digest: digest.into() })
    }

    /// Adds media, as [`media`](Self::media) does and with the same keys, and also records where
    /// its tokens end. Use it for content that a router may give only to the prefiller: a handoff
    /// then tells the decoder which tokens it cannot compute itself.
    #[must_use]
    pub fn placeholder(self, Placeholder { tokens, digest }: Placeholder) -> Self {
        self.with_media(Media { first_token: tokens.start, end: Some(tokens.end), digest })
    }

    fn with_media(mut self, media: Media) -> Self {
        let at = self.media.partition_point(|other| other.first_token <= media.first_token);
        self.media.insert(at, media);
        self
    }

    /// The prompt's tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

/// The start of the chain, which is the key of zero tokens. Each field is hashed with its tag and
/// its length, so that two different lists of fields never give the same bytes.
fn root(identity: &CacheIdentity, prompt: &Prompt) -> Key {
    let mut hasher = blake3::Hasher::new_derive_key(ROOT_CONTEXT);
    let (dtype, lookahead) = (identity.dtype.to_string(), identity.lookahead.to_string());
    let fields = [
        Some(&identity.model),
        Some(&identity.weights_version),
        Some(&dtype),
        Some(&identity.drafter),
        Some(&lookahead),
        prompt.adapter.as_ref(),
        prompt.salt.as_ref(),
    ];
    for (tag, field) in (0u8..).zip(fields) {
        if let Some(text) = field {
            hasher
                .update(&[tag])
                .update(&(text.len() as u64).to_le_bytes())
                .update(text.as_bytes());
        }
    }
    Key(hasher.finalize().into())
}

/// The hash of all digests and of a private identity's random number, or `None` if there are
/// neither. It is applied to a key after the chain, so that one chain gives both the real key and
/// the key that an engine without digests has for the same tokens.
#[derive(Clone, Copy, Debug)]
struct DigestsHash(Option<[u8; 32]>);

impl DigestsHash {
    fn of(identity: &CacheIdentity, digests: &Digests) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key(DIGESTS_CONTEXT);
        for (name, digest) in digests.iter().filter(|(_, digest)| !digest.is_empty()) {
            for text in [name, digest] {
                hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
            }
        }
        if let Some(number) = identity.private {
            hasher.update(&number.to_le_bytes());
        }
        Self((hasher.count() > 0).then(|| hasher.finalize().into()))
    }

    fn apply(self, key: Key) -> Key {
        self.0.map_or(key, |hash| Key(blake3::keyed_hash(&hash, &key.0).into()))
    }
}

/// Computes the keys of one request. Links of the chain are hashed when a key first needs them, and
/// are then cached.
#[derive(Clone, Debug)]
pub(crate) struct KeyChain {
    prompt: Prompt,
    lookahead: u32,
    digests: Digests,
    digests_hash: DigestsHash,
    /// The key after each multiple of `LINK_TOKENS`, from 0.
    links: RefCell<Vec<Key>>,
}

impl KeyChain {
    pub(crate) fn new(identity: &CacheIdentity, prompt: Prompt) -> Self {
        let mut digests = identity.digests.clone();
        if let (Some(adapter), Some(digest)) = (&prompt.adapter, &prompt.adapter_digest) {
            // Hash the adapter's name: it may contain a path, and clients can see the names of the
            // digests in a handoff's handle.
            let name = blake3::hash(adapter.as_bytes()).to_hex();
            digests.insert(format!("adapter {}", &name[..32]), digest.clone());
        }
        Self {
            links: RefCell::new(vec![root(identity, &prompt)]),
            digests_hash: DigestsHash::of(identity, &digests),
            digests,
            lookahead: identity.lookahead,
            prompt,
        }
    }

    pub(crate) fn tokens(&self) -> &[u32] {
        &self.prompt.tokens
    }

    pub(crate) fn adapter(&self) -> Option<&str> {
        self.prompt.adapter.as_deref()
    }

    pub(crate) fn salt(&self) -> Option<&str> {
        self.prompt.salt.as_deref()
    }

    pub(crate) fn lookahead(&self) -> u32 {
        self.lookahead
    }

    pub(crate) fn placeholders(&self) -> Vec<Placeholder> {
        let placeholder =
            |media: &Media| Some(Placeholder::new(media.first_token..media.end?, &*media.digest));
        self.prompt.media.iter().filter_map(placeholder).collect()
    }

    /// The chain of the same prompt with other placeholders.
    pub(crate) fn with_placeholders(&self, placeholders: &[Placeholder]) -> Self {
        let mut prompt = self.prompt.clone();
        let mut other_media = std::mem::take(&mut prompt.media);
        other_media.retain(|media| media.end.is_none());
        let prompt = placeholders.iter().cloned().fold(prompt, Prompt::placeholder);
        Self {
            prompt: other_media.into_iter().fold(prompt, Prompt::with_media),
            lookahead: self.lookahead,
            digests: self.digests.clone(),
            digests_hash: self.digests_hash,
            links: RefCell::new(vec![self.links.borrow()[0]]),
        }
    }

    /// Starts the chain again under a new identity, after a reset.
    pub(crate) fn rekey(&mut self, identity: &CacheIdentity) {
        *self = Self::new(identity, std::mem::take(&mut self.prompt));
    }

    pub(crate) fn extend(&mut self, tokens: &[u32]) {
        self.prompt.tokens.extend_from_slice(tokens);
    }

    pub(crate) fn truncate(&mut self, len: u32) {
        self.prompt.tokens.truncate(len as usize);
        self.prompt.media.retain(|media| media.first_token < len);
        self.links.get_mut().truncate(len as usize / LINK_TOKENS + 1);
    }

    pub(crate) fn digests(&self) -> &Digests {
        &self.digests
    }

    /// The key of the first `position` tokens, or `None` if the request does not yet have those
    /// tokens and the lookahead after them.
    pub(crate) fn key(&self, position: u32) -> Option<Key> {
        self.key_without_digests(position).map(|key| self.digests_hash.apply(key))
    }

    pub(crate) fn key_without_digests(&self, position: u32) -> Option<Key> {
        let end = position as usize + self.lookahead as usize;
        if end > self.prompt.tokens.len() {
            return None;
        }
        let whole = end / LINK_TOKENS;
        let mut links = self.links.borrow_mut();
        for link in links.len() - 1..whole {
            let next = self.link(links[link], link * LINK_TOKENS, (link + 1) * LINK_TOKENS);
            links.push(next);
        }
        let start = whole * LINK_TOKENS;
        Some(if start == end { links[whole] } else { self.link(links[whole], start, end) })
    }

    /// Hashes the tokens `start..end` onto `parent`, and then the media that start among them.
    fn link(&self, parent: Key, start: usize, end: usize) -> Key {
        let mut bytes = [0; LINK_TOKENS * 4];
        for (slot, token) in bytes.chunks_exact_mut(4).zip(&self.prompt.tokens[start..end]) {
            slot.copy_from_slice(&token.to_le_bytes());
        }
        let mut hash = blake3::keyed_hash(&parent.0, &bytes[..(end - start) * 4]);
        let media = &self.prompt.media;
        let before =
            |token: usize| media.partition_point(|item| (item.first_token as usize) < token);
        for Media { first_token, digest, .. } in &media[before(start)..before(end)] {
            hash = blake3::Hasher::new_derive_key(MEDIA_CONTEXT)
                .update(hash.as_bytes())
                .update(&first_token.to_le_bytes())
                .update(digest)
                .finalize();
        }
        Key(hash.into())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use pretty_assertions::assert_eq;

    use super::*;
    use crate::Dtype;

    fn identity() -> CacheIdentity {
        CacheIdentity::new("model", Dtype::Bf16)
    }

    fn prompt() -> Prompt {
        Prompt::new((0..600).collect::<Vec<_>>())
    }

    fn key(identity: CacheIdentity, prompt: Prompt, position: u32) -> Key {
        KeyChain::new(&identity, prompt).key(position).unwrap()
    }

    #[test]
    fn golden_vectors() {
        let full = identity().weights_version("v2").drafter("mtp", 1, 0);
        let keys = [
            key(identity(), prompt(), 0),
            key(identity(), prompt(), 37),
            key(identity(), prompt(), 512),
            key(full, prompt().salt("tenant").adapter("lora@3").media(300, *b"image"), 599),
        ];
        assert_eq!(
            keys.map(|key| key.to_string()),
            [
                "13ed0dba81e4f8b0b6205d27804877f5801275910006c393f0d5acfce65e69d1",
                "edd39e09920ea302ded185fbc3ebea1beb364448762aec557158c56ad829f8e0",
                "90158c3adc58c784e9f402d7be4935dc6065aa974ce770b55a113caae4c121d5",
                "3115eeb8da8b8758b43905fc44cf88ac50ef338105c215b467357e53f00790b7"
            ]
        );
    }

    #[test]
    fn whatever_changes_the_kv_changes_the_key() {
        let keys = [
            key(identity(), prompt(), 300),
            key(identity(), prompt(), 301),
            key(identity(), Prompt::new((1..600).collect::<Vec<_>>()), 300),
            key(CacheIdentity::new("other", Dtype::Bf16), prompt(), 300),
            key(CacheIdentity::new("model", Dtype::Fp8), prompt(), 300),
            key(identity().weights_version("x"), prompt(), 300),
            key(identity().drafter("x", 0, 0), prompt(), 300),
            key(identity().digest("weights", "x"), prompt(), 300),
            key(identity().digest("weights", "y"), prompt(), 300),
            key(identity().digest("config", "x"), prompt(), 300),
            key(identity().private(), prompt(), 300),
            key(identity().private(), prompt(), 300),
            key(identity(), prompt().adapter("x").adapter_digest("x"), 300),
            key(identity(), prompt().salt("x"), 300),
            key(identity(), prompt().salt(""), 300),
            key(identity(), prompt().adapter("x"), 300),
            key(identity(), prompt().media(5, *b"x"), 300),
            key(identity(), prompt().media(6, *b"x"), 300),
            key(identity(), prompt().media(5, *b"y"), 300),
        ];
        assert_eq!(keys.iter().collect::<HashSet<_>>().len(), keys.len());
    }

    #[test]
    fn a_placeholder_has_the_keys_of_media_and_only_it_can_be_replaced() {
        let photo = Placeholder::new(5..9, *b"photo");
        let expected = key(identity(), prompt().media(5, *b"photo").media(20, *b"rows"), 300);
        assert_eq!(
            key(identity(), prompt().placeholder(photo.clone()).media(20, *b"rows"), 300),
            expected
        );
        let dummy = prompt().placeholder(Placeholder::new(6..9, *b"dummy")).media(20, *b"rows");
        let replaced = KeyChain::new(&identity(), dummy).with_placeholders(&[photo]);
        assert_eq!(replaced.key(300), Some(expected));
    }

    #[test]
    fn digests_leave_a_way_to_the_key_without_them() {
        let plain = key(identity(), prompt().adapter("sql"), 300);
        let identity = identity().digest("defaults", "");
        assert_eq!(key(identity.clone(), prompt().adapter("sql"), 300), plain);
        let chain = KeyChain::new(
            &identity.digest("weights", "a"),
            prompt().adapter("sql").adapter_digest("b"),
        );
        assert_eq!(chain.key_without_digests(300), Some(plain));
        assert_eq!(
            chain.key(300).unwrap().to_string(),
            "1d69e729cfb28e02da0d8d9592c5e25689dfd2e9c50ad475640048b098ea99c4"
        );
    }

    #[test]
    fn a_key_ignores_what_follows_its_lookahead() {
        assert_eq!(
            key(identity(), prompt().media(300, *b"x"), 300),
            key(identity(), prompt(), 300)
        );
        let drafted = identity().drafter("mtp", 1, 0);
        let (one, other) = (Prompt::new([1, 2, 3]), Prompt::new([1, 2, 4]));
        assert_eq!(key(drafted.clone(), one.clone(), 1), key(drafted.clone(), other.clone(), 1));
        assert_ne!(key(drafted.clone(), one.clone(), 2), key(drafted.clone(), other, 2));
        assert_eq!(KeyChain::new(&drafted, one).key(3), None);
    }

    #[test]
    fn a_rewound_chain_forgets_the_old_tokens() {
        let mut chain = KeyChain::new(&identity(), prompt());
        chain.key(600);
        chain.truncate(500);
        chain.extend(&[7; 100]);
        let fresh = Prompt::new((0..500).chain([7; 100]).collect::<Vec<_>>());
        assert_eq!(chain.key(600), Some(key(identity(), fresh, 600)));
    }
}
