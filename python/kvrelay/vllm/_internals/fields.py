"""The fields of vLLM's cache groups, specs and managers' parameters that kvrelay has accounted for.

A field that a later vLLM adds may change what a page holds or which tokens a hit needs. So any
other field stops start-up, unless it is at its default.
"""

from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

_BY_REASON = {
    "read from a group": (
        "block_size dcp_sharded enable_kv_transfer host_resident kv_cache_spec kv_cache_specs "
        "layer_names manager_cls manager_config params"
    ),
    "decides which tokens a hit needs": (
        "attention_chunk_size bounded_replay extra_retained_tokens non_causal rebuilt_by_replay "
        "sliding_window"
    ),
    "read to describe a page": (
        "component_specs dim_first dtype dtypes element_bytes head_size head_size_v kv_quant_mode "
        "mamba_type max_tp_shards num_kv_heads part_max_tp_shards parts shapes state_alignment "
        "state_len tokens_per_state tp_replicated"
    ),
    "shows in the shape and strides of the cache's tensor": (
        "alignment block_stride_alignment kv_head_major_slots num_head_slots num_heads "
        "num_kernel_states page_size_padded state_content_bytes storage_block_size"
    ),
    "repeats the layer's backend and dtype": "cache_dtype_str model_version",
    "says how attention reads the cache, and not what is in it": (
        "cache_role is_index_group_leader non_causal_multi_token_decode sink_len topk_buffer_width"
    ),
    "changes only which blocks vLLM allocates and when, and those are read from the block tables": (
        "enable_prefix_caching is_draft is_eagle_group mamba_cache_mode max_in_flight_steps "
        "num_lookahead_tokens num_prefill_checkpoint_blocks num_speculative_blocks "
        "num_speculative_tokens prefill_checkpoint_alignment prefill_chunk_alignment "
        "same_step_hits unprojected_specs"
    ),
}
HANDLED = frozenset(name for names in _BY_REASON.values() for name in names.split())


def unhandled_fields(*configs: Any) -> tuple[str, ...]:
    """Those fields of the dataclasses `configs` that are not handled and not at their default."""
    return tuple(dict.fromkeys(found for config in configs for found in _unhandled(config)))


def _unhandled(config: Any) -> Iterator[str]:
    if not is_dataclass(config):
        return
    for field in fields(config):
        value = getattr(config, field.name, MISSING)
        if field.name not in HANDLED and value != _default(field):
            yield f"{type(config).__qualname__}.{field.name} = {value!r}"
    for _, component in getattr(config, "component_specs", ()):
        yield from _unhandled(component)
    if manager_config := getattr(config, "manager_config", None):
        yield from _unhandled(manager_config)


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
