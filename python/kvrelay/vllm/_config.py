"""Translates vLLM's `--kv-transfer-config` into the config of a kvrelay stack."""

import difflib
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvrelay import Error, connectors
from kvrelay._nixl import find_nixl
from kvrelay.vllm import _keys, _policy, _tiers
from kvrelay.vllm._keys import EXTRA as _EXTRA

HANDOFFS = ("NixlConnector", "TcpConnector")
# Connectors that only copy, and never register the cache's memory with a device.
_COPYING = (
    "MultiConnector",
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "StoreConnector",
    "TcpConnector",
)
# vLLM's connectors that are translated into a kvrelay connector of another name.
ALIASES = ("NixlPullConnector", "NixlPushConnector", "SimpleCPUOffloadConnector")
_HIT_SOURCES = dict.fromkeys(HANDOFFS, "P2P") | {
    "OffloadingConnector": "HOST",
    "StoreConnector": "DISK",
}


@dataclass(frozen=True)
class Config:
    stack: dict[str, Any]
    model_name: str
    weights_version: str
    fingerprint_model: bool
    legacy_packings: bool

    def to_json(self) -> str:
        return json.dumps(self.stack)


def translate(vllm_config: Any) -> Config:
    given = vllm_config.kv_transfer_config
    extra = dict(given.kv_connector_extra_config)
    model_name = _take_text(extra, "model_name") or vllm_config.model_config.model
    weights_version = _take_text(extra, "weights_version")
    fingerprint_model = _take_switch(extra, "fingerprint_model")
    legacy_packings = _take_switch(extra, "legacy_packings")
    stack = _stack(vllm_config, extra)
    return Config(stack, model_name, weights_version, fingerprint_model, legacy_packings)


def kinds_by_name(connector: Any) -> Iterator[tuple[str, str]]:
    """The name and the `kv_connector` of each connector in a config, which may be malformed."""
    return ((name, kind) for name, kind, _ in _connectors(connector))


def hit_sources_by_name(stack: dict[str, Any]) -> dict[str, str]:
    """For each connector, where vLLM's metrics say that its hits come from.

    Of several connectors with one name, the second is `NAME#2`, as in the driver's counts.
    """
    sources: dict[str, str] = {}
    uses: Counter[str] = Counter()
    for name, kind, extra in _connectors(stack):
        uses[name] += 1
        in_memory = kind == "StoreConnector" and str(extra.get("url")).lower().startswith("shm://")
        source = "HOST" if in_memory else _HIT_SOURCES.get(kind, "EXTERNAL_UNSPECIFIED")
        sources[name if uses[name] == 1 else f"{name}#{uses[name]}"] = source
    return sources


def _connectors(connector: Any) -> Iterator[tuple[str, str, dict[str, Any]]]:
    if isinstance(connector, dict) and isinstance(extra := connector.get(_EXTRA) or {}, dict):
        kind, children = str(connector.get("kv_connector")), extra.get("connectors")
        yield str(extra.get("name") or kind), kind, extra
        for child in children if isinstance(children, list) else ():
            yield from _connectors(child)


def tiers_of(stack: dict[str, Any]) -> list[str]:
    not_tiers = (*HANDOFFS, "MultiConnector")
    return [name for name, kind in kinds_by_name(stack) if kind not in not_tiers]


def is_push(config: Config) -> bool:
    return any(extra.get("transfer_mode") == "push" for _, _, extra in _connectors(config.stack))


def hands_off(config: Config) -> bool:
    """Whether the stack has a connector that can be a prefiller's."""
    return any(role != "kv_consumer" for role in _handoff_roles(config.stack, None))


def takes_handoffs(config: Config) -> bool:
    """Whether the stack has a connector that can be a decoder's."""
    return any(role != "kv_producer" for role in _handoff_roles(config.stack, None))


def _handoff_roles(connector: Any, inherited: Any) -> Iterator[Any]:
    if isinstance(connector, dict) and isinstance(extra := connector.get(_EXTRA) or {}, dict):
        role, children = connector.get("kv_role") or inherited, extra.get("connectors")
        if connector.get("kv_connector") in HANDOFFS:
            yield role
        for child in children if isinstance(children, list) else ():
            yield from _handoff_roles(child, role)


def ranks_per_engine(parallel_config: Any) -> int:
    """DCP divides the ranks of TP and PCP among itself, and adds none."""
    return int(
        parallel_config.tensor_parallel_size
        * parallel_config.pipeline_parallel_size
        * parallel_config.prefill_context_parallel_size
    )


def registers_memory(kv_transfer_config: Any) -> bool:
    """Whether a connector may register the cache's physical pages with a device, as NIXL does.

    A vendor's connector is assumed to.
    """
    return any(kind not in _COPYING for _, kind in kinds_by_name(vars(kv_transfer_config)))


def unknown_connector(name: str, path: str = "") -> Error:
    names = sorted({"MultiConnector", *connectors(), *ALIASES})
    advice = f"kvrelay has no such connector. Write one of {', '.join(names)}"
    if nearest := difflib.get_close_matches(name, names, n=1, cutoff=0.85):
        advice += f". The nearest is {nearest[0]}"
    else:
        advice += '. For another project\'s connector, leave out "kvrelay.vllm"'
    return _keys.refused(f"{path}kv_connector", name, advice)


def _take_text(extra: dict[str, Any], key: str) -> str:
    value = extra.pop(key, None)
    if not isinstance(value, str | None):
        raise Error(f"{_EXTRA}.{key}: it is {json.dumps(value)}, and must be a string")
    return value or ""


def _take_switch(extra: dict[str, Any], key: str) -> bool:
    """A key that is true unless it is given."""
    value = extra.pop(key, True)
    if not isinstance(value, bool):
        raise _keys.refused(f"{_EXTRA}.{key}", value, "write true or false")
    return value


def _stack(vllm_config: Any, extra: dict[str, Any]) -> dict[str, Any]:
    given = vllm_config.kv_transfer_config
    keys = ("kv_connector", "kv_role", "engine_id", "kv_buffer_device")
    root = {key: getattr(given, key) for key in keys} | {_EXTRA: extra}
    policies: dict[str, Any] = {}
    stack: dict[str, Any] = _connector(root, "", vllm_config, policies)
    return stack | {_policy.KEY: _policy.resolve(given, policies, tiers_of(stack))}


def _connector(given: Any, path: str, vllm_config: Any, policies: dict[str, Any]) -> Any:
    """Translates the config of one connector, and of its children.

    A child's failure policy is moved out of its config into `policies`, under its path. Malformed
    values are passed on unchanged, because the stack's own errors name their paths.
    """
    if not isinstance(given, dict):
        return given
    config = _keys.apply(_keys.CONNECTOR, given, path)
    if _policy.KEY in config:
        policies[f"{path}{_policy.KEY}"] = config.pop(_policy.KEY)
    kind, extra = config.get("kv_connector"), config.get(_EXTRA) or {}
    if not (isinstance(kind, str) and isinstance(extra, dict)):
        return config
    if kind not in ("MultiConnector", *connectors(), *ALIASES):
        raise unknown_connector(kind, path)
    buffer = config.pop("kv_buffer_device", None)
    # A connector that only copies has no transfer buffer, in vLLM or here, so it ignores the key.
    if kind not in _COPYING and buffer not in (None, vllm_config.device_config.device_type):
        advice = (
            f"the cache is on `{vllm_config.device_config.device_type}`, from where kvrelay moves "
            "KV. Remove the key, or use TcpConnector, which goes through host memory"
        )
        raise _keys.refused(f"{path}kv_buffer_device", buffer, advice)

    path = f"{path}{_EXTRA}."
    if kind == "MultiConnector" and isinstance(children := extra.get("connectors"), list):
        children = [
            _connector(child, f"{path}connectors[{index}].", vllm_config, policies)
            for index, child in enumerate(children)
        ]
        extra = _keys.apply(_keys.MULTI, extra, path) | {"connectors": children}
    elif kind == "OffloadingConnector":
        kind, extra = _tiers.offloading(extra, path, vllm_config)
    elif kind == "SimpleCPUOffloadConnector":
        kind, extra = _tiers.simple_cpu_offload(extra, path, vllm_config)
    elif kind in ("NixlConnector", "NixlPullConnector", "NixlPushConnector"):
        if kind == "NixlPushConnector":
            extra = extra | {"transfer_mode": "push"}
        kind, extra = "NixlConnector", _keys.apply(_keys.NIXL, extra, path)
        if not os.environ.get("KVRELAY_NIXL_LIBRARY"):
            extra.setdefault("library_path", find_nixl())
    if kind in HANDOFFS:
        parallel = vllm_config.parallel_config
        extra = {
            "data_parallel_index": parallel.data_parallel_index,
            "ranks_per_engine": ranks_per_engine(parallel),
        } | extra
    return config | {"kv_connector": kind, _EXTRA: extra}
