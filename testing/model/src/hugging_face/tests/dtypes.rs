//! The dtypes of the KV cache and of recurrent state.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use super::sizes::{assert_bytes, bytes_by_rule, deepseek_v32};
use super::{assert_refused, deepseek_v3, llama_2_7b, model, nemotron, with};
use crate::{KvDtype, StateDtype};

fn floats(bits: u64) -> Value {
    json!({"type": "float", "num_bits": bits, "dynamic": false})
}

fn quantised(config: &Value, quantization: Value) -> Value {
    with(config, json!({"quantization_config": quantization}))
}

/// The cache's dtype, and whether a note says that a flag would change it.
fn dtype(config: &Value) -> (KvDtype, bool) {
    let model = model(config);
    (model.dtype, model.notes(None).iter().any(|note| note.contains("set kv_cache_dtype")))
}

#[test]
fn the_cache_is_quantised_where_vllm_would_quantise_it() {
    let (unchanged, needs_flag) = ((KvDtype::F16, false), (KvDtype::F16, true));
    let (fp8, nvfp4) = ((KvDtype::Fp8, false), (KvDtype::Nvfp4, false));
    let older = |kv| json!({"quant_algo": "FP8", "kv_cache_quant_algo": kv});
    for (quantization, expected) in [
        (json!({"quant_method": "fp8", "fmt": "e4m3"}), unchanged),
        (json!({"quant_method": "awq", "bits": 4}), unchanged),
        (json!({"quant_method": "compressed-tensors", "kv_cache_scheme": null}), unchanged),
        (json!({"quant_method": "compressed-tensors", "kv_cache_scheme": floats(8)}), fp8),
        (json!({"quant_method": "compressed_tensors", "kv_cache_scheme": floats(8)}), fp8),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), unchanged),
        (json!({"quant_method": "modelopt", "kv_cache_scheme": floats(8)}), fp8),
        (json!({"quant_method": "modelopt_fp4", "kv_cache_scheme": floats(4)}), nvfp4),
        (json!({"quant_method": "modelopt", "kv_cache_scheme": "FP8"}), fp8),
        (json!({"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"}), nvfp4),
        (json!({"quant_method": "modelopt", "kv_cache_quant_algo": "INT8"}), needs_flag),
        (json!({"producer": {"name": "modelopt"}, "quantization": older(json!("FP8"))}), fp8),
        (json!({"producer": {"name": "modelopt"}, "quantization": older(Value::Null)}), unchanged),
        (json!({"quant_method": "fp8", "kv_cache_scheme": "static"}), needs_flag),
        (json!({"quant_method": "quark", "export": {"kv_cache_group": ["*k_proj"]}}), needs_flag),
        (json!({"quant_method": "quark", "export": {"kv_cache_group": []}}), unchanged),
    ] {
        let config = quantised(&llama_2_7b(), quantization);
        assert_eq!(dtype(&config), expected, "{config}");
    }
}

#[test]
fn a_scheme_counts_only_where_vllm_looks_for_it() {
    let scheme = |method| json!({"quant_method": method, "kv_cache_scheme": floats(8)});
    let nested = |model_type, method| json!({"model_type": model_type, "text_config": quantised(&json!({}), scheme(method))});
    let older_key =
        with(&llama_2_7b(), json!({"compression_config": scheme("compressed-tensors")}));
    for (config, expected) in [
        (older_key, (KvDtype::Fp8, false)),
        (nested("qwen3_vl", "compressed-tensors"), (KvDtype::Fp8, false)),
        (nested("qwen3_vl", "modelopt"), (KvDtype::Bf16, true)),
        (nested("kimi_k3", "modelopt"), (KvDtype::Fp8, false)),
        (quantised(&deepseek_v3(), scheme("modelopt")), (KvDtype::Fp8, false)),
        (quantised(&deepseek_v3(), scheme("compressed-tensors")), (KvDtype::Bf16, true)),
    ] {
        assert_eq!(dtype(&config), expected, "{config}");
    }
}

#[test]
fn an_engine_may_override_a_quantised_cache() {
    let scheme = |bits| json!({"quant_method": "modelopt", "kv_cache_scheme": floats(bits)});
    let sparse = quantised(&deepseek_v32(), scheme(8));
    assert_bytes(&sparse, None, &[("full", 61.0 * (656.0 + 132.0))]);
    assert_bytes(&sparse, Some(KvDtype::Bf16), &[("full", 61.0 * (1152.0 + 132.0))]);

    // A head of 128 has 64 bytes of data and 8 of scales.
    let llama = quantised(&llama_2_7b(), scheme(4));
    assert_bytes(&llama, None, &[("full", 32.0 * 32.0 * 2.0 * 72.0)]);
    assert_bytes(&llama, Some(KvDtype::Fp8), &[("full", 32.0 * 32.0 * 2.0 * 128.0)]);
    for (config, message) in [
        (deepseek_v3(), "layer 0: cannot describe MLA in the dtype nvfp4"),
        (with(&llama_2_7b(), json!({"head_dim": 24})), "layer 0: a head has 24 elements"),
    ] {
        let error = model(&config).for_engine(Some(KvDtype::Nvfp4), None).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn a_float32_file_keeps_its_dtype_with_a_note() {
    let config = with(&deepseek_v3(), json!({"dtype": "float32"}));
    assert_eq!(dtype(&config), (KvDtype::F32, true));
    assert_bytes(&config, Some(KvDtype::Bf16), &[("full", 61.0 * 1152.0)]);
}

#[test]
fn temporal_state_has_the_dtype_of_the_file_unless_the_engine_names_one() {
    let state = |config: &Value, temporal| {
        let model = model(config).for_engine(Some(KvDtype::Fp8), temporal).unwrap();
        bytes_by_rule(&model.layers, model.dtype)["state"]
    };
    let mamba = |dtype: Value| {
        nemotron(json!({"hybrid_override_pattern": "M", "mamba_ssm_cache_dtype": dtype}))
    };
    let (conv, temporal) = ((8192 + 2 * 8 * 128) * 3 * 2, 128 * 64 * 128);
    assert_eq!(state(&mamba(Value::Null), None), conv + temporal * 4);
    assert_eq!(state(&mamba("float16".into()), None), conv + temporal * 2);
    assert_eq!(state(&mamba("auto".into()), None), conv + temporal * 2);
    assert_eq!(state(&mamba("float32".into()), Some(StateDtype::Bf16)), conv + temporal * 2);

    let gdn = |model_type, dtype: Value| {
        json!({"model_type": model_type, "num_hidden_layers": 1, "num_attention_heads": 16,
            "mamba_ssm_dtype": dtype})
    };
    let (conv, temporal) = ((2 * 16 * 128 + 32 * 128) * 3 * 2, 32 * 128 * 128);
    assert_eq!(state(&gdn("qwen3_5_text", "float32".into()), None), conv + temporal * 4);
    assert_eq!(state(&gdn("qwen3_5_text", Value::Null), None), conv + temporal * 2);
    assert_eq!(state(&gdn("qwen3_next", Value::Null), None), conv + temporal * 2);
    assert_eq!(state(&gdn("qwen3_next", Value::Null), Some(StateDtype::F32)), conv + temporal * 4);
    assert_refused(&mamba("int8".into()), "mamba_ssm_cache_dtype: unknown dtype `int8`");
}

#[test]
fn a_scheme_that_vllm_refuses_is_refused() {
    let ints = json!({"type": "int", "num_bits": 8});
    assert_refused(
        &quantised(
            &llama_2_7b(),
            json!({"quant_method": "compressed-tensors", "kv_cache_scheme": ints}),
        ),
        "quantization_config.kv_cache_scheme: vLLM supports only",
    );
}
