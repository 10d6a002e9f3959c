"""Every config key of the vLLM connectors that kvrelay replaces, with a rule for its value.

A rule returns the value that kvrelay is to use, returns None to drop the key, or raises `Refusal`.
A key without a rule is passed on to the stack, which accepts it if it is one of kvrelay's own, and
otherwise reports it as unknown.
"""

import json
from collections.abc import Callable
from typing import Any

from kvrelay import Error
from kvrelay.vllm._log import logger

EXTRA = "kv_connector_extra_config"
Rule = Callable[[Any], Any]


class Refusal(Exception):
    """Why a value cannot be honoured, and what to write instead."""


def refused(path: str, value: Any, advice: object) -> Error:
    return Error(f"{path}: it is {json.dumps(value, default=repr)}, and {advice}")


def apply(rules: dict[str, Rule], given: dict[str, Any], path: str) -> dict[str, Any]:
    """Applies `rules` to the keys in `given`. A null counts as absent, as elsewhere in a config."""
    result = {}
    for key, value in given.items():
        try:
            if key not in rules or (value is not None and (value := rules[key](value)) is not None):
                result[key] = value
        except Refusal as refusal:
            raise refused(f"{path}{key}", value, refusal) from None
    return result


def _kept(value: Any) -> Any:
    return value


def _ignored(value: Any) -> None:
    """Drops a key that tunes something kvrelay lacks, or asks for what it always does."""


def _whole(value: Any) -> int:
    """vLLM reads these with `int()`, which takes digits in a string and cuts a fraction off."""
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        raise Refusal("must be a whole number, without a unit") from None


def _bytes(value: Any) -> int:
    try:
        return _whole(value)
    except Refusal:
        raise Refusal(
            "must be a number of bytes, such as 5000000000 or 5e9. On vLLM's command line, "
            "5g (5 GB) and 5G (5 GiB) work too, without quotes"
        ) from None


def _positive_or_default(value: Any) -> Any:
    """vLLM reads such a key only in one mode, so a config for another mode may have any value."""
    return value if type(value) in (int, float) and 0 < value < 1e8 else None


def _only(holds: Callable[[Any], object], advice: str) -> Rule:
    """A rule that drops a value for which `holds` is true, and refuses any other with `advice`.

    It is for a key of which kvrelay supports only one behaviour.
    """

    def rule(value: Any) -> None:
        if not holds(value):
            raise Refusal(advice)

    return rule


def _never(advice: str) -> Rule:
    """A rule for a feature that kvrelay lacks: the key may be present only if it is off."""
    return _only(lambda value: not value, advice)


def _strings(value: Any) -> Any:
    return {key: str(each) for key, each in value.items()} if isinstance(value, dict) else value


def _handshake_check(value: Any) -> None:
    if not value:
        logger.warning_once(
            "kvrelay ignores enforce_handshake_compat=false, and always checks that two engines' "
            "KV is the same. Engines with the same weights at different paths need one model_name"
        )


_ACCESS_MODE = _only(
    lambda mode: isinstance(mode, str) and mode.strip().lower() == "readwrite",
    "kvrelay's tiers both load and save. Remove the key. A request can skip saving with "
    '"max_offload_tokens": 0 in its kv_transfer_params, or loading with "max_load_tokens": 0',
)

# The fields of KVTransferConfig.
CONNECTOR: dict[str, Rule] = {
    "kv_connector": _kept,
    "kv_connector_module_path": _only(
        lambda module: module == "kvrelay.vllm",
        "the children of kvrelay's MultiConnector must be kvrelay's. Remove the key",
    ),
    EXTRA: _kept,
    "kv_role": _kept,
    "engine_id": _kept,
    "kv_load_failure_policy": _kept,
    "kv_buffer_device": _kept,
    # vLLM itself checks the sums, and reads this key only on the outermost connector.
    "enable_kv_checksum": _ignored,
    "kv_port": _ignored,
    # Only vLLM 0.31 has these, and none of the connectors that kvrelay replaces reads them.
    **dict.fromkeys(("kv_buffer_size", "kv_ip", "kv_parallel_size", "kv_rank"), _ignored),
    "enable_permute_local_kv": _ignored,
}

MULTI: dict[str, Rule] = {
    "connectors": _kept,
    "load_policy": _only(
        lambda policy: policy == "range_aware",
        "kvrelay's stack always takes each range of a hit from the first child that has it. "
        "Remove the key",
    ),
}

NIXL: dict[str, Rule] = {
    "backends": _kept,
    "ucx_backend_params": _strings,
    "kv_lease_duration": _kept,
    "engine_ttl": _kept,
    "num_threads": lambda threads: min(max(0, _whole(threads)), 64),
    "enforce_handshake_compat": _handshake_check,
    "transfer_mode": _kept,
    "bidirectional_kv_xfer": bool,
    "decoder_kv_blocks_ttl": _kept,
    "kv_recompute_threshold": lambda tokens: max(0, _whole(tokens)),
    "mamba_checkpoint_backoff": _never(
        "kvrelay's prefiller hands over the state one token before the prompt's end. Remove the key"
    ),
    "push_registration_timeout": _positive_or_default,
}

OFFLOADING: dict[str, Rule] = {
    "spec_name": _kept,
    # vLLM reads this only for a `spec_name` that it does not know, which kvrelay refuses anyway.
    "spec_module_path": _ignored,
    "cpu_bytes_to_use": _bytes,
    "block_size": _whole,
    "blocks_per_chunk": _whole,
    "eviction_policy": _kept,
    "cache_policy_module_path": _kept,
    "secondary_tiers": _kept,
    "root_dir": _kept,
    "access_mode": _ACCESS_MODE,
    "offload_prompt_only": bool,
    "store_threshold": _only(
        lambda count: _whole(count) < 2,
        "kvrelay saves a chunk the first time that it is computed. Remove the key, and leave "
        'eviction_policy at "learned", which evicts first what is least likely to be used again',
    ),
    "store_trigger": _only(
        lambda trigger: trigger == "on_compute",
        "kvrelay saves a chunk as soon as it has been computed. Remove the key",
    ),
    "fs_backend": _only(
        lambda backend: backend == "gds",
        "kvrelay reads and writes the files under root_dir itself. Remove the key",
    ),
    **dict.fromkeys(
        (
            "async_init",
            "async_init_pin_pace",
            "backpressure",
            "canonical_layout",
            "fs_backend_module_path",
            "fs_index_size",
            "gds_max_io_threads",
            "max_tracker_size",
            "self_describing_kv_events",
            "sync_load_budget_bytes",
            "tier_poll_interval_s",
        ),
        _ignored,
    ),
}

# An entry of `secondary_tiers` whose type is `fs`.
FS_TIER: dict[str, Rule] = {
    "type": _ignored,
    "root_dir": _kept,
    "access_mode": _ACCESS_MODE,
    **dict.fromkeys(
        (
            "backpressure",
            "enable_kv_events",
            "locality",
            "module_path",
            "n_read_threads",
            "n_write_threads",
        ),
        _ignored,
    ),
}

SIMPLE_CPU_OFFLOAD: dict[str, Rule] = {
    "cpu_bytes_to_use": _bytes,
    "cpu_bytes_to_use_per_rank": _bytes,
    "kv_offload_backend": _kept,
    "disk_path": _kept,
    "disk_capacity_bytes": _bytes,
    "num_cpu_blocks": _never(
        "kvrelay sizes a tier in bytes, for any layout. Remove the key, and give cpu_bytes_to_use"
    ),
    **dict.fromkeys(
        (
            "canonical_kv",
            "cpu_hugepage_block_size",
            "disk_buffer_slots",
            "lazy_offload",
            "use_page_cache",
        ),
        _ignored,
    ),
}
