//! `kvrelay check` shows the plan.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::harness::{Folder, Outcome, assert_figures, example, number, with};
use crate::scenarios::kv_bytes;

fn plan(scenario: &Value) -> Value {
    Folder::new(scenario).kvrelay("check scenario.json --json").json()
}

fn llama() -> Value {
    example("llama70b-tp4-to-tp1", "TcpConnector")
}

#[test]
fn one_decode_rank_reads_two_heads_from_each_of_four() {
    let plan = plan(&llama());
    assert_eq!(plan["bytes"], 1999 * 80 * kv_bytes(8, 128));
    assert_eq!(plan["ranks"].as_array().unwrap().len(), 1);
    let reads = plan["ranks"][0]["reads"].as_array().unwrap().iter();
    let found = reads.map(|read| json!([read["prefill_rank"], read["shards"], read["bytes"]]));
    let expected = (0..4).map(|rank| {
        let shards = json!([{
            "layers": [{"start": 0, "end": 80}],
            "parts": ["k", "v"],
            "heads": {"start": 2 * rank, "end": 2 * rank + 2},
        }]);
        json!([rank, shards, 1999 * 80 * kv_bytes(2, 128)])
    });
    assert_eq!(Value::from_iter(found), Value::from_iter(expected));
}

#[test]
fn the_figures_follow_the_prompt_length_asked_for() {
    let plan = Folder::new(llama()).kvrelay("check scenario.json --json --tokens 17").json();
    assert_eq!(plan["bytes"], 16 * 80 * kv_bytes(8, 128));
}

#[test]
fn nemotron_has_131_and_261_kernel_blocks_to_a_logical_one() {
    let plan = plan(&example("nemotron-tp4-to-tp1", "TcpConnector"));
    let sizes = ["prefill", "decode"].map(|side| {
        ["kernel_blocks_per_logical", "logical_block_size"]
            .map(|figure| number(&plan[side], &format!("/{figure}")))
    });
    assert_eq!(sizes, [[131, 131 * 16], [261, 261 * 16]]);
}

#[test]
fn only_unlike_pages_are_reshaped() {
    let alike = with(llama(), "/prefill/tp", json!(1));
    let transposed = with(alike.clone(), "/decode/layout", json!("k_transposed"));
    for (scenario, reshape, words) in
        [(alike, false, "with no reshaping"), (transposed, true, "reshaped on the decoder")]
    {
        assert_eq!(plan(&scenario)["reshape"], reshape);
        assert!(Folder::new(scenario).kvrelay("check scenario.json").text().contains(words));
    }
}

#[test]
fn a_person_gets_the_plan_in_words() {
    for (name, words) in [
        ("llama70b-tp4-to-tp1", "The engines pair. A prompt of 2,000 tokens moves 624.69 MiB"),
        ("llama70b-tp4-to-tp1", "from prefill rank 3: 156.17 MiB"),
        ("llama70b-tp4-to-tp1", "heads 6-7 of k, v in layers 0-79"),
        ("nemotron-tp4-to-tp1", "blocks of 16 tokens, 261 to a logical block of 4176"),
        ("hybrid-offload", "there is nothing to pair"),
    ] {
        let outcome = Folder::new(example(name, "TcpConnector")).kvrelay("check scenario.json");
        assert!(outcome.text().contains(words), "{words}: {}", outcome.text());
    }
}

#[test]
fn a_pool_far_larger_than_memory_is_checked_but_not_run() {
    let blocks: u64 = 20_000_000;
    let huge = with(llama(), "/decode/num_blocks", json!(blocks));
    assert_eq!(plan(&huge)["decode"]["pool_bytes"], blocks * 16 * 80 * kv_bytes(8, 128));
    Folder::new(huge)
        .kvrelay("run scenario.json --json")
        .assert_refused(&["decode.num_blocks is 20000000", "this machine has"]);
}

#[test]
fn a_connectors_config_in_place_of_a_scenario_is_sent_to_conform() {
    Folder::new(json!({"kv_connector": "TcpConnector"}))
        .kvrelay("check scenario.json")
        .assert_refused(&["not a scenario", "kvrelay conform"]);
}

#[test]
fn a_servers_address_without_a_scheme_gets_a_warning() {
    for (url, is_warned) in [("127.0.0.1:6379", true), ("./kv", false), ("file://kv:1", false)] {
        let store =
            json!({"kv_connector": "StoreConnector", "kv_connector_extra_config": {"url": url}});
        let folder = Folder::new(with(llama(), "/decode/kv_transfer_config", store));
        let output = folder.command("check scenario.json").output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(stderr.contains("is taken as a directory"), is_warned, "{url}: {stderr}");
    }
}

#[test]
fn a_published_model_is_checked_from_the_command_line() {
    let config = include_str!("../../../examples/models/llama-3.1-70b.json");
    let folder = Folder::new("").with_file("config.json", config);
    let check =
        |engines: &str| folder.kvrelay(&format!("check --model config.json {engines} --json"));
    let plan = check("--prefill tp=4,block_size=32 --decode tp=1,block_size=16").json();
    assert_eq!(
        [number(&plan, "/prefill/block_size"), number(&plan, "/decode/block_size")],
        [32, 16]
    );
    assert_eq!(plan["bytes"], 1999 * 80 * kv_bytes(8, 128));
    check("--prefill tp=3").assert_refused(&["prefill", "kv_heads is 8 and tp is 3"]);
    check("--decode blocksize=16").assert_refused(&["decode.blocksize", "`block_size`"]);
}

/// Checks a published model with `arguments`, for a prompt whose first 1,000 tokens are handed off.
fn check_model(config: &Value, arguments: &str) -> Outcome {
    let arguments = format!("check --model config.json --tokens 1001 {arguments}");
    Folder::new("").with_file("config.json", config.to_string()).kvrelay(arguments.trim())
}

fn deepseek(model_type: &str) -> Value {
    json!({"model_type": model_type, "num_hidden_layers": 2, "kv_lora_rank": 512,
        "qk_rope_head_dim": 64, "num_nextn_predict_layers": 1})
}

fn small_qwen3() -> Value {
    json!({"model_type": "qwen3", "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 16})
}

/// Short configs, each with the bytes that vLLM's cache needs in order to resume after 1,000 tokens.
fn published_models() -> Vec<(Value, u64)> {
    let v4 = json!({"model_type": "deepseek_v4", "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128, 0]});
    let v4_bytes = 3 * 127 * 584 + 250 * (584 + 132) + 7 * 584 + 7 * (8192 + 2048) + 127 * 4096;
    let kimi = json!({"model_type": "kimi_linear", "num_hidden_layers": 2, "kv_lora_rank": 32,
        "qk_rope_head_dim": 16, "linear_attn_config": {"kda_layers": [1], "num_heads": 2,
        "head_dim": 16, "short_conv_kernel_size": 4}});
    let llama4 = json!({"model_type": "llama4_text", "num_hidden_layers": 4, "head_dim": 16,
        "num_attention_heads": 2, "num_key_value_heads": 2, "attention_chunk_size": 256});
    let mimo = json!({"model_type": "mimo_v2_flash", "num_hidden_layers": 2, "head_dim": 24,
        "num_attention_heads": 4, "num_key_value_heads": 2, "v_head_dim": 16,
        "hybrid_layer_pattern": [0, 1], "sliding_window_size": 128, "swa_head_dim": 24,
        "swa_v_head_dim": 16, "swa_num_key_value_heads": 4});
    let minimax = json!({"model_type": "minimax_m3", "num_hidden_layers": 2, "head_dim": 16,
        "num_attention_heads": 4, "num_key_value_heads": 2,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1], "sparse_index_dim": 8}});
    let nemotron = json!({"model_type": "nemotron_h", "hybrid_override_pattern": "M*",
        "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "mamba_num_heads": 4,
        "mamba_head_dim": 8, "ssm_state_size": 16, "n_groups": 2, "mamba_ssm_cache_dtype": "float16"});
    let nvfp4 = json!({"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"});
    vec![
        (deepseek("deepseek_v32"), 1000 * 2 * (1152 + 132)),
        (v4, v4_bytes),
        (kimi, 1000 * 96 + 3 * 96 * 2 + 2 * 16 * 16 * 4),
        (llama4, (1000 + 3 * (1000 - 768)) * kv_bytes(2, 16)),
        (mimo, (1000 * 2 + 127 * 4) * (24 + 16) * 2),
        (minimax, 1000 * (2 * kv_bytes(2, 16) + 16)),
        (nemotron, 1000 * kv_bytes(2, 16) + 3 * (32 + 2 * 32) * 2 + 32 * 16 * 2),
        (with(small_qwen3(), "/quantization_config", nvfp4), 1000 * 2 * 2 * 2 * 9),
    ]
}

#[test]
fn a_published_model_moves_the_bytes_of_vllms_cache_in_a_check_and_in_a_run() {
    let stack = json!({"kv_connector": "TcpConnector"});
    let scenario = json!({
        "model": "config.json",
        "prefill": {"tp": 2, "kv_transfer_config": stack},
        "decode": {"prefix_caching": false, "kv_transfer_config": stack},
        "workload": {"requests": [{"prompt_tokens": 1001}]},
    });
    for (config, bytes) in published_models() {
        assert_eq!(
            check_model(&config, "--prefill tp=2 --json").json()["bytes"],
            bytes,
            "{config}"
        );
        let folder = Folder::new(&scenario).with_file("config.json", config.to_string());
        let report = folder.kvrelay("run scenario.json --json").flawless_report();
        assert_figures(&report, &[("TcpConnector", 1000)], 1, bytes);
    }
}

#[test]
fn an_engine_that_names_no_block_size_gets_vllms_for_the_model() {
    let config = deepseek("deepseek_v32");
    let sizes = |plan: Value| ["prefill", "decode"].map(|side| number(&plan[side], "/block_size"));
    assert_eq!(sizes(check_model(&config, "--decode block_size=16 --json").json()), [64, 16]);
    let scenario = json!({"model": "config.json", "prefill": {"block_size": 16}, "decode": {}});
    let folder = Folder::new(scenario).with_file("config.json", config.to_string());
    assert_eq!(sizes(folder.kvrelay("check scenario.json --json").json()), [16, 64]);
}

#[test]
fn the_engines_dtypes_override_the_files() {
    let both = |keys: &str| format!("--prefill {keys} --decode {keys} --json");
    let plan = check_model(&deepseek("deepseek_v3"), &both("kv_cache_dtype=fp8")).json();
    assert_eq!(plan["bytes"], 1000 * 2 * 576);
    assert_eq!(plan["decode"]["kv_cache_dtype"], "fp8");

    let mamba = json!({"model_type": "nemotron_h", "hybrid_override_pattern": "M",
        "num_attention_heads": 8});
    let (conv, temporal) = ((8192 + 2 * 8 * 128) * 3 * 2, 128 * 64 * 128);
    assert_eq!(check_model(&mamba, "--json").json()["bytes"], conv + temporal * 4);
    let halved = check_model(&mamba, &both("mamba_ssm_cache_dtype=f16"));
    assert_eq!(halved.json()["bytes"], conv + temporal * 2);
    check_model(&mamba, "--decode mamba_ssm_cache_dtype=f16").assert_refused(&["f32", "f16"]);
}

#[test]
fn the_quantisation_is_also_read_from_the_file_beside_the_config() {
    let beside = json!({"producer": {"name": "modelopt"},
        "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}});
    let folder = Folder::new("")
        .with_file("config.json", small_qwen3().to_string())
        .with_file("other.json", small_qwen3().to_string())
        .with_file("hf_quant_config.json", beside.to_string());
    let bytes =
        |file| number(&folder.kvrelay(&format!("check --model {file} --json")).json(), "/bytes");
    let in_bf16 = 1999 * 2 * kv_bytes(2, 16);
    assert_eq!([bytes("config.json"), bytes("other.json")], [in_bf16 / 2, in_bf16]);
    let broken = folder.with_file("hf_quant_config.json", "{");
    broken.kvrelay("check --model config.json").assert_refused(&["hf_quant_config.json"]);
}

#[test]
fn a_drafter_counts_only_when_it_is_turned_on() {
    let config = deepseek("deepseek_v3");
    let figures = |plan: Value| {
        ["/draft_layers", "/speculative_tokens", "/bytes"].map(|at| number(&plan, at))
    };
    assert_eq!(figures(check_model(&config, "--json").json()), [0, 0, 1000 * 2 * 1152]);
    assert!(check_model(&config, "").text().contains("MTP layers are off"));

    let mtp = check_model(&config, "--speculative-tokens 3 --json").json();
    assert_eq!(figures(mtp), [1, 3, 1000 * 3 * 1152]);

    let model = json!({"config": "config.json", "drafter": {"config": "draft.json"}});
    let folder = Folder::new(json!({"model": model, "prefill": {}, "decode": {}}))
        .with_file("config.json", config.to_string())
        .with_file("draft.json", small_qwen3().to_string());
    for source in ["scenario.json", "--model config.json --drafter draft.json"] {
        let plan = folder.kvrelay(&format!("check {source} --tokens 1001 --json")).json();
        assert_eq!(figures(plan), [2, 1, 1000 * 2 * (1152 + kv_bytes(2, 16))]);
    }
    folder
        .kvrelay("check --model draft.json --speculative-tokens 1")
        .assert_refused(&["no MTP layers", "--drafter"]);
    folder
        .kvrelay("check scenario.json --speculative-tokens 1")
        .assert_refused(&["--speculative-tokens"]);
}
