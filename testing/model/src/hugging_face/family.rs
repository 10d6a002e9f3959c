//! The architectures that can be read, and which of them a file describes.

use kvrelay::config::unknown_name;
use kvrelay::{Result, error};

use self::Body::{Layers, Nested};
use super::section::Section;
use super::{attention, hybrid};
use crate::{KvDtype, LayerKind};

type ReadLayers = fn(&Section, KvDtype) -> Result<Vec<LayerKind>>;

enum Body {
    Layers(ReadLayers),
    /// The language model is in `text_config`, and has this `model_type` unless it names another.
    Nested(&'static str),
}

pub(super) struct Family {
    pub(super) model_type: &'static str,
    architectures: &'static [&'static str],
    body: Body,
}

const fn family(
    model_type: &'static str,
    architectures: &'static [&'static str],
    body: Body,
) -> Family {
    Family { model_type, architectures, body }
}

static FAMILIES: &[Family] = &[
    family("llama", &["LlamaForCausalLM", "LLaMAForCausalLM"], Layers(attention::llama)),
    family("mistral", &["MistralForCausalLM"], Layers(attention::mistral)),
    family(
        "ministral",
        &["MinistralForCausalLM", "MistralForCausalLM"],
        Layers(attention::mistral),
    ),
    family("ministral3", &["Ministral3ForCausalLM"], Layers(attention::ministral3)),
    family("mistral3", &["Mistral3ForConditionalGeneration"], Nested("mistral")),
    family("mixtral", &["MixtralForCausalLM"], Layers(attention::mixtral)),
    family("qwen3", &["Qwen3ForCausalLM"], Layers(attention::qwen3)),
    family("qwen3_moe", &["Qwen3MoeForCausalLM"], Layers(attention::qwen3_moe)),
    family("qwen3_next", &["Qwen3NextForCausalLM"], Layers(hybrid::qwen3_next)),
    family("qwen3_5", &["Qwen3_5ForConditionalGeneration"], Nested("qwen3_5_text")),
    family("qwen3_5_text", &["Qwen3_5ForCausalLM"], Layers(hybrid::qwen3_5)),
    family("qwen3_5_moe", &["Qwen3_5MoeForConditionalGeneration"], Nested("qwen3_5_moe_text")),
    family("qwen3_5_moe_text", &["Qwen3_5MoeForCausalLM"], Layers(hybrid::qwen3_5_moe)),
    family("gemma3", &["Gemma3ForConditionalGeneration"], Nested("gemma3_text")),
    family("gemma3_text", &["Gemma3ForCausalLM"], Layers(attention::gemma3)),
    family("gpt_oss", &["GptOssForCausalLM"], Layers(attention::gpt_oss)),
    family("deepseek_v2", &["DeepseekV2ForCausalLM"], Layers(attention::deepseek)),
    family("deepseek_v3", &["DeepseekV3ForCausalLM"], Layers(attention::deepseek)),
    family("nemotron_h", &["NemotronHForCausalLM"], Layers(hybrid::nemotron_h)),
    family("granitemoehybrid", &["GraniteMoeHybridForCausalLM"], Layers(hybrid::granite)),
    family("bamba", &["BambaForCausalLM"], Layers(hybrid::bamba)),
];

impl Family {
    /// Engines pick a model's code by `architectures`, so a known `model_type` is not enough.
    pub(super) fn of(root: &Section) -> Result<&'static Self> {
        let model_type = root.get::<String>("model_type")?;
        let named = model_type.map(|model_type| Self::named(root, &model_type)).transpose()?;
        let architectures = root.get::<Vec<String>>("architectures")?.unwrap_or_default();
        let Some(first) = architectures.first() else {
            return named.ok_or_else(|| root.missing("model_type"));
        };
        let candidates = named.map_or(FAMILIES, std::slice::from_ref);
        let listed = |family: &&Self| {
            architectures.iter().any(|name| family.architectures.contains(&name.as_str()))
        };
        candidates.iter().find(listed).ok_or_else(|| {
            let valid = candidates.iter().flat_map(|family| family.architectures).copied();
            root.locate("architectures", unknown_name("architecture", first, valid))
        })
    }

    /// The section that describes the language model, and the reader of its layers.
    pub(super) fn language_model<'a>(
        &self,
        root: &Section<'a>,
    ) -> Result<(Section<'a>, ReadLayers)> {
        let usual_type = match self.body {
            Layers(read) => return Ok((*root, read)),
            Nested(usual_type) => usual_type,
        };
        let text = root.text_config()?;
        let model_type = text.get::<String>("model_type")?;
        let model_type = model_type.as_deref().unwrap_or(usual_type);
        match Self::named(&text, model_type)?.body {
            Layers(read) => Ok((text, read)),
            Nested(_) => {
                Err(text.locate("model_type", error!(Config, "`{model_type}` is no text model")))
            }
        }
    }

    fn named(config: &Section, model_type: &str) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| family.model_type == model_type).ok_or_else(|| {
            let valid = FAMILIES.iter().map(|family| family.model_type);
            config.locate("model_type", unknown_name("architecture", model_type, valid))
        })
    }
}
