"""Names an unknown packing by what its backend writes, so that the name outlasts an upgrade."""

import hashlib

import torch

from kvrelay.vllm._internals import layers
from kvrelay.vllm._log import logger
from kvrelay.vllm._parts import Layer


def probe_packing(layer: Layer) -> str | None:
    """A digest of the page that the layer's backend makes of a fixed K and V.

    Two backends that give the same page order and quantise their values alike. It is None if the
    backend cannot be asked, or does not always give the same page.
    """
    module = layer.module
    if module is None or not layer.spec.head_size_v or not layers.can_write_kv(module):
        return None
    bound = layers.bound_cache(module)
    if bound is None or bound.data_ptr() != layer.tensor.data_ptr():
        return None
    # The first page belongs to vLLM's null block, which no request uses. A scratch tensor would not
    # do, because some backends keep views of the first cache that they are given.
    page = layer.tensor[0].view(torch.uint8)
    before = page.clone()
    try:
        first, second = (_written(layer, page) for _ in range(2))
    except Exception as cause:
        logger.warning("kvrelay cannot probe the packing of `%s`: %r", layer.name, cause)
        return None
    finally:
        page.copy_(before)
    if first != second or not any(first):
        return None
    return f"probe {hashlib.sha256(first).hexdigest()[:16]}"


def _written(layer: Layer, page: torch.Tensor) -> bytes:
    rows, spec = layer.tensor.shape[2], layer.spec
    dtype = layer.vllm_config.model_config.dtype
    key, value = (
        _pattern(label, (rows, spec.num_kv_heads, width)).to(page.device, dtype)
        for label, width in ((b"k", spec.head_size), (b"v", spec.head_size_v))
    )
    page.zero_()
    layers.write_kv(layer.module, key, value, torch.arange(rows, device=page.device))
    return bytes(page.cpu().contiguous().numpy())


def _pattern(label: bytes, shape: tuple[int, int, int]) -> torch.Tensor:
    """Values between -2 and 2 that look random, and are exact in every 16-bit type."""
    noise = bytearray(hashlib.shake_128(label).digest(shape[0] * shape[1] * shape[2]))
    return torch.frombuffer(noise, dtype=torch.int8).view(shape) / 64
