//! Describes a model as far as its KV cache is concerned: the kind and size of each layer. A
//! description comes from a scenario's JSON, or from a Hugging Face `config.json`.
//!
//! This crate is a part of `kvrelay-testing`. Depend on that crate, whose paths are the stable
//! ones.

mod hugging_face;
#[cfg(test)]
mod tests;
pub mod text_file;

use std::path::Path;

use kvrelay::config::{Bounded, Json};
use kvrelay::{Dtype, Result, Retention, ensure, error};
use serde::{Deserialize, Serialize};

const MAX_LAYERS: u64 = 1024;

/// A number of heads.
pub type Heads = Bounded<1, 4096>;
/// The size of one dimension of a tensor.
pub type Width = Bounded<1, 65_536>;
/// A number of tokens.
pub type Tokens = Bounded<1, { 1 << 24 }>;
/// A number of layers.
pub type Count = Bounded<1, MAX_LAYERS>;
/// How many tokens a drafter proposes in a step.
pub type SpeculativeTokens = Bounded<1, 64>;

/// The value 1, for a field's default.
pub fn one<const MAX: u64>() -> Bounded<1, MAX> {
    Bounded::of::<1>()
}

/// The element type of a model's KV.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum KvDtype {
    /// 16-bit brain float.
    #[default]
    Bf16,
    /// 16-bit float.
    F16,
    /// 32-bit float.
    F32,
    /// 8-bit float, E4M3.
    Fp8,
    /// 8-bit float, E5M2.
    #[serde(rename = "fp8_e5m2")]
    Fp8E5m2,
}

impl From<KvDtype> for Dtype {
    fn from(dtype: KvDtype) -> Self {
        match dtype {
            KvDtype::Bf16 => Self::Bf16,
            KvDtype::F16 => Self::F16,
            KvDtype::F32 => Self::F32,
            KvDtype::Fp8 => Self::Fp8,
            KvDtype::Fp8E5m2 => Self::Fp8E5m2,
        }
    }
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
    /// The sliding window in tokens. Without a window or a chunk, attention is full.
    pub window: Option<Tokens>,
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
}

impl LayerKind {
    /// Which earlier tokens the layer needs in order to compute the next one.
    pub fn retention(&self) -> Retention {
        match self {
            Self::Attention(AttentionLayer { window, .. }) | Self::Mla(MlaLayer { window, .. }) => {
                window.map_or(Retention::Full, |window| Retention::Window(window.get_u32()))
            }
            Self::Mamba2(_) | Self::Gdn(_) => Retention::Recurrent,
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
        }
        let count = entry.take::<Count>("count")?.map_or(1, Bounded::get);
        let layer = match entry.take("kind")? {
            Some(Kind::Attention) => Self::Attention(entry.read()?),
            Some(Kind::Mla) => Self::Mla(entry.read()?),
            Some(Kind::Mamba2) => Self::Mamba2(entry.read()?),
            Some(Kind::Gdn) => Self::Gdn(entry.read()?),
            None => {
                return Err(entry.locate(
                    "",
                    error!(Config, "missing key `kind`: attention, mla, mamba2 or gdn"),
                ));
            }
        };
        if let Self::Attention(AttentionLayer { window: Some(_), chunk: Some(_), .. }) = layer {
            let error = error!(Config, "a layer has a `window` or a `chunk`, but not both");
            return Err(entry.locate("chunk", error));
        }
        Ok((layer, count))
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

/// A model that is written out in the scenario file.
#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a model, or the path of a config.json")]
pub struct InlineModel {
    name: String,
    #[serde(default)]
    dtype: KvDtype,
    layers: Vec<Json>,
    #[serde(default = "Count::of::<1>")]
    repeat: Count,
    drafter: Option<InlineDrafter>,
}

/// A drafter for speculative decoding, such as MTP or EAGLE.
#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a drafter")]
struct InlineDrafter {
    layers: Vec<Json>,
    /// How many tokens are drafted in a step.
    #[serde(default = "SpeculativeTokens::of::<1>")]
    speculative_tokens: SpeculativeTokens,
}

/// A drafter for speculative decoding, such as MTP or EAGLE.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drafter {
    /// The draft layers that keep a cache. Their KV for a token depends on the next token too.
    pub layers: Vec<LayerKind>,
    /// How many tokens are drafted in a step.
    pub speculative_tokens: SpeculativeTokens,
}

/// A model's name, KV type and layers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Model {
    /// The name, which is part of every cache key.
    pub name: String,
    /// The KV type, unless an engine overrides it.
    pub dtype: KvDtype,
    /// The layers that keep a cache, in order.
    pub layers: Vec<LayerKind>,
    /// The drafter, whose layers are not among `layers`.
    pub drafter: Option<Drafter>,
}

impl Model {
    /// Reads a scenario's `model`: an object, or the path of a `config.json` relative to `folder`.
    pub fn read(json: &Json, folder: &Path) -> Result<Self> {
        if let Ok(path) = json.read::<String>() {
            return Self::from_config_file(&folder.join(path))
                .map_err(|error| json.locate("", error));
        }
        let InlineModel { name, dtype, layers, repeat, drafter } = json.read()?;
        let layers = LayerKind::read_list(json, "layers", layers, repeat)?;
        let drafter = drafter.map(|InlineDrafter { layers, speculative_tokens }| {
            LayerKind::read_list(json, "drafter.layers", layers, one())
                .map(|layers| Drafter { layers, speculative_tokens })
        });
        Ok(Self { name, dtype, layers, drafter: drafter.transpose()? })
    }

    /// Reads a Hugging Face `config.json`.
    pub fn from_config_file(path: &Path) -> Result<Self> {
        let text = text_file::read(path)?;
        hugging_face::read(&text).map_err(|error| error.context(path.display()))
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
