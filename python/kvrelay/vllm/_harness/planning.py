"""Declares layers' caches to vLLM and has it plan them, in the way of the installed release.

From 0.35 on, a layer gives vLLM a spec of its pages and the class of their manager. Before that, it
gave only a spec, whose class chose the manager.
"""

from dataclasses import replace
from typing import Any

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

try:
    from vllm.v1.core import kv_cache_planning as planner
except ImportError:
    planner = kv_cache_utils

LAYERS_NAME_MANAGERS = hasattr(specs, "KVCacheLayerConfig")


def attention(kind: str, page: dict[str, Any], **params: Any) -> Any:
    """An attention layer's cache. `kind` is a manager's name, such as `SlidingWindow`."""
    if not LAYERS_NAME_MANAGERS:
        return getattr(specs, f"{kind}Spec")(**page, **params)
    return getattr(managers, f"{kind}Manager").layer_config(specs.AttentionSpec(**page), **params)


def latent_attention(page: dict[str, Any]) -> Any:
    spec = specs.MLAAttentionSpec(**page)
    return managers.FullAttentionManager.layer_config(spec) if LAYERS_NAME_MANAGERS else spec


def recurrent(page: dict[str, Any], caching: bool, drafts: int = 0) -> Any:
    if not LAYERS_NAME_MANAGERS:
        mode = "align" if caching else "none"
        return specs.MambaSpec(**page, mamba_cache_mode=mode, num_speculative_blocks=drafts)
    spec = specs.MambaSpec(**page)
    return managers.MambaManager.layer_config(
        spec, enable_prefix_caching=caching, num_speculative_blocks=drafts
    )


def of_drafter(layer_cache: Any) -> Any:
    """Marks a layer's cache as a drafter's, in the releases that have such a mark."""
    return replace(layer_cache, is_draft=True) if hasattr(layer_cache, "is_draft") else layer_cache


def spec_of(layer_cache: Any) -> Any:
    """The spec of the pages, in what one of the functions above has returned."""
    return layer_cache.spec if LAYERS_NAME_MANAGERS else layer_cache


def plan(vllm_config: Any, layers: list[dict[str, Any]]) -> tuple[Any, list[Any]]:
    """The `KVCacheConfig` of the scheduler and those of the ranks, from each rank's layers."""
    arguments = [vllm_config, layers, [1 << 30] * len(layers)]
    if not LAYERS_NAME_MANAGERS:
        managers.register_all_kvcache_specs(vllm_config)
    if hasattr(planner, "get_global_kv_cache_groups"):
        arguments.append(planner.get_global_kv_cache_groups(vllm_config, layers))
    if hasattr(planner, "plan_kv_cache"):
        of_scheduler, of_ranks = planner.plan_kv_cache(*arguments)
    else:
        of_ranks = planner.get_kv_cache_configs(*arguments)
        for config in of_ranks:
            config.kv_cache_layout = vllm_config.cache_config.kv_cache_layout
        of_scheduler = kv_cache_utils.generate_scheduler_kv_cache_config(of_ranks)
    return of_scheduler, of_ranks
