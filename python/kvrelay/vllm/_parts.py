"""A layer's cache on one rank, and the parts, such as K and V, that its pages are described as."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from kvrelay.vllm._internals import layers

FLOATS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}

Splits = list[tuple[int, int]]
"""One axis of a part, as `(extent, stride in bytes)` pairs, outermost first."""
Shards = tuple[int, int, int]
"""This rank's first shard, the end of its range of shards, and the model's total."""


@dataclass(frozen=True)
class Part:
    name: str
    dtype: str
    inset: int
    """Its offset in bytes from the start of the layer's block."""
    shards: Shards
    token: Splits = field(default_factory=list)
    shard: Splits = field(default_factory=list)
    channel: Splits = field(default_factory=list)
    packing: str | None = None
    """The name of the order of its bytes, if the part is opaque."""
    tokens_per_state: int = 1


@dataclass(frozen=True)
class Layer:
    name: str
    spec: Any
    tensor: torch.Tensor
    """Indexed as `[kernel block, head, row, cell]`. A row is a token, or several compressed."""
    num_blocks: int
    vllm_config: Any
    legacy: bool
    """Whether it must be described as the first releases of kvrelay did. See `_legacy.py`."""

    @property
    def module(self) -> Any:
        return layers.modules(self.vllm_config).get(self.name)

    @property
    def strides(self) -> list[int]:
        return [stride * self.tensor.element_size() for stride in self.tensor.stride()]

    @property
    def block_stride(self) -> int:
        return len(self.tensor) // self.num_blocks * self.strides[0]

    @cached_property
    def kernel_view(self) -> torch.Tensor:
        """The tensor whose first axis counts the pages that the layer's kernels work on.

        Where vLLM packs several layers into each block, it gives a connector whole blocks, even
        if the kernels split them.
        """
        bound = layers.bound_cache(self.module)
        if self.legacy or bound is None or bound.data_ptr() != self.tensor.data_ptr():
            return self.tensor
        return bound if bound.shape[-2] < self.tensor.shape[2] else self.tensor

    @property
    def page_rows(self) -> int:
        return int(self.kernel_view.shape[-2])

    @property
    def pages(self) -> tuple[int, int]:
        """The number of the kernels' pages in one block, and their stride in bytes."""
        rows = len(self.tensor) // self.num_blocks * self.tensor.shape[2]
        return rows // self.page_rows, self.kernel_view.stride(0) * self.kernel_view.element_size()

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

    def distinct_heads(self) -> int | None:
        """The number of its KV heads in the whole model, if it is known and they may be copies."""
        if self.spec.max_tp_shards is not None:
            return int(self.spec.max_tp_shards)
        if self.spec.num_kv_heads > 1:
            return None
        models = layers.models_of(self.vllm_config, self.module)
        # A model with more heads than there are ranks cannot be the one that left a single head.
        tp = self.vllm_config.parallel_config.tensor_parallel_size
        totals = {total for total in map(self._heads_in, models) if total is None or total <= tp}
        return totals.pop() if len(totals) == 1 else None

    def _heads_in(self, model_config: Any) -> int | None:
        if not self.legacy and (own := layers.kv_heads_of_layer(model_config, self.name)):
            return own
        # This is one number for the whole model. Trust it only if nothing in the model's config
        # suggests that some layers have another.
        total = int(model_config.get_total_num_kv_heads())
        varies = any(
            re.search("block_configs|per_layer_config|(key_value|kv)_heads", key)
            and value not in (None, total)
            for key, value in model_config.hf_text_config.to_dict().items()
        )
        return None if varies else total
