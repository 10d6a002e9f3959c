//! A model's own MTP layers, and drafters with a file of their own.

use kvrelay::Result;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use super::sizes::{
    bytes_by_rule, deepseek_v4, deepseek_v32, kimi_linear, mimo_v2, minimax_m3, step,
};
use super::{deepseek_v3, full, llama_2_7b, mla, model, n, nemotron, sliding, with};
use crate::LayerKind;
use crate::hugging_face::read_drafter;

fn mtp(config: &Value) -> Result<Vec<LayerKind>> {
    let model = model(config).with_drafter(None, n(2))?.for_engine(None, None)?;
    Ok(model.drafter.unwrap().layers)
}

fn with_mtp(config: &Value, layers: u64) -> Value {
    with(config, json!({"num_nextn_predict_layers": layers}))
}

#[test]
fn mtp_is_off_until_it_is_asked_for() {
    let off = model(&deepseek_v3());
    assert_eq!((off.layers.len(), off.drafter.is_some()), (61, false));
    assert!(off.notes(None)[0].contains("--speculative-tokens"));
    let on = off.with_drafter(None, n(3)).unwrap();
    assert_eq!((on.layers.len(), on.notes(None).len()), (61, 0));
    assert_eq!(on.drafter.unwrap().speculative_tokens.get(), 3);
    assert!(model(&with_mtp(&deepseek_v3(), 0)).notes(None).is_empty());
}

#[test]
fn each_family_has_the_mtp_layers_that_vllm_builds() {
    let qwen = |model_type, changes| {
        let sizes = json!({"model_type": model_type, "num_hidden_layers": 4,
            "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256});
        with(&sizes, changes)
    };
    let nemotron =
        |changes| with_mtp(&with(&nemotron(json!({"hybrid_override_pattern": "M"})), changes), 1);
    let types = ["full_attention", "sliding_attention", "sliding_attention", "sliding_attention"];
    for (config, expected) in [
        (deepseek_v3(), vec![mla(1152)]),
        (with(&deepseek_v3(), json!({"num_mtp_layers": 2})), vec![mla(1152); 2]),
        (with(&deepseek_v32(), json!({"index_topk_freq": 1000})), vec![mla(1152), mla(132)]),
        (with_mtp(&kimi_linear(), 1), vec![mla(1152)]),
        (qwen("qwen3_next", json!({})), vec![full(2, 256)]),
        (qwen("qwen3_5_text", json!({"mtp_num_hidden_layers": 2})), vec![full(2, 256); 2]),
        (qwen("qwen3_5_moe_text", json!({})), vec![full(2, 256)]),
        (with_mtp(&qwen("mimo", json!({})), 1), vec![full(2, 256)]),
        (nemotron(json!({})), vec![full(8, 128)]),
        (nemotron(json!({"mtp_hybrid_override_pattern": "*E*"})), vec![full(8, 128); 2]),
        (nemotron(json!({"mtp_layers_block_type": ["attention", "moe"]})), vec![full(8, 128)]),
        (with(&minimax_m3(), json!({"num_mtp_modules": 3})), [full(4, 128), mla(128)].repeat(3)),
        (with_mtp(&with(&step(), json!({"layer_types": types})), 1), vec![sliding(4, 128, 512)]),
        (with_mtp(&with(&step(), json!({"mtp_layer_types": [types[0]]})), 1), vec![full(4, 128)]),
    ] {
        assert_eq!(mtp(&config).unwrap(), expected, "{config}");
    }
    for (config, rule, bytes_of_a_token) in
        [(deepseek_v4(), "window 96", 584), (with_mtp(&mimo_v2(), 3), "window 128", 8 * 320 * 2)]
    {
        let found = bytes_by_rule(&mtp(&config).unwrap(), model(&config).dtype);
        assert_eq!(found, [(rule.to_owned(), 128 * bytes_of_a_token)].into());
    }
}

#[test]
fn mtp_layers_that_are_absent_or_not_described_are_refused_only_when_asked_for() {
    let minimax_m2 = with(&llama_2_7b(), json!({"model_type": "minimax_m2", "num_mtp_modules": 3}));
    for (config, words) in [
        (llama_2_7b(), "has no MTP layers that vLLM runs"),
        (minimax_m2, "has no MTP layers that vLLM runs"),
        (with_mtp(&deepseek_v3(), 0), "has no MTP layers that vLLM runs"),
        (with_mtp(&deepseek_v3(), 5000), "num_nextn_predict_layers: 5000 is not"),
        (with_mtp(&deepseek_v32(), 1000), "the drafter: the model has 2000 layers"),
        (with_mtp(&step(), 3), "neither this list nor `mtp_layer_types` gives the types"),
    ] {
        let error = mtp(&config).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_drafter_may_be_an_eagle_or_a_whole_model() {
    let read = |config: &Value| read_drafter(&config.to_string());
    let layer = json!({"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 2880,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64});
    let eagle3 = with(&layer, json!({"architectures": ["LlamaForCausalLMEagle3"]}));
    let speculator =
        |method| json!({"speculators_model_type": method, "transformer_layer_config": layer});
    for config in [&layer, &eagle3, &speculator("eagle3")] {
        assert_eq!(read(config).unwrap(), [full(8, 64)]);
    }
    let latent = json!({"architectures": ["Eagle3DeepseekV2ForCausalLM"], "num_hidden_layers": 1,
        "kv_lora_rank": 256});
    assert_eq!(bytes_by_rule(&read(&latent).unwrap(), crate::KvDtype::Bf16)["full"], 128 * 640);

    let error = read(&speculator("dflash")).unwrap_err().to_string();
    assert!(error.starts_with("speculators_model_type: unknown drafter `dflash`"), "{error}");
    super::assert_refused(&eagle3, "architectures: unknown architecture `LlamaForCausalLMEagle3`");
}
