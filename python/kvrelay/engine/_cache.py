"""The description of one rank's KV cache. `docs/geometry.md` explains groups, parts and shards."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any, Literal

from kvrelay._native import Error
from kvrelay.engine._memory import Array, regions_of

Axis = Literal["block", "token", "shard", "channel"]
Splits = Sequence[tuple[int, int]]
"""One axis of a part, as `(extent, stride in bytes)` pairs, outermost first."""

# Each of kvrelay's dtypes, with its bytes and its names in PyTorch and in a buffer's format.
_DTYPES = {
    "bf16": (2, "bfloat16"),
    "f16": (2, "float16", "e"),
    "f32": (4, "float32", "f"),
    "fp8": (1, "float8_e4m3fn"),
    "fp8_e5m2": (1, "float8_e5m2"),
    "u8": (1, "uint8", "B"),
}


@dataclass(frozen=True)
class Identity:
    """All that affects a prompt's KV. Engines with equal identities load each other's."""

    model: str
    dtype: str
    """`bf16`, `f16`, `f32`, `fp8`, `fp8_e5m2` or `u8`."""
    _: KW_ONLY
    weights_version: str = ""
    digests: Mapping[str, str] = field(default_factory=dict)
    """Hashes by name, such as of the weights and of the config."""
    drafter: str | None = None
    """Names a drafter that keeps KV."""
    lookahead: int = 0
    """How many later tokens the drafter's KV for a token depends on."""


@dataclass(frozen=True)
class Group:
    """Layers that share a block table. By default they have full attention."""

    block_size: int
    num_blocks: int
    _: KW_ONLY
    window: int | None = None
    """The tokens of a sliding window, the current one included."""
    local_chunk: int | None = None
    """The tokens of a chunk of chunked-local attention."""
    recurrent: bool = False
    """A block holds one state, as in Mamba."""
    pool: int = 0
    """Groups that have allocators of their own need different numbers."""
    kernel_block_size: int | None = None
    dcp: int = 1
    """The ranks that divide the tokens. `block_size` then counts one rank's."""
    interleave: int = 1
    _opaque: bool = False
    """For the vLLM plugin's descriptions that must stay as its first release made them."""


@dataclass(frozen=True, kw_only=True)
class Part:
    """One tensor of a layer, such as its K. `Part.of` works the numbers out."""

    name: str
    dtype: str
    address: int
    """Of block 0."""
    block_stride: int
    shards: tuple[int, int, int]
    """This rank's first shard, the end of its shards, and the model's total."""
    token: Splits = ()
    shard: Splits = ()
    channel: Splits = ()
    packing: str | None = None
    """Makes the part opaque: it moves only whole, between parts with the same packing."""
    tokens_per_state: int = 1

    @classmethod
    def of(
        cls,
        name: str,
        data: Any,
        axes: Sequence[Axis | int],
        *,
        total_shards: int,
        first_shard: int = 0,
        dtype: str | None = None,
        packing: str | None = None,
    ) -> "Part":
        """Describes a tensor or a buffer, with one of `axes` for each dimension.

        A shard is what TP divides, usually a head, and `total_shards` counts the whole model's.
        Ranks that give the same shards must hold copies, as with MLA.

        An axis may be repeated, outermost first, and a
        number picks one index. For example, V of `[block][K, V][token][head][dim]` has the axes
        `("block", 1, "token", "shard", "channel")`. Give `dtype` if `data` has a stand-in for it.
        """
        array, problem = Array.of(data), f"part `{name}`:"
        if len(axes) != len(array.shape) or list(axes).count("block") != 1:
            raise Error(f"{problem} {axes} must name each of {tuple(array.shape)}, and one `block`")
        dtype = dtype or next((it for it in _DTYPES if array.dtype in _DTYPES[it]), array.dtype)
        if _DTYPES.get(dtype, (0,))[0] != array.itemsize:
            known = ", ".join(it for it in _DTYPES if _DTYPES[it][0] == array.itemsize) or "none"
            raise Error(f"{problem} its dtype is `{dtype}`, and those of its size are: {known}")
        address = array.address
        splits: dict[str, list[tuple[int, int]]] = {
            axis: [] for axis in ("block", "token", "shard", "channel")
        }
        for axis, extent, stride in zip(axes, array.shape, array.strides, strict=True):
            if isinstance(axis, int) and 0 <= axis < extent:
                address += axis * stride
            elif isinstance(axis, str) and axis in splits:
                splits[axis].append((extent, stride))
            else:
                raise Error(f"{problem} {axis!r} is not one of {list(splits)}, or below {extent}")
        end = first_shard + math.prod(extent for extent, _ in splits["shard"])
        return cls(
            name=name,
            dtype=dtype,
            address=address,
            block_stride=splits["block"][0][1],
            shards=(first_shard, end, total_shards),
            token=splits["token"],
            shard=splits["shard"],
            channel=splits["channel"],
            packing=packing,
        )


@dataclass(frozen=True)
class Layer:
    """Engines pair layers and parts by name."""

    name: str
    group: int
    """An index into `Cache.groups`."""
    parts: Sequence[Part]


@dataclass(frozen=True)
class Cache:
    """One rank's KV cache."""

    identity: Identity
    groups: Sequence[Group]
    layers: Sequence[Layer]
    memory: Sequence[Any]
    """The tensors or buffers that the parts lie in. kvrelay keeps them alive."""
    _: KW_ONLY
    resume_step: int = 1
    """Every hit is a multiple of this."""
    dcp_rank: int = 0


def to_json(cache: Cache) -> str:
    """What `src/description.rs` reads."""
    regions = regions_of([Array.of(data) for data in cache.memory])
    identity = vars(cache.identity) | {"digests": dict(cache.identity.digests)}
    # A hit always leaves the lookahead to compute, so no further tokens are held back.
    drafts = (cache.identity.drafter, identity.pop("lookahead"), 0)
    identity["drafter"] = drafts if cache.identity.drafter is not None else None
    groups = [_group(group) for group in cache.groups]
    layers = [
        vars(layer) | {"parts": [_part(part, layer, regions) for part in layer.parts]}
        for layer in cache.layers
    ]
    return json.dumps(
        {
            "cache": identity | {"resume_step": cache.resume_step, "groups": groups},
            "dcp_rank": cache.dcp_rank,
            "regions": [(region.start, len(region)) for region in regions],
            "layers": layers,
        }
    )


def _group(group: Group) -> dict[str, Any]:
    fields = {name.lstrip("_"): value for name, value in asdict(group).items()}
    rules: list[object] = ["Recurrent"] if fields.pop("recurrent") else []
    for key, rule in (("window", "Window"), ("local_chunk", "ChunkedLocal")):
        if (tokens := fields.pop(key)) is not None:
            rules.append({rule: tokens})
    if len(rules) > 1:
        raise Error("a group may have only one of `window`, `local_chunk` and `recurrent`")
    return fields | {
        "retention": rules[0] if rules else "Full",
        "kernel_block_size": group.kernel_block_size or group.block_size,
    }


def _part(part: Part, layer: Layer, regions: list[range]) -> dict[str, Any]:
    fields = asdict(part)
    address = fields.pop("address")
    for index, region in enumerate(regions):
        if address in region:
            return fields | {"region": index, "offset": address - region.start}
    raise Error(f"layer `{layer.name}`: part `{part.name}` lies in none of the cache's `memory`")
