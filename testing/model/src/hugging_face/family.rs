//! The architectures that can be read, and which of them a file describes.

use std::collections::BTreeSet;

use kvrelay::config::unknown_name;
use kvrelay::{Result, error};

use super::section::Section;
use super::{attention, hybrid, latent, look_up, uneven};
use crate::{BlockSize, KvDtype, LayerKind, StateDtype};

const TEXT_CONFIG: &str = "text_config";

pub(super) type ReadLayers = fn(&Section) -> Result<Vec<LayerKind>>;
/// The second argument is the dtype that the model computes in.
type ReadHybridLayers = fn(&Section, StateDtype) -> Result<Vec<LayerKind>>;

#[derive(Clone, Copy)]
enum Layers {
    Attention(ReadLayers),
    Hybrid(ReadHybridLayers),
}

/// How to read one kind of language model.
#[derive(Clone, Copy)]
pub(super) struct Reader {
    layers: Layers,
    /// Reads the MTP layers, if vLLM can run this model's.
    pub(super) mtp: Option<ReadLayers>,
    /// Keys that are refused elsewhere, and that this model reads or ignores.
    pub(super) known_keys: &'static [&'static str],
    /// The only block size that vLLM's usual kernels for the model take.
    pub(super) block_size: Option<BlockSize>,
    /// The dtype of the cache, where vLLM does not follow the file's.
    pub(super) kv_dtype: Option<KvDtype>,
}

impl Reader {
    const fn new(layers: Layers) -> Self {
        Self { layers, mtp: None, known_keys: &[], block_size: None, kv_dtype: None }
    }

    const fn mtp(self, read: ReadLayers) -> Self {
        Self { mtp: Some(read), ..self }
    }

    const fn knowing(self, known_keys: &'static [&'static str]) -> Self {
        Self { known_keys, ..self }
    }

    const fn blocks_of<const TOKENS: u64>(self) -> Self {
        Self { block_size: Some(BlockSize::of::<TOKENS>()), ..self }
    }

    pub(super) fn layers(&self, config: &Section, dtype: StateDtype) -> Result<Vec<LayerKind>> {
        match self.layers {
            Layers::Attention(read) => read(config),
            Layers::Hybrid(read) => read(config, dtype),
        }
    }
}

const fn plain(read: ReadLayers) -> Reader {
    Reader::new(Layers::Attention(read))
}

const fn hybrid(read: ReadHybridLayers) -> Reader {
    Reader::new(Layers::Hybrid(read))
}

#[derive(Clone, Copy)]
enum Body {
    Text(Reader),
    /// The language model is in `text_config`, and has this `model_type` unless it names another.
    Nested(&'static str),
    /// The language model is in `text_config` if the file has one. Its `model_type` is not read.
    Either(Reader),
}

pub(super) struct Family {
    pub(super) model_type: &'static str,
    architectures: &'static [&'static str],
    body: Body,
}

type Names = &'static [&'static str];

const fn text(model_type: &'static str, architectures: Names, reader: Reader) -> Family {
    Family { model_type, architectures, body: Body::Text(reader) }
}

const fn nested(model_type: &'static str, architectures: Names, usual: &'static str) -> Family {
    Family { model_type, architectures, body: Body::Nested(usual) }
}

const fn either(model_type: &'static str, architectures: Names, reader: Reader) -> Family {
    Family { model_type, architectures, body: Body::Either(reader) }
}

const DEEPSEEK_V3: Reader =
    plain(latent::deepseek).mtp(latent::deepseek_mtp).knowing(&["index_topk"]);
const DEEPSEEK_V32: Reader = plain(latent::deepseek_v32)
    .mtp(latent::deepseek_v32_mtp)
    .knowing(&["index_topk"])
    .blocks_of::<64>();
const DEEPSEEK_V4: Reader = Reader {
    kv_dtype: Some(KvDtype::Fp8),
    ..plain(latent::deepseek_v4)
        .mtp(latent::deepseek_v4_mtp)
        .knowing(&["index_topk"])
        .blocks_of::<256>()
};
const GEMMA4_KEYS: Names =
    &["num_kv_shared_layers", "use_bidirectional_attention", "per_layer_config"];
const KIMI_LINEAR: Reader = hybrid(hybrid::kimi_linear).mtp(hybrid::kimi_linear_mtp);
const MIMO_V2: Reader =
    plain(uneven::mimo_v2).mtp(uneven::mimo_v2_mtp).knowing(&["attention_chunk_size"]);
const MINIMAX_M3: Reader = plain(uneven::minimax_m3).mtp(uneven::minimax_m3_mtp).blocks_of::<128>();
const MINIMAX_M3_NAMES: Names = &[
    "MiniMaxM3SparseForConditionalGeneration",
    "MiniMaxM3SparseForCausalLM",
    "MiniMaxM3ForCausalLM",
];
/// Step's `per_layer_config` sets only the number of query heads.
const STEP: Reader = plain(attention::step).mtp(attention::step_mtp).knowing(&["per_layer_config"]);

#[rustfmt::skip]
static FAMILIES: &[Family] = &[
    text("llama", &["LlamaForCausalLM", "LLaMAForCausalLM"], plain(attention::llama)),
    nested("llama4", &["Llama4ForConditionalGeneration"], "llama4_text"),
    text("llama4_text", &["Llama4ForCausalLM"], plain(attention::llama4).knowing(&["attention_chunk_size"])),
    text("mistral", &["MistralForCausalLM"], plain(attention::mistral)),
    text("ministral", &["MinistralForCausalLM", "MistralForCausalLM"], plain(attention::mistral)),
    text("ministral3", &["Ministral3ForCausalLM"], plain(attention::ministral3)),
    nested("mistral3", &["Mistral3ForConditionalGeneration"], "mistral"),
    text("mixtral", &["MixtralForCausalLM"], plain(attention::mixtral)),

    text("qwen3", &["Qwen3ForCausalLM"], plain(attention::qwen3)),
    text("qwen3_moe", &["Qwen3MoeForCausalLM"], plain(attention::qwen3_moe)),
    nested("qwen3_vl", &["Qwen3VLForConditionalGeneration"], "qwen3_vl_text"),
    text("qwen3_vl_text", &[], plain(attention::qwen3_vl)),
    nested("qwen3_vl_moe", &["Qwen3VLMoeForConditionalGeneration"], "qwen3_vl_moe_text"),
    text("qwen3_vl_moe_text", &[], plain(attention::qwen3_vl_moe)),
    text("qwen3_next", &["Qwen3NextForCausalLM"], hybrid(hybrid::qwen3_next).mtp(hybrid::qwen3_next_mtp)),
    nested("qwen3_5", &["Qwen3_5ForConditionalGeneration"], "qwen3_5_text"),
    text("qwen3_5_text", &["Qwen3_5ForCausalLM"], hybrid(hybrid::qwen3_5).mtp(hybrid::qwen3_5_mtp)),
    nested("qwen3_5_moe", &["Qwen3_5MoeForConditionalGeneration"], "qwen3_5_moe_text"),
    text("qwen3_5_moe_text", &["Qwen3_5MoeForCausalLM"], hybrid(hybrid::qwen3_5_moe).mtp(hybrid::qwen3_5_moe_mtp)),

    nested("gemma3", &["Gemma3ForConditionalGeneration"], "gemma3_text"),
    text("gemma3_text", &["Gemma3ForCausalLM"], plain(attention::gemma3)),
    text("gemma4_text", &["Gemma4ForCausalLM"], plain(uneven::gemma4).knowing(GEMMA4_KEYS)),
    nested("gemma4", &["Gemma4ForConditionalGeneration", "Gemma4ForCausalLM"], "gemma4_text"),
    nested("gemma4_unified", &["Gemma4UnifiedForConditionalGeneration"], "gemma4_unified_text"),
    text("gemma4_unified_text", &[], plain(uneven::gemma4_unified).knowing(GEMMA4_KEYS)),
    text("gpt_oss", &["GptOssForCausalLM"], plain(attention::gpt_oss)),

    text("deepseek_v2", &["DeepseekV2ForCausalLM"], plain(latent::deepseek).knowing(&["index_topk"])),
    text("deepseek_v3", &["DeepseekV3ForCausalLM"], DEEPSEEK_V3),
    text("deepseek_v32", &["DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM"], DEEPSEEK_V32),
    // Some exports of V3.2 keep V3's `model_type`, for a `transformers` that knows no other.
    text("deepseek_v3", &["DeepseekV32ForCausalLM"], DEEPSEEK_V32),
    text("deepseek_v4", &["DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"], DEEPSEEK_V4),
    text("glm_moe_dsa", &["GlmMoeDsaForCausalLM"], DEEPSEEK_V32),
    text("kimi_k2", &["DeepseekV3ForCausalLM"], DEEPSEEK_V3),
    nested("kimi_k25", &["KimiK25ForConditionalGeneration"], "kimi_k2"),
    text("kimi_linear", &["KimiLinearForCausalLM"], KIMI_LINEAR),
    nested("kimi_k3", &["KimiK3ForConditionalGeneration"], "kimi_linear"),

    text("mimo", &["MiMoForCausalLM"], plain(attention::mimo).mtp(attention::mimo_mtp)),
    text("mimo_v2_flash", &["MiMoV2FlashForCausalLM"], MIMO_V2),
    text("mimo_v2", &["MiMoV2ForCausalLM", "MiMoV2OmniForCausalLM"], MIMO_V2),
    text("minimax_m2", &["MiniMaxM2ForCausalLM"], plain(attention::minimax_m2)),
    either("minimax_m3", MINIMAX_M3_NAMES, MINIMAX_M3),
    either("minimax_m3_vl", MINIMAX_M3_NAMES, MINIMAX_M3),
    text("minimax_m3_vl_text", MINIMAX_M3_NAMES, MINIMAX_M3),
    text("step3p5", &["Step3p5ForCausalLM"], STEP),
    either("step3p7", &["Step3p7ForConditionalGeneration", "Step3p7FlashForCausalLM"], STEP),

    text("nemotron-nas", &["DeciLMForCausalLM"], plain(uneven::deci)),
    text("nemotron_h", &["NemotronHForCausalLM"], hybrid(hybrid::nemotron_h).mtp(hybrid::nemotron_h_mtp)),
    text("granitemoehybrid", &["GraniteMoeHybridForCausalLM"], hybrid(hybrid::granite)),
    text("bamba", &["BambaForCausalLM"], hybrid(hybrid::bamba)),
];

/// Architectures that are only ever drafters. Their files keep the `model_type` of a whole model.
const EAGLES: [(&str, ReadLayers); 10] = [
    ("EagleLlamaForCausalLM", attention::eagle),
    ("Eagle3LlamaForCausalLM", attention::eagle),
    ("LlamaForCausalLMEagle3", attention::eagle),
    ("Eagle3MiniMaxM2ForCausalLM", attention::eagle),
    ("Eagle3Qwen2_5vlForCausalLM", attention::eagle),
    ("Eagle3Qwen3vlForCausalLM", attention::eagle),
    ("Eagle3Qwen3ForCausalLM", attention::qwen3),
    ("Eagle3DeepseekV2ForCausalLM", latent::deepseek),
    ("Eagle3DeepseekV3ForCausalLM", latent::deepseek),
    ("EagleDeepSeekMTPModel", latent::deepseek),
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
        let candidates = FAMILIES
            .iter()
            .filter(|family| named.is_none_or(|named| named.model_type == family.model_type));
        let listed = |family: &&Self| {
            architectures.iter().any(|name| family.architectures.contains(&name.as_str()))
        };
        candidates.clone().find(listed).ok_or_else(|| {
            let valid: BTreeSet<_> =
                candidates.flat_map(|family| family.architectures).copied().collect();
            root.locate("architectures", unknown_name("architecture", first, valid))
        })
    }

    /// The section that describes the language model, and its reader.
    pub(super) fn language_model<'a>(&self, root: &Section<'a>) -> Result<(Section<'a>, Reader)> {
        let usual_type = match self.body {
            Body::Text(reader) => return Ok((root.clone(), reader)),
            Body::Either(reader) => {
                return Ok((root.child(TEXT_CONFIG)?.unwrap_or_else(|| root.clone()), reader));
            }
            Body::Nested(usual_type) => usual_type,
        };
        let text = root.required_child(TEXT_CONFIG)?;
        let model_type = text.get::<String>("model_type")?;
        let model_type = model_type.as_deref().unwrap_or(usual_type);
        match Self::named(&text, model_type)?.body {
            Body::Text(reader) | Body::Either(reader) => Ok((text, reader)),
            Body::Nested(_) => {
                Err(text.locate("model_type", error!(Config, "`{model_type}` is no text model")))
            }
        }
    }

    fn named(config: &Section, model_type: &str) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| family.model_type == model_type).ok_or_else(|| {
            let valid: BTreeSet<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            config.locate("model_type", unknown_name("architecture", model_type, valid))
        })
    }
}

/// The section that describes an EAGLE drafter's layers and its reader, if the file is of one.
pub(super) fn eagle<'a>(root: &Section<'a>) -> Result<Option<(Section<'a>, Reader)>> {
    // The library `speculators` names the method, and nests the layers' config.
    let key = "speculators_model_type";
    if let Some(method) = root.get::<String>(key)? {
        look_up("drafter", &method, &[("eagle3", ())]).map_err(|error| root.locate(key, error))?;
        let config = root.required_child("transformer_layer_config")?;
        let types = [("llama", plain(attention::eagle)), ("qwen3", plain(attention::qwen3))];
        let model_type = config.get::<String>("model_type")?;
        let reader = look_up("architecture", model_type.as_deref().unwrap_or("llama"), &types)
            .map_err(|error| config.locate("model_type", error))?;
        return Ok(Some((config, reader)));
    }
    let architectures = root.get::<Vec<String>>("architectures")?.unwrap_or_default();
    let found = EAGLES.iter().find(|(eagle, _)| architectures.iter().any(|name| name == eagle));
    Ok(found.map(|(_, read)| (root.clone(), plain(*read))))
}
