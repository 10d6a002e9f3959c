"""Says which caches must still be described as the first releases of kvrelay described them.

Those releases ran in vLLM 0.32 and 0.35, and took more pages to be opaque. Such an engine pairs
only with a description like its own, and its stored objects are named by that description. So in
those two releases of vLLM a cache that they supported keeps it, unless `legacy_packings` is false.
"""

from typing import Any

from kvrelay.vllm._internals.groups import Group
from kvrelay.vllm._releases import release

BACKENDS = {
    "CPU_ATTN/vec",
    "CUTLASS_MLA",
    "FLASH_ATTN",
    "FLASH_ATTN_MLA",
    "FLASHINFER",
    "FLASHINFER_MLA",
    "FLASHMLA",
    "FLEX_ATTENTION",
    "TRITON_ATTN",
    "TRITON_MLA",
}
"""The attention backends whose pages they described."""
RECURRENT_MODULES = {("MAMBA2", "MambaMixer2"), ("GDN_ATTN", "QwenGatedDeltaNetAttention")}

_VLLM_RELEASES = ("0.32", "0.35")
_GROUPS = ("FullAttention", "MLAAttention", "SlidingWindow", "Mamba")
_DRAFTERS = ("ngram", "ngram_gpu", "suffix")


def was_supported(vllm_config: Any, groups: list[Group]) -> bool:
    parallel, speculation = vllm_config.parallel_config, vllm_config.speculative_config
    recurrent = any(group.recurrent for group in groups)
    specs = [spec for group in groups if not group.recurrent for spec in group.specs.values()]
    return (
        release() in _VLLM_RELEASES
        and parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1
        and (speculation is None or (speculation.method in _DRAFTERS and not recurrent))
        and all(group.kind in _GROUPS and group.prefix_cacheable for group in groups)
        and all(spec.tokens_per_state == 1 for spec in specs)
        # A pipeline stage of this model may have none of its compressed layers.
        and not any(getattr(spec, "model_version", None) == "deepseek_v4" for spec in specs)
    )
