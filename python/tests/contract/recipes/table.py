"""The rows of the table of recipes in docs/vllm.md.

A row has those flags of its recipe (vllm-project/recipes, August 2026) that shape the cache, by
their names in vLLM's `EngineArgs`. `card` is the GPU that vLLM is made to see, by default an H100.
"""

from dataclasses import dataclass, field

from recipes import models

PROMPT = 700
"""The number of tokens in every row's prompt."""


def tp(size, **more):
    return {"tensor_parallel_size": size, **more}


def pp(size, **more):
    return {"pipeline_parallel_size": size, **more}


def dcp(size, interleave, **more):
    sizes = {"decode_context_parallel_size": size, "cp_kv_cache_interleave_size": interleave}
    return tp(size, **sizes, **more)


def drafter(method, tokens, model=None):
    settings = {"method": method, "num_speculative_tokens": tokens}
    return {"speculative_config": settings | ({"model": model} if model else {})}


@dataclass(frozen=True)
class Recipe:
    model: dict
    flags: dict = field(default_factory=dict)
    """For both engines."""
    prefiller: dict = field(default_factory=lambda: tp(2))
    decoder: dict = field(default_factory=lambda: pp(2))
    conv_layout: str = "SD"
    """`VLLM_SSM_CONV_STATE_LAYOUT`."""

    def in_words(self):
        """Its cells in the docs' table: the settings of both engines, and then those of each."""
        both = [*_words(self.flags), *["DS conv state"] * (self.conv_layout == "DS")]
        own = (_words({"tensor_parallel_size": 1} | it) for it in (self.prefiller, self.decoder))
        return [", ".join(words) for words in (both, *own)]


_WORDS = {
    "tensor_parallel_size": "TP {}",
    "pipeline_parallel_size": "PP {}",
    "decode_context_parallel_size": "DCP {}",
    "cp_kv_cache_interleave_size": "interleave {}",
    "card": "{}",
    "kv_cache_dtype": "{}",
    "block_size": "blocks of {}",
    "attention_config": "{0[indexer_kv_dtype]} indexer",
    "speculative_config": "drafts of {0[num_speculative_tokens]}",
    "enable_prefix_caching": "no prefix caching",
}


def _words(flags):
    return [words.format(flags[name]) for name, words in _WORDS.items() if name in flags]


_FP8 = {"kv_cache_dtype": "fp8"}
_PICTURES = {"language_model_only": False}
_UNCACHED = {"enable_prefix_caching": False}
_B200 = {"card": "B200"}
# A compressor's state has blocks of a few tokens, so a step needs many of them.
_V4 = _FP8 | {"block_size": 256, "num_gpu_blocks_override": 480, "max_num_batched_tokens": 256}
_V4_1 = _FP8 | {"num_gpu_blocks_override": 240}
_FP4_INDEXER = _B200 | {"attention_config": {"indexer_kv_dtype": "mxfp4"}}
_M3 = {"block_size": 128}
_FP8_INDEXER = _B200 | {"attention_config": {"indexer_kv_dtype": "fp8"}}
_TOKENSPEED = _B200 | _FP8 | {"attention_backend": "TOKENSPEED_MLA"}

RECIPES = {
    "Llama 3.3": Recipe(models.LLAMA_3, _FP8 | _UNCACHED, tp(4), _B200),
    "Qwen3": Recipe(models.QWEN3),
    "MiniMax M2.5": Recipe(models.MINIMAX_M2),
    "DeepSeek V3.1": Recipe(models.DEEPSEEK_V3, decoder=_B200),
    "GLM-4.7": Recipe(models.GLM_4),
    "GLM-4.7, MTP": Recipe(models.GLM_4, drafter("mtp", 1)),
    "Qwen3-Next": Recipe(models.QWEN3_NEXT),
    "Qwen3-Next, MTP": Recipe(models.QWEN3_NEXT, drafter("mtp", 2)),
    "Qwen3.5": Recipe(models.QWEN3_5),
    "Qwen3.5, MTP": Recipe(models.QWEN3_5, drafter("mtp", 3)),
    "Nemotron 3": Recipe(models.NEMOTRON_3, _FP8),
    "Nemotron 3, MTP": Recipe(models.NEMOTRON_3, _FP8 | drafter("mtp", 3)),
    "gpt-oss": Recipe(models.GPT_OSS),
    "gpt-oss, EAGLE3": Recipe(models.GPT_OSS, drafter("eagle3", 7, models.EAGLE3)),
    "Kimi K2": Recipe(models.KIMI_K2),
    "Kimi K2, DCP": Recipe(models.KIMI_K2, _FP8, dcp(8, 1), dcp(2, 16)),
    "Kimi K2.5, EAGLE3": Recipe(
        models.KIMI_K2_5, {"block_size": 64} | drafter("eagle3", 3, models.EAGLE3_MLA)
    ),
    "DeepSeek V3.2": Recipe(models.DEEPSEEK_V3_2, _FP8),
    "DeepSeek V3.2, MTP": Recipe(models.DEEPSEEK_V3_2, _B200 | _FP8 | drafter("mtp", 3)),
    "GLM-5": Recipe(models.GLM_5),
    "GLM-5, MTP": Recipe(models.GLM_5, drafter("mtp", 3)),
    "DeepSeek V4": Recipe(models.DEEPSEEK_V4, _V4),
    "DeepSeek V4, MTP": Recipe(models.DEEPSEEK_V4, _V4 | _FP4_INDEXER | drafter("mtp", 2)),
    "DeepSeek V4, DSpark": Recipe(models.DEEPSEEK_V4, _V4 | drafter("dspark", 7)),
    "DeepSeek V4.1": Recipe(models.DEEPSEEK_V4_1, _V4_1, decoder={}),
    "DeepSeek V4.1, no replay": Recipe(
        models.DEEPSEEK_V4_1, _V4_1 | {"swa_bounded_replay": False}, decoder={}
    ),
    "Kimi Linear": Recipe(models.KIMI_LINEAR),
    "Kimi Linear, DCP": Recipe(models.KIMI_LINEAR, {}, dcp(2, 1), dcp(4, 16)),
    "Kimi K3": Recipe(models.KIMI_K3, decoder=_UNCACHED, conv_layout="DS"),
    "Kimi K3, DCP": Recipe(models.KIMI_K3, _TOKENSPEED, dcp(4, 1), tp(2)),
    "Kimi K3, DSpark": Recipe(models.KIMI_K3, drafter("dspark", 8, models.K3_DSPARK)),
    "Llama 4": Recipe(models.LLAMA_4, _UNCACHED),
    "Gemma 3": Recipe(models.GEMMA_3),
    "Gemma 3, pictures": Recipe(models.GEMMA_3, _PICTURES, decoder=_B200),
    "Gemma 4": Recipe(models.GEMMA_4, prefiller=tp(4), decoder={}),
    "Gemma 4, pictures": Recipe(models.GEMMA_4, _PICTURES, decoder=_B200),
    "Gemma 4, drafter": Recipe(
        models.GEMMA_4, drafter("mtp", 4, models.GEMMA_4_ASSISTANT), decoder={}
    ),
    "MiniMax M3": Recipe(models.MINIMAX_M3, _M3),
    "MiniMax M3, EAGLE3": Recipe(
        models.MINIMAX_M3, _M3 | _FP8_INDEXER | drafter("eagle3", 3, models.EAGLE3)
    ),
}
