//! The dtypes that vLLM gives a model's cache when no flag names one.

use kvrelay::config::Bounded;
use kvrelay::{Result, error};

use super::look_up;
use super::section::Section;
use crate::{KvDtype, StateDtype};

const DTYPES: [(&str, KvDtype); 5] = [
    ("bfloat16", KvDtype::Bf16),
    ("float16", KvDtype::F16),
    ("float32", KvDtype::F32),
    ("float8_e4m3fn", KvDtype::Fp8),
    ("float8_e5m2", KvDtype::Fp8E5m2),
];

/// What a checkpoint's quantisation says about the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum KvScheme {
    None,
    /// ModelOpt's, which vLLM gives to every layer.
    Everywhere(KvDtype),
    /// That of compressed-tensors, which vLLM gives to attention layers and not to MLA.
    Fp8WithoutMla,
    /// One that vLLM uses only with `--kv-cache-dtype`, such as Quark's.
    NeedsFlag,
}

/// The dtype that a section names, if it names one.
pub(super) fn named_dtype(config: &Section) -> Result<Option<KvDtype>> {
    let key = config.spelling("dtype", "torch_dtype");
    let name = config.get::<String>(key)?;
    name.map(|name| look_up("dtype", &name, &DTYPES).map_err(|error| config.locate(key, error)))
        .transpose()
}

/// The dtype that a model of this `dtype` computes in. No model computes in less than 16 bits.
pub(super) fn compute_dtype(dtype: KvDtype) -> StateDtype {
    match dtype {
        KvDtype::F16 => StateDtype::F16,
        KvDtype::F32 => StateDtype::F32,
        _ => StateDtype::Bf16,
    }
}

/// The dtype of the temporal state that `key` names, if it is there.
pub(super) fn temporal_dtype(
    config: &Section,
    key: &str,
    auto: StateDtype,
) -> Result<Option<StateDtype>> {
    let dtypes = [
        ("auto", auto),
        ("bfloat16", StateDtype::Bf16),
        ("float16", StateDtype::F16),
        ("float32", StateDtype::F32),
    ];
    let name = config.get::<String>(key)?;
    name.map(|name| look_up("dtype", &name, &dtypes).map_err(|error| config.locate(key, error)))
        .transpose()
}

/// The object that describes the checkpoint's quantisation, under its newer name or its older.
pub(super) fn quantization<'a>(config: &Section<'a>) -> Result<Option<Section<'a>>> {
    config.child(config.spelling("quantization_config", "compression_config"))
}

impl KvScheme {
    /// Reads a `quantization_config`, or the whole of a `hf_quant_config.json`.
    pub(super) fn of(quantization: &Section) -> Result<Self> {
        let method = quantization.get::<String>("quant_method")?.unwrap_or_default().to_lowercase();
        let inner = quantization.child("quantization")?;
        if method.starts_with("modelopt") || is_older_modelopt(quantization, inner.as_ref())? {
            return Self::of_modelopt(quantization, inner.as_ref());
        }
        if method.replace('_', "-") == "compressed-tensors" {
            return Self::of_compressed_tensors(quantization);
        }
        let quark = quantization.child("export")?;
        let has_scales = quark.is_some_and(|export| export.is_enabled("kv_cache_group"))
            || quantization.is_enabled("kv_cache_scheme");
        Ok(if has_scales { Self::NeedsFlag } else { Self::None })
    }

    /// vLLM looks for ModelOpt's scheme only at the top of the file, and not in `text_config`.
    pub(super) fn when_nested(self) -> Self {
        if matches!(self, Self::Everywhere(_)) { Self::NeedsFlag } else { self }
    }

    /// ModelOpt has written the scheme as a name and as an object, under two keys and at two depths.
    fn of_modelopt(outer: &Section, inner: Option<&Section>) -> Result<Self> {
        let mut places = ["kv_cache_scheme", "kv_cache_quant_algo"]
            .into_iter()
            .flat_map(|key| inner.into_iter().chain([outer]).map(move |section| (section, key)));
        let Some((section, key)) = places.find(|(section, key)| section.is_enabled(key)) else {
            return Ok(Self::None);
        };
        let name = match section.value(key).and_then(|value| value.as_str()) {
            Some(name) => name.to_lowercase(),
            None => {
                let scheme = section.required_child(key)?;
                let is_static = scheme.get::<bool>("dynamic")? == Some(false);
                match float_bits(&scheme)? {
                    Some(8) if is_static => "fp8".to_owned(),
                    Some(4) => "nvfp4".to_owned(),
                    _ => return Ok(Self::NeedsFlag),
                }
            }
        };
        Ok(match name.as_str() {
            "fp8" => Self::Everywhere(KvDtype::Fp8),
            "nvfp4" => Self::Everywhere(KvDtype::Nvfp4),
            "none" => Self::None,
            _ => Self::NeedsFlag,
        })
    }

    fn of_compressed_tensors(quantization: &Section) -> Result<Self> {
        let Some(scheme) = quantization.child("kv_cache_scheme")? else {
            return Ok(Self::None);
        };
        if float_bits(&scheme)? != Some(8) {
            let error = error!(Config, "vLLM supports only a scheme of 8-bit floats");
            return Err(quantization.locate("kv_cache_scheme", error));
        }
        Ok(Self::Fp8WithoutMla)
    }
}

/// Older releases of ModelOpt write no `quant_method`.
fn is_older_modelopt(outer: &Section, inner: Option<&Section>) -> Result<bool> {
    let producer = outer.child("producer")?.map(|producer| producer.get::<String>("name"));
    let named = producer.transpose()?.flatten().is_some_and(|name| name == "modelopt");
    Ok(inner.is_some_and(|inner| {
        inner.has("quant_algo") && (named || inner.has("modelopt_quant_config"))
    }))
}

/// The scheme's `num_bits`, if its type is `float`.
fn float_bits(scheme: &Section) -> Result<Option<u64>> {
    let is_float = scheme.get::<String>("type")?.is_some_and(|name| name == "float");
    Ok(scheme.get::<Bounded<1, 64>>("num_bits")?.filter(|_| is_float).map(Bounded::get))
}
