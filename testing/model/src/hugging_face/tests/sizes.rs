//! The size of each family's cache. The expected figures are worked out from the cache specs that
//! vLLM 0.36 makes for each model.

use std::collections::BTreeMap;

use kvrelay::Dtype;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use super::{
    assert_refused, deepseek_v3, full, layers, llama_2_7b, mixed, mla, model, nemotron, sliding,
    with,
};
use crate::{KvDtype, LayerKind, Tokens};

/// The bytes that `layers` keep under each rule: for 128 tokens, since some states cover that
/// many, or for one recurrent state.
pub(super) fn bytes_by_rule(layers: &[LayerKind], dtype: KvDtype) -> BTreeMap<String, u64> {
    let rule = |window: Option<Tokens>| {
        window.map_or("full".into(), |size| format!("window {}", size.get()))
    };
    let state = |conv: u64, conv_dtype, temporal: u64, temporal_dtype| {
        let bytes =
            conv * Dtype::from(conv_dtype).bytes() + temporal * Dtype::from(temporal_dtype).bytes();
        ("state".to_owned(), bytes)
    };
    let mut totals = BTreeMap::new();
    for layer in layers {
        let (rule, bytes) = match *layer {
            LayerKind::Attention(layer) => {
                let row = layer.head_dim.get() + layer.value_dim.unwrap_or(layer.head_dim).get();
                let rule =
                    layer.chunk.map_or(rule(layer.window), |size| format!("chunk {}", size.get()));
                (rule, 128 * layer.kv_heads.get() * row * Dtype::from(dtype).bytes())
            }
            LayerKind::Mla(layer) => {
                (rule(layer.window), 128 / layer.tokens_per_state.get() * layer.state_bytes.get())
            }
            LayerKind::Mamba2(layer) => {
                let (inner, size) =
                    (layer.heads.get() * layer.head_dim.get(), layer.state_size.get());
                let conv = (inner + 2 * layer.groups.get() * size) * (layer.conv_kernel.get() - 1);
                state(conv, layer.conv_dtype, inner * size, layer.temporal_dtype)
            }
            LayerKind::Gdn(layer) => {
                let (values, key_dim) =
                    (layer.value_heads.get() * layer.value_dim.get(), layer.key_dim.get());
                let conv =
                    (2 * layer.key_heads.get() * key_dim + values) * (layer.conv_kernel.get() - 1);
                state(conv, layer.conv_dtype, values * key_dim, layer.temporal_dtype)
            }
            LayerKind::Ring(_) => panic!("no published model has a ring"),
        };
        *totals.entry(rule).or_default() += bytes;
    }
    totals
}

/// `expected` has each rule's bytes for one token, or for one state.
#[track_caller]
pub(super) fn assert_bytes(config: &Value, kv: Option<KvDtype>, expected: &[(&str, f64)]) {
    let model = model(config).for_engine(kv, None).unwrap();
    let for_one = |(rule, bytes): (String, u64)| {
        let tokens = if rule == "state" { 1.0 } else { 128.0 };
        (rule, bytes as f64 / tokens)
    };
    let found: BTreeMap<_, _> =
        bytes_by_rule(&model.layers, model.dtype).into_iter().map(for_one).collect();
    assert_eq!(found, expected.iter().map(|(rule, bytes)| (rule.to_string(), *bytes)).collect());
}

pub(super) fn deepseek_v32() -> Value {
    with(
        &deepseek_v3(),
        json!({"model_type": "deepseek_v32", "index_topk": 2048, "index_head_dim": 128}),
    )
}

pub(super) fn deepseek_v4() -> Value {
    json!({"model_type": "deepseek_v4", "num_hidden_layers": 6, "head_dim": 512,
        "qk_rope_head_dim": 64, "index_topk": 512, "index_head_dim": 128, "sliding_window": 96,
        "compress_ratios": [0, 4, 128, 4, 128, 4, 0], "torch_dtype": "bfloat16"})
}

pub(super) fn kimi_linear() -> Value {
    json!({"model_type": "kimi_linear", "num_hidden_layers": 5, "kv_lora_rank": 512,
        "qk_rope_head_dim": 64, "linear_attn_config": {"kda_layers": [1, 2, 3],
        "full_attn_layers": [4, 5], "num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4}})
}

pub(super) fn mimo_v2() -> Value {
    json!({"model_type": "mimo_v2_flash", "num_hidden_layers": 4, "num_attention_heads": 64,
        "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "sliding_window": 129,
        "sliding_window_size": 128, "attention_chunk_size": 128, "swa_num_key_value_heads": 8,
        "swa_head_dim": 192, "swa_v_head_dim": 128, "hybrid_layer_pattern": [0, 1, 1, 1]})
}

pub(super) fn minimax_m3() -> Value {
    json!({"model_type": "minimax_m3", "num_hidden_layers": 4, "num_attention_heads": 64,
        "num_key_value_heads": 4, "head_dim": 128, "sparse_attention_config": {
        "sparse_attention_freq": [0, 1, 1, 1], "sparse_index_dim": 64, "sparse_num_index_heads": 4}})
}

pub(super) fn step() -> Value {
    json!({"model_type": "step3p7", "num_hidden_layers": 3, "num_attention_heads": 64,
        "num_attention_groups": 4, "head_dim": 128, "sliding_window": 512,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"]})
}

fn gemma4(changes: Value) -> Value {
    let text = json!({"num_hidden_layers": 12, "num_attention_heads": 16, "num_key_value_heads": 8,
        "head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2,
        "attention_k_eq_v": true, "sliding_window": 1024, "use_bidirectional_attention": "vision"});
    json!({"model_type": "gemma4", "text_config": with(&text, changes)})
}

fn llama4(changes: Value) -> Value {
    json!({"model_type": "llama4", "text_config": with(&json!({"num_hidden_layers": 8}), changes)})
}

fn deci(blocks: Value) -> Value {
    json!({"model_type": "nemotron-nas", "num_hidden_layers": blocks.as_array().unwrap().len(),
        "hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": null,
        "block_configs": blocks})
}

#[test]
fn a_latent_follows_the_dtype_of_the_cache() {
    let kimi_k2 = with(&deepseek_v3(), json!({"model_type": "kimi_k2"}));
    let kimi_k25 = json!({"model_type": "kimi_k25", "text_config": kimi_k2});
    for config in [deepseek_v3(), kimi_k2, kimi_k25] {
        assert_bytes(&config, None, &[("full", 61.0 * 1152.0)]);
        assert_bytes(&config, Some(KvDtype::Fp8), &[("full", 61.0 * 576.0)]);
    }
}

#[test]
fn sparse_mla_adds_an_8_bit_indexer_and_packs_its_8_bit_latent() {
    let renamed = json!({"model_type": "deepseek_v3", "architectures": ["DeepseekV32ForCausalLM"]});
    for changes in [
        json!({}),
        json!({"model_type": "glm_moe_dsa"}),
        json!({"model_type": "deepseek_v3"}),
        renamed,
    ] {
        let config = with(&deepseek_v32(), changes);
        assert_bytes(&config, None, &[("full", 61.0 * (1152.0 + 132.0))]);
        assert_bytes(&config, Some(KvDtype::Fp8), &[("full", 61.0 * (656.0 + 132.0))]);
    }
}

#[test]
fn a_layer_that_shares_an_indexer_keeps_no_keys() {
    let short = with(&deepseek_v32(), json!({"num_hidden_layers": 5}));
    let (latent, keys) = (mla(1152), mla(132));
    for changes in [
        json!({"indexer_types": ["full", "full", "shared", "shared", "full"]}),
        json!({"index_topk_pattern": "FFSS"}),
        json!({"index_topk_pattern": ["full", "full", "shared", "shared", "full"]}),
        json!({"index_topk_freq": 3}),
    ] {
        let expected = [latent, keys, latent, keys, latent, latent, latent, keys];
        assert_eq!(layers(&with(&short, changes)), expected);
    }
    let offset = with(&short, json!({"index_topk_freq": 4, "index_skip_topk_offset": 1}));
    assert_eq!(layers(&offset), [latent, keys, latent, latent, latent, latent, keys]);
}

#[test]
fn deepseek_v4_keeps_windows_compressed_kv_and_the_inputs_of_its_compressors() {
    let expected = |state: f64| {
        [
            ("window 96", 6.0 * state),
            ("full", 3.0 * (state + 132.0) / 4.0 + 2.0 * state / 128.0),
            ("window 8", 3.0 * (8192.0 + 2048.0)),
            ("window 128", 2.0 * 4096.0),
        ]
    };
    let (sparse, heavy) = ("compressed_sparse_attention", "heavily_compressed_attention");
    let saved_by_transformers = json!({"compress_ratios": null, "qk_rope_head_dim": null,
        "partial_rotary_factor": 0.125, "compress_rates": {sparse: 4, heavy: 128},
        "layer_types": ["sliding_attention", sparse, heavy, sparse, heavy, sparse]});
    for config in [deepseek_v4(), with(&deepseek_v4(), saved_by_transformers)] {
        assert_eq!(model(&config).dtype, KvDtype::Fp8);
        assert_bytes(&config, None, &expected(584.0));
        assert_bytes(&config, Some(KvDtype::Bf16), &expected(1024.0));
    }
    let unlisted = with(&deepseek_v4(), json!({"compress_ratios": null}));
    let listed = with(&deepseek_v4(), json!({"compress_ratios": [128, 128, 128, 4, 128, 4]}));
    assert_eq!(layers(&unlisted), layers(&listed));
}

#[test]
fn kimi_counts_its_linear_layers_from_1() {
    let state = 3.0 * (3.0 * 96.0 * 128.0) * 2.0 + 96.0 * 128.0 * 128.0 * 4.0;
    for config in [kimi_linear(), json!({"model_type": "kimi_k3", "text_config": kimi_linear()})] {
        assert_bytes(&config, None, &[("full", 2.0 * 1152.0), ("state", 3.0 * state)]);
        assert_eq!(layers(&config)[3..], [mla(1152); 2]);
    }
}

#[test]
fn llama_4_chunks_the_layers_with_rope() {
    let layer = 8.0 * 2.0 * 128.0 * 2.0;
    for changes in [json!({}), json!({"no_rope_layers": []})] {
        assert_bytes(&llama4(changes), None, &[("chunk 8192", 6.0 * layer), ("full", 2.0 * layer)]);
    }
    let listed = json!({"no_rope_layers": [1, 0, 0, 0, 0, 0, 0, 0], "attention_chunk_size": 512});
    assert_bytes(&llama4(listed), None, &[("chunk 512", layer), ("full", 7.0 * layer)]);
    let denser = json!({"no_rope_layer_interval": 2});
    assert_bytes(&llama4(denser), None, &[("chunk 8192", 4.0 * layer), ("full", 4.0 * layer)]);
    assert_bytes(&llama4(json!({"attention_chunk_size": null})), None, &[("full", 8.0 * layer)]);
}

#[test]
fn gemma_4_has_wider_full_layers_and_may_share_the_last_caches() {
    let (local, global) = (sliding(8, 256, 1024), full(2, 512));
    let expected = mixed(12, local, global, &[5, 11]);
    assert_eq!(layers(&gemma4(json!({}))), expected);
    let wide = json!({"head_dim": 512, "num_key_value_heads": 2});
    let saved_by_transformers = json!({"global_head_dim": null, "num_global_key_value_heads": null,
        "per_layer_config": {"05": wide, "11": wide}});
    assert_eq!(layers(&gemma4(saved_by_transformers)), expected);
    assert_eq!(layers(&gemma4(json!({"num_kv_shared_layers": 5}))), expected[..7]);
    assert_eq!(layers(&gemma4(json!({"num_hidden_layers": 8}))), mixed(8, local, global, &[5, 7]));
    let separate_v = gemma4(json!({"attention_k_eq_v": false}));
    assert_eq!(layers(&separate_v), mixed(12, local, full(8, 512), &[5, 11]));
}

#[test]
fn mimo_v2_has_a_narrow_v_and_more_heads_in_its_windows() {
    let head = (192.0 + 128.0) * 2.0;
    assert_bytes(&mimo_v2(), None, &[("full", 4.0 * head), ("window 128", 3.0 * 8.0 * head)]);
    let even = with(&mimo_v2(), json!({"v_head_dim": 192, "swa_v_head_dim": null}));
    assert_eq!(layers(&even), mixed(4, sliding(8, 192, 128), full(4, 192), &[0]));
}

#[test]
fn minimax_m3_keeps_its_indexers_in_bf16() {
    let sparse = "minimax_m3_sparse";
    let text = with(
        &minimax_m3(),
        json!({"model_type": null, "sparse_attention_config": null,
        "index_head_dim": 64, "layer_types": ["full_attention", sparse, sparse, "indexed_attention"]}),
    );
    for config in [minimax_m3(), json!({"model_type": "minimax_m3_vl", "text_config": text})] {
        assert_bytes(&config, None, &[("full", 4.0 * 2048.0 + 3.0 * 128.0)]);
        assert_bytes(&config, Some(KvDtype::Fp8), &[("full", 4.0 * 1024.0 + 3.0 * 128.0)]);
    }
}

#[test]
fn step_is_flat_or_nested_and_has_two_names_for_its_kv_heads() {
    let renamed = with(&step(), json!({"num_attention_groups": null, "num_key_value_heads": 4}));
    for config in [step(), renamed, json!({"model_type": "step3p7", "text_config": step()})] {
        assert_eq!(layers(&config), mixed(3, sliding(4, 128, 512), full(4, 128), &[0]));
    }
}

#[test]
fn deci_leaves_out_blocks_without_attention() {
    let config = deci(json!([
        {"attention": {"n_heads_in_group": 8, "no_op": false}},
        {"attention": {"n_heads_in_group": null, "no_op": true}},
        {"attention": {"n_heads_in_group": null, "replace_with_linear": true}},
        {"attention": {"n_heads_in_group": 32}},
    ]));
    assert_eq!(layers(&config), [full(8, 128), full(2, 128)]);
}

#[test]
fn plain_families_take_their_class_defaults() {
    let nested = |model_type| json!({"model_type": model_type, "text_config": {}});
    assert_eq!(layers(&nested("qwen3_vl")), [full(32, 128); 32]);
    assert_eq!(layers(&nested("qwen3_vl_moe")), [full(16, 128); 24]);
    let flat = |model_type| {
        json!({"model_type": model_type, "num_hidden_layers": 2, "hidden_size": 2048,
            "num_attention_heads": 32})
    };
    assert_eq!(layers(&flat("minimax_m2")), [full(8, 128); 2]);
    let unused_window = json!({"sliding_window": 32768, "max_window_layers": 1});
    assert_eq!(layers(&with(&flat("mimo"), unused_window)), [full(32, 64); 2]);
}

#[test]
fn llama_and_nemotron_h_slide_if_they_have_a_window() {
    let window = json!({"sliding_window": 256});
    assert_eq!(layers(&with(&llama_2_7b(), window.clone())), [sliding(32, 128, 256); 32]);
    let attention = nemotron(json!({"hybrid_override_pattern": "*"}));
    assert_eq!(layers(&with(&attention, window)), [sliding(8, 128, 256)]);
}

#[test]
fn what_cannot_be_described_is_refused_with_its_path() {
    let v4 = |changes| with(&deepseek_v4(), changes);
    for (config, start) in [
        (v4(json!({"compress_ratios": [0, 4]})), "compress_ratios: lists 2 layers, but"),
        (v4(json!({"compress_ratios": [0, 8]})), "compress_ratios[1]: unknown layer type `8`"),
        (v4(json!({"compress_rate_hca": 64})), "compress_rates: vLLM compresses at the rates 4"),
        (v4(json!({"head_dim": 32})), "head_dim: 32 is less than its rotary part, 64"),
        (
            v4(json!({"num_hidden_layers": 1024, "compress_ratios": null})),
            "the model has 4094 layers",
        ),
        (with(&deepseek_v32(), json!({"indexer_types": ["full"]})), "indexer_types: lists 1"),
        (
            with(&deepseek_v32(), json!({"index_topk_pattern": "FX"})),
            "index_topk_pattern[1]: unknown",
        ),
        (
            with(&kimi_linear(), json!({"linear_attn_config": {"head_dim": 8}})),
            "missing key `linear_attn_config.num_heads`",
        ),
        (
            with(&mimo_v2(), json!({"hybrid_layer_pattern": [0, 2]})),
            "hybrid_layer_pattern[1]: 2 is",
        ),
        (with(&mimo_v2(), json!({"swa_head_dim": null})), "missing key `swa_head_dim`"),
        (llama4(json!({"no_rope_layers": [1]})), "text_config.no_rope_layers: lists 1 layers"),
        (gemma4(json!({"num_kv_shared_layers": 12})), "text_config.num_kv_shared_layers: 12 of 12"),
        (gemma4(json!({"use_bidirectional_attention": "all"})), "text_config.use_bidirectional"),
        (gemma4(json!({"per_layer_config": {"12": {}}})), "text_config.per_layer_config.12: the"),
        (deci(json!([{"attention": {"no_op": true}}])), "block_configs: no layer keeps a cache"),
        (
            deci(json!([{"attention": {"n_heads_in_group": 7}}])),
            "block_configs[0].attention.n_heads_in_group: 7 does not divide",
        ),
    ] {
        assert_refused(&config, start);
    }
}
