"""Short configs of the recipes' architectures.

They have few layers and narrow weights. What shapes a cache is kept as the published models have
it: the kinds of layer, and the sizes of heads and latents, for which kernels are compiled.
Windows and attention chunks are shorter, so that a short prompt passes them.
"""

_COMMON = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "vocab_size": 32000,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "dtype": "bfloat16",
}
_EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
_MLA = {
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
_MTP = {"num_nextn_predict_layers": 1}
_GDN = {
    "head_dim": 256,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
_WINDOWS = ["sliding_attention", "full_attention"]
_PICTURES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}


def _model(architecture, model_type, *shared, **own):
    settings = {"architectures": [architecture], "model_type": model_type, **_COMMON}
    for more in (*shared, own):
        settings |= more
    return settings


def _with_pictures(architecture, model_type, text, **vision):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "text_config": text,
        "vision_config": vision,
    }


LLAMA_3 = _model("LlamaForCausalLM", "llama", head_dim=128)
QWEN3 = _model("Qwen3ForCausalLM", "qwen3", head_dim=128)
MINIMAX_M2 = _model(
    "MiniMaxM2ForCausalLM",
    "minimax_m2",
    head_dim=128,
    rotary_dim=64,
    num_local_experts=4,
    num_experts_per_tok=2,
    scoring_func="sigmoid",
    use_routing_bias=True,
    bos_token_id=1,
    eos_token_id=2,
)
DEEPSEEK_V3 = _model("DeepseekV3ForCausalLM", "deepseek_v3", _MLA, _EXPERTS, _MTP)
GLM_4 = _model(
    "Glm4MoeForCausalLM", "glm4_moe", _EXPERTS, _MTP, head_dim=128, first_k_dense_replace=0
)
QWEN3_NEXT = _model("Qwen3NextForCausalLM", "qwen3_next", _GDN, _MTP)
QWEN3_5 = _with_pictures(
    "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe",
    _model("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _GDN, mtp_num_hidden_layers=1),
    depth=1,
    out_hidden_size=256,
)
NEMOTRON_3 = _model(
    "NemotronHForCausalLM",
    "nemotron_h",
    _EXPERTS,
    _MTP,
    num_hidden_layers=4,
    hybrid_override_pattern="M*M*",
    mtp_hybrid_override_pattern="*E",
    head_dim=128,
    mamba_num_heads=8,
    mamba_head_dim=64,
    ssm_state_size=128,
    n_groups=2,
    conv_kernel=4,
    moe_shared_expert_intermediate_size=256,
)
GPT_OSS = _model(
    "GptOssForCausalLM",
    "gpt_oss",
    head_dim=64,
    layer_types=_WINDOWS,
    sliding_window=128,
    num_local_experts=4,
    num_experts_per_tok=2,
)
KIMI_K2 = _model("DeepseekV3ForCausalLM", "kimi_k2", _MLA, _EXPERTS)
KIMI_K2_5 = _with_pictures(
    "KimiK25ForConditionalGeneration", "kimi_k25", KIMI_K2, vt_num_hidden_layers=1
)
DEEPSEEK_V3_2 = _model("DeepseekV32ForCausalLM", "deepseek_v32", _MLA, _EXPERTS, _INDEXER, _MTP)
GLM_5 = _model(
    "GlmMoeDsaForCausalLM",
    "glm_moe_dsa",
    _MLA,
    _EXPERTS,
    _INDEXER,
    _MTP,
    qk_nope_head_dim=192,
    v_head_dim=256,
    index_n_heads=32,
)
DEEPSEEK_V4 = _model(
    "DeepseekV4ForCausalLM",
    "deepseek_v4",
    _EXPERTS,
    _INDEXER,
    _MTP,
    num_hidden_layers=3,
    compress_ratios=[0, 4, 128, 0],
    compress_rope_theta=160000,
    sliding_window=128,
    num_attention_heads=64,
    num_key_value_heads=1,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=256,
    o_lora_rank=256,
    o_groups=8,
    index_topk=512,
    hc_mult=4,
    hc_eps=1e-6,
    hc_sinkhorn_iters=20,
    num_hash_layers=0,
    scoring_func="sqrtsoftplus",
    swiglu_limit=10.0,
    dspark_target_layer_ids=[1, 2],
    dspark_markov_rank=64,
    dspark_block_size=3,
    dspark_noise_token_id=1,
)
DEEPSEEK_V4_1 = DEEPSEEK_V4 | {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    # At a multiple of 256, the model compiles kernels as it is built.
    "hidden_size": 384,
    "rope_theta": 10000,
    "rope_parameters": {"rope_type": "default"},
    "num_hidden_layers": 5,
    "compress_ratios": [0, 2, 2, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3],
}
KIMI_LINEAR = _model(
    "KimiLinearForCausalLM",
    "kimi_linear",
    _MLA,
    num_hidden_layers=4,
    q_lora_rank=None,
    mla_use_nope=True,
    linear_attn_config={
        "kda_layers": [1, 3],
        "full_attn_layers": [2, 4],
        "num_heads": 4,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
)
KIMI_K3 = _with_pictures(
    "KimiK3ForConditionalGeneration",
    "kimi_k3",
    KIMI_LINEAR
    | {
        "q_lora_rank": 256,
        "mla_use_output_gate": True,
        "attn_res_block_size": 2,
        "linear_attn_config": KIMI_LINEAR["linear_attn_config"]
        | {"use_full_rank_gate": True, "gate_lower_bound": -5.0},
    },
    vt_num_hidden_layers=1,
)
LLAMA_4 = _with_pictures(
    "Llama4ForConditionalGeneration",
    "llama4",
    _model(
        "Llama4ForCausalLM",
        "llama4_text",
        num_hidden_layers=4,
        head_dim=128,
        attention_chunk_size=384,
        intermediate_size_mlp=256,
        num_local_experts=4,
    ),
    **_PICTURES,
)
_GEMMA = {
    "head_dim": 256,
    "sliding_window": 128,
    "hidden_activation": "gelu_pytorch_tanh",
    "layer_types": _WINDOWS,
}
GEMMA_3 = _with_pictures(
    "Gemma3ForConditionalGeneration",
    "gemma3",
    _model("Gemma3ForCausalLM", "gemma3_text", _GEMMA),
    **_PICTURES,
)
_GEMMA_4_TEXT = _model(
    "Gemma4ForCausalLM",
    "gemma4_text",
    _GEMMA,
    num_hidden_layers=4,
    layer_types=_WINDOWS * 2,
    num_kv_shared_layers=2,
    num_key_value_heads=4,
    num_global_key_value_heads=2,
    global_head_dim=512,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
    use_bidirectional_attention="vision",
)
GEMMA_4 = _with_pictures("Gemma4ForConditionalGeneration", "gemma4", _GEMMA_4_TEXT, **_PICTURES)
MINIMAX_M3 = _model(
    "MiniMaxM3SparseForCausalLM",
    "minimax_m3_vl_text",
    _EXPERTS,
    head_dim=128,
    rotary_dim=64,
    num_attention_heads=64,
    num_key_value_heads=4,
    num_hidden_layers=3,
    num_local_experts=4,
    dense_intermediate_size=256,
    shared_intermediate_size=256,
    hidden_act="swigluoai",
    bos_token_id=1,
    eos_token_id=2,
    moe_layer_freq=[0, 1, 1],
    sparse_attention_config={
        "use_sparse_attention": True,
        "sparse_attention_freq": [0, 1, 1],
        "sparse_disable_index_value": [0, 1, 1],
        "sparse_block_size": 128,
        "sparse_index_dim": 128,
        "sparse_num_index_heads": 4,
        "sparse_topk_blocks": 16,
        "sparse_init_block": 0,
        "sparse_local_block": 1,
        "sparse_score_type": "max",
    },
)

# Drafters that have checkpoints of their own.
_EAGLE3 = {
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]},
}
EAGLE3 = _model("Eagle3LlamaForCausalLM", "llama", _EAGLE3, head_dim=64)
EAGLE3_MLA = _model("Eagle3DeepseekV2ForCausalLM", "kimi_k2", _MLA, _EXPERTS, _EAGLE3)
K3_DSPARK = _model(
    "K3DSparkModel",
    "k3_dspark",
    _MLA,
    num_hidden_layers=1,
    target_layer_ids=[1, 2],
    num_target_layers=2,
    target_hidden_size=256,
    markov_rank=64,
    mask_token_id=1,
)
GEMMA_4_ASSISTANT = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 256,
    "text_config": _GEMMA_4_TEXT
    | {"num_hidden_layers": 2, "layer_types": _WINDOWS, "vocab_size_per_layer_input": 0},
}
