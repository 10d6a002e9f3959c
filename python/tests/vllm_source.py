"""The config keys that the installed vLLM's source reads, against those that the plugin handles."""

import ast
import dataclasses
import re
from pathlib import Path

import vllm
from vllm.config import KVTransferConfig

import kvrelay.vllm
from kvrelay.vllm import _keys, _tiers

ROOT = Path(vllm.__file__).parent
CONNECTORS = "distributed/kv_transfer/kv_connector/"
TIERING = "v1/kv_offload/tiering/"
# What vLLM's factory gives to each tier itself, and not from the tier's config.
_NOT_KEYS = {
    "parent_ctx",
    "self",
    "offloading_spec",
    "primary_kv_view",
    "tier_type",
    "backpressure_detector",
}


def _nodes(*patterns, skip=()):
    for pattern in patterns:
        files = [file for file in ROOT.glob(pattern) if not set(file.parts) & set(skip)]
        assert files, f"vLLM no longer has {pattern}"
        for file in files:
            yield from ast.walk(ast.parse(file.read_text()))


def _text(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def keys_read(nodes, holder="extra_config"):
    """Finds `holder.get("key")`, `get_from_holder("key")`, `holder["key"]`, `"key" in holder`."""
    for node in nodes:
        match node:
            case (
                ast.Call(func=source, args=[key, *_])
                | ast.Subscript(value=source, slice=key)
                | ast.Compare(left=key, ops=[ast.In() | ast.NotIn()], comparators=[source])
            ) if _text(key) and re.search(rf"{holder}(\.get|\.pop)?$", ast.unparse(source)):
                yield key.value


def _registered(function, file):
    for node in _nodes(file):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(function):
            yield node.args[0].value


def _fs_tier_keys():
    yield from keys_read(_nodes(f"{TIERING}factory.py"), r"^(tier_)?config")
    for node in _nodes(f"{TIERING}fs/manager.py"):
        if isinstance(node, ast.ClassDef) and node.name == "FileSystemTierManager":
            [init] = [it for it in node.body if getattr(it, "name", "") == "__init__"]
            yield from {it.arg for it in init.args.args + init.args.kwonlyargs} - _NOT_KEYS


def sections():
    """For each part of a config: what vLLM reads there, and what the plugin handles."""
    nixl = _nodes(f"{CONNECTORS}v1/nixl/**/*.py", f"{CONNECTORS}factory.py")
    offloading = _nodes(
        f"{CONNECTORS}v1/offloading_connector.py",
        f"{CONNECTORS}v1/offloading/**/*.py",
        "v1/kv_offload/**/*.py",
        # A tier that is refused is refused with all its keys.
        skip=_tiers.REFUSED_TIERS,
    )
    simple = _nodes(f"{CONNECTORS}v1/simple_cpu_offload_connector.py", "v1/simple_kv_offload/*.py")
    names = _registered("register_connector", f"{CONNECTORS}factory.py")
    found = {
        "KVTransferConfig": (
            (it.name for it in dataclasses.fields(KVTransferConfig)),
            _keys.CONNECTOR,
        ),
        "MultiConnector": (
            keys_read(_nodes(f"{CONNECTORS}v1/multi_connector.py")),
            _keys.MULTI,
        ),
        "NixlConnector": (keys_read(nixl), _keys.NIXL),
        "OffloadingConnector": (keys_read(offloading), _keys.OFFLOADING),
        "SimpleCPUOffloadConnector": (keys_read(simple), _keys.SIMPLE_CPU_OFFLOAD),
        "an fs tier": (_fs_tier_keys(), _keys.FS_TIER),
        "specs": (_registered("register_spec", "v1/kv_offload/factory.py"), _tiers.SPECS),
        "tiers": (
            _registered("register_tier", f"{TIERING}factory.py"),
            ["fs", *_tiers.REFUSED_TIERS],
        ),
        "connectors": (
            (name for name in names if re.search("Nixl|Offload|Multi", name)),
            kvrelay.vllm.__all__,
        ),
    }
    return {name: (set(theirs), set(ours)) for name, (theirs, ours) in found.items()}


def check_every_key_is_handled(found):
    assert all(theirs for theirs, _ in found.values()), "vLLM now reads its keys in another way"
    unhandled = {name: theirs - ours for name, (theirs, ours) in found.items() if theirs - ours}
    assert not unhandled, f"kvrelay/vllm/_keys.py has no rule for {unhandled}"
