"""Translates the configs of vLLM's offloading connectors into one or more of kvrelay's tiers.

Both public functions return a `kv_connector` and its extra config. Keys that they do not know stay
in that extra config, because on the outermost connector it also holds the keys of the whole stack,
such as `lookup_timeout_s`.
"""

from typing import Any

from kvrelay import Error
from kvrelay.vllm import _keys
from kvrelay.vllm._keys import EXTRA, refused
from kvrelay.vllm._log import logger

Tier = tuple[str, dict[str, Any]]

SPECS = ("CPUOffloadingSpec", "TieringOffloadingSpec", "FSOffloadingSpec")
_EVERY_TIERS_KEYS = ("block_size", "offload_prompt_only")
_HOST_KEYS = ("cpu_bytes_to_use", "eviction_policy", *_EVERY_TIERS_KEYS)
# SimpleCPUOffloadConnector's defaults.
_SIMPLE_CPU_BYTES = 8 << 30
_SIMPLE_DISK_BYTES_PER_RANK = 100 << 30

_FS_TIER = '{"type": "fs", "root_dir": "PATH"}'
_STORE_INSTEAD = (
    "Remove the tier, and put this connector in a MultiConnector, followed by "
    '{{"kv_connector": "StoreConnector", "kv_role": "kv_both", "' + EXTRA + '": {{"url": "{}"}}}}'
)
_SHARED_STORE = _STORE_INSTEAD.format("valkey://HOST")
REFUSED_TIERS = {
    "obj": "kvrelay's S3 client takes a URL. "
    + _STORE_INSTEAD.format("s3://BUCKET/PREFIX?endpoint=SCHEME://ENDPOINT_OVERRIDE")
    + ". It reads AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "p2p": f"kvrelay's engines share KV through a store. {_SHARED_STORE}. "
    "For a handoff from a prefiller to a decoder, add a NixlConnector instead",
    "kvcr": f"kvrelay's engines share KV through a store. {_SHARED_STORE}",
    "example": f"kvrelay has no such tier. Write {_FS_TIER}",
}


def offloading(given: dict[str, Any], path: str, vllm_config: Any) -> Tier:
    extra = _keys.apply(_keys.OFFLOADING, given, path)
    spec = extra.pop("spec_name", SPECS[0])
    if spec not in SPECS:
        advice = (
            f"kvrelay runs no Python spec. Write one of {', '.join(SPECS)}. For shared files, "
            f'write TieringOffloadingSpec with "secondary_tiers": [{_FS_TIER}]'
        )
        raise refused(f"{path}spec_name", spec, advice)
    if "connectors" in extra:
        raise Error(
            f"{path}connectors: only a MultiConnector has children. vLLM's --kv-offloading-size "
            "replaces kv_connector, so leave that option out, and list an OffloadingConnector"
        )
    for key, its_spec in (("secondary_tiers", SPECS[1]), ("root_dir", SPECS[2])):
        if spec != its_spec and extra.pop(key, None):
            raise Error(f'{path}{key}: {spec} has no use for it. Write "spec_name": "{its_spec}"')
    _set_chunk(extra, path, vllm_config)
    _check_eviction_policy(extra, path)

    if spec == "FSOffloadingSpec":
        for key in ("cpu_bytes_to_use", "eviction_policy"):
            extra.pop(key, None)
        return _directory(extra, "root_dir", path)
    tiers = extra.pop("secondary_tiers", [])
    if not isinstance(tiers, list):
        raise Error(f"{path}secondary_tiers: it must be a list of tiers")
    if not tiers:
        return "OffloadingConnector", extra
    if "cpu_bytes_to_use" not in extra:
        raise Error(f"{path}cpu_bytes_to_use: it is missing. Give the bytes of host memory to use")
    host = {key: extra.pop(key) for key in _HOST_KEYS if key in extra}
    common = {key: host[key] for key in _EVERY_TIERS_KEYS if key in host}
    stores = [
        _secondary(tier, f"{path}secondary_tiers[{index}]", common)
        for index, tier in enumerate(tiers)
    ]
    children = [
        {"kv_connector": kind, EXTRA: keys}
        for kind, keys in [("OffloadingConnector", host), *stores]
    ]
    return "MultiConnector", extra | {"connectors": children}


def simple_cpu_offload(given: dict[str, Any], path: str, vllm_config: Any) -> Tier:
    extra = _keys.apply(_keys.SIMPLE_CPU_OFFLOAD, given, path)
    ranks = vllm_config.parallel_config.world_size
    cpu_bytes = extra.pop("cpu_bytes_to_use", _SIMPLE_CPU_BYTES)
    if "cpu_bytes_to_use_per_rank" in extra:
        cpu_bytes = ranks * extra.pop("cpu_bytes_to_use_per_rank")
    disk_bytes = ranks * extra.pop("disk_capacity_bytes", _SIMPLE_DISK_BYTES_PER_RANK)
    backend = extra.pop("kv_offload_backend", "cpu")
    if backend == "disk":
        return _directory({"max_bytes": disk_bytes} | extra, "disk_path", path)
    if backend != "cpu":
        raise refused(f"{path}kv_offload_backend", backend, 'must be "cpu" or "disk"')
    if extra.pop("disk_path", None):
        logger.warning_once('disk_path is ignored without "kv_offload_backend": "disk"')
    return "OffloadingConnector", extra | {"cpu_bytes_to_use": cpu_bytes}


def _set_chunk(extra: dict[str, Any], path: str, vllm_config: Any) -> None:
    if blocks := extra.pop("blocks_per_chunk", None):
        if blocks < 0 or "block_size" in extra:
            raise Error(f"{path}blocks_per_chunk: give a number above 0 here, or block_size alone")
        extra["block_size"] = blocks * vllm_config.cache_config.block_size


def _check_eviction_policy(extra: dict[str, Any], path: str) -> None:
    """Refuses a Python eviction policy. vLLM ignores the module for its own `lru` and `arc`."""
    module = extra.pop("cache_policy_module_path", None)
    if module and extra.get("eviction_policy") not in (None, "lru", "arc"):
        advice = (
            "kvrelay runs no Python policy. Remove the key, and set eviction_policy to "
            '"learned", "lru" or "arc"'
        )
        raise refused(f"{path}cache_policy_module_path", module, advice)


def _secondary(tier: Any, path: str, common: dict[str, Any]) -> Tier:
    """Translates one of `secondary_tiers`. Errors do not quote it, as it may hold credentials."""
    if not isinstance(tier, dict):
        raise Error(f"{path}: it must be an object, such as {_FS_TIER}")
    if (kind := tier.get("type")) != "fs":
        raise refused(f"{path}.type", kind, REFUSED_TIERS.get(str(kind), REFUSED_TIERS["example"]))
    keys = _keys.apply(_keys.FS_TIER, tier, f"{path}.")
    return _directory(common | keys, "root_dir", f"{path}.")


def _directory(extra: dict[str, Any], key: str, path: str) -> Tier:
    folder = extra.pop(key, None)
    if not (folder and isinstance(folder, str)):
        raise refused(f"{path}{key}", folder, "must be a directory's path")
    logger.info_once(
        "%s%s becomes a kvrelay StoreConnector in %s. Its files outlive the engine, "
        "and vLLM's own files there are neither read nor deleted",
        path,
        key,
        folder,
    )
    return "StoreConnector", extra | {"url": f"file://{folder}"}
