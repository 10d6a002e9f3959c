//! The cache identity: everything about an engine that affects a prompt's KV.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use super::Digests;

/// The type of a cached element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Dtype {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// 8-bit floating point in the usual format, E4M3.
    Fp8,
    /// 8-bit floating point as E5M2.
    #[serde(rename = "fp8_e5m2")]
    Fp8E5m2,
    /// 8-bit floating point as E4M3 with AMD's bias, FNUZ.
    #[serde(rename = "fp8_fnuz")]
    Fp8Fnuz,
    /// Bytes of a packed format.
    U8,
}

impl Dtype {
    /// The size of one element.
    pub const fn bytes(self) -> u64 {
        match self {
            Self::Fp8 | Self::Fp8E5m2 | Self::Fp8Fnuz | Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

// Keys hash these names, so they never change.
impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::Fp8 => "fp8",
            Self::Fp8E5m2 => "fp8_e5m2",
            Self::Fp8Fnuz => "fp8_fnuz",
            Self::U8 => "u8",
        })
    }
}

/// Everything about an engine that affects the KV of a prompt: the model, its weights, the dtype
/// and any drafter. It is hashed into every [`Key`](crate::Key), so engines with different
/// identities never load each other's stored KV.
///
/// Parallelism, block sizes and memory layout are not part of it, since they only change where the
/// values are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheIdentity {
    pub(crate) model: String,
    pub(crate) weights_version: String,
    pub(crate) dtype: Dtype,
    pub(crate) drafter: String,
    pub(crate) lookahead: u32,
    pub(crate) holdback: u32,
    #[serde(default)]
    pub(crate) digests: Digests,
    /// The random number that a private identity adds to its keys.
    #[serde(default)]
    pub(crate) private: Option<u64>,
}

impl CacheIdentity {
    /// The cache of `model`, whose attention KV has type `dtype`.
    pub fn new(model: impl Into<String>, dtype: Dtype) -> Self {
        Self {
            model: model.into(),
            weights_version: String::new(),
            dtype,
            drafter: String::new(),
            lookahead: 0,
            holdback: 0,
            digests: Digests::default(),
            private: None,
        }
    }

    /// The name that was given to [`new`](Self::new).
    pub fn model_name(&self) -> &str {
        &self.model
    }

    /// Sets a version, to tell apart different weights that have the same model name.
    #[must_use]
    pub fn weights_version(mut self, version: impl Into<String>) -> Self {
        self.weights_version = version.into();
        self
    }

    /// Adds a hash of something else that affects the KV, such as the weights' fingerprint under
    /// the name `weights`. An empty digest stands for a setting at its default: a handoff still
    /// compares it, but it does not change the keys.
    ///
    /// A digest can be added to an existing deployment, which a
    /// [`weights_version`](Self::weights_version) cannot: the engine still hands off with engines
    /// that lack the digest, and still reads what they have stored.
    #[must_use]
    pub fn digest(mut self, name: impl Into<String>, digest: impl Into<String>) -> Self {
        self.digests.insert(name.into(), digest.into());
        self
    }

    /// Adds a random number to the keys, so that the engine shares no stored KV with any other. Use
    /// it for weights that have no version or digest, such as those that a trainer has updated in
    /// memory. It does not change which engines can hand off to each other.
    #[must_use]
    pub fn private(self) -> Self {
        Self { private: Some(RandomState::new().hash_one(())), ..self }
    }

    /// Whether the identity was made [`private`](Self::private).
    pub fn is_private(&self) -> bool {
        self.private.is_some()
    }

    /// A copy of this identity that has no digests and is not private.
    #[must_use]
    pub fn without_digests(&self) -> Self {
        Self { digests: Digests::default(), private: None, ..self.clone() }
    }

    /// Declares a draft model for speculative decoding, such as EAGLE, whose KV is cached too.
    ///
    /// The drafter's KV at a token depends on the next `lookahead` tokens, so keys cover those too.
    /// An engine always computes the last prompt token itself, and with this drafter it must
    /// compute `holdback` more.
    #[must_use]
    pub fn drafter(mut self, name: impl Into<String>, lookahead: u16, holdback: u16) -> Self {
        (self.drafter, self.lookahead, self.holdback) =
            (name.into(), lookahead.into(), holdback.into());
        self
    }
}
