//! Reads a model from a Hugging Face `config.json`.
//!
//! Which layers keep which cache follows vLLM 0.36. Keys and their defaults follow the config
//! classes of `transformers`.

mod attention;
mod dtype;
mod family;
mod hybrid;
mod latent;
mod layer_types;
mod python_json;
mod section;
#[cfg(test)]
mod tests;
mod uneven;

use std::path::{Path, PathBuf};

use kvrelay::config::unknown_name;
use kvrelay::{Result, error};

use self::dtype::{KvScheme, compute_dtype, named_dtype, quantization};
use self::family::{Family, Reader};
use self::section::Section;
use crate::{KvDtype, LayerKind, Model, Mtp, check_layer_count, text_file};

/// Keys that change the cache, and that a derived model may set under its parent's `model_type`.
/// They are refused unless the family's reader knows them.
const FEATURES: [(&str, &str); 7] = [
    ("index_topk", "a sparse-attention indexer"),
    ("dsa_config", "a sparse-attention indexer"),
    ("num_kv_shared_layers", "layers that share their KV"),
    ("attention_chunk_size", "chunked attention"),
    ("cross_attention_layers", "cross-attention"),
    ("use_bidirectional_attention", "bidirectional attention"),
    ("per_layer_config", "settings that differ from layer to layer"),
];

pub(super) fn read_model_file(path: &Path) -> Result<Model> {
    let text = text_file::read(path)?;
    let scheme_beside = || {
        let Some(path) = quantization_file(path).filter(|path| path.is_file()) else {
            return Ok(KvScheme::None);
        };
        let text = text_file::read(&path)?;
        python_json::parse(&text)
            .and_then(|document| KvScheme::of(&Section::root(&document)?))
            .map_err(|error| error.context(path.display()))
    };
    read_model(&text, scheme_beside).map_err(|error| error.context(path.display()))
}

pub(super) fn read_drafter_file(path: &Path) -> Result<Vec<LayerKind>> {
    read_drafter(&text_file::read(path)?).map_err(|error| error.context(path.display()))
}

/// Older releases of ModelOpt describe the quantisation in `hf_quant_config.json`, beside
/// `config.json`. Copies that share a folder may have a prefix, as in `llama_config.json`.
fn quantization_file(config: &Path) -> Option<PathBuf> {
    let prefix = config.file_name()?.to_str()?.strip_suffix("config.json")?;
    Some(config.with_file_name(format!("{prefix}hf_quant_config.json")))
}

/// `scheme_beside` is asked only if the file does not describe its quantisation.
fn read_model(text: &str, scheme_beside: impl FnOnce() -> Result<KvScheme>) -> Result<Model> {
    let document = python_json::parse(text)?;
    let root = Section::root(&document)?;
    let family = Family::of(&root)?;
    let (config, reader) = family.language_model(&root)?;
    let named = file_dtype(&root, &config)?;
    let layers = read_layers(&config, &reader, named)?;

    let scheme = match (quantization(&root)?, quantization(&config)?) {
        // vLLM's config class for Kimi K3 copies the nested one to the top.
        (_, Some(nested)) if family.model_type == "kimi_k3" => KvScheme::of(&nested)?,
        (Some(top), _) => KvScheme::of(&top)?,
        (None, Some(nested)) => KvScheme::of(&nested)?.when_nested(),
        (None, None) => scheme_beside()?,
    };
    let (dtype, dtype_note) = match reader.kv_dtype {
        Some(dtype) => (dtype, None),
        None => kv_dtype(named, scheme, &layers),
    };
    let mtp = match reader.mtp.map(|read| read(&config)) {
        None => Mtp::Layers(Vec::new()),
        Some(Ok(layers)) => Mtp::Layers(layers),
        Some(Err(error)) => Mtp::Unreadable(error.to_string()),
    };
    let name = root.get::<String>("_name_or_path")?.filter(|name| !name.is_empty());
    Ok(Model {
        name: name.unwrap_or_else(|| family.model_type.to_owned()),
        dtype,
        layers,
        drafter: None,
        block_size: reader.block_size,
        mtp,
        dtype_note: dtype_note.map(str::to_owned),
    })
}

/// Reads the layers of an EAGLE drafter, or of any model that serves as a draft model.
fn read_drafter(text: &str) -> Result<Vec<LayerKind>> {
    let document = python_json::parse(text)?;
    let root = Section::root(&document)?;
    let (config, reader) = match family::eagle(&root)? {
        Some(eagle) => eagle,
        None => Family::of(&root)?.language_model(&root)?,
    };
    read_layers(&config, &reader, file_dtype(&root, &config)?)
}

fn read_layers(config: &Section, reader: &Reader, dtype: KvDtype) -> Result<Vec<LayerKind>> {
    let unknown = |key: &str| config.is_enabled(key) && !reader.known_keys.contains(&key);
    if let Some((key, feature)) = FEATURES.iter().find(|(key, _)| unknown(key)) {
        let error = error!(Config, "cannot describe this architecture with {feature}");
        return Err(config.locate(key, error));
    }
    let layers = reader.layers(config, compute_dtype(dtype))?;
    check_layer_count(layers.len() as u64)?;
    Ok(layers)
}

/// gpt-oss and MiniMax M2 name no dtype, and are served in bf16.
fn file_dtype(root: &Section, language_model: &Section) -> Result<KvDtype> {
    match named_dtype(root)? {
        Some(dtype) => Ok(dtype),
        None => Ok(named_dtype(language_model)?.unwrap_or_default()),
    }
}

/// The cache's dtype, and a note if a user may expect another.
fn kv_dtype(
    named: KvDtype,
    scheme: KvScheme,
    layers: &[LayerKind],
) -> (KvDtype, Option<&'static str>) {
    let has_attention = layers.iter().any(|layer| matches!(layer, LayerKind::Attention(_)));
    match scheme {
        KvScheme::Everywhere(dtype) => (dtype, None),
        KvScheme::Fp8WithoutMla if has_attention => (KvDtype::Fp8, None),
        KvScheme::Fp8WithoutMla | KvScheme::NeedsFlag => (
            named,
            Some(
                "The checkpoint has a KV cache scheme that vLLM applies only with --kv-cache-dtype. For the same here, set kv_cache_dtype.",
            ),
        ),
        KvScheme::None if matches!(named, KvDtype::Bf16 | KvDtype::F16) => (named, None),
        KvScheme::None => (
            named,
            Some(
                "The cache has the file's dtype. Without flags vLLM serves such a model in 16 bits. For the same here, set kv_cache_dtype.",
            ),
        ),
    }
}

fn look_up<T: Copy>(what: &str, name: &str, table: &[(&str, T)]) -> Result<T> {
    let found = table.iter().find(|(known, _)| *known == name).map(|(_, value)| *value);
    found.ok_or_else(|| unknown_name(what, name, table.iter().map(|(known, _)| *known)))
}
