//! A model, as far as its cache is concerned.

#![allow(missing_docs)]

mod hugging_face;
pub mod text_file;

use std::path::Path;

use kvrelay::config::{Bounded, Json};
use kvrelay::{Dtype, Result, Retention, ensure, error};
use serde::{Deserialize, Serialize};

const MAX_LAYERS: u64 = 1024;

pub type Heads = Bounded<1, 4096>;
pub type Width = Bounded<1, 65_536>;
pub type Tokens = Bounded<1, { 1 << 24 }>;
pub type Count = Bounded<1, MAX_LAYERS>;

pub fn one<const MAX: u64>() -> Bounded<1, MAX> {
    Bounded::of::<1>()
}

/// The types that a model's KV can have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum KvDtype {
    #[default]
    Bf16,
    F16,
    F32,
    Fp8,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct AttentionLayer {
    pub kv_heads: Heads,
    pub head_dim: Width,
    pub window: Option<Tokens>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct MlaLayer {
    pub state_bytes: Width,
    #[serde(default = "Width::of::<1>")]
    pub tokens_per_state: Width,
    #[serde(default = "Width::of::<1>")]
    pub page_align: Width,
    pub window: Option<Tokens>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Mamba2Layer {
    pub heads: Heads,
    pub head_dim: Width,
    pub state_size: Width,
    pub groups: Heads,
    pub conv_kernel: Bounded<2, 64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct GdnLayer {
    pub key_heads: Heads,
    pub value_heads: Heads,
    pub key_dim: Width,
    pub value_dim: Width,
    pub conv_kernel: Bounded<2, 64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LayerKind {
    Attention(AttentionLayer),
    Mla(MlaLayer),
    Mamba2(Mamba2Layer),
    Gdn(GdnLayer),
}

impl LayerKind {
    pub fn retention(&self) -> Retention {
        match self {
            Self::Attention(AttentionLayer { window, .. }) | Self::Mla(MlaLayer { window, .. }) => {
                window.map_or(Retention::Full, |window| Retention::Window(window.get_u32()))
            }
            Self::Mamba2(_) | Self::Gdn(_) => Retention::Recurrent,
        }
    }

    /// Reads the kind first, because a tagged enum would lose the path of an error.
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
        Ok((layer, count))
    }
}

/// A model that a scenario describes itself.
#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a model, or the path of a config.json")]
pub struct Described {
    name: String,
    #[serde(default)]
    dtype: KvDtype,
    layers: Vec<Json>,
    #[serde(default = "Count::of::<1>")]
    repeat: Count,
}

/// The layers that keep a cache, in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    pub dtype: KvDtype,
    pub layers: Vec<LayerKind>,
}

impl Model {
    /// Reads a scenario's `model`: an object, or the path of a `config.json` relative to `folder`.
    pub fn read(json: &Json, folder: &Path) -> Result<Self> {
        if let Ok(path) = json.read::<String>() {
            return Self::from_config_file(&folder.join(path))
                .map_err(|error| json.locate("", error));
        }
        let Described { name, dtype, layers, repeat } = json.read()?;
        let entries = layers.into_iter().enumerate().map(|(index, entry)| {
            LayerKind::read(entry.at(json.path_of(&format!("layers[{index}]"))))
        });
        let entries = entries.collect::<Result<Vec<_>>>()?;
        let total = entries.iter().map(|(_, count)| count).sum::<u64>() * repeat.get();
        check_layer_count(total).map_err(|error| json.locate("layers", error))?;
        let pattern: Vec<_> = entries
            .into_iter()
            .flat_map(|(layer, count)| std::iter::repeat_n(layer, count as usize))
            .collect();
        Ok(Self { name, dtype, layers: pattern.repeat(repeat.get() as usize) })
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
