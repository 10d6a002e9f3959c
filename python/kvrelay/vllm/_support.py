"""Finds what the plugin does not support, and refuses it at start-up with the way to avoid it."""

from collections.abc import Iterator
from typing import Any

from kvrelay import Error
from kvrelay.vllm import _context_parallel
from kvrelay.vllm._config import registers_memory
from kvrelay.vllm._internals import layers
from kvrelay.vllm._internals.groups import Group, holds_hidden_states, is_non_causal

_POLICIES = ("FullAttention", "SlidingWindow", "ChunkedLocalAttention", "CircularBuffer", "Mamba")
_NO_CONNECTOR = "serve this model without --kv-transfer-config"
_OTHER_VLLM = "upgrade kvrelay, or use a release of vLLM that it has been tested with"
_REFUSED_POLICIES = {
    "CrossAttention": f"cross-attention, which encoder-decoder models have ({_NO_CONNECTOR})",
    "RSWA": f"R-SWA attention, whose KV depends on where the prompt ends ({_NO_CONNECTOR})",
    "HiSparse": "HiSparse (remove hisparse_config from --attention-config)",
}


def check_support(vllm_config: Any, groups: list[Group]) -> None:
    found = dict.fromkeys(
        [
            *_in_engine(vllm_config),
            *_in_cache(groups),
            *_replayed_media(vllm_config, groups),
            *_not_causal(vllm_config, groups),
        ]
    )
    if found:
        raise Error(f"kvrelay does not support {'; '.join(found)}")


def _in_engine(config: Any) -> Iterator[str]:
    yield from _context_parallel.unsupported(config.parallel_config)
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        yield (
            "the external_launcher executor, which runs a scheduler on each rank "
            "(set --distributed-executor-backend to mp or ray)"
        )
    if config.model_config.enable_sleep_mode and registers_memory(config.kv_transfer_config):
        yield (
            "sleep mode with a connector that registers the cache's memory "
            "(if the engine never sleeps, replace --enable-sleep-mode with "
            "--enable-cumem-allocator. Otherwise use TcpConnector)"
        )
    if config.aux_output_config.enabled:
        yield (
            "auxiliary outputs, such as routed experts "
            "(remove --aux-output-config and --enable-return-routed-experts)"
        )
    if config.model_config.is_diffusion:
        yield f"diffusion models ({_NO_CONNECTOR})"


def _in_cache(groups: list[Group]) -> Iterator[str]:
    if not groups:
        yield f"a model without a KV cache ({_NO_CONNECTOR})"
    elif all(group.rebuilt for group in groups):
        yield "a cache that vLLM computes again after every hit (set --no-swa-bounded-replay)"
    # HiSparse also changes groups of ordinary kinds, which need no message of their own.
    hisparse = any(group.policy.startswith("HiSparse") for group in groups)
    for group in groups:
        if refusal := _REFUSED_POLICIES.get("HiSparse" if hisparse else group.policy):
            yield refusal
        elif any(map(holds_hidden_states, group.specs.values())):
            yield "the speculative method extract_hidden_states (remove --speculative-config)"
        elif group.policy not in _POLICIES:
            yield f"cache groups of the kind {group.kind} ({_OTHER_VLLM})"
        else:
            yield from _in_group(group)


def _in_group(group: Group) -> Iterator[str]:
    for field in group.unhandled_fields:
        yield f"the unknown cache setting {field} ({_OTHER_VLLM})"
    if not (group.transferable and (group.prefix_cacheable or group.rebuilt)):
        yield (
            f"a {group.kind} group that vLLM keeps out of transfers or of its prefix cache "
            f"({_NO_CONNECTOR})"
        )
    if not (group.recurrent or group.rebuilt):
        for spec in group.specs.values():
            if spec.tokens_per_state < 1 or spec.tokens_per_state % 1:
                yield f"KV with a tokens_per_state of {spec.tokens_per_state} ({_NO_CONNECTOR})"


def _replayed_media(config: Any, groups: list[Group]) -> Iterator[str]:
    extra = config.kv_transfer_config.kv_connector_extra_config
    if extra.get("media_on_prefiller_only") and any(group.replayed for group in groups):
        yield (
            "media_on_prefiller_only with a window that vLLM computes again after a hit, which may "
            "have media that the decoder lacks (set --no-swa-bounded-replay on both engines)"
        )


def _not_causal(config: Any, groups: list[Group]) -> Iterator[str]:
    """If a token attends to later ones, two prompts with the same prefix have different KV."""
    model = config.model_config
    specs = (spec for group in groups for spec in group.specs.values())
    signs = {
        f"a prefix LM: {_NO_CONNECTOR}": (
            any(map(layers.is_prefix_lm, layers.modules(config).values()))
            or any(map(is_non_causal, specs))
            or "PrefixLM" in str(config.scheduler_config.scheduler_cls)
        ),
        f"is_causal is false in the model's config: {_NO_CONNECTOR}": any(
            settings.to_dict().get("is_causal") is False
            for settings in (model.hf_config, model.hf_text_config)
        ),
        "use_non_causal: remove it from --attention-config": config.attention_config.use_non_causal,
    }
    return (f"attention that is not causal ({sign})" for sign, seen in signs.items() if seen)
