"""Finds the features that the plugin does not support, and refuses them at start-up by name."""

from collections.abc import Iterator
from typing import Any

from kvrelay import Error
from kvrelay.vllm._config import registers_memory
from kvrelay.vllm._internals.groups import Group, is_non_causal
from kvrelay.vllm._internals.layers import is_prefix_lm, modules

_POLICIES = ("FullAttention", "SlidingWindow", "Mamba")
_DRAFTERS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")


def check_support(vllm_config: Any, groups: list[Group]) -> None:
    found = dict.fromkeys(
        [*_in_engine(vllm_config, groups), *_in_cache(groups), *_not_causal(vllm_config, groups)]
    )
    if found:
        raise Error(f"kvrelay does not support {'; '.join(found)}")


def _in_engine(config: Any, groups: list[Group]) -> Iterator[str]:
    for size in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(config.parallel_config, size) > 1:
            yield f"context parallelism ({size})"
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        yield "the external_launcher executor, which runs a scheduler on each rank"
    if config.model_config.enable_sleep_mode and registers_memory(config.kv_transfer_config):
        yield "sleep mode (enable_sleep_mode) with a connector that registers the cache's memory"
    if config.aux_output_config.enabled:
        yield "auxiliary outputs, such as routed experts"
    if config.model_config.is_diffusion:
        yield "diffusion models"
    if config.speculative_config is not None:
        method = config.speculative_config.method
        if method not in _DRAFTERS_WITHOUT_KV:
            yield f"speculative decoding by `{method}`, whose drafter has KV of its own"
        elif any(group.recurrent for group in groups):
            yield "speculative decoding with recurrent layers"


def _in_cache(groups: list[Group]) -> Iterator[str]:
    if not groups:
        yield "a model without a KV cache"
    for group in groups:
        if group.policy not in _POLICIES:
            yield f"cache groups of the kind {group.policy}"
        elif not group.transferable:
            yield f"a {group.policy} group that vLLM keeps out of transfers or of its prefix cache"
        elif not group.recurrent:
            for spec in group.specs.values():
                if spec.tokens_per_state != 1:
                    yield f"compressed KV (tokens_per_state {spec.tokens_per_state})"


def _not_causal(config: Any, groups: list[Group]) -> Iterator[str]:
    """If a token attends to later ones, two prompts with the same prefix have different KV."""
    model = config.model_config
    layers = modules(config).values()
    specs = (spec for group in groups for spec in group.specs.values())
    signs = {
        "a prefix LM": any(map(is_prefix_lm, layers))
        or any(map(is_non_causal, specs))
        or "PrefixLM" in str(config.scheduler_config.scheduler_cls),
        "is_causal is false in the model's config": any(
            settings.to_dict().get("is_causal") is False
            for settings in (model.hf_config, model.hf_text_config)
        ),
        "use_non_causal": config.attention_config.use_non_causal,
    }
    return (f"attention that is not causal ({sign})" for sign, seen in signs.items() if seen)
