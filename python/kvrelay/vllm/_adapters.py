"""Identifies a LoRA adapter's weights, so that keys change when the weights do."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from kvrelay._digests import ADAPTER_SETTINGS, adapter_files, digest_of_files
from kvrelay.vllm._log import logger

_Stamp = list[tuple[int, int, int]]
"""The inode, size and change time of each file, which show cheaply whether it has changed."""


@dataclass(frozen=True)
class Adapter:
    key: str
    weights: str | None = None
    """A digest of its files, where the scheduler can read them."""
    replaces_another: bool = False
    """Whether this engine has seen other weights under the same name and path."""


@dataclass
class _Files:
    """What was last seen of the files of one of vLLM's adapter ids."""

    stamp: _Stamp
    weights: str
    changed: bool = False


class Adapters:
    def __init__(self, fingerprint: bool) -> None:
        self._fingerprint = fingerprint
        self._files: dict[tuple[int, str], _Files] = {}
        self._versions: dict[tuple[str, str], set[str]] = {}

    def identify(self, lora: Any, nonce: str) -> Adapter:
        """Identifies the adapter of a `LoRARequest`.

        If its files have changed while it was loaded, its key includes the request's random
        `nonce`, so that the request shares no KV with any other.
        """
        key = [lora.lora_name, lora.lora_path]
        if lora.is_3d_lora_weight:
            key.append("3d")
        # In vLLM 0.31, this may name other weights than those at the path. It may hold credentials.
        if tensorizer := getattr(lora, "tensorizer_config_dict", None):
            key.append(hashlib.sha256(repr(sorted(tensorizer.items())).encode()).hexdigest())
        files = self._read_files(lora) if self._fingerprint else None
        if files is None:
            return Adapter(json.dumps(key))
        versions = self._versions.setdefault((lora.lora_name, lora.lora_path), set())
        versions.add(files.weights)
        # vLLM does not tell a connector when it reloads an adapter's files, so the workers may have
        # either the old weights or the new.
        if files.changed:
            key.append(nonce)
        return Adapter(json.dumps(key), files.weights, len(versions) > 1)

    def _read_files(self, lora: Any) -> _Files | None:
        """Hashes the adapter's files if they are new or have changed. None if never readable."""
        known = self._files.get((lora.lora_int_id, lora.lora_path))
        try:
            paths = adapter_files(_folder_of(lora.lora_path))
            stamp = _stamp_of(paths)
            if known and known.stamp == stamp:
                return known
            weights = digest_of_files(paths)
        except (OSError, ValueError):
            # The files may have been deleted since vLLM loaded them, or may exist only on a remote
            # worker's machine.
            return known
        if known is None:
            known = self._files[lora.lora_int_id, lora.lora_path] = _Files(stamp, weights)
        elif weights != known.weights:
            known.changed = True
            logger.warning(
                "The files of the adapter %s have changed. kvrelay's tiers serve none of its KV "
                "until it is unloaded and loaded again, or loaded from a new path",
                lora.lora_name,
            )
        known.stamp, known.weights = stamp, weights
        return known


def _folder_of(lora_path: str) -> Path:
    """As in vLLM, a relative path that does not exist names a repository on the Hub."""
    folder = Path(os.path.expanduser(lora_path))
    if folder.is_absolute() or folder.exists():
        return folder
    cached = try_to_load_from_cache(lora_path, ADAPTER_SETTINGS)
    return Path(cached).parent if isinstance(cached, str) else folder


def _stamp_of(paths: list[Path]) -> _Stamp:
    return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, paths)]
