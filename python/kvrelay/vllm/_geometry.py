"""Describes one worker's cache from vLLM's specs and its tensors' strides."""

import json
from dataclasses import asdict
from typing import Any

import torch

from kvrelay import Error
from kvrelay.vllm._internals.groups import Group
from kvrelay.vllm._parts import Layer, Part, attention_parts, recurrent_parts


def describe(
    vllm_config: Any,
    identity: dict[str, Any],
    num_blocks: int,
    groups: list[Group],
    tensors: dict[str, torch.Tensor],
) -> str:
    """The JSON that `src/description.rs` reads."""
    layers = [_layers_of(group, vllm_config, num_blocks, tensors) for group in groups]
    regions = _regions([layer.tensor for members in layers for layer in members])
    kernel_sizes = [
        _kernel_block_size(group, members, vllm_config)
        for group, members in zip(groups, layers, strict=True)
    ]
    placed: list[tuple[int, Layer, list[Part]]] = [
        (index, layer, recurrent_parts(layer) if group.recurrent else attention_parts(layer, size))
        for index, (group, size) in enumerate(zip(groups, kernel_sizes, strict=True))
        for layer in layers[index]
    ]
    # If any attention layer is opaque, mark every group so. All ranks must describe the groups
    # alike, and a pipeline stage that has no layer of a group cannot tell whether it is opaque.
    opaque = any(
        part.packing for index, _, parts in placed for part in parts if not groups[index].recurrent
    )
    cache = identity | {
        "num_blocks": num_blocks,
        "groups": [
            {
                "recurrent": group.recurrent,
                "window": group.window,
                "block_size": group.block_size,
                "kernel_block_size": size,
                "opaque": opaque or group.recurrent,
            }
            for group, size in zip(groups, kernel_sizes, strict=True)
        ],
    }
    return json.dumps(
        {
            "cache": cache,
            "regions": [(region.start, len(region)) for region in regions],
            "layers": [_layer(layer, index, parts, regions) for index, layer, parts in placed],
        }
    )


def _layers_of(
    group: Group, vllm_config: Any, num_blocks: int, tensors: dict[str, torch.Tensor]
) -> list[Layer]:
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
        layer = Layer(name, spec, tensor, len(tensor) // num_blocks, vllm_config)
        by_address.setdefault(tensor.data_ptr(), layer)
    return list(by_address.values())


def _kernel_block_size(group: Group, layers: list[Layer], vllm_config: Any) -> int:
    """The group's kernel block size, or its logical one where layers or ranks might disagree.

    The logical size is always correct too, since each part's strides describe its kernel blocks.
    """
    splits = {layer.kernel_blocks for layer in layers}
    if len(splits) != 1 or vllm_config.parallel_config.pipeline_parallel_size > 1:
        return group.block_size
    return group.block_size // splits.pop()


def _regions(tensors: list[torch.Tensor]) -> list[range]:
    """The address ranges of the tensors, with overlapping ones merged.

    Separate tensors stay separate regions, because the memory between them may not be mapped.
    """
    regions: list[range] = []
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        elements = 1 + sum((extent - 1) * stride for extent, stride in steps)
        span = range(tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size())
        if regions and span.start < regions[-1].stop:
            regions[-1] = range(regions[-1].start, max(regions[-1].stop, span.stop))
        else:
            regions.append(span)
    return regions


def _layer(layer: Layer, group: int, parts: list[Part], regions: list[range]) -> dict[str, Any]:
    address = layer.tensor.data_ptr()
    region = next(index for index, region in enumerate(regions) if address in region)
    return {
        "name": layer.name,
        "group": group,
        "region": region,
        "offset": address - regions[region].start,
        "block_stride": layer.kernel_blocks * layer.strides[0],
        "parts": [asdict(part) for part in parts],
    }
