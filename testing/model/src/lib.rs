//! Describes a model as far as its KV cache is concerned: the kind and size of each layer. A
//! description comes from a scenario's JSON, or from a Hugging Face `config.json`.
//!
//! This crate is a part of `kvrelay-testing`. Depend on that crate, whose paths are the stable
//! ones.

mod dtype;
mod hugging_face;
mod model;
#[cfg(test)]
mod tests;
pub mod text_file;

use kvrelay::config::{Bounded, Json};
use kvrelay::{Result, Retention, ensure, error};
use serde::{Deserialize, Serialize};

pub use self::dtype::{KvDtype, StateDtype};
use self::model::Mtp;
pub use self::model::{Drafter, InlineModel, Model, PublishedModel};

const MAX_LAYERS: u64 = 1024;

/// A number of heads.
pub type Heads = Bounded<1, 4096>;
/// The size of one dimension of a tensor.
pub type Width = Bounded<1, 65_536>;
/// A number of tokens.
pub type Tokens = Bounded<1, { 1 << 24 }>;
/// The tokens in a kernel block.
pub type BlockSize = Bounded<1, { 1 << 20 }>;
/// A number of layers.
pub type Count = Bounded<1, MAX_LAYERS>;
/// How many tokens a drafter proposes in a step.
pub type SpeculativeTokens = Bounded<1, 64>;

/// The value 1, for a field's default.
pub fn one<const MAX: u64>() -> Bounded<1, MAX> {
    Bounded::of::<1>()
}

/// An attention layer, which keeps K and V for each token and head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct AttentionLayer {
    /// KV heads in the whole model, before tensor parallelism divides them.
    pub kv_heads: Heads,
    /// Elements in one head.
    pub head_dim: Width,
    /// Elements in one head of V, if not `head_dim`.
    pub value_dim: Option<Width>,
    /// The sliding window in tokens. Without a window or a chunk, attention is full.
    pub window: Option<Tokens>,
    /// How many of the first tokens stay in sight beside the window.
    pub sinks: Option<Tokens>,
    /// Chunked-local attention: a token sees only its own run of this many tokens.
    pub chunk: Option<Tokens>,
}

/// A layer of multi-head latent attention, whose compressed state every rank holds in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct MlaLayer {
    /// The size of one state.
    pub state_bytes: Width,
    /// The size of one state in an 8-bit cache. With this key, `state_bytes` is the size in a
    /// 16-bit cache. Without it, the size does not depend on the dtype.
    pub fp8_state_bytes: Option<Width>,
    /// How many tokens are compressed into one state.
    #[serde(default = "Width::of::<1>")]
    pub tokens_per_state: Width,
    /// Pages are padded to a multiple of this many bytes.
    #[serde(default = "Width::of::<1>")]
    pub page_align: Width,
    /// The sliding window in tokens. Without one, attention is full.
    pub window: Option<Tokens>,
}

/// A Mamba-2 layer, which keeps a convolution state and an SSM state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Mamba2Layer {
    /// SSM heads in the whole model.
    pub heads: Heads,
    /// Elements in one head.
    pub head_dim: Width,
    /// The SSM state's size for each element.
    pub state_size: Width,
    /// Groups of heads that share the B and C projections.
    pub groups: Heads,
    /// The convolution's width. Its state keeps one row fewer.
    pub conv_kernel: Bounded<2, 64>,
    /// The type of the convolution state.
    #[serde(default = "StateDtype::usual_conv")]
    pub conv_dtype: StateDtype,
    /// The type of the temporal state, unless an engine overrides it.
    #[serde(default = "StateDtype::usual_temporal")]
    pub temporal_dtype: StateDtype,
}

/// A Gated DeltaNet layer, which keeps a convolution state and a recurrent state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct GdnLayer {
    /// Query and key heads in the whole model.
    pub key_heads: Heads,
    /// Value heads in the whole model.
    pub value_heads: Heads,
    /// Elements in one key head.
    pub key_dim: Width,
    /// Elements in one value head.
    pub value_dim: Width,
    /// The convolution's width. Its state keeps one row fewer.
    pub conv_kernel: Bounded<2, 64>,
    /// The type of the convolution state.
    #[serde(default = "StateDtype::usual_conv")]
    pub conv_dtype: StateDtype,
    /// The type of the temporal state, unless an engine overrides it.
    #[serde(default = "StateDtype::usual_temporal")]
    pub temporal_dtype: StateDtype,
}

/// A circular buffer of the tokens that a compressor has not yet merged into one state. Every rank
/// holds it in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct RingLayer {
    /// How many tokens the compressor merges, and so how many slots the buffer has.
    pub period: Tokens,
    /// The size of one slot.
    pub state_bytes: Width,
}

/// One layer that keeps a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LayerKind {
    /// Full or sliding-window attention.
    Attention(AttentionLayer),
    /// Latent attention.
    Mla(MlaLayer),
    /// Mamba-2.
    Mamba2(Mamba2Layer),
    /// Gated DeltaNet.
    Gdn(GdnLayer),
    /// A compressor's circular buffer.
    Ring(RingLayer),
}

impl LayerKind {
    /// Which earlier tokens the layer needs in order to compute the next one.
    pub fn retention(&self) -> Retention {
        match self {
            Self::Attention(AttentionLayer { chunk: Some(chunk), .. }) => {
                Retention::ChunkedLocal(chunk.get_u32())
            }
            Self::Attention(AttentionLayer {
                window: Some(window), sinks: Some(sinks), ..
            }) => Retention::SinkWindow { sinks: sinks.get_u32(), window: window.get_u32() },
            Self::Attention(AttentionLayer { window, .. }) | Self::Mla(MlaLayer { window, .. }) => {
                window.map_or(Retention::Full, |window| Retention::Window(window.get_u32()))
            }
            Self::Mamba2(_) | Self::Gdn(_) => Retention::Recurrent,
            Self::Ring(ring) => Retention::Ring(ring.period.get_u32()),
        }
    }

    /// Reads one entry of `layers`, and its `count`. It takes `kind` out by hand, because a tagged
    /// enum would lose the JSON path of an error.
    fn read(mut entry: Json) -> Result<(Self, u64)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum Kind {
            Attention,
            Mla,
            Mamba2,
            Gdn,
            Ring,
        }
        let count = entry.take::<Count>("count")?.map_or(1, Bounded::get);
        let layer = match entry.take("kind")? {
            Some(Kind::Attention) => Self::Attention(entry.read()?),
            Some(Kind::Mla) => Self::Mla(entry.read()?),
            Some(Kind::Mamba2) => Self::Mamba2(entry.read()?),
            Some(Kind::Gdn) => Self::Gdn(entry.read()?),
            Some(Kind::Ring) => Self::Ring(entry.read()?),
            None => {
                return Err(entry.locate(
                    "",
                    error!(Config, "missing key `kind`: attention, mla, mamba2, gdn or ring"),
                ));
            }
        };
        match layer.conflict() {
            Some((key, rule)) => Err(entry.locate(key, error!(Config, "{rule}"))),
            None => Ok((layer, count)),
        }
    }

    /// A key that does not go with the layer's other keys, and the rule that it breaks.
    fn conflict(&self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Attention(AttentionLayer { window: Some(_), chunk: Some(_), .. }) => {
                Some(("chunk", "a layer has a `window` or a `chunk`, but not both"))
            }
            Self::Attention(AttentionLayer { window: None, sinks: Some(_), .. }) => {
                Some(("sinks", "a layer with `sinks` needs a `window`"))
            }
            _ => None,
        }
    }

    /// Reads the list `key` of `parent`, and writes out each `count` and `repeat`.
    fn read_list(parent: &Json, key: &str, entries: Vec<Json>, repeat: Count) -> Result<Vec<Self>> {
        let entries = entries
            .into_iter()
            .enumerate()
            .map(|(index, entry)| Self::read(entry.at(parent.path_of(&format!("{key}[{index}]")))));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        let total = entries.iter().map(|(_, count)| count).sum::<u64>() * repeat.get();
        check_layer_count(total).map_err(|error| parent.locate(key, error))?;
        let pattern: Vec<_> = entries
            .into_iter()
            .flat_map(|(layer, count)| std::iter::repeat_n(layer, count as usize))
            .collect();
        Ok(pattern.repeat(repeat.get() as usize))
    }
}

fn check_layer_count(layers: u64) -> Result<()> {
    ensure!(
        (1..=MAX_LAYERS).contains(&layers),
        Config,
        "the model has {layers} layers, outside 1 to {MAX_LAYERS}"
    );
    Ok(())
}
