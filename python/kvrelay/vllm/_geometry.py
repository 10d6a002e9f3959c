"""Describes one worker's cache from vLLM's specs and its tensors' strides."""

import math
from dataclasses import asdict
from typing import Any

import torch

from kvrelay import Error, engine
from kvrelay.vllm import _legacy
from kvrelay.vllm._context_parallel import check_layer, dcp_rank, interleave
from kvrelay.vllm._internals.groups import Group
from kvrelay.vllm._log import logger
from kvrelay.vllm._packings import attention_parts
from kvrelay.vllm._parts import Layer, Part
from kvrelay.vllm._recurrent import recurrent_parts


def describe(
    vllm_config: Any,
    identity: engine.Identity,
    num_blocks: int,
    groups: list[Group],
    tensors: dict[str, torch.Tensor],
    legacy_packings: bool,
) -> engine.Cache:
    legacy = legacy_packings and _legacy.was_supported(vllm_config, groups)
    layers = [_layers_of(group, vllm_config, num_blocks, tensors, legacy) for group in groups]
    kernel_sizes = [
        _kernel_block_size(group, members, vllm_config)
        for group, members in zip(groups, layers, strict=True)
    ]
    placed = [
        (index, layer, _parts(layer, groups[index], kernel_sizes[index]))
        for index, members in enumerate(layers)
        for layer in members
    ]
    opaque = [(index, part) for index, _, parts in placed for part in parts if part.packing]
    if opaque and legacy:
        logger.info(
            "kvrelay copies pages packed as `%s` only whole, as its earlier releases did. Setting "
            "`legacy_packings` to false may let this engine pair with more",
            opaque[0][1].packing,
        )
    # In a legacy description, one opaque attention layer marks every group.
    all_opaque = legacy and any(not groups[index].recurrent for index, _ in opaque)
    return engine.Cache(
        identity,
        [
            _group(group, num_blocks, size, all_opaque, vllm_config)
            for group, size in zip(groups, kernel_sizes, strict=True)
        ],
        [_layer(layer, index, parts) for index, layer, parts in placed],
        [view for _, it, _ in placed for view in (it.tensor, it.kernel_view)],
        resume_step=_resume_step(vllm_config, groups),
        dcp_rank=dcp_rank(vllm_config.parallel_config),
    )


def _layers_of(
    group: Group, vllm_config: Any, num_blocks: int, tensors: dict[str, torch.Tensor], legacy: bool
) -> list[Layer]:
    if group.rebuilt:
        return []
    by_address: dict[int, Layer] = {}
    for name, spec in group.specs.items():
        tensor = tensors.get(name)
        if not isinstance(tensor, torch.Tensor) or tensor.dim() != 4 or len(tensor) % num_blocks:
            found = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else repr(type(tensor))
            raise Error(
                f"layer `{name}`: its cache is {found}, "
                f"and must be a tensor of [kernel block, head, token, cell] in {num_blocks} blocks"
            )
        # A layer that shares another's KV has the same tensor.
        layer = Layer(name, spec, tensor, num_blocks, vllm_config, legacy)
        by_address.setdefault(tensor.data_ptr(), layer)
    return list(by_address.values())


def _parts(layer: Layer, group: Group, kernel_block_size: int) -> list[Part]:
    if group.recurrent:
        return recurrent_parts(layer)
    parts = attention_parts(layer, kernel_block_size)
    if group.dcp > 1:
        check_layer(layer, group, kernel_block_size, parts)
    return parts


def _kernel_block_size(group: Group, layers: list[Layer], vllm_config: Any) -> int:
    """The group's kernel block size, or its logical one where layers or ranks might disagree.

    The logical size is always correct too, since each part's strides describe its kernel blocks.
    """
    splits = {layer.pages[0] for layer in layers}
    if len(splits) != 1 or vllm_config.parallel_config.pipeline_parallel_size > 1:
        return group.rank_block_size
    return group.rank_block_size // splits.pop()


def _group(
    group: Group, num_blocks: int, kernel_block_size: int, opaque: bool, vllm_config: Any
) -> engine.Group:
    window: int | None
    if group.recurrent:
        window = None
    elif group.rebuilt:
        # A window of one token needs no earlier KV.
        window = 1
    else:
        window = group.window or None
    return engine.Group(
        group.rank_block_size,
        num_blocks,
        window=window,
        local_chunk=None if group.recurrent or window else group.chunk or None,
        recurrent=group.recurrent,
        kernel_block_size=kernel_block_size,
        dcp=1 if group.rebuilt else group.dcp,
        interleave=interleave(vllm_config.parallel_config),
        _opaque=opaque or group.recurrent,
    )


def _resume_step(vllm_config: Any, groups: list[Group]) -> int:
    """The number that a hit's length must be a multiple of, for vLLM to rebuild what is not moved.

    A ring is empty wherever all compressed layers have completed a state. vLLM replays a window
    only from the end of a block, where it also takes a ring to be empty.
    """
    rebuilt = {group.policy for group in groups if group.rebuilt}
    if not rebuilt:
        return 1
    moved = [group for group in groups if not group.rebuilt and not group.recurrent]
    ratio = math.lcm(*(spec.tokens_per_state for it in moved for spec in it.specs.values()))
    # A pipeline stage knows only its own layers' ratios.
    whole_model = vllm_config.parallel_config.pipeline_parallel_size == 1
    if rebuilt == {"CircularBuffer"} and whole_model and ratio > 1:
        return ratio
    return math.lcm(*(group.block_size for group in groups if not group.recurrent))


def _layer(layer: Layer, group: int, parts: list[Part]) -> engine.Layer:
    def placed(part: Part) -> engine.Part:
        fields = asdict(part)
        address = layer.tensor.data_ptr() + fields.pop("inset")
        return engine.Part(address=address, block_stride=layer.block_stride, **fields)

    return engine.Layer(layer.name, group, [placed(part) for part in parts])
