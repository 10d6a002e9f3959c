//! Families whose every layer is attention with the same heads: full, sliding or chunked-local.

use kvrelay::config::Bounded;
use kvrelay::{Result, error};

use super::layer_types::{
    MTP_COUNT, count_or, ends_period, first, flags, layer_count, listed_or, look_up_each,
};
use super::section::Section;
use crate::{AttentionLayer, Count, Heads, LayerKind, MAX_LAYERS, Tokens, Width};

/// Whether a layer of each type slides.
pub(super) const SLIDES: [(&str, bool); 2] =
    [("full_attention", false), ("sliding_attention", true)];

/// What a config class assumes for an absent key.
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    pub(super) layers: u64,
    pub(super) hidden_size: u64,
    pub(super) heads: u64,
    /// `None` means one KV head for each query head.
    pub(super) kv_heads: Option<u64>,
    /// `None` means the hidden size divided by the number of query heads.
    pub(super) head_dim: Option<u64>,
}

pub(super) const LLAMA: Defaults =
    Defaults { layers: 32, hidden_size: 4096, heads: 32, kv_heads: None, head_dim: None };
const MISTRAL: Defaults = Defaults { kv_heads: Some(8), ..LLAMA };
const MINISTRAL3: Defaults = Defaults { layers: 34, head_dim: Some(128), ..MISTRAL };
const QWEN3: Defaults = Defaults { kv_heads: Some(32), head_dim: Some(128), ..LLAMA };
const QWEN3_MOE: Defaults = Defaults { layers: 24, hidden_size: 2048, kv_heads: Some(4), ..LLAMA };
const GEMMA3: Defaults =
    Defaults { layers: 26, hidden_size: 2304, heads: 8, kv_heads: Some(4), head_dim: Some(256) };
const GPT_OSS: Defaults =
    Defaults { layers: 36, hidden_size: 2880, heads: 64, kv_heads: Some(8), head_dim: Some(64) };
const QWEN2: Defaults = Defaults { kv_heads: Some(32), ..LLAMA };
const QWEN3_VL_MOE: Defaults = Defaults { heads: 16, kv_heads: Some(16), ..QWEN3_MOE };
const LLAMA4: Defaults =
    Defaults { layers: 48, hidden_size: 5120, heads: 40, kv_heads: Some(8), head_dim: Some(128) };
const MINIMAX_M2: Defaults = Defaults { layers: 62, hidden_size: 3072, heads: 48, ..LLAMA4 };
const STEP: Defaults = Defaults { layers: 45, hidden_size: 4096, heads: 64, ..LLAMA4 };

/// vLLM gives `sliding_window` to every layer of a model that lists no layer types.
pub(super) fn llama(config: &Section) -> Result<Vec<LayerKind>> {
    all_slide(config, LLAMA, window(config, None)?)
}

/// An EAGLE drafter slides only where `layer_types` says so.
pub(super) fn eagle(config: &Section) -> Result<Vec<LayerKind>> {
    layers(config, LLAMA, window(config, None)?, |_| false)
}

/// Without the key `sliding_window`, the window is the first Mistral's. Later models write null to
/// have none.
pub(super) fn mistral(config: &Section) -> Result<Vec<LayerKind>> {
    all_slide(config, MISTRAL, window(config, Some(4096))?)
}

pub(super) fn ministral3(config: &Section) -> Result<Vec<LayerKind>> {
    all_slide(config, MINISTRAL3, window(config, None)?)
}

pub(super) fn mixtral(config: &Section) -> Result<Vec<LayerKind>> {
    all_slide(config, MISTRAL, window(config, None)?)
}

pub(super) fn qwen3(config: &Section) -> Result<Vec<LayerKind>> {
    dense_qwen(config, QWEN3)
}

pub(super) fn qwen3_vl(config: &Section) -> Result<Vec<LayerKind>> {
    all_slide(config, QWEN3, None)
}

pub(super) fn qwen3_vl_moe(config: &Section) -> Result<Vec<LayerKind>> {
    all_slide(config, QWEN3_VL_MOE, None)
}

/// The first MiMo is a Qwen2 with MTP layers.
pub(super) fn mimo(config: &Section) -> Result<Vec<LayerKind>> {
    dense_qwen(config, QWEN2)
}

pub(super) fn mimo_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    let last = mimo(config)?.pop();
    Ok(Vec::from_iter(last).repeat(count_or(config, MTP_COUNT, 0)?))
}

pub(super) fn minimax_m2(config: &Section) -> Result<Vec<LayerKind>> {
    all_slide(config, MINIMAX_M2, window(config, None)?)
}

/// Despite its name, `max_window_layers` counts the first layers, which have no window.
fn dense_qwen(config: &Section, defaults: Defaults) -> Result<Vec<LayerKind>> {
    let window = qwen_window(config)?;
    let full_layers: Bounded<0, MAX_LAYERS> = config.number("max_window_layers", 28)?;
    layers(config, defaults, window, |index| window.is_some() && index >= full_layers.get())
}

/// Qwen3-MoE's files have `max_window_layers` too, but `transformers` ignores it for this family.
pub(super) fn qwen3_moe(config: &Section) -> Result<Vec<LayerKind>> {
    all_slide(config, QWEN3_MOE, qwen_window(config)?)
}

pub(super) fn gemma3(config: &Section) -> Result<Vec<LayerKind>> {
    let period: Count = config.number("sliding_window_pattern", 6)?;
    layers(config, GEMMA3, window(config, Some(4096))?, |index| !ends_period(index, period))
}

pub(super) fn gpt_oss(config: &Section) -> Result<Vec<LayerKind>> {
    layers(config, GPT_OSS, window(config, Some(128))?, |index| index.is_multiple_of(2))
}

/// Despite its name, `no_rope_layers` has a 1 for each layer with RoPE. Those layers are chunked.
pub(super) fn llama4(config: &Section) -> Result<Vec<LayerKind>> {
    let count = layer_count(config, LLAMA4.layers)?;
    let period: Count = config.number("no_rope_layer_interval", 4)?;
    let usual = || (0..count as u64).map(|index| !ends_period(index, period)).collect();
    let has_rope = flags(config, "no_rope_layers", count)?.unwrap_or_else(usual);
    let full = full_attention(config, LLAMA4)?;
    let chunk = tokens_or_off(config, "attention_chunk_size", Some(8192))?;
    let chunked = AttentionLayer { chunk, ..full };
    let layer = |has_rope| if has_rope { chunked } else { full };
    Ok(has_rope.into_iter().map(layer).map(LayerKind::Attention).collect())
}

pub(super) fn step(config: &Section) -> Result<Vec<LayerKind>> {
    let count = layer_count(config, STEP.layers)?;
    let sliding = match config.get::<Vec<String>>("layer_types")? {
        Some(names) => {
            let names = first(config, "layer_types", names, count)?;
            look_up_each(config, "layer_types", &names, &SLIDES)?
        }
        None => vec![false; count],
    };
    step_layers(config, sliding)
}

/// Step lists the types of its MTP layers after those of the others, or in `mtp_layer_types`.
pub(super) fn step_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    let (count, drafts) = (layer_count(config, STEP.layers)?, count_or(config, MTP_COUNT, 0)?);
    let Some(names) = config.get::<Vec<String>>("layer_types")? else {
        return step_layers(config, vec![false; drafts]);
    };
    let mut sliding = look_up_each(config, "layer_types", &names, &SLIDES)?;
    let names = config.get::<Vec<String>>("mtp_layer_types")?.unwrap_or_default();
    sliding.extend(look_up_each(config, "mtp_layer_types", &names, &SLIDES)?);
    let Some(sliding) = sliding.get(count..count + drafts) else {
        let error = error!(
            Config,
            "`{MTP_COUNT}` is {drafts}, but neither this list nor `mtp_layer_types` gives the types of those layers"
        );
        return Err(config.locate("layer_types", error));
    };
    step_layers(config, sliding.to_vec())
}

fn step_layers(config: &Section, sliding: Vec<bool>) -> Result<Vec<LayerKind>> {
    let kv_heads = config.spelling("num_attention_groups", "num_key_value_heads");
    let full = attention_with_key(config, STEP, kv_heads)?;
    full_or_sliding(config, full, window(config, None)?, sliding)
}

pub(super) fn full_attention(config: &Section, defaults: Defaults) -> Result<AttentionLayer> {
    attention_with_key(config, defaults, "num_key_value_heads")
}

fn attention_with_key(
    config: &Section,
    defaults: Defaults,
    kv_heads_key: &str,
) -> Result<AttentionLayer> {
    let heads: Heads = config.required("num_attention_heads", defaults.heads)?;
    let kv_heads = config.nullable(kv_heads_key, defaults.kv_heads)?.unwrap_or(heads);
    share(config, ("num_attention_heads", heads.get()), (kv_heads_key, kv_heads))?;
    let head_dim = match config.nullable("head_dim", defaults.head_dim)? {
        Some(head_dim) => head_dim,
        None => {
            let hidden_size: Width = config.required("hidden_size", defaults.hidden_size)?;
            share(config, ("hidden_size", hidden_size.get()), ("num_attention_heads", heads))?
        }
    };
    Ok(plain(kv_heads, head_dim))
}

/// Full attention, with K and V of one size.
pub(super) fn plain(kv_heads: Heads, head_dim: Width) -> AttentionLayer {
    AttentionLayer { kv_heads, head_dim, value_dim: None, window: None, sinks: None, chunk: None }
}

/// Divides `total` evenly among `heads`. Each comes with the name of its key, for the error.
pub(super) fn share(
    config: &Section,
    (total_name, total): (&str, u64),
    (heads_key, heads): (&str, Heads),
) -> Result<Width> {
    let heads = heads.get();
    let share = if total.is_multiple_of(heads) {
        Width::new(total / heads).map_err(|error| error.context("the size of a head"))
    } else {
        Err(error!(Config, "{heads} does not divide `{total_name}`, which is {total}"))
    };
    share.map_err(|error| config.locate(heads_key, error))
}

pub(super) fn window(config: &Section, default: Option<u64>) -> Result<Option<Tokens>> {
    tokens_or_off(config, "sliding_window", default)
}

/// A window or a chunk, which null or 0 turns off.
fn tokens_or_off(config: &Section, key: &str, default: Option<u64>) -> Result<Option<Tokens>> {
    if config.value(key).is_some_and(|value| value.as_f64() == Some(0.0)) {
        return Ok(None);
    }
    config.nullable(key, default)
}

fn qwen_window(config: &Section) -> Result<Option<Tokens>> {
    match config.get("use_sliding_window")? {
        Some(true) => window(config, Some(4096)),
        _ => Ok(None),
    }
}

fn all_slide(
    config: &Section,
    defaults: Defaults,
    window: Option<Tokens>,
) -> Result<Vec<LayerKind>> {
    layers(config, defaults, window, |_| window.is_some())
}

/// `slides` tells from a layer's index whether it has the window, where the file lists no types.
fn layers(
    config: &Section,
    defaults: Defaults,
    window: Option<Tokens>,
    slides: impl Fn(u64) -> bool,
) -> Result<Vec<LayerKind>> {
    let sliding = listed_or(config, &SLIDES, defaults.layers, slides)?;
    full_or_sliding(config, full_attention(config, defaults)?, window, sliding)
}

/// A copy of `full` for each entry of `sliding`, with the window where that is true.
pub(super) fn full_or_sliding(
    config: &Section,
    full: AttentionLayer,
    window: Option<Tokens>,
    sliding: Vec<bool>,
) -> Result<Vec<LayerKind>> {
    if window.is_none() && sliding.contains(&true) {
        let error = error!(Config, "the model has sliding layers, but no window is in use");
        return Err(config.locate("sliding_window", error));
    }
    let local = AttentionLayer { window, ..full };
    let layer = |slides| if slides { local } else { full };
    Ok(sliding.into_iter().map(layer).map(LayerKind::Attention).collect())
}
