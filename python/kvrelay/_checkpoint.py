"""A fingerprint of the weights in a checkpoint's files.

It reads a bounded sample, so a large model takes no longer than a small one. It depends on the
tensors alone: not on the folder's path, on how safetensors files are split, or on TP.
"""

import hashlib
import heapq
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import msgspec

# Changing either of these changes every fingerprint, and so the keys of all stored data.
_SAMPLES = 4096
_SAMPLE_BYTES = 16 << 10
# Parallel reads hide the latency of a network file system.
_THREADS = 16

_INDEX = "model.safetensors.index.json"
_MISTRAL_FILES = "consolidated*.safetensors"
_SAFETENSORS_FILES = "*.safetensors"
_OTHER_FILES = ("*.bin", "*.pt", "*.gguf")
# Trainers leave these beside the weights.
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler")


# A large model lists 100,000 tensors. msgspec parses them into these structs several times faster
# than `json` would.
class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _HeaderEntry(msgspec.Struct, gc=False):
    data_offsets: tuple[int, int] = (0, 0)


class _Tensor(msgspec.Struct, gc=False):
    name: str
    file: Path
    start: int
    size: int


def local_path(model: str, revision: str | None, cache_dir: str | None = None) -> Path | None:
    """The folder or file of `model`, which is a path or a repository that has been downloaded."""
    if os.path.exists(model):
        return Path(model)
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model,
                revision=revision,
                cache_dir=cache_dir,
                local_files_only=True,
                ignore_patterns="*",
            )
        )
    except (FileNotFoundError, ValueError):
        return None


def fingerprint(path: Path, load_format: str = "auto") -> str | None:
    """The fingerprint of the weights that vLLM's `load_format` would load from `path`.

    It is None if there are no such weights.
    """
    with ThreadPoolExecutor(_THREADS) as pool:
        by_file = pool.map(_tensors_in, _weight_files(path, load_format))
        tensors = [tensor for members in by_file for tensor in members]
        if not tensors:
            return None
        sampled = heapq.nsmallest(_SAMPLES, tensors, key=_priority)
        samples_each = _SAMPLES // len(sampled)

        def digest(share: int) -> list[bytes]:
            return [_digest(tensor, samples_each) for tensor in sampled[share::_THREADS]]

        digests = sorted(each for share in pool.map(digest, range(_THREADS)) for each in share)
    return hashlib.sha256(b"%d " % len(tensors) + b"".join(digests)).hexdigest()[:32]


def fingerprint_of_file(file: Path) -> str:
    """A hash of a sample of up to 16 MiB, spread evenly over the file."""
    return _digest(_Tensor("", file, 0, file.stat().st_size), _SAMPLES // 4).hex()


def _weight_files(path: Path, load_format: str) -> list[Path]:
    """The files that vLLM would load.

    A repository may have its weights in two formats, so this tries them in vLLM's order.
    """
    if path.is_file():
        return [path]
    patterns = {
        "auto": (_MISTRAL_FILES, _SAFETENSORS_FILES, *_OTHER_FILES),
        "mistral": (_MISTRAL_FILES,),
        "pt": ("*.pt",),
        "npcache": ("*.bin",),
    }.get(load_format, (_SAFETENSORS_FILES, *_OTHER_FILES))
    for pattern in patterns:
        files = [file for file in path.glob(pattern) if file.stem not in _NOT_WEIGHTS]
        if pattern == _SAFETENSORS_FILES and (path / _INDEX).is_file():
            index = msgspec.json.decode((path / _INDEX).read_bytes(), type=_Index)
            listed = set(index.weight_map.values())
            files = [file for file in files if file.name in listed]
        if files:
            return files
    return []


def _tensors_in(file: Path) -> list[_Tensor]:
    """A file of another format than safetensors counts as one tensor."""
    if file.suffix != ".safetensors":
        return [_Tensor("", file, 0, file.stat().st_size)]
    with file.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        text = stream.read(min(header_bytes, file.stat().st_size))
    header = msgspec.json.decode(text, type=dict[str, _HeaderEntry | None])
    header.pop("__metadata__", None)
    spans = ((name, *entry.data_offsets) for name, entry in header.items() if entry)
    return [
        _Tensor(name, file, 8 + header_bytes + start, end - start) for name, start, end in spans
    ]


def _priority(tensor: _Tensor) -> tuple[bool, int, str]:
    """The order in which tensors are picked for the sample, with experts last.

    Only a mixture of experts has more tensors than there are samples, and all its other tensors are
    then still read.
    """
    return ".experts." in tensor.name, zlib.crc32(tensor.name.encode()), tensor.name


def _digest(tensor: _Tensor, samples: int) -> bytes:
    """Hashes the middle of each of `samples` equal ranges. That covers all of a small tensor."""
    digest = hashlib.sha256(f"{tensor.name} {tensor.size} ".encode())
    stretch = max(_SAMPLE_BYTES, -(-tensor.size // samples))
    with tensor.file.open("rb", buffering=0) as stream:
        for start in range(0, tensor.size, stretch):
            length = min(stretch, tensor.size - start)
            count = min(length, _SAMPLE_BYTES)
            offset = tensor.start + start + (length - count) // 2
            digest.update(os.pread(stream.fileno(), count, offset))
    return digest.digest()
