"""Describes the pages of an attention layer, from what is known of its backend's kernels.

A tensor's shape does not show the order of the bytes within a page. For a backend that is not
listed here, the page is described as opaque: it is copied only whole, and only between engines with
the same packing. A cell is the last axis of vLLM's cache tensor: one head's elements for one row.
"""

from dataclasses import replace

import torch

from kvrelay.vllm import _legacy
from kvrelay.vllm._internals import layers
from kvrelay.vllm._packing_probe import probe_packing
from kvrelay.vllm._parts import FLOATS, Layer, Part, Shards
from kvrelay.vllm._releases import release

# These keep K and then V in each cell.
_K_THEN_V = {
    "CAKE",
    "CUTLASS_MSA",
    "FLASH_ATTN",
    "FLASH_ATTN_DIFFKV",
    "FLASHINFER",
    "FLASHINFER_TS",
    "FLEX_ATTENTION",
    "MINIMAX_M3_SPARSE",
    "TRITON_ATTN",
    "TRITON_ATTN_DIFFKV",
    "TRITON_FLASH_ATTN",
    "TRITON_FLASHINFER",
    "TRITON_MSA",
}
_DEEPSEEK_V4 = {
    "DEEPSEEK_SPARSE_SWA",
    "FLASHINFER_MLA_SPARSE_DSV4",
    "FLASHINFER_MLA_SPARSE_DSV41",
    "FLASHMLA_SPARSE_DSV4",
    "FLASHMLA_SPARSE_DSV41",
}
# These keep one vector in each cell, which all ranks share: MLA's latent, a compressor's state, or
# the key of MiniMax M3's indexer.
_ONE_VECTOR = _DEEPSEEK_V4 | {
    "CompressorBackend",
    "CPU_MLA",
    "CUTLASS_MLA",
    "FLASH_ATTN_MLA",
    "FLASH_ATTN_MLA_SPARSE",
    "FLASH_ATTN_MLA_SPARSE_FA4",
    "FLASHINFER_MLA",
    "FLASHINFER_MLA_SPARSE",
    "FLASHINFER_MLA_SPARSE_SM90",
    "FLASHINFER_MLA_SPARSE_SM120",
    "FLASHMLA",
    "FLASHMLA_SPARSE",
    "KIMI_K3_KV_BALANCED_MLA",
    "MINIMAX_M3_SPARSE_INDEXER",
    "TOKENSPEED_MLA",
    "TRITON_MLA",
}
_DEEPSEEK_INDEXERS = {"DEEPSEEK_V32_INDEXER", "DEEPSEEK_V4_INDEXER", "DEEPSEEK_V41_INDEXER"}
# The formats that keep a row's values and scales together in its cell, by backend and cache dtype.
# Each is the name of its part, so only engines with the same format pair.
_PACKED_CELLS = {
    ("FLASHMLA_SPARSE", "fp8_ds_mla"): "fp8_ds_mla",
    ("FLASHMLA_SPARSE", "nvfp4_ds_mla"): "nvfp4_ds_mla",
    # Its kernels may take the scales to be powers of two.
    ("FLASHINFER_MLA_SPARSE_SM120", "fp8_ds_mla"): "fp8_ds_mla.sm120",
    ("TRITON_ATTN", "fp8_per_token_head"): "fp8_per_token_head",
    ("TRITON_ATTN", "int8_per_token_head"): "int8_per_token_head",
    ("TRITON_ATTN", "int4_per_token_head"): "int4_per_token_head",
}
# vLLM's CPU backend orders a page differently for each instruction set. This one transposes K.
_TRANSPOSING = "CPU_ATTN/vec"
_FP8 = {"fp8": "fp8", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8_e5m2"}


def attention_parts(layer: Layer, group_kernel_size: int) -> list[Part]:
    backend = _backend(layer)
    shared = backend in _ONE_VECTOR | _DEEPSEEK_INDEXERS and _may_describe(layer, backend)
    distinct = 1 if shared and not layer.spec.head_size_v else layer.distinct_heads()
    shards = layer.shards(layer.spec.num_kv_heads, distinct)
    parts = None
    if _may_describe(layer, backend) and layer.tensor.shape[1] == layer.spec.num_kv_heads:
        parts = _plain_parts(layer, backend, shards)
        if parts is None and not layer.legacy and layer.tensor.element_size() == 1:
            parts = _quantised_parts(layer, backend, shards)
    return parts or [_opaque_page(layer, backend, shards, group_kernel_size)]


def _may_describe(layer: Layer, backend: str) -> bool:
    return not layer.legacy or backend in _legacy.BACKENDS


def _backend(layer: Layer) -> str:
    if layer.module is None:
        return "unknown"
    name = str(layer.module.get_attn_backend().get_name())
    if name != "CPU_ATTN":
        return name
    kernels = layers.cpu_instruction_set(layer.vllm_config, layer.page_rows, layer.spec.head_size)
    return f"{name}/{kernels}"


def _cells(layer: Layer, shards: Shards, name: str, dtype: str, inset: int, width: int) -> Part:
    """The part that has `width` elements of each cell, from its byte `inset` on."""
    _, head_stride, row_stride, element = layer.strides
    return Part(
        name,
        dtype,
        inset,
        shards,
        token=[layer.pages, (layer.page_rows, row_stride)],
        shard=[(layer.tensor.shape[1], head_stride)],
        channel=[(width, element)],
        tokens_per_state=int(layer.spec.tokens_per_state),
    )


def _plain_parts(layer: Layer, backend: str, shards: Shards) -> list[Part] | None:
    """The parts of a page whose cells have nothing but values of one type."""
    k_dim, v_dim, dtype = layer.spec.head_size, layer.spec.head_size_v, _plain_dtype(layer)
    if dtype is None or layer.tensor.shape[3] != k_dim + v_dim:
        return None
    if backend in _ONE_VECTOR and not v_dim:
        return [_cells(layer, shards, "latent", dtype, 0, k_dim)]
    if not v_dim:
        return None
    _, _, row_stride, element = layer.strides
    k = _cells(layer, shards, "k", dtype, 0, k_dim)
    v = _cells(layer, shards, "v", dtype, k_dim * element, v_dim)
    if backend in _K_THEN_V:
        return [k, v]
    dense = k_dim == v_dim and row_stride == 2 * k_dim * element
    if backend == _TRANSPOSING and dtype in FLOATS.values() and dense:
        rows = layer.page_rows
        return [
            replace(k, token=[layer.pages, (rows, element)], channel=[(k_dim, rows * element)]),
            replace(v, inset=rows * k_dim * element, token=[layer.pages, (rows, v_dim * element)]),
        ]
    return None


def _plain_dtype(layer: Layer) -> str | None:
    mode = layer.spec.kv_quant_mode.name
    if mode == "FP8_PER_TENSOR":
        return _FP8.get(_cache_dtype(layer))
    if mode != "NONE":
        return None
    if layer.tensor.dtype == torch.float8_e4m3fn and not layer.legacy:
        return "fp8"
    return FLOATS.get(layer.tensor.dtype)


def _cache_dtype(layer: Layer) -> str:
    return layers.cache_dtype(layer.vllm_config, None if layer.legacy else layer.module)


def _quantised_parts(layer: Layer, backend: str, shards: Shards) -> list[Part] | None:
    """The parts of a page that has scales beside its values."""
    cell = layer.tensor.shape[3]
    if name := _PACKED_CELLS.get((backend, _cache_dtype(layer))):
        return [_cells(layer, shards, name, "u8", 0, cell)]
    # DeepSeek V4.1's records of other sizes stay opaque: vLLM 0.33 changed their order, and kept
    # their names and sizes.
    if backend in _DEEPSEEK_V4 and cell == 584:
        return _values_then_scales(layer, shards, {"fp8_ds_mla.values": 576, "scales.ue8m0": 8})
    if backend in _DEEPSEEK_INDEXERS and not layers.indexer_is_shuffled(layer.module):
        if cell == 132:
            scales = "scales.ue8m0" if layers.indexer_scales_are_exponents() else "scales.f32"
            return _values_then_scales(layer, shards, {"fp8.values": 128, scales: 4})
        if cell == 68:
            return _values_then_scales(layer, shards, {"mxfp4.values": 64, "scales.ue8m0": 4})
    return None


def _values_then_scales(layer: Layer, shards: Shards, widths: dict[str, int]) -> list[Part] | None:
    """The parts of a page that has all its rows' values, and after them all its rows' scales."""
    _, heads, _, cell = layer.tensor.shape
    if heads != 1 or layer.strides[2] != cell:
        return None
    parts, inset = [], 0
    for name, width in widths.items():
        part = _cells(layer, shards, name, "u8", inset, width)
        parts.append(replace(part, token=[layer.pages, (layer.page_rows, width)]))
        inset += layer.page_rows * width
    return parts


def _opaque_page(layer: Layer, backend: str, shards: Shards, group_kernel_size: int) -> Part:
    _, heads, _, cell = layer.tensor.shape
    _, head_stride, row_stride, element = layer.strides
    (pages, page_stride), rows = layer.pages, layer.page_rows
    tokens = rows * int(layer.spec.tokens_per_state)
    # The group's kernel block may span several of this layer's pages.
    spanned = group_kernel_size // tokens
    inside = sorted([(heads, head_stride), (rows, row_stride)], key=lambda split: -split[1])
    order = "NHC" if heads > 1 and head_stride < row_stride else "HNC"
    origin = (None if layer.legacy else probe_packing(layer)) or f"vLLM {release()}"
    return Part(
        "page",
        "u8",
        0,
        shards,
        token=[(pages // spanned, spanned * page_stride)],
        channel=[(spanned, page_stride), *inside, (cell * element, 1)],
        packing=f"{origin} {backend} {_cache_dtype(layer)} {order} {tokens}",
    )
