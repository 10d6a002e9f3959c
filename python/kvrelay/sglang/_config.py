"""Reads `linker_extra_config`, which is a `kv_transfer_config`."""

import json
from dataclasses import dataclass
from typing import Any

from kvrelay import Error

_EXTRA = "kv_connector_extra_config"
# These keys matter only in vLLM. They are accepted so that one config serves both engines.
_FOR_VLLM = ("kv_connector_module_path", "kv_buffer_device")


@dataclass(frozen=True)
class Config:
    stack: dict[str, Any]
    model_name: str | None
    weights_version: str | None
    fingerprint_model: bool
    share_with_vllm: bool | None


def read(given: Any) -> Config:
    if not (isinstance(given, dict) and isinstance(given.get(_EXTRA) or {}, dict)):
        raise Error(f"linker_extra_config and its {_EXTRA} must be objects")
    stack = _without_keys_for_vllm(given)
    extra = stack[_EXTRA] = dict(stack.get(_EXTRA) or {})
    extra.pop("legacy_packings", None)

    def take(keys: dict[str, Any], key: str, kind: type) -> Any:
        value = keys.pop(key, None)
        if not isinstance(value, kind | None):
            wanted = "true or false" if kind is bool else "a string"
            raise Error(f"{key}: it is {json.dumps(value)}, and must be {wanted}")
        return value

    # SGLang recomputes after any failed prefetch, and lookups are cheaper if they know that.
    stack["kv_load_failure_policy"] = "recompute"
    return Config(
        stack,
        take(extra, "model_name", str),
        take(extra, "weights_version", str),
        take(extra, "fingerprint_model", bool) is not False,
        take(stack, "share_with_vllm", bool),
    )


def _without_keys_for_vllm(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _without_keys_for_vllm(v) for k, v in value.items() if k not in _FOR_VLLM}
    return [_without_keys_for_vllm(it) for it in value] if isinstance(value, list) else value
