"""Reads `linker_extra_config`, which is a `kv_transfer_config`."""

import json
import os
from dataclasses import dataclass
from typing import Any

from kvrelay import Error
from kvrelay._nixl import find_nixl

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


def read(given: Any, engine_index: int, ranks: int) -> Config:
    if not (isinstance(given, dict) and isinstance(given.get(_EXTRA) or {}, dict)):
        raise Error(f"linker_extra_config and its {_EXTRA} must be objects")
    stack = _connector(given, {"data_parallel_index": engine_index, "ranks_per_engine": ranks})
    extra = stack[_EXTRA]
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


def _connector(given: Any, for_handoffs: dict[str, int]) -> Any:
    """Leaves what is malformed for the stack to refuse."""
    if not (isinstance(given, dict) and isinstance(extra := given.get(_EXTRA) or {}, dict)):
        return given
    kind, extra = given.get("kv_connector"), dict(extra)
    if isinstance(children := extra.get("connectors"), list):
        extra["connectors"] = [_connector(child, for_handoffs) for child in children]
    if extra.get("transfer_mode") == "push":
        raise Error("transfer_mode: kvrelay does not support `push` in SGLang")
    if kind in ("NixlConnector", "TcpConnector"):
        extra = for_handoffs | extra
    if kind == "NixlConnector" and not os.environ.get("KVRELAY_NIXL_LIBRARY"):
        extra.setdefault("library_path", find_nixl())
    return {key: value for key, value in given.items() if key not in _FOR_VLLM} | {_EXTRA: extra}
