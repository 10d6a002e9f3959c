"""The modules of a model's layers, and their attention backends."""

import re
from typing import Any

import torch
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

__all__ = ["is_conv_state_dim_first"]


def modules(vllm_config: Any) -> dict[str, Any]:
    """The module of each layer that has a cache, by the layer's name. A scheduler has none."""
    by_name: dict[str, Any] = vllm_config.compilation_config.static_forward_context
    return by_name


def is_prefix_lm(module: Any) -> bool:
    return isinstance(module, PrefillPrefixLMAttention)


def cpu_instruction_set(vllm_config: Any, kernel_block_size: int, head_size: int) -> str:
    """The kernels that vLLM's CPU backend picks for a layer, such as `vec` or `amx`."""
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    dtype, cache_dtype = vllm_config.model_config.dtype, vllm_config.cache_config.cache_dtype
    return str(_get_attn_isa(dtype, kernel_block_size, head_size, cache_dtype))


def bound_cache(module: Any) -> torch.Tensor | None:
    """The view of an attention layer's cache that its kernels get, with rows on its last axis but
    one. Its kernel blocks can be smaller than those of the view that a connector gets."""
    cache = getattr(module, "kv_cache", None)
    return cache if isinstance(cache, torch.Tensor) and cache.dim() in (3, 4) else None


def cache_dtype(vllm_config: Any, module: Any) -> str:
    """The layer's `--kv-cache-dtype`. A drafter's layers, for one, can have their own."""
    own = getattr(module, "kv_cache_dtype", None)
    return own if isinstance(own, str) else str(vllm_config.cache_config.cache_dtype)


def models_of(vllm_config: Any, module: Any) -> list[Any]:
    """The `ModelConfig`s that a layer may belong to: the target's, the drafter's, or either."""
    target = vllm_config.model_config
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    if draft is None or draft is target:
        return [target]
    # Only the GPU's second model runner is sure to mark a drafter's layers.
    marked = any(getattr(it, "is_draft_layer", False) for it in modules(vllm_config).values())
    if not marked:
        return [target, draft]
    return [draft if getattr(module, "is_draft_layer", False) else target]


def kv_heads_of_layer(model_config: Any, layer_name: str) -> int | None:
    """A layer's KV heads in the whole model, if the model's config lists them layer by layer."""
    architecture = model_config.model_arch_config
    index = re.search(r"\blayers\.(\d+)\.", layer_name)
    layers = getattr(architecture, "per_layer_overrides", None) or ()
    if index is None or int(index[1]) >= len(layers):
        return None
    return int(architecture[int(index[1])].total_num_kv_heads)


def indexer_scales_are_exponents() -> bool:
    """Whether an fp8 indexer keeps a scale as four UE8M0 bytes, as on Blackwell, or as a float."""
    from vllm.utils import deep_gemm

    uses_them = getattr(deep_gemm, "mqa_logits_use_mx_scales", None)
    return uses_them is not None and bool(uses_them())


def indexer_is_shuffled(module: Any) -> bool:
    return bool(getattr(module, "uses_shuffled_layout", False))


def can_write_kv(module: Any) -> bool:
    """Whether the layer's backend writes K and V to the cache in a call of its own."""
    backend = module.get_attn_backend()
    separate = not getattr(backend, "forward_includes_kv_cache_update", True)
    return separate and hasattr(getattr(module, "impl", None), "do_kv_cache_update")


def write_kv(module: Any, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor) -> None:
    """Has the layer's backend write `[token, head, channel]` tensors, as it does in each step."""
    module.impl.do_kv_cache_update(module, key, value, module.kv_cache, slots)
