//! Families that mix attention with recurrent layers.

use kvrelay::config::Bounded;
use kvrelay::{Result, error};

use super::attention::{Defaults, LLAMA, full_attention, share, window};
use super::dtype::temporal_dtype;
use super::latent::latent;
use super::layer_types::{
    MTP_COUNT, count_or, ends_period, layer_count, letters, list_key, listed, listed_or,
    look_up_each, spelled,
};
use super::section::Section;
use crate::{AttentionLayer, Count, GdnLayer, Heads, LayerKind, Mamba2Layer, StateDtype, Width};

const NEMOTRON_PATTERN: &str = "hybrid_override_pattern";

const QWEN3_NEXT: Defaults =
    Defaults { layers: 48, hidden_size: 2048, heads: 16, kv_heads: Some(2), head_dim: Some(256) };
const QWEN3_5: Defaults =
    Defaults { layers: 32, hidden_size: 4096, kv_heads: Some(4), ..QWEN3_NEXT };
const QWEN3_5_MOE: Defaults = Defaults { layers: 40, ..QWEN3_NEXT };
const BAMBA: Defaults = Defaults { kv_heads: Some(8), ..LLAMA };

pub(super) fn qwen3_next(config: &Section, dtype: StateDtype) -> Result<Vec<LayerKind>> {
    gdn_hybrid(config, QWEN3_NEXT, dtype, dtype)
}

pub(super) fn qwen3_next_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    qwen_mtp(config, QWEN3_NEXT, MTP_COUNT)
}

pub(super) fn qwen3_5(config: &Section, dtype: StateDtype) -> Result<Vec<LayerKind>> {
    gdn_hybrid(config, QWEN3_5, dtype, qwen3_5_temporal_dtype(config, dtype)?)
}

pub(super) fn qwen3_5_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    qwen_mtp(config, QWEN3_5, "mtp_num_hidden_layers")
}

pub(super) fn qwen3_5_moe(config: &Section, dtype: StateDtype) -> Result<Vec<LayerKind>> {
    gdn_hybrid(config, QWEN3_5_MOE, dtype, qwen3_5_temporal_dtype(config, dtype)?)
}

pub(super) fn qwen3_5_moe_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    qwen_mtp(config, QWEN3_5_MOE, "mtp_num_hidden_layers")
}

pub(super) fn granite(config: &Section, dtype: StateDtype) -> Result<Vec<LayerKind>> {
    mamba2_hybrid(config, LLAMA, dtype)
}

pub(super) fn bamba(config: &Section, dtype: StateDtype) -> Result<Vec<LayerKind>> {
    mamba2_hybrid(config, BAMBA, dtype)
}

/// Nemotron-H counts its MLP and MoE blocks as layers. They keep no cache, so they are left out.
pub(super) fn nemotron_h(config: &Section, dtype: StateDtype) -> Result<Vec<LayerKind>> {
    let attention = Some(nemotron_attention(config)?);
    let mamba = Some(LayerKind::Mamba2(Mamba2Layer {
        heads: config.number("mamba_num_heads", 128)?,
        head_dim: config.number("mamba_head_dim", 64)?,
        state_size: config.number("ssm_state_size", 128)?,
        groups: config.number(config.spelling("mamba_n_groups", "n_groups"), 8)?,
        conv_kernel: config.number(config.spelling("mamba_d_conv", "conv_kernel"), 4)?,
        conv_dtype: dtype,
        temporal_dtype: temporal_dtype(config, "mamba_ssm_cache_dtype", dtype)?
            .unwrap_or(StateDtype::F32),
    }));
    let names = [&mamba2_names(mamba, attention)[..], &[("mlp", None), ("moe", None)]].concat();
    let letters = [("M", mamba), ("*", attention), ("-", None), ("E", None)];
    let (key, blocks) = match listed(config, &names)? {
        Some(blocks) => (list_key(config), blocks),
        None => (NEMOTRON_PATTERN, spelled(config, NEMOTRON_PATTERN, &letters)?),
    };
    let layers: Vec<_> = blocks.into_iter().flatten().collect();
    if layers.is_empty() {
        return Err(config.locate(key, error!(Config, "no layer keeps a cache")));
    }
    Ok(layers)
}

/// Each of Nemotron-H's MTP layers is a short pattern of attention and MoE blocks.
pub(super) fn nemotron_h_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    let attention = Some(nemotron_attention(config)?);
    let (list, pattern) = ("mtp_layers_block_type", "mtp_hybrid_override_pattern");
    let blocks = match (config.get::<String>(pattern)?, config.get::<Vec<String>>(list)?) {
        (Some(text), _) => {
            look_up_each(config, pattern, &letters(&text), &[("*", attention), ("E", None)])?
        }
        (None, Some(names)) => {
            let types = [("attention", attention), ("full_attention", attention), ("moe", None)];
            look_up_each(config, list, &names, &types)?
        }
        (None, None) => vec![attention],
    };
    // vLLM builds one repetition, and refuses a file that asks for more.
    let repetitions: Bounded<0, 1> = config.number(MTP_COUNT, 0)?;
    Ok(blocks.into_iter().flatten().filter(|_| repetitions.get() == 1).collect())
}

fn nemotron_attention(config: &Section) -> Result<LayerKind> {
    // The first releases call the head size `attention_head_dim`.
    let head_dim: Width = config.number("attention_head_dim", 128)?;
    let defaults = Defaults { kv_heads: Some(8), head_dim: Some(head_dim.get()), ..LLAMA };
    let window = window(config, None)?;
    Ok(LayerKind::Attention(AttentionLayer { window, ..full_attention(config, defaults)? }))
}

/// Kimi Delta Attention has the states of a Gated DeltaNet whose keys and values are alike. The
/// other layers are MLA.
pub(super) fn kimi_linear(config: &Section, dtype: StateDtype) -> Result<Vec<LayerKind>> {
    let count = layer_count(config, LLAMA.layers)?;
    let mut layers = vec![LayerKind::Mla(latent(config)?); count];
    let Some(linear) = config.child("linear_attn_config")? else {
        return Ok(layers);
    };
    let (heads, head_dim) = (linear.need("num_heads")?, linear.need("head_dim")?);
    let kda = LayerKind::Gdn(GdnLayer {
        key_heads: heads,
        value_heads: heads,
        key_dim: head_dim,
        value_dim: head_dim,
        conv_kernel: linear.need("short_conv_kernel_size")?,
        conv_dtype: dtype,
        temporal_dtype: StateDtype::F32,
    });
    // The list counts from 1. A model that was cut short may still list the layers that it lost.
    for number in linear.need::<Vec<Count>>("kda_layers")? {
        if let Some(layer) = layers.get_mut(number.get() as usize - 1) {
            *layer = kda;
        }
    }
    Ok(layers)
}

pub(super) fn kimi_linear_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    Ok(vec![LayerKind::Mla(latent(config)?); count_or(config, MTP_COUNT, 0)?])
}

fn qwen3_5_temporal_dtype(config: &Section, dtype: StateDtype) -> Result<StateDtype> {
    Ok(temporal_dtype(config, "mamba_ssm_dtype", dtype)?.unwrap_or(dtype))
}

fn qwen_mtp(config: &Section, defaults: Defaults, count_key: &str) -> Result<Vec<LayerKind>> {
    let attention = LayerKind::Attention(full_attention(config, defaults)?);
    Ok(vec![attention; count_or(config, count_key, 1)?])
}

fn gdn_hybrid(
    config: &Section,
    defaults: Defaults,
    conv_dtype: StateDtype,
    temporal_dtype: StateDtype,
) -> Result<Vec<LayerKind>> {
    let attention = LayerKind::Attention(full_attention(config, defaults)?);
    let gdn = LayerKind::Gdn(GdnLayer {
        key_heads: config.number("linear_num_key_heads", 16)?,
        value_heads: config.number("linear_num_value_heads", 32)?,
        key_dim: config.number("linear_key_head_dim", 128)?,
        value_dim: config.number("linear_value_head_dim", 128)?,
        conv_kernel: config.number("linear_conv_kernel_dim", 4)?,
        conv_dtype,
        temporal_dtype,
    });
    let period: Count = config.number("full_attention_interval", 4)?;
    let names = [("linear_attention", gdn), ("full_attention", attention)];
    let rule = |index| if ends_period(index, period) { attention } else { gdn };
    listed_or(config, &names, defaults.layers, rule)
}

fn mamba2_hybrid(
    config: &Section,
    defaults: Defaults,
    dtype: StateDtype,
) -> Result<Vec<LayerKind>> {
    let attention = LayerKind::Attention(full_attention(config, defaults)?);
    let heads = config.number("mamba_n_heads", 128)?;
    let mamba = LayerKind::Mamba2(Mamba2Layer {
        heads,
        head_dim: mamba2_head_dim(config, defaults, heads)?,
        state_size: config.number("mamba_d_state", 256)?,
        groups: config.number("mamba_n_groups", 1)?,
        conv_kernel: config.number("mamba_d_conv", 4)?,
        conv_dtype: dtype,
        temporal_dtype: dtype,
    });
    let indices: Vec<u64> = config.get("attn_layer_indices")?.unwrap_or_default();
    let rule = |index| if indices.contains(&index) { attention } else { mamba };
    let layers = listed_or(config, &mamba2_names(mamba, attention), defaults.layers, rule)?;
    if let Some(index) = indices.iter().find(|index| **index >= layers.len() as u64) {
        let error = error!(Config, "{index} is outside 0 to {}", layers.len() - 1);
        return Err(config.locate("attn_layer_indices", error));
    }
    Ok(layers)
}

fn mamba2_head_dim(config: &Section, defaults: Defaults, heads: Heads) -> Result<Width> {
    let auto = matches!(config.get::<String>("mamba_d_head"), Ok(Some(word)) if word == "auto");
    if !auto && let Some(head_dim) = config.get("mamba_d_head")? {
        return Ok(head_dim);
    }
    let expand: Bounded<1, 64> = config.number("mamba_expand", 2)?;
    let hidden_size: Width = config.required("hidden_size", defaults.hidden_size)?;
    let inner_size = ("mamba_expand * hidden_size", expand.get() * hidden_size.get());
    share(config, inner_size, ("mamba_n_heads", heads))
}

/// `transformers` 5 renamed both layer types, and published files use the old names and the new.
fn mamba2_names<T: Copy>(mamba: T, attention: T) -> [(&'static str, T); 4] {
    [
        ("mamba", mamba),
        ("attention", attention),
        ("linear_attention", mamba),
        ("full_attention", attention),
    ]
}
