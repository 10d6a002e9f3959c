//! Families of attention layers whose heads, or whose caches, differ from layer to layer.

use kvrelay::{Result, error};

use super::attention::{
    Defaults, LLAMA, SLIDES, full_attention, full_or_sliding, plain, share, window,
};
use super::latent::sized;
use super::layer_types::{
    count_or, ends_period, first, flags, layer_count, listed_or, look_up_each,
};
use super::section::Section;
use crate::{AttentionLayer, Count, Heads, LayerKind, Width};

const GEMMA4: Defaults =
    Defaults { layers: 30, hidden_size: 2304, heads: 8, kv_heads: Some(4), head_dim: Some(256) };
const MIMO_V2: Defaults =
    Defaults { layers: 48, hidden_size: 4096, heads: 64, kv_heads: Some(4), head_dim: Some(192) };
const MINIMAX_M3: Defaults =
    Defaults { layers: 60, hidden_size: 6144, head_dim: Some(128), ..MIMO_V2 };

pub(super) fn gemma4(config: &Section) -> Result<Vec<LayerKind>> {
    gemma4_layers(config, 512)
}

pub(super) fn gemma4_unified(config: &Section) -> Result<Vec<LayerKind>> {
    gemma4_layers(config, 1024)
}

/// With `attention_k_eq_v` one projection makes K and V, but the cache still keeps both. The last
/// `num_kv_shared_layers` read the caches of earlier layers, so they are left out.
fn gemma4_layers(config: &Section, default_window: u64) -> Result<Vec<LayerKind>> {
    let key = "use_bidirectional_attention";
    if config.is_enabled(key) && config.value(key).is_some_and(|value| value != "vision") {
        let error = error!(Config, "cannot describe a model with bidirectional attention on text");
        return Err(config.locate(key, error));
    }
    let slides = |index| !ends_period(index, Count::of::<6>());
    let mut sliding = listed_or(config, &SLIDES, GEMMA4.layers, slides)?;
    // `transformers` makes the last layer full, whatever the file says.
    if let Some(last) = sliding.last_mut() {
        *last = false;
    }
    let (usual, window) = (full_attention(config, GEMMA4)?, window(config, Some(default_window))?);
    let mut layers = full_or_sliding(config, usual, window, sliding)?;
    match config.child("per_layer_config")? {
        Some(overrides) => override_heads(&overrides, &mut layers)?,
        None => widen_full_layers(config, &mut layers)?,
    }
    let shared = count_or(config, "num_kv_shared_layers", 0)?;
    if shared >= layers.len() {
        let error = error!(Config, "{shared} of {} layers leaves none with a cache", layers.len());
        return Err(config.locate("num_kv_shared_layers", error));
    }
    layers.truncate(layers.len() - shared);
    Ok(layers)
}

/// Applies `per_layer_config`, which `transformers` saves in the place of the `global` keys.
fn override_heads(overrides: &Section, layers: &mut [LayerKind]) -> Result<()> {
    for key in overrides.keys() {
        let layer = key.parse().ok().and_then(|index: usize| layers.get_mut(index));
        let Some(LayerKind::Attention(layer)) = layer else {
            return Err(overrides.locate(key, error!(Config, "the model has no such layer")));
        };
        let changes = overrides.required_child(key)?;
        layer.head_dim = changes.get("head_dim")?.unwrap_or(layer.head_dim);
        layer.kv_heads = changes.get("num_key_value_heads")?.unwrap_or(layer.kv_heads);
    }
    Ok(())
}

fn widen_full_layers(config: &Section, layers: &mut [LayerKind]) -> Result<()> {
    let head_dim = config.number("global_head_dim", 512)?;
    let kv_heads = config.get::<Heads>("num_global_key_value_heads")?;
    let kv_heads = kv_heads.filter(|_| config.is_enabled("attention_k_eq_v"));
    for layer in layers {
        if let LayerKind::Attention(layer @ AttentionLayer { window: None, .. }) = layer {
            *layer = plain(kv_heads.unwrap_or(layer.kv_heads), head_dim);
        }
    }
    Ok(())
}

/// The sliding layers have keys of their own. Their sinks are biases, which take no room in a cache.
pub(super) fn mimo_v2(config: &Section) -> Result<Vec<LayerKind>> {
    let count = layer_count(config, MIMO_V2.layers)?;
    let sliding = flags(config, "hybrid_layer_pattern", count)?;
    let sliding = sliding.ok_or_else(|| config.missing("hybrid_layer_pattern"))?;
    let full = with_value_dim(full_attention(config, MIMO_V2)?, config.get("v_head_dim")?);
    let layer = |slides| if slides { mimo_v2_sliding(config) } else { Ok(full) };
    sliding.into_iter().map(layer).collect()
}

/// vLLM runs one MTP layer, however many the checkpoint has.
pub(super) fn mimo_v2_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    Ok(vec![mimo_v2_sliding(config)?])
}

fn mimo_v2_sliding(config: &Section) -> Result<LayerKind> {
    let heads = plain(config.need("swa_num_key_value_heads")?, config.need("swa_head_dim")?);
    let window = Some(config.need("sliding_window_size")?);
    Ok(with_value_dim(AttentionLayer { window, ..heads }, config.get("swa_v_head_dim")?))
}

fn with_value_dim(layer: AttentionLayer, value_dim: Option<Width>) -> LayerKind {
    let value_dim = value_dim.filter(|value_dim| *value_dim != layer.head_dim);
    LayerKind::Attention(AttentionLayer { value_dim, ..layer })
}

/// Beside its K and V, a sparse layer keeps its indexer's keys.
pub(super) fn minimax_m3(config: &Section) -> Result<Vec<LayerKind>> {
    let count = layer_count(config, MINIMAX_M3.layers)?;
    let types =
        [("full_attention", false), ("indexed_attention", true), ("minimax_m3_sparse", true)];
    let listed = config.get::<Vec<String>>("layer_types")?;
    let sparse = match (listed, config.child("sparse_attention_config")?) {
        (Some(names), _) => {
            let names = first(config, "layer_types", names, count)?;
            Some(look_up_each(config, "layer_types", &names, &types)?)
        }
        (None, Some(sparse)) => flags(&sparse, "sparse_attention_freq", count)?,
        (None, None) => None,
    };
    let caches = minimax_m3_caches(config)?;
    let of_layer = |is_sparse| &caches[..if is_sparse { 2 } else { 1 }];
    let sparse = sparse.unwrap_or_else(|| vec![false; count]);
    Ok(sparse.into_iter().flat_map(of_layer).copied().collect())
}

/// Every MTP module is a sparse layer.
pub(super) fn minimax_m3_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    Ok(minimax_m3_caches(config)?.repeat(count_or(config, "num_mtp_modules", 1)?))
}

/// The indexer has one key for all of its heads, in bf16 whatever the cache's dtype.
fn minimax_m3_caches(config: &Section) -> Result<[LayerKind; 2]> {
    let sparse = config.child("sparse_attention_config")?;
    let (section, key) = match &sparse {
        Some(sparse) if sparse.has("sparse_index_dim") => (sparse, "sparse_index_dim"),
        _ => (config, "index_head_dim"),
    };
    let elements: Width = section.number(key, 128)?;
    let indexer = sized(section, key, 2 * elements.get(), None)?;
    Ok([LayerKind::Attention(full_attention(config, MINIMAX_M3)?), LayerKind::Mla(indexer)])
}

/// DeciLM, as in Llama Nemotron. A block's attention has its own number of KV heads, or is left out
/// or replaced by a linear layer.
pub(super) fn deci(config: &Section) -> Result<Vec<LayerKind>> {
    let count = layer_count(config, LLAMA.layers)?;
    let heads: Heads = config.need("num_attention_heads")?;
    let usual = full_attention(config, LLAMA)?;
    let mut layers = Vec::new();
    for block in first(config, "block_configs", config.children("block_configs")?, count)? {
        let attention = block.required_child("attention")?;
        if !attention.is_enabled("no_op") && !attention.is_enabled("replace_with_linear") {
            let group = ("n_heads_in_group", attention.need("n_heads_in_group")?);
            let kv_heads = share(&attention, ("num_attention_heads", heads.get()), group)?;
            layers.push(LayerKind::Attention(plain(Heads::new(kv_heads.get())?, usual.head_dim)));
        }
    }
    if layers.is_empty() {
        return Err(config.locate("block_configs", error!(Config, "no layer keeps a cache")));
    }
    Ok(layers)
}
