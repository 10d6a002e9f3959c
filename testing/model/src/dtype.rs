//! The types of a cache's elements, and how they change the size of each layer.

use std::fmt;

use kvrelay::{Dtype, Result, ensure, error};
use serde::{Deserialize, Serialize};

use crate::{AttentionLayer, GdnLayer, LayerKind, Mamba2Layer, MlaLayer, Model, Width};

/// NVFP4 keeps this many elements in [`NVFP4_GROUP_BYTES`], their scale included.
const NVFP4_GROUP: u64 = 16;
const NVFP4_GROUP_BYTES: u64 = 9;

/// The element type of a model's KV.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum KvDtype {
    /// 16-bit brain float.
    #[default]
    Bf16,
    /// 16-bit float.
    F16,
    /// 32-bit float.
    F32,
    /// 8-bit float, E4M3.
    Fp8,
    /// 8-bit float, E5M2.
    #[serde(rename = "fp8_e5m2")]
    Fp8E5m2,
    /// 4-bit float, with an 8-bit scale for every 16 elements. For `attention` layers only.
    Nvfp4,
}

impl From<KvDtype> for Dtype {
    fn from(dtype: KvDtype) -> Self {
        match dtype {
            KvDtype::Bf16 => Self::Bf16,
            KvDtype::F16 => Self::F16,
            KvDtype::F32 => Self::F32,
            KvDtype::Fp8 => Self::Fp8,
            KvDtype::Fp8E5m2 => Self::Fp8E5m2,
            KvDtype::Nvfp4 => Self::U8,
        }
    }
}

impl fmt::Display for KvDtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nvfp4 => f.write_str("nvfp4"),
            other => Dtype::from(*other).fmt(f),
        }
    }
}

/// The element type of a recurrent layer's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum StateDtype {
    /// 16-bit brain float.
    Bf16,
    /// 16-bit float.
    F16,
    /// 32-bit float.
    F32,
}

impl StateDtype {
    pub(crate) fn usual_conv() -> Self {
        Self::Bf16
    }

    pub(crate) fn usual_temporal() -> Self {
        Self::F32
    }
}

impl From<StateDtype> for Dtype {
    fn from(dtype: StateDtype) -> Self {
        match dtype {
            StateDtype::Bf16 => Self::Bf16,
            StateDtype::F16 => Self::F16,
            StateDtype::F32 => Self::F32,
        }
    }
}

impl Model {
    /// The model as one engine keeps it, with that engine's `kv_cache_dtype` and
    /// `mamba_ssm_cache_dtype`. In the result every size is final: `state_bytes` is that of the
    /// engine's dtype, and the heads of an NVFP4 cache are counted in bytes.
    pub fn for_engine(&self, kv: Option<KvDtype>, temporal: Option<StateDtype>) -> Result<Self> {
        let dtype = kv.unwrap_or(self.dtype);
        let mut model = Self { dtype, ..self.clone() };
        let drafts = model.drafter.iter_mut().flat_map(|drafter| &mut drafter.layers);
        for (index, layer) in model.layers.iter_mut().chain(drafts).enumerate() {
            apply(layer, dtype, temporal)
                .map_err(|error| error.context(format_args!("layer {index}")))?;
        }
        Ok(model)
    }
}

fn apply(layer: &mut LayerKind, kv: KvDtype, temporal: Option<StateDtype>) -> Result<()> {
    match layer {
        LayerKind::Attention(AttentionLayer { head_dim, value_dim, .. }) => {
            if kv == KvDtype::Nvfp4 {
                *head_dim = nvfp4_bytes(*head_dim)?;
                *value_dim = value_dim.map(nvfp4_bytes).transpose()?;
            }
        }
        LayerKind::Mla(MlaLayer { state_bytes, fp8_state_bytes, .. }) => {
            if let Some(fp8_bytes) = fp8_state_bytes.take() {
                *state_bytes = latent_bytes(kv, *state_bytes, fp8_bytes)?;
            }
        }
        LayerKind::Mamba2(Mamba2Layer { temporal_dtype, .. })
        | LayerKind::Gdn(GdnLayer { temporal_dtype, .. }) => {
            *temporal_dtype = temporal.unwrap_or(*temporal_dtype);
        }
        LayerKind::Ring(_) => {}
    }
    Ok(())
}

fn nvfp4_bytes(elements: Width) -> Result<Width> {
    let elements = elements.get();
    ensure!(
        elements.is_multiple_of(NVFP4_GROUP),
        Config,
        "a head has {elements} elements, and the dtype nvfp4 needs a multiple of {NVFP4_GROUP}"
    );
    Width::new(elements / NVFP4_GROUP * NVFP4_GROUP_BYTES)
}

fn latent_bytes(kv: KvDtype, in_16_bits: Width, in_fp8: Width) -> Result<Width> {
    match kv {
        KvDtype::Bf16 | KvDtype::F16 => Ok(in_16_bits),
        KvDtype::F32 => {
            Width::new(2 * in_16_bits.get()).map_err(|error| error.context("state_bytes in f32"))
        }
        KvDtype::Fp8 | KvDtype::Fp8E5m2 => Ok(in_fp8),
        KvDtype::Nvfp4 => Err(error!(
            Config,
            "cannot describe MLA in the dtype nvfp4: set kv_cache_dtype to fp8 or bf16"
        )),
    }
}
