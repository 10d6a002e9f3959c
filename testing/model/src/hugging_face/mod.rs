//! Reads a model from a Hugging Face `config.json`.
//!
//! Keys, their defaults and the order of layers follow the config classes of `transformers`.

mod attention;
mod family;
mod hybrid;
mod layer_types;
mod python_json;
mod section;
#[cfg(test)]
mod tests;

use kvrelay::config::unknown_name;
use kvrelay::{Result, error};

use self::family::Family;
use self::section::Section;
use super::{KvDtype, Model};

const DTYPES: [(&str, KvDtype); 5] = [
    ("bfloat16", KvDtype::Bf16),
    ("float16", KvDtype::F16),
    ("float32", KvDtype::F32),
    ("float8_e4m3fn", KvDtype::Fp8),
    ("float8_e5m2", KvDtype::Fp8E5m2),
];

/// Keys that change the cache, and that a derived model may set under its parent's `model_type`.
const UNSUPPORTED_FEATURES: [(&str, &str); 6] = [
    ("index_topk", "a sparse-attention indexer, which has a cache of its own"),
    ("num_kv_shared_layers", "layers that share their KV"),
    ("attention_chunk_size", "chunked attention"),
    ("cross_attention_layers", "cross-attention"),
    ("use_bidirectional_attention", "bidirectional attention"),
    ("per_layer_config", "settings that differ from layer to layer"),
];

pub(super) fn read(text: &str) -> Result<Model> {
    let document = python_json::parse(text)?;
    let root = Section::root(&document)?;
    let family = Family::of(&root)?;
    let (language_model, read_layers) = family.language_model(&root)?;
    refuse_unsupported_features(&language_model)?;

    // gpt-oss names no type, and is served in bf16.
    let dtype = match dtype(&root)? {
        Some(dtype) => dtype,
        None => dtype(&language_model)?.unwrap_or_default(),
    };
    let layers = read_layers(&language_model, dtype)?;
    let name = root.get::<String>("_name_or_path")?.filter(|name| !name.is_empty());
    let name = name.unwrap_or_else(|| family.model_type.to_owned());
    Ok(Model { name, dtype, layers, drafter: None })
}

fn dtype(config: &Section) -> Result<Option<KvDtype>> {
    let key = config.spelling("dtype", "torch_dtype");
    let name = config.get::<String>(key)?;
    name.map(|name| look_up("dtype", &name, &DTYPES).map_err(|error| config.locate(key, error)))
        .transpose()
}

fn refuse_unsupported_features(config: &Section) -> Result<()> {
    match UNSUPPORTED_FEATURES.iter().find(|(key, _)| config.is_enabled(key)) {
        Some((key, feature)) => {
            Err(config.locate(key, error!(Config, "cannot describe a model with {feature}")))
        }
        None => Ok(()),
    }
}

fn look_up<T: Copy>(what: &str, name: &str, table: &[(&str, T)]) -> Result<T> {
    let found = table.iter().find(|(known, _)| *known == name).map(|(_, value)| *value);
    found.ok_or_else(|| unknown_name(what, name, table.iter().map(|(known, _)| *known)))
}
