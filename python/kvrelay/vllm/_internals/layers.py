"""The modules of a model's layers, and their attention backends."""

from typing import Any

from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

__all__ = ["cpu_instruction_set", "is_conv_state_dim_first", "is_prefix_lm", "modules"]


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
