//! Families whose every layer is attention: full, sliding or latent.

use kvrelay::config::Bounded;
use kvrelay::{Dtype, Result, error};

use super::layer_types::{ends_period, listed_or};
use super::section::Section;
use crate::{
    AttentionLayer, Count, Heads, KvDtype, LayerKind, MAX_LAYERS, MlaLayer, Tokens, Width, one,
};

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

pub(super) fn llama(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    layers(config, LLAMA, window(config, None)?, |_| false)
}

/// Without the key `sliding_window`, the window is the first Mistral's. Later models write null to
/// have none.
pub(super) fn mistral(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    all_slide(config, MISTRAL, window(config, Some(4096))?)
}

pub(super) fn ministral3(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    all_slide(config, MINISTRAL3, window(config, None)?)
}

pub(super) fn mixtral(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    all_slide(config, MISTRAL, window(config, None)?)
}

/// Despite its name, `max_window_layers` counts the first layers, which have no window.
pub(super) fn qwen3(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    let window = qwen_window(config)?;
    let full_layers: Bounded<0, MAX_LAYERS> = config.number("max_window_layers", 28)?;
    layers(config, QWEN3, window, |index| window.is_some() && index >= full_layers.get())
}

/// Qwen3-MoE's files have `max_window_layers` too, but `transformers` ignores it for this family.
pub(super) fn qwen3_moe(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    all_slide(config, QWEN3_MOE, qwen_window(config)?)
}

pub(super) fn gemma3(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    let period: Count = config.number("sliding_window_pattern", 6)?;
    layers(config, GEMMA3, window(config, Some(4096))?, |index| !ends_period(index, period))
}

pub(super) fn gpt_oss(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    layers(config, GPT_OSS, window(config, Some(128))?, |index| index.is_multiple_of(2))
}

/// A token's state is the compressed KV and the rotary part of the key, shared by all heads.
pub(super) fn deepseek(config: &Section, dtype: KvDtype) -> Result<Vec<LayerKind>> {
    let rank: Width = config.required("kv_lora_rank", 512)?;
    let rotary: Width = config.number("qk_rope_head_dim", 64)?;
    let state_bytes = Width::new((rank.get() + rotary.get()) * Dtype::from(dtype).bytes())
        .map_err(|error| config.locate("kv_lora_rank", error.context("bytes for each token")))?;
    let layer = LayerKind::Mla(MlaLayer {
        state_bytes,
        tokens_per_state: one(),
        page_align: one(),
        fp8_state_bytes: None,
        window: None,
    });
    listed_or(config, &[("full_attention", layer)], LLAMA.layers, |_| layer)
}

pub(super) fn full_attention(config: &Section, defaults: Defaults) -> Result<AttentionLayer> {
    let heads: Heads = config.required("num_attention_heads", defaults.heads)?;
    let kv_heads = config.nullable("num_key_value_heads", defaults.kv_heads)?.unwrap_or(heads);
    share(config, ("num_attention_heads", heads.get()), ("num_key_value_heads", kv_heads))?;
    let head_dim = match config.nullable("head_dim", defaults.head_dim)? {
        Some(head_dim) => head_dim,
        None => {
            let hidden_size: Width = config.required("hidden_size", defaults.hidden_size)?;
            share(config, ("hidden_size", hidden_size.get()), ("num_attention_heads", heads))?
        }
    };
    Ok(AttentionLayer {
        kv_heads,
        head_dim,
        window: None,
        chunk: None,
        value_dim: None,
        sinks: None,
    })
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

fn window(config: &Section, default: Option<u64>) -> Result<Option<Tokens>> {
    config.nullable("sliding_window", default)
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
    let types = [("full_attention", false), ("sliding_attention", true)];
    let sliding = listed_or(config, &types, defaults.layers, slides)?;
    if window.is_none() && sliding.contains(&true) {
        let error = error!(Config, "the model has sliding layers, but no window is in use");
        return Err(config.locate("sliding_window", error));
    }
    let full = full_attention(config, defaults)?;
    let local = AttentionLayer { window, ..full };
    let layer = |slides| if slides { local } else { full };
    Ok(sliding.into_iter().map(layer).map(LayerKind::Attention).collect())
}
