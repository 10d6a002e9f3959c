//! DeepSeek's families, whose layers keep one latent state for all heads.

use kvrelay::config::Bounded;
use kvrelay::{Result, error};

use super::layer_types::{
    MTP_COUNT, count_or, first, layer_count, letters, listed_or, look_up_each,
};
use super::section::Section;
use crate::{Count, LayerKind, MlaLayer, Tokens, Width, one};

const V3_LAYERS: u64 = 61;
const V4_LAYERS: u64 = 43;
/// V3.2's 8-bit states have an f32 scale for this many elements, as do all indexers' keys.
const SCALE_GROUP: u64 = 128;
/// vLLM pads every page of DeepSeek V4 to a multiple of this many bytes.
const V4_PAGE_ALIGN: Width = Width::of::<576>();

/// V2 and V3. Like vLLM, it reads a file that has `index_topk` as V3.2.
pub(super) fn deepseek(config: &Section) -> Result<Vec<LayerKind>> {
    if config.is_enabled("index_topk") {
        return deepseek_v32(config);
    }
    let layer = LayerKind::Mla(latent(config)?);
    listed_or(config, &[("full_attention", layer)], V3_LAYERS, |_| layer)
}

pub(super) fn deepseek_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    if config.is_enabled("index_topk") {
        return deepseek_v32_mtp(config);
    }
    let count = count_or(config, config.spelling("num_mtp_layers", MTP_COUNT), 1)?;
    Ok(vec![LayerKind::Mla(latent(config)?); count])
}

/// V3.2 and GLM-5. Beside its latent a layer keeps its indexer's keys, unless it shares the indexer
/// of an earlier layer.
pub(super) fn deepseek_v32(config: &Section) -> Result<Vec<LayerKind>> {
    let names =
        [("indexed_attention", ()), ("deepseek_sparse_attention", ()), ("full_attention", ())];
    let count = listed_or(config, &names, V3_LAYERS, |_| ())?.len();
    let caches = sparse_caches(config)?;
    let of_layer = |has_indexer| &caches[..if has_indexer { 2 } else { 1 }];
    Ok(own_indexers(config, count)?.into_iter().flat_map(of_layer).copied().collect())
}

/// An MTP layer always has an indexer of its own.
pub(super) fn deepseek_v32_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    Ok(sparse_caches(config)?.repeat(count_or(config, MTP_COUNT, 0)?))
}

/// A token's state is the compressed KV and the rotary part of the key.
pub(super) fn latent(config: &Section) -> Result<MlaLayer> {
    let (rank, rotary) = latent_elements(config)?;
    sized(config, "kv_lora_rank", 2 * (rank + rotary), Some(rank + rotary))
}

fn latent_elements(config: &Section) -> Result<(u64, u64)> {
    let rank: Width = config.required("kv_lora_rank", 512)?;
    let rotary: Bounded<0, 65_536> = config.number("qk_rope_head_dim", 64)?;
    Ok((rank.get(), rotary.get()))
}

/// A full-attention layer whose state has `bytes`, or `fp8_bytes` in an 8-bit cache. `key` is named
/// if a size is out of range.
pub(super) fn sized(
    config: &Section,
    key: &str,
    bytes: u64,
    fp8_bytes: Option<u64>,
) -> Result<MlaLayer> {
    let width = |bytes| {
        Width::new(bytes).map_err(|error| config.locate(key, error.context("bytes for each token")))
    };
    Ok(MlaLayer {
        state_bytes: width(bytes)?,
        fp8_state_bytes: fp8_bytes.map(width).transpose()?,
        tokens_per_state: one(),
        page_align: one(),
        window: None,
    })
}

/// The latent and the indexer's keys. In 8 bits the latent is vLLM's `fp8_ds_mla`, whose rotary
/// part stays in 16 bits.
fn sparse_caches(config: &Section) -> Result<[LayerKind; 2]> {
    let (rank, rotary) = latent_elements(config)?;
    let packed = with_scales(rank) + 2 * rotary;
    let latent = sized(config, "kv_lora_rank", 2 * (rank + rotary), Some(packed))?;
    Ok([latent, indexer_keys(config)?].map(LayerKind::Mla))
}

/// An indexer keeps its keys in 8 bits, whatever the cache's dtype.
fn indexer_keys(config: &Section) -> Result<MlaLayer> {
    sized(config, "index_head_dim", with_scales(index_head_dim(config)?), None)
}

fn index_head_dim(config: &Section) -> Result<u64> {
    config.number("index_head_dim", 128).map(Width::get)
}

/// The bytes of so many 8-bit elements and their scales.
fn with_scales(elements: u64) -> u64 {
    elements + elements / SCALE_GROUP * 4
}

/// Whether each of `count` layers has an indexer of its own.
fn own_indexers(config: &Section, count: usize) -> Result<Vec<bool>> {
    let types = [("full", true), ("shared", false), ("F", true), ("S", false)];
    if let Some(names) = config.get::<Vec<String>>("indexer_types")? {
        let own = look_up_each(config, "indexer_types", &names, &types)?;
        return first(config, "indexer_types", own, count);
    }
    let key = "index_topk_pattern";
    if let Some(pattern) = config.value(key) {
        let names = pattern.as_str().map_or_else(|| config.need(key), |text| Ok(letters(text)))?;
        let mut own = look_up_each(config, key, &names, &types)?;
        own.resize(count, true);
        return Ok(own);
    }
    let period: Count = config.number("index_topk_freq", 1)?;
    let offset = count_or(config, "index_skip_topk_offset", 2)?;
    let own =
        |index: usize| (index + 1).saturating_sub(offset).is_multiple_of(period.get() as usize);
    Ok((0..count).map(own).collect())
}

/// How a layer of DeepSeek V4 keeps the tokens before its window.
#[derive(Clone, Copy)]
enum Compression {
    None,
    Sparse,
    Heavy,
}

/// Every layer keeps a window of whole tokens. Most also keep compressed KV, and the inputs that
/// their compressor still needs.
pub(super) fn deepseek_v4(config: &Section) -> Result<Vec<LayerKind>> {
    let rates = config.child("compress_rates")?;
    let caches = |legacy_key, name, default| {
        let rate: Tokens = match &rates {
            Some(rates) if !config.has(legacy_key) => rates.number(name, default)?,
            _ => config.number(legacy_key, default)?,
        };
        compressed_caches(config, rate.get())
    };
    let sparse = caches("compress_rate_csa", "compressed_sparse_attention", 4)?;
    let heavy = caches("compress_rate_hca", "heavily_compressed_attention", 128)?;
    let window = v4_window(config)?;
    let mut layers = Vec::new();
    for compression in compressions(config)? {
        layers.push(window);
        match compression {
            Compression::None => {}
            Compression::Sparse => layers.extend(&sparse),
            Compression::Heavy => layers.extend(&heavy),
        }
    }
    Ok(layers)
}

/// An MTP layer compresses nothing, whatever `compress_ratios` lists for it.
pub(super) fn deepseek_v4_mtp(config: &Section) -> Result<Vec<LayerKind>> {
    Ok(vec![v4_window(config)?; count_or(config, MTP_COUNT, 1)?])
}

fn compressions(config: &Section) -> Result<Vec<Compression>> {
    use Compression::{Heavy, None, Sparse};
    let count = layer_count(config, V4_LAYERS)?;
    let (key, listed) = if let Some(names) = config.get::<Vec<String>>("layer_types")? {
        let types = [
            ("sliding_attention", None),
            ("compressed_sparse_attention", Sparse),
            ("heavily_compressed_attention", Heavy),
        ];
        ("layer_types", look_up_each(config, "layer_types", &names, &types)?)
    } else if let Some(ratios) = config.get::<Vec<Bounded<0, 65_536>>>("compress_ratios")? {
        let names: Vec<_> = ratios.iter().map(|ratio| ratio.get().to_string()).collect();
        let types = [("0", None), ("4", Sparse), ("128", Heavy)];
        ("compress_ratios", look_up_each(config, "compress_ratios", &names, &types)?)
    } else {
        let usual = |index| if index >= 2 && index % 2 == 1 { Sparse } else { Heavy };
        return Ok((0..count).map(usual).collect());
    };
    first(config, key, listed, count)
}

/// One token's KV, or one compressed state. In 8 bits the rotary part stays in 16, and the rest has
/// a one-byte scale for every 64 elements and a byte of padding.
fn v4_state(config: &Section) -> Result<MlaLayer> {
    let head_dim = v4_head_dim(config)?;
    let rotary = match config.get::<f64>("partial_rotary_factor")? {
        Some(factor) => (head_dim as f64 * factor) as u64,
        None => config.get("qk_rope_head_dim")?.map_or(head_dim / 8, Width::get),
    };
    let rest = head_dim.checked_sub(rotary).ok_or_else(|| {
        config
            .locate("head_dim", error!(Config, "{head_dim} is less than its rotary part, {rotary}"))
    })?;
    let state = sized(config, "head_dim", 2 * head_dim, Some(rest + 2 * rotary + rest / 64 + 1))?;
    Ok(MlaLayer { page_align: V4_PAGE_ALIGN, ..state })
}

fn v4_head_dim(config: &Section) -> Result<u64> {
    config.number("head_dim", 512).map(Width::get)
}

fn v4_window(config: &Section) -> Result<LayerKind> {
    let window = Some(config.number("sliding_window", 128)?);
    Ok(LayerKind::Mla(MlaLayer { window, ..v4_state(config)? }))
}

/// The compressed KV and its compressor's inputs. At a rate of 4, the same again for the indexer.
fn compressed_caches(config: &Section, rate: u64) -> Result<Vec<LayerKind>> {
    // At a rate of 4 a state also covers the 4 tokens before its own.
    let (overlap, tokens_per_state) = match rate {
        4 => (2, Width::of::<4>()),
        128 => (1, Width::of::<128>()),
        _ => {
            let error = error!(Config, "vLLM compresses at the rates 4 and 128, and not at {rate}");
            return Err(config.locate("compress_rates", error));
        }
    };
    let mut compressed = vec![(v4_state(config)?, "head_dim", v4_head_dim(config)?)];
    if rate == 4 {
        compressed.push((indexer_keys(config)?, "index_head_dim", index_head_dim(config)?));
    }
    let (page_align, window) = (V4_PAGE_ALIGN, Some(Tokens::new(overlap * rate)?));
    let mut caches = Vec::new();
    for (state, key, elements) in compressed {
        // For each token a compressor keeps a value and a score in f32, once for each overlap.
        let inputs = sized(config, key, 2 * 4 * overlap * elements, None)?;
        caches.push(LayerKind::Mla(MlaLayer { tokens_per_state, page_align, ..state }));
        caches.push(LayerKind::Mla(MlaLayer { window, page_align, ..inputs }));
    }
    Ok(caches)
}
