"""The rows of the table of recipes in docs/vllm-caches.md."""

from dataclasses import dataclass, field

from recipes import models

PROMPT = 700
"""The number of tokens in every row's prompt."""


@dataclass(frozen=True)
class Recipe:
    model: dict
    flags: dict = field(default_factory=dict)
    """For both engines."""
    prefiller: dict = field(default_factory=lambda: {"tensor_parallel_size": 2})
    decoder: dict = field(default_factory=lambda: {"pipeline_parallel_size": 2})


def tp(size, **more):
    return {"tensor_parallel_size": size, **more}


def mtp(tokens=2):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": tokens}}


def drafter(method, model=None, tokens=3):
    return {"speculative_config": {"method": method, "model": model, "num_speculative_tokens": tokens}}


_FP8 = {"kv_cache_dtype": "fp8"}
_PICTURES = {"language_model_only": False}
_B200 = {"card": "B200"}
_EAGLE3 = drafter("eagle3", models.EAGLE3)
_V4 = _FP8 | {"block_size": 256, "num_gpu_blocks_override": 480, "max_num_batched_tokens": 256}
_ALONE = {"decoder": {}}
_DCP = {"prefiller": tp(2, decode_context_parallel_size=2), "decoder": tp(4, decode_context_parallel_size=4, cp_kv_cache_interleave_size=16)}

RECIPES = {
    "Llama 3.3": Recipe(models.LLAMA_3, _FP8, tp(4), tp(1, **_B200)),
    "Qwen3": Recipe(models.QWEN3),
    "MiniMax M2.5": Recipe(models.MINIMAX_M2),
    "DeepSeek V3.1": Recipe(models.DEEPSEEK_V3, decoder=_B200),
    "GLM-4.7": Recipe(models.GLM_4),
    "GLM-4.7, MTP": Recipe(models.GLM_4, mtp(1)),
    "Qwen3-Next": Recipe(models.QWEN3_NEXT),
    "Qwen3-Next, MTP": Recipe(models.QWEN3_NEXT, mtp()),
    "Qwen3.5": Recipe(models.QWEN3_5),
    "Qwen3.5, MTP": Recipe(models.QWEN3_5, mtp()),
    "Nemotron 3": Recipe(models.NEMOTRON_3),
    "Nemotron 3, MTP": Recipe(models.NEMOTRON_3, mtp()),
    "gpt-oss": Recipe(models.GPT_OSS),
    "gpt-oss, EAGLE3": Recipe(models.GPT_OSS, _EAGLE3),
    "Kimi K2": Recipe(models.KIMI_K2),
    "Kimi K2, DCP": Recipe(models.KIMI_K2, **_DCP),
    "Kimi K2.5, EAGLE3": Recipe(models.KIMI_K2_5, drafter("eagle3", models.EAGLE3_MLA)),
    "DeepSeek V3.2": Recipe(models.DEEPSEEK_V3_2, _FP8),
    "DeepSeek V3.2, MTP": Recipe(models.DEEPSEEK_V3_2, mtp() | _B200 | _FP8),
    "GLM-5": Recipe(models.GLM_5),
    "GLM-5, MTP": Recipe(models.GLM_5, mtp()),
    "DeepSeek V4": Recipe(models.DEEPSEEK_V4, _V4),
    "DeepSeek V4, MTP": Recipe(models.DEEPSEEK_V4, _V4 | mtp()),
    "DeepSeek V4, DSpark": Recipe(models.DEEPSEEK_V4, _V4 | drafter("dspark")),
    "DeepSeek V4.1": Recipe(models.DEEPSEEK_V4_1, _FP8, **_ALONE),
    "DeepSeek V4.1, no replay": Recipe(models.DEEPSEEK_V4_1, _FP8 | {"swa_bounded_replay": False}, **_ALONE),
    "Kimi Linear": Recipe(models.KIMI_LINEAR),
    "Kimi Linear, DCP": Recipe(models.KIMI_LINEAR, **_DCP),
    "Kimi K3": Recipe(models.KIMI_K3),
    "Kimi K3, DCP": Recipe(models.KIMI_K3, **_DCP),
    "Kimi K3, DSpark": Recipe(models.KIMI_K3, drafter("dspark", models.K3_DSPARK)),
    "Llama 4": Recipe(models.LLAMA_4),
    "Gemma 3": Recipe(models.GEMMA_3),
    "Gemma 3, pictures": Recipe(models.GEMMA_3, _PICTURES, decoder=_B200),
    "Gemma 4": Recipe(models.GEMMA_4, prefiller=tp(4), **_ALONE),
    "Gemma 4, pictures": Recipe(models.GEMMA_4, _PICTURES, decoder=_B200),
    "Gemma 4, drafter": Recipe(models.GEMMA_4, drafter("mtp", models.GEMMA_4_ASSISTANT), **_ALONE),
    "MiniMax M3": Recipe(models.MINIMAX_M3, {"block_size": 128}),
    "MiniMax M3, EAGLE3": Recipe(models.MINIMAX_M3, {"block_size": 128} | _EAGLE3),
}
