//! A whole model and its drafter, and the three forms of a scenario's `model`.

use std::path::{Path, PathBuf};

use kvrelay::config::Json;
use kvrelay::{Result, ensure, error};
use serde::{Deserialize, Serialize};

use crate::{
    BlockSize, Count, KvDtype, LayerKind, SpeculativeTokens, check_layer_count, hugging_face, one,
};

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

/// A model from a Hugging Face config.json, perhaps with a drafter.
#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct PublishedModel {
    /// The path of the model's config.json.
    config: PathBuf,
    drafter: Option<PublishedDrafter>,
}

/// A drafter for speculative decoding, such as MTP or EAGLE.
#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a drafter")]
struct PublishedDrafter {
    /// The path of the drafter's config.json. Without it, the model's own MTP layers draft.
    config: Option<PathBuf>,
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

/// A checkpoint's own MTP layers. As in vLLM, they keep no cache until they are turned on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mtp {
    Layers(Vec<LayerKind>),
    /// Why the file does not describe them. That is an error only if they are turned on.
    Unreadable(String),
}

/// A model's name, KV type and layers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Model {
    /// The name, which is part of every cache key.
    pub name: String,
    /// The KV type, unless an engine overrides it.
    pub dtype: KvDtype,
    /// The layers that keep a cache, in order. A layer with several caches, such as a latent and
    /// an indexer's keys, has an entry for each.
    pub layers: Vec<LayerKind>,
    /// The drafter, whose layers are not among `layers`.
    pub drafter: Option<Drafter>,
    /// The block size of an engine that names none, where vLLM has a special one for the model.
    pub block_size: Option<BlockSize>,
    pub(crate) mtp: Mtp,
    pub(crate) dtype_note: Option<String>,
}

impl Model {
    /// Reads a scenario's `model`. Its paths are relative to `folder`.
    pub fn read(json: &Json, folder: &Path) -> Result<Self> {
        if let Ok(path) = json.read::<String>() {
            return Self::from_config_file(&folder.join(path))
                .map_err(|error| json.locate("", error));
        }
        if matches!(json.clone().take::<Json>("config"), Ok(Some(_))) {
            return Self::read_published(json, folder);
        }
        let InlineModel { name, dtype, layers, repeat, drafter } = json.read()?;
        let layers = LayerKind::read_list(json, "layers", layers, repeat)?;
        let drafter = drafter.map(|InlineDrafter { layers, speculative_tokens }| {
            LayerKind::read_list(json, "drafter.layers", layers, one())
                .map(|layers| Drafter { layers, speculative_tokens })
        });
        let (drafter, mtp) = (drafter.transpose()?, Mtp::Layers(Vec::new()));
        Ok(Self { name, dtype, layers, drafter, block_size: None, mtp, dtype_note: None })
    }

    fn read_published(json: &Json, folder: &Path) -> Result<Self> {
        let PublishedModel { config, drafter } = json.read()?;
        let model = Self::from_config_file(&folder.join(config))
            .map_err(|error| json.locate("config", error))?;
        let Some(PublishedDrafter { config, speculative_tokens }) = drafter else {
            return Ok(model);
        };
        model
            .with_drafter(config.map(|path| folder.join(path)).as_deref(), speculative_tokens)
            .map_err(|error| json.locate("drafter", error))
    }

    /// Reads a Hugging Face `config.json`. Its MTP layers are off.
    pub fn from_config_file(path: &Path) -> Result<Self> {
        hugging_face::read_model_file(path)
    }

    /// Turns on speculative decoding, with the drafter that the Hugging Face `config` describes, or
    /// else with the model's own MTP layers.
    pub fn with_drafter(
        self,
        config: Option<&Path>,
        speculative_tokens: SpeculativeTokens,
    ) -> Result<Self> {
        let layers = match (config, &self.mtp) {
            (Some(path), _) => hugging_face::read_drafter_file(path)?,
            (None, Mtp::Layers(layers)) => layers.clone(),
            (None, Mtp::Unreadable(cause)) => {
                return Err(error!(Config, "cannot describe the model's MTP layers: {cause}"));
            }
        };
        ensure!(
            !layers.is_empty(),
            Config,
            "the model has no MTP layers that vLLM runs: give a drafter's config.json, with --drafter or in a scenario's `drafter.config`"
        );
        check_layer_count(layers.len() as u64).map_err(|error| error.context("the drafter"))?;
        Ok(Self { drafter: Some(Drafter { layers, speculative_tokens }), ..self })
    }

    /// What a user should know about how the model's file was read. `kv_cache_dtype` is the
    /// engine's.
    pub fn notes(&self, kv_cache_dtype: Option<KvDtype>) -> Vec<String> {
        let mut notes =
            Vec::from_iter(self.dtype_note.clone().filter(|_| kv_cache_dtype.is_none()));
        if self.drafter.is_none() && matches!(&self.mtp, Mtp::Layers(layers) if !layers.is_empty())
        {
            notes.push(
                "The model's MTP layers are off, as in vLLM without --speculative-config. To count them, give --speculative-tokens, or a scenario's `model.drafter`."
                    .to_owned(),
            );
        }
        notes
    }
}
