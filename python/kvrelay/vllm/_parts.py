"""Describes the contents of one layer's pages as parts, such as K and V, with their strides.

A tensor's shape does not show the order of the bytes within a page, which depends on the layer's
attention backend. For a backend that is not listed here, the page is described as opaque: it is
copied only whole, and only between engines with the same backend and settings.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import torch

from kvrelay.vllm._internals.groups import state_alignment
from kvrelay.vllm._internals.layers import cpu_instruction_set, is_conv_state_dim_first, modules
from kvrelay.vllm._releases import release

# A cell is the last axis of vLLM's cache tensor: the elements of one head for one token. These
# backends keep K and then V in each cell.
_CELL_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")
# These backends keep MLA's latent vector in each cell.
_LATENT_BACKENDS = ("FLASHMLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "CUTLASS_MLA", "TRITON_MLA")
# vLLM's CPU backend orders a page differently for each instruction set. This one transposes K.
_TRANSPOSING_BACKEND = "CPU_ATTN/vec"
# The recurrent layers whose state is understood. Other modules report the same kind and shapes, but
# order their convolution's channels differently.
_RECURRENT_MODULES = (("MAMBA2", "MambaMixer2"), ("GDN_ATTN", "QwenGatedDeltaNetAttention"))

_FLOATS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}

Splits = list[tuple[int, int]]
"""One axis of a part, as `(extent, stride in bytes)` pairs, outermost first."""
Shards = tuple[int, int, int]
"""This rank's first shard, the end of its range of shards, and the model's total."""


@dataclass(frozen=True)
class Part:
    name: str
    dtype: str
    inset: int
    shards: Shards
    token: Splits = field(default_factory=list)
    shard: Splits = field(default_factory=list)
    channel: Splits = field(default_factory=list)
    packing: str | None = None


@dataclass(frozen=True)
class Layer:
    name: str
    spec: Any
    tensor: torch.Tensor
    """Indexed as `[kernel block, head, token, cell]`."""
    kernel_blocks: int
    """The number of kernel blocks in one logical block."""
    vllm_config: Any

    @property
    def strides(self) -> list[int]:
        return [stride * self.tensor.element_size() for stride in self.tensor.stride()]

    @property
    def module(self) -> Any:
        return modules(self.vllm_config).get(self.name)

    def shards(self, held: int, distinct: int | None = None) -> Shards:
        """The shards of this rank, which has `held` of them.

        If the model has fewer `distinct` shards than there are ranks, neighbouring ranks have
        copies. If `distinct` is unknown, each rank's shards are taken to be different. That may
        refuse two engines that could have paired, but never mixes up heads.
        """
        parallel = self.vllm_config.parallel_config
        tp = parallel.tensor_parallel_size
        rank = parallel.rank % tp
        owners = distinct if distinct and tp % distinct == 0 else tp
        first = rank * owners // tp * held
        return first, first + held, owners * held


def attention_parts(layer: Layer, group_kernel_size: int) -> list[Part]:
    spec, backend = layer.spec, _backend(layer)
    _, heads, tokens, _ = layer.tensor.shape
    kernel_stride, head_stride, token_stride, element = layer.strides
    shards = layer.shards(spec.num_kv_heads, _distinct_heads(layer))
    dtype = _plain_dtype(layer)
    k_dim, v_dim = spec.head_size, spec.head_size_v

    def part(name: str, inset: int, dim: int, token: int, channel: int) -> Part:
        token_axis = [(layer.kernel_blocks, kernel_stride), (tokens, token)]
        return Part(
            name, str(dtype), inset, shards, token_axis, [(heads, head_stride)], [(dim, channel)]
        )

    if dtype and backend in _CELL_BACKENDS and v_dim:
        return [
            part("k", 0, k_dim, token_stride, element),
            part("v", k_dim * element, v_dim, token_stride, element),
        ]
    if dtype and backend in _LATENT_BACKENDS and not v_dim:
        return [part("latent", 0, k_dim, token_stride, element)]
    dense = k_dim == v_dim and token_stride == 2 * k_dim * element
    if dtype in _FLOATS.values() and backend == _TRANSPOSING_BACKEND and dense:
        return [
            part("k", 0, k_dim, element, tokens * element),
            part("v", tokens * k_dim * element, v_dim, v_dim * element, element),
        ]
    return [_opaque_page(layer, backend, shards, group_kernel_size)]


def _opaque_page(layer: Layer, backend: str, shards: Shards, group_kernel_size: int) -> Part:
    _, heads, tokens, cell = layer.tensor.shape
    kernel_stride, head_stride, token_stride, element = layer.strides
    kernel_blocks = group_kernel_size // tokens
    inside = sorted([(heads, head_stride), (tokens, token_stride)], key=lambda split: -split[1])
    order = "NHC" if heads > 1 and head_stride < token_stride else "HNC"
    cache_dtype = layer.vllm_config.cache_config.cache_dtype
    return Part(
        "page",
        "u8",
        0,
        shards,
        token=[(layer.kernel_blocks // kernel_blocks, kernel_blocks * kernel_stride)],
        channel=[(kernel_blocks, kernel_stride), *inside, (cell * element, 1)],
        packing=f"vLLM {release()} {backend} {cache_dtype} {order} {tokens}",
    )


def _backend(layer: Layer) -> str:
    if layer.module is None:
        return "unknown"
    name = str(layer.module.get_attn_backend().get_name())
    if name != "CPU_ATTN":
        return name
    isa = cpu_instruction_set(layer.vllm_config, layer.tensor.shape[2], layer.spec.head_size)
    return f"{name}/{isa}"


def _plain_dtype(layer: Layer) -> str | None:
    """The element type, or None if a cell has anything besides K and V, such as scales."""
    spec = layer.spec
    _, heads, _, cell = layer.tensor.shape
    if (heads, cell) != (spec.num_kv_heads, spec.head_size + spec.head_size_v):
        return None
    if spec.kv_quant_mode.name == "NONE":
        return _FLOATS.get(layer.tensor.dtype)
    if spec.kv_quant_mode.name == "FP8_PER_TENSOR":
        formats = {"fp8": "fp8", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8_e5m2"}
        return formats.get(layer.vllm_config.cache_config.cache_dtype)
    return None


def _distinct_heads(layer: Layer) -> int | None:
    """The layer's number of KV heads in the whole model, if it is known and they may be copies."""
    if layer.spec.max_tp_shards is not None:
        return int(layer.spec.max_tp_shards)
    if layer.spec.num_kv_heads > 1:
        return None
    # vLLM knows only one number of KV heads for the whole model. Trust it only if nothing in the
    # model's config suggests that some layers have another.
    model = layer.vllm_config.model_config
    total = int(model.get_total_num_kv_heads())
    settings = model.hf_text_config.to_dict()
    varies = any(
        re.search("block_configs|per_layer_config|(key_value|kv)_heads", key)
        and value not in (None, total)
        for key, value in settings.items()
    )
    return None if varies else total


def recurrent_parts(layer: Layer) -> list[Part]:
    spec = layer.spec
    kind = spec.mamba_type.name
    dim_first = is_conv_state_dim_first()
    known = (
        (kind, type(layer.module).__name__) in _RECURRENT_MODULES
        and not spec.tp_replicated
        and [len(shape) for shape in spec.shapes] == [2, 3]
        and all(dtype in _FLOATS for dtype in spec.dtypes)
    )
    if known and (parts := _conv_and_temporal(layer, kind, dim_first)):
        return parts
    packing = (
        f"vLLM {release()} {type(layer.module).__name__} on {layer.tensor.device.type} "
        f"{'DS' if dim_first else 'SD'} {spec.shapes} {spec.dtypes}"
    )
    shards = layer.shards(1, 1 if spec.tp_replicated else None)
    size = spec.state_content_size_bytes
    return [Part("state", "u8", 0, shards, channel=[(size, 1)], packing=packing)]


def _conv_and_temporal(layer: Layer, kind: str, dim_first: bool) -> list[Part] | None:
    """The three convolution projections, which TP splits separately, and the temporal state.

    It is None if the shapes do not fit that structure.
    """
    conv_shape, (heads, head_dim, state_dim) = layer.spec.shapes
    conv_dtype, temporal_dtype = layer.spec.dtypes
    channels, rows = conv_shape if dim_first else reversed(conv_shape)
    groups, rest = divmod(channels - heads * head_dim, 2 * state_dim)
    if rest or groups < 1:
        return None
    by_head = (layer.shards(heads), head_dim)
    if kind == "MAMBA2":
        distinct = layer.module.norm.n_groups
        by_group = (layer.shards(groups, distinct if groups == 1 else None), state_dim)
        projections = {"conv.x": by_head, "conv.b": by_group, "conv.c": by_group}
    else:
        by_group = (layer.shards(groups), state_dim)
        projections = {"conv.q": by_group, "conv.k": by_group, "conv.v": by_head}

    element = conv_dtype.itemsize
    row_stride, step = (element, rows * element) if dim_first else (channels * element, element)
    parts, inset = [], 0
    for name, (shards, width) in projections.items():
        held = shards[1] - shards[0]
        shard, channel = [(held, width * step)], [(rows, row_stride), (width, step)]
        parts.append(Part(name, _FLOATS[conv_dtype], inset, shards, [], shard, channel))
        inset += held * width * step

    alignment = state_alignment(layer.spec)
    inset = math.ceil(channels * rows * element / alignment) * alignment
    element, width = temporal_dtype.itemsize, head_dim * state_dim
    # The CPU's GDN kernels order a head's state differently. Another name stops it from pairing
    # with a GPU's.
    name = "temporal.cpu" if kind == "GDN_ATTN" and layer.tensor.is_cpu else "temporal"
    shard, channel = [(heads, width * element)], [(width, element)]
    return [*parts, Part(name, _FLOATS[temporal_dtype], inset, by_head[0], [], shard, channel)]
