"""The pieces of a cache identity that the vLLM and SGLang adapters must build in the same way.

Changing any of them changes the keys of stored data.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from kvrelay._checkpoint import fingerprint_of_file

CACHE_DTYPES = {
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_e5m2": "fp8_e5m2",
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
}
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
ADAPTER_SETTINGS = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
# These fields record where and by what a config was saved, and say nothing about the model.
_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")


def tagged(tags: dict[str, Any]) -> str:
    return " ".join(f"{tag}={value}" for tag, value in tags.items() if value)


def digest_of(settings: object) -> str:
    """Hashes `settings` without the addresses in objects' reprs, which vary between processes."""
    text = re.sub(r" at 0x[0-9a-f]+", "", json.dumps(settings, sort_keys=True, default=repr))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest_of_json(folder: Path, name: str) -> str | None:
    if not (folder / name).is_file():
        return None
    return digest_of(json.loads((folder / name).read_bytes(), object_hook=without_provenance))


def without_provenance(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _PROVENANCE}


def uses_long_rope(hf_config: dict[str, Any], context_length: int) -> bool:
    """Whether LongRoPE uses its long factors, which changes every K.

    It does so when the engine's context length exceeds the model's original one.
    """
    rope = hf_config.get("rope_parameters") or {}
    key = "original_max_position_embeddings"
    original = rope.get(key) or hf_config.get(key, 0)
    return rope.get("rope_type") == "longrope" and bool(context_length > original)


def adapter_files(folder: Path) -> list[Path]:
    """A LoRA adapter's config, which has its scale, and the weights file that vLLM would pick."""
    present = (name for name in _ADAPTER_WEIGHTS if (folder / name).is_file())
    return [folder / ADAPTER_SETTINGS, folder / next(present, _ADAPTER_WEIGHTS[0])]


def digest_of_files(paths: list[Path]) -> str:
    """Samples large files, because the scheduler blocks on this once for each adapter loaded."""
    return hashlib.sha256("".join(map(fingerprint_of_file, paths)).encode()).hexdigest()
