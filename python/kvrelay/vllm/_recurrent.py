"""Describes the state of a recurrent layer, such as Mamba2 or a gated delta net."""

import math

from kvrelay.vllm import _legacy
from kvrelay.vllm._internals.groups import declared_states, state_alignment
from kvrelay.vllm._internals.layers import is_conv_state_dim_first
from kvrelay.vllm._parts import FLOATS, Layer, Part, Shards
from kvrelay.vllm._releases import release

# Before vLLM 0.36 a spec does not say what its states consist of, and other modules report the same
# kind and shapes as these but order their convolution's channels differently.
_KNOWN_MODULES = {
    *_legacy.RECURRENT_MODULES,
    ("GDN_ATTN", "KimiGatedDeltaNetAttention"),
    ("GDN_ATTN", "KimiK3DeltaAttention"),
}
# A convolution without heads is described as this many shards, or as many as divide its channels.
# A store keeps a row for each shard, so one for each channel would be too many.
_MOST_CONV_SHARDS = 64

Projections = dict[str, tuple[Shards, int]]
"""The shards of each of a convolution's inputs, and the number of channels in one shard."""


def recurrent_parts(layer: Layer) -> list[Part]:
    spec = layer.spec
    plain = not spec.tp_replicated and all(dtype in FLOATS for dtype in spec.dtypes)
    if plain and (parts := _described(layer)):
        return parts
    packing = (
        f"vLLM {release()} {type(layer.module).__name__} on {layer.tensor.device.type} "
        f"{'DS' if is_conv_state_dim_first() else 'SD'} {spec.shapes} {spec.dtypes}"
    )
    shards = layer.shards(1, 1 if spec.tp_replicated else None)
    size = spec.state_content_size_bytes
    return [Part("state", "u8", 0, shards, channel=[(size, 1)], packing=packing)]


def _described(layer: Layer) -> list[Part] | None:
    declared = declared_states(layer.spec)
    dimensions = [len(shape) for shape in layer.spec.shapes]
    if list(declared) == ["temporal"] and dimensions == [3]:
        return [_temporal(layer, 0)]
    if list(declared) == ["conv"] and dimensions == [2] and len(declared["conv"]) == 1:
        return _lone_conv(layer)
    if dimensions != [2, 3] or (projections := _projections(layer)) is None:
        return None
    if declared:
        channels = [((end - first) * width) for (first, end, _), width in projections.values()]
        theirs = {f"conv.{name.lower()}": size for name, size in declared.get("conv", {}).items()}
        known = list(theirs.items()) == list(zip(projections, channels, strict=True))
    else:
        modules = _legacy.RECURRENT_MODULES if layer.legacy else _KNOWN_MODULES
        known = (layer.spec.mamba_type.name, type(layer.module).__name__) in modules
    if not known:
        return None
    conv_bytes = math.prod(layer.spec.shapes[0]) * layer.spec.dtypes[0].itemsize
    alignment = state_alignment(layer.spec)
    temporal = _temporal(layer, math.ceil(conv_bytes / alignment) * alignment)
    return [*_conv(layer, projections), temporal]


def _conv_shape(layer: Layer) -> tuple[int, int]:
    """The channels and the rows of the convolution's state."""
    first, second = layer.spec.shapes[0]
    return (first, second) if is_conv_state_dim_first() else (second, first)


def _projections(layer: Layer) -> Projections | None:
    """The three inputs of the convolution, or None if the shapes do not fit that structure."""
    (channels, _), (heads, head_dim, state_dim) = _conv_shape(layer), layer.spec.shapes[1]
    groups, rest = divmod(channels - heads * head_dim, 2 * state_dim)
    if rest or groups < 1:
        return None
    by_head = (layer.shards(heads), head_dim)
    if layer.spec.mamba_type.name != "MAMBA2":
        by_group = (layer.shards(groups), state_dim)
        return {"conv.q": by_group, "conv.k": by_group, "conv.v": by_head}
    distinct = getattr(getattr(layer.module, "norm", None), "n_groups", None)
    by_group = (layer.shards(groups, distinct if groups == 1 else None), state_dim)
    return {"conv.x": by_head, "conv.b": by_group, "conv.c": by_group}


def _lone_conv(layer: Layer) -> list[Part] | None:
    channels, _ = _conv_shape(layer)
    total = channels * layer.vllm_config.parallel_config.tensor_parallel_size
    width = total // math.gcd(total, _MOST_CONV_SHARDS)
    held, rest = divmod(channels, width)
    return None if rest else _conv(layer, {"conv": (layer.shards(held), width)})


def _conv(layer: Layer, projections: Projections) -> list[Part]:
    channels, rows = _conv_shape(layer)
    dtype = layer.spec.dtypes[0]
    element = dtype.itemsize
    row_stride, step = (
        (element, rows * element) if is_conv_state_dim_first() else (channels * element, element)
    )
    # Speculation adds a row for each draft token. Those are scratch between steps, and leaving them
    # out lets engines with different numbers of drafts pair.
    rows -= getattr(layer.module, "num_spec", 0)
    parts, inset = [], 0
    for name, (shards, width) in projections.items():
        held = shards[1] - shards[0]
        shard, channel = [(held, width * step)], [(rows, row_stride), (width, step)]
        parts.append(Part(name, FLOATS[dtype], inset, shards, [], shard, channel))
        inset += held * width * step
    return parts


def _temporal(layer: Layer, inset: int) -> Part:
    (heads, *state), dtype = layer.spec.shapes[-1], layer.spec.dtypes[-1]
    element, width = dtype.itemsize, math.prod(state)
    # The CPU's GDN kernels order a head's state differently. Another name stops it from pairing
    # with a GPU's.
    on_cpu = layer.spec.mamba_type.name != "MAMBA2" and layer.tensor.is_cpu
    name = "temporal.cpu" if on_cpu else "temporal"
    shard, channel = [(heads, width * element)], [(width, element)]
    return Part(name, FLOATS[dtype], inset, layer.shards(heads), [], shard, channel)
