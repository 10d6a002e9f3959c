mod drafters;
mod dtypes;
mod sizes;

use std::path::Path;

use kvrelay::Result;
use kvrelay::config::{Bounded, Json};
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use super::attention::plain;
use super::dtype::KvScheme;
use crate::{
    AttentionLayer, GdnLayer, KvDtype, LayerKind, Mamba2Layer, MlaLayer, Model, StateDtype,
};

const LLAMA: &str = include_str!("../samples/llama-3.1-70b.json");
const NEMOTRON: &str = include_str!("../samples/nemotron-3-nano-30b.json");

fn n<const MIN: u64, const MAX: u64>(value: u64) -> Bounded<MIN, MAX> {
    Bounded::new(value).unwrap()
}

fn read(text: &str) -> Result<Model> {
    super::read_model(text, || Ok(KvScheme::None))
}

fn full(kv_heads: u64, head_dim: u64) -> LayerKind {
    LayerKind::Attention(plain(n(kv_heads), n(head_dim)))
}

fn sliding(kv_heads: u64, head_dim: u64, window: u64) -> LayerKind {
    let window = Some(n(window));
    LayerKind::Attention(AttentionLayer { window, ..plain(n(kv_heads), n(head_dim)) })
}

fn mla(state_bytes: u64) -> LayerKind {
    LayerKind::Mla(MlaLayer {
        state_bytes: n(state_bytes),
        fp8_state_bytes: None,
        tokens_per_state: n(1),
        page_align: n(1),
        window: None,
    })
}

fn mamba2(
    heads: u64,
    head_dim: u64,
    state_size: u64,
    groups: u64,
    temporal_dtype: StateDtype,
) -> LayerKind {
    LayerKind::Mamba2(Mamba2Layer {
        heads: n(heads),
        head_dim: n(head_dim),
        state_size: n(state_size),
        groups: n(groups),
        conv_kernel: n(4),
        conv_dtype: StateDtype::Bf16,
        temporal_dtype,
    })
}

fn gdn(value_heads: u64, temporal_dtype: StateDtype) -> LayerKind {
    LayerKind::Gdn(GdnLayer {
        key_heads: n(16),
        value_heads: n(value_heads),
        key_dim: n(128),
        value_dim: n(128),
        conv_kernel: n(4),
        conv_dtype: StateDtype::Bf16,
        temporal_dtype,
    })
}

/// `count` layers of `usual`, with `other` at the given indices.
fn mixed(count: usize, usual: LayerKind, other: LayerKind, at: &[usize]) -> Vec<LayerKind> {
    (0..count).map(|index| if at.contains(&index) { other } else { usual }).collect()
}

fn with(config: &Value, changes: Value) -> Value {
    let mut fields = config.as_object().unwrap().clone();
    fields.extend(changes.as_object().unwrap().clone());
    fields.into()
}

fn model(config: &Value) -> Model {
    read(&config.to_string()).unwrap()
}

/// The layers as an engine without overrides keeps them.
fn layers(config: &Value) -> Vec<LayerKind> {
    model(config).for_engine(None, None).unwrap().layers
}

fn outline(model: Model) -> (String, KvDtype, Vec<LayerKind>) {
    (model.name, model.dtype, model.layers)
}

#[track_caller]
fn assert_refused(config: &Value, start: &str) {
    let message = read(&config.to_string()).unwrap_err().to_string();
    assert!(message.starts_with(start), "expected `{start}`, got `{message}`");
}

fn llama_2_7b() -> Value {
    json!({"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
        "num_attention_heads": 32, "torch_dtype": "float16"})
}

fn deepseek_v3() -> Value {
    json!({"model_type": "deepseek_v3", "num_hidden_layers": 61, "kv_lora_rank": 512,
        "qk_rope_head_dim": 64, "num_key_value_heads": 128, "num_nextn_predict_layers": 1})
}

fn bamba_9b() -> Value {
    json!({"model_type": "bamba", "num_hidden_layers": 32, "attn_layer_indices": [9, 18, 27],
        "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8,
        "mamba_n_heads": 128, "mamba_d_head": 64, "mamba_d_state": 128})
}

fn nemotron(order: Value) -> Value {
    let shapes = json!({"model_type": "nemotron_h", "num_attention_heads": 32,
        "num_key_value_heads": 8, "attention_head_dim": 128, "mamba_num_heads": 128,
        "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8});
    with(&shapes, order)
}

#[test]
fn llama_derives_what_it_omits() {
    let expected = ("llama-3.1-70b".into(), KvDtype::Bf16, vec![full(8, 128); 80]);
    assert_eq!(outline(read(LLAMA).unwrap()), expected);

    let expected = model(&llama_2_7b());
    assert_eq!(outline(expected.clone()), ("llama".into(), KvDtype::F16, vec![full(32, 128); 32]));
    for changes in [
        json!({"head_dim": null, "num_key_value_heads": null, "dtype": null, "_name_or_path": ""}),
        json!({"model_type": null, "architectures": ["LlamaForCausalLM"]}),
        json!({"sliding_window": 0}),
        json!({"num_kv_shared_layers": 0, "use_bidirectional_attention": false}),
    ] {
        assert_eq!(model(&with(&llama_2_7b(), changes)), expected);
    }
}

#[test]
fn the_newer_and_the_outer_dtype_win() {
    assert_eq!(model(&with(&llama_2_7b(), json!({"dtype": "float32"}))).dtype, KvDtype::F32);
    let nested = json!({"model_type": "gemma3", "text_config": {"dtype": "float32"}});
    assert_eq!(model(&nested).dtype, KvDtype::F32);
    assert_eq!(model(&with(&nested, json!({"torch_dtype": "float16"}))).dtype, KvDtype::F16);
}

#[test]
fn mistral_tells_a_null_window_from_an_absent_one() {
    let base = with(&llama_2_7b(), json!({"model_type": "mistral", "num_key_value_heads": 8}));
    assert_eq!(layers(&base), [sliding(8, 128, 4096); 32]);
    assert_eq!(layers(&with(&base, json!({"sliding_window": null}))), [full(8, 128); 32]);
    assert_eq!(layers(&with(&base, json!({"model_type": "mixtral"}))), [full(8, 128); 32]);

    let types = ["full_attention", "sliding_attention"].repeat(16);
    let alternating =
        json!({"model_type": "ministral", "sliding_window": 32768, "layer_types": types});
    assert_eq!(
        layers(&with(&base, alternating)),
        [full(8, 128), sliding(8, 128, 32768)].repeat(16)
    );
}

#[test]
fn mistral_3_nests_either_language_model() {
    for model_type in ["mistral", "ministral3"] {
        let config = json!({"model_type": "mistral3", "text_config": {"model_type": model_type,
            "num_hidden_layers": 40, "hidden_size": 5120, "head_dim": 128, "sliding_window": null}});
        assert_eq!(layers(&config), [full(8, 128); 40]);
    }
}

#[test]
fn qwen3_slides_only_when_told_to() {
    let dense = json!({"model_type": "qwen3", "num_hidden_layers": 64, "hidden_size": 5120,
        "num_attention_heads": 64, "num_key_value_heads": 8, "max_window_layers": 60,
        "sliding_window": 4096, "use_sliding_window": false});
    assert_eq!(layers(&dense), [full(8, 128); 64]);
    assert_eq!(
        layers(&with(&dense, json!({"use_sliding_window": true}))),
        mixed(64, full(8, 128), sliding(8, 128, 4096), &[60, 61, 62, 63])
    );

    let moe = json!({"model_type": "qwen3_moe", "num_hidden_layers": 94, "num_attention_heads": 64,
        "num_key_value_heads": 4, "head_dim": 128, "max_window_layers": 94});
    assert_eq!(layers(&moe), [full(4, 128); 94]);
    let windowed = with(&moe, json!({"use_sliding_window": true}));
    assert_eq!(layers(&windowed), [sliding(4, 128, 4096); 94]);
}

#[test]
fn qwen3_next_ends_each_interval_with_attention() {
    let config = json!({"model_type": "qwen3_next", "num_hidden_layers": 48, "head_dim": 256,
        "num_attention_heads": 16, "num_key_value_heads": 2, "full_attention_interval": 4});
    let gdn = gdn(32, StateDtype::Bf16);
    assert_eq!(layers(&config), [gdn, gdn, gdn, full(2, 256)].repeat(12));
    let denser = with(&config, json!({"full_attention_interval": 2}));
    assert_eq!(layers(&denser), [gdn, full(2, 256)].repeat(24));
}

#[test]
fn qwen3_5_lists_its_layers_in_a_nested_config() {
    let period = ["linear_attention", "linear_attention", "linear_attention", "full_attention"];
    for (model_type, periods, heads, kv_heads, value_heads) in
        [("qwen3_5", 16, 24, 4, 48), ("qwen3_5_moe", 15, 32, 2, 64)]
    {
        let config = json!({"model_type": model_type, "text_config": {
            "model_type": format!("{model_type}_text"), "num_hidden_layers": periods * 4,
            "layer_types": period.repeat(periods), "num_attention_heads": heads,
            "num_key_value_heads": kv_heads, "linear_num_value_heads": value_heads,
            "mamba_ssm_dtype": "float32"}});
        let gdn = gdn(value_heads, StateDtype::F32);
        assert_eq!(layers(&config), [gdn, gdn, gdn, full(kv_heads, 256)].repeat(periods));
    }
}

#[test]
fn gemma_3_takes_its_class_defaults() {
    let four_billion = json!({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text",
        "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}});
    assert_eq!(
        layers(&four_billion),
        mixed(34, sliding(4, 256, 1024), full(4, 256), &[5, 11, 17, 23, 29])
    );

    let one_billion = json!({"model_type": "gemma3_text", "num_hidden_layers": 26, "head_dim": 256,
        "num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512});
    let (local, global) = (sliding(1, 256, 512), full(1, 256));
    assert_eq!(layers(&one_billion), mixed(26, local, global, &[5, 11, 17, 23]));
    let sparser = with(&one_billion, json!({"sliding_window_pattern": 13}));
    assert_eq!(layers(&sparser), mixed(26, local, global, &[12, 25]));
}

#[test]
fn gpt_oss_alternates_with_or_without_a_list() {
    let config = json!({"model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128});
    let layers = [sliding(8, 64, 128), full(8, 64)].repeat(12);
    let expected = model(&config);
    assert_eq!(outline(expected.clone()), ("gpt_oss".into(), KvDtype::Bf16, layers));
    let types = ["sliding_attention", "full_attention"].repeat(12);
    assert_eq!(model(&with(&config, json!({"layer_types": types}))), expected);
}

#[test]
fn deepseek_keeps_one_latent_for_all_heads() {
    assert_eq!(layers(&deepseek_v3()), [mla(1152); 61]);
    let lite = json!({"model_type": "deepseek_v2", "num_hidden_layers": 27, "q_lora_rank": null});
    assert_eq!(layers(&with(&deepseek_v3(), lite)), [mla(1152); 27]);
    assert_eq!(layers(&with(&deepseek_v3(), json!({"dtype": "float32"}))), [mla(2304); 61]);
}

#[test]
fn nemotron_h_leaves_out_blocks_without_a_cache() {
    let mamba = mamba2(128, 64, 128, 8, StateDtype::F32);
    for order in [
        json!({"hybrid_override_pattern": "M-M*E", "num_hidden_layers": 5}),
        json!({"layers_block_type": ["mamba", "mlp", "mamba", "attention", "moe"]}),
        json!({"layer_types": ["linear_attention", "mlp", "linear_attention", "full_attention"]}),
    ] {
        assert_eq!(layers(&nemotron(order)), [mamba, mamba, full(8, 128)]);
    }
    let older =
        json!({"hybrid_override_pattern": "M*", "attention_head_dim": 64, "mamba_n_groups": 4});
    assert_eq!(layers(&nemotron(older)), [mamba2(128, 64, 128, 4, StateDtype::F32), full(8, 64)]);
}

#[test]
fn the_nemotron_example_has_the_layers_of_its_scenario() {
    let text = NEMOTRON.replacen('{', "\u{feff}{\"time_step_limit\": [0.0, Infinity],", 1);
    let mut layers = read(&text).unwrap().layers;
    assert_eq!(
        layers,
        mixed(29, mamba2(64, 64, 128, 8, StateDtype::F32), full(2, 128), &[3, 7, 11, 15, 19, 24])
    );

    let scenario = include_str!("../samples/nemotron-tp4-to-tp1.json");
    let described = Json::parse(scenario).unwrap().take("model").unwrap().unwrap();
    layers.sort_by_key(|layer| matches!(layer, LayerKind::Attention(_)));
    assert_eq!(layers, Model::read(&described, Path::new("")).unwrap().layers);
}

#[test]
fn granite_lists_its_layers_and_may_derive_the_head_size() {
    let types: Vec<_> = (0..40).map(|i| if i % 10 == 5 { "attention" } else { "mamba" }).collect();
    for head_dim in [json!(64), json!("auto"), Value::Null] {
        let config = json!({"model_type": "granitemoehybrid", "num_hidden_layers": 40,
            "layer_types": types, "hidden_size": 1536, "num_attention_heads": 12,
            "num_key_value_heads": 4, "mamba_n_heads": 48, "mamba_d_head": head_dim,
            "mamba_d_state": 128, "mamba_expand": 2});
        let expected =
            mixed(40, mamba2(48, 64, 128, 1, StateDtype::Bf16), full(4, 128), &[5, 15, 25, 35]);
        assert_eq!(layers(&config), expected);
    }
}

#[test]
fn bamba_gives_the_indices_of_its_attention() {
    assert_eq!(
        layers(&bamba_9b()),
        mixed(32, mamba2(128, 64, 128, 1, StateDtype::Bf16), full(8, 128), &[9, 18, 27])
    );
}

#[test]
fn look_alikes_are_refused() {
    for (model_type, nearest) in
        [("deepseek_v41", "deepseek_v4`"), ("gemma3n", "gemma3`"), ("kimi_k31", "kimi_k3`")]
    {
        assert_refused(
            &with(&llama_2_7b(), json!({"model_type": model_type})),
            &format!("model_type: unknown architecture `{model_type}`; the nearest is `{nearest}"),
        );
    }
    assert_refused(
        &json!({"model_type": "mllama", "text_config": llama_2_7b()}),
        "model_type: unknown architecture `mllama`",
    );
    assert_refused(
        &json!({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}),
        "text_config.model_type: unknown architecture `mistral4`",
    );
    for (changes, start) in [
        (
            json!({"architectures": ["DeepseekV41ForCausalLM"]}),
            "architectures: unknown architecture `DeepseekV41ForCausalLM`",
        ),
        (json!({"model_type": "llama", "index_topk": 2048}), "index_topk: cannot describe this"),
        (
            json!({"model_type": "kimi_linear", "dsa_config": {"index_topk": 8}}),
            "dsa_config: cannot",
        ),
        (json!({"num_kv_shared_layers": 15}), "num_kv_shared_layers: cannot describe"),
        (json!({"attention_chunk_size": 8192}), "attention_chunk_size: cannot describe"),
        (
            json!({"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}),
            "layer_types[0]: unknown layer type `indexed_attention`",
        ),
    ] {
        assert_refused(&with(&deepseek_v3(), changes), start);
    }
}

#[test]
fn bad_values_are_refused_with_their_path() {
    let llama = |changes| with(&llama_2_7b(), changes);
    let gemma = |text_config| json!({"model_type": "gemma3", "text_config": text_config});
    let pattern = |pattern: &str| nemotron(json!({"hybrid_override_pattern": pattern}));
    for (config, start) in [
        (json!([]), "expected a JSON object"),
        (json!({}), "missing key `model_type`"),
        (json!({"model_type": "llama"}), "missing key `num_hidden_layers`"),
        (llama(json!({"num_hidden_layers": u64::MAX})), "num_hidden_layers: 18446744073709551615"),
        (llama(json!({"num_attention_heads": 0})), "num_attention_heads: 0 is not a whole number"),
        (llama(json!({"head_dim": "128"})), "head_dim: \"128\" is not a whole number"),
        (llama(json!({"hidden_size": 8})), "num_attention_heads: 32 does not divide `hidden_size`"),
        (llama(json!({"num_key_value_heads": 5})), "num_key_value_heads: 5 does not divide"),
        (llama(json!({"torch_dtype": "int8"})), "torch_dtype: unknown dtype `int8`"),
        (llama(json!({"layer_types": [7]})), "layer_types[0]: invalid type"),
        (
            llama(json!({"layer_types": ["full_attention"]})),
            "layer_types: lists 1 layers, but `num_hidden_layers` is 32",
        ),
        (gemma(Value::Null), "missing key `text_config`"),
        (gemma(json!(3)), "text_config: expected a JSON object"),
        (gemma(json!({"model_type": "gemma3"})), "text_config.model_type: `gemma3` is no text"),
        (gemma(json!({"sliding_window_pattern": 0})), "text_config.sliding_window_pattern: 0 is"),
        (gemma(json!({"sliding_window": -1})), "text_config.sliding_window: -1 is"),
        (gemma(json!({"sliding_window": null})), "text_config.sliding_window: the model has"),
        (with(&deepseek_v3(), json!({"kv_lora_rank": null})), "missing key `kv_lora_rank`"),
        (with(&deepseek_v3(), json!({"kv_lora_rank": 65536})), "kv_lora_rank: bytes for each"),
        (with(&bamba_9b(), json!({"mamba_d_head": "big"})), "mamba_d_head: \"big\" is not"),
        (
            with(&bamba_9b(), json!({"attn_layer_indices": [32]})),
            "attn_layer_indices: 32 is outside 0 to 31",
        ),
        (nemotron(json!({})), "missing key `hybrid_override_pattern`"),
        (pattern("Mé"), "hybrid_override_pattern[1]: unknown layer type `é`"),
        (pattern(&"M".repeat(1025)), "hybrid_override_pattern: the model has 1025 layers"),
        (pattern("-E"), "hybrid_override_pattern: no layer keeps a cache"),
    ] {
        assert_refused(&config, start);
    }
    assert_eq!(
        read(&LLAMA.replace("8192", "NaN")).unwrap_err().to_string(),
        "hidden_size: \"NaN\" is not a whole number from 1 to 65536"
    );
}
