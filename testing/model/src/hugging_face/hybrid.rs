//! Families that mix attention with recurrent layers.

use kvrelay::config::Bounded;
use kvrelay::{Result, error};

use super::attention::{Defaults, LLAMA, full_attention, share};
use super::layer_types::{ends_period, list_key, listed, listed_or, spelled};
use super::section::Section;
use crate::{Count, GdnLayer, Heads, KvDtype, LayerKind, Mamba2Layer, Width};

const NEMOTRON_PATTERN: &str = "hybrid_override_pattern";

const QWEN3_NEXT: Defaults =
    Defaults { layers: 48, hidden_size: 2048, heads: 16, kv_heads: Some(2), head_dim: Some(256) };
const QWEN3_5: Defaults =
    Defaults { layers: 32, hidden_size: 4096, kv_heads: Some(4), ..QWEN3_NEXT };
const QWEN3_5_MOE: Defaults = Defaults { layers: 40, ..QWEN3_NEXT };
const BAMBA: Defaults = Defaults { kv_heads: Some(8), ..LLAMA };

pub(super) fn qwen3_next(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    gdn_hybrid(config, QWEN3_NEXT)
}

pub(super) fn qwen3_5(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    gdn_hybrid(config, QWEN3_5)
}

pub(super) fn qwen3_5_moe(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    gdn_hybrid(config, QWEN3_5_MOE)
}

pub(super) fn granite(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    mamba2_hybrid(config, LLAMA)
}

pub(super) fn bamba(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    mamba2_hybrid(config, BAMBA)
}

/// Nemotron-H counts its MLP and MoE blocks as layers. They keep no cache, so they are left out.
pub(super) fn nemotron_h(config: &Section, _: KvDtype) -> Result<Vec<LayerKind>> {
    // The first releases call the head size `attention_head_dim`.
    let head_dim: Width = config.number("attention_head_dim", 128)?;
    let defaults = Defaults { kv_heads: Some(8), head_dim: Some(head_dim.get()), ..LLAMA };
    let attention = Some(LayerKind::Attention(full_attention(config, defaults)?));
    let mamba = Some(LayerKind::Mamba2(Mamba2Layer {
        heads: config.number("mamba_num_heads", 128)?,
        head_dim: config.number("mamba_head_dim", 64)?,
        state_size: config.number("ssm_state_size", 128)?,
        groups: config.number(config.spelling("mamba_n_groups", "n_groups"), 8)?,
        conv_dtype: crate::StateDtype::Bf16,
        temporal_dtype: crate::StateDtype::F32,
        conv_kernel: config.number(config.spelling("mamba_d_conv", "conv_kernel"), 4)?,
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

fn gdn_hybrid(config: &Section, defaults: Defaults) -> Result<Vec<LayerKind>> {
    let attention = LayerKind::Attention(full_attention(config, defaults)?);
    let gdn = LayerKind::Gdn(GdnLayer {
        key_heads: config.number("linear_num_key_heads", 16)?,
        value_heads: config.number("linear_num_value_heads", 32)?,
        key_dim: config.number("linear_key_head_dim", 128)?,
        value_dim: config.number("linear_value_head_dim", 128)?,
        conv_dtype: crate::StateDtype::Bf16,
        temporal_dtype: crate::StateDtype::F32,
        conv_kernel: config.number("linear_conv_kernel_dim", 4)?,
    });
    let period: Count = config.number("full_attention_interval", 4)?;
    let names = [("linear_attention", gdn), ("full_attention", attention)];
    let rule = |index| if ends_period(index, period) { attention } else { gdn };
    listed_or(config, &names, defaults.layers, rule)
}

fn mamba2_hybrid(config: &Section, defaults: Defaults) -> Result<Vec<LayerKind>> {
    let attention = LayerKind::Attention(full_attention(config, defaults)?);
    let heads = config.number("mamba_n_heads", 128)?;
    let mamba = LayerKind::Mamba2(Mamba2Layer {
        heads,
        head_dim: mamba2_head_dim(config, defaults, heads)?,
        state_size: config.number("mamba_d_state", 256)?,
        groups: config.number("mamba_n_groups", 1)?,
        conv_dtype: crate::StateDtype::Bf16,
        temporal_dtype: crate::StateDtype::F32,
        conv_kernel: config.number("mamba_d_conv", 4)?,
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
