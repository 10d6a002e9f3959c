"""Describes SGLang's device pools. A page of slots is a block, and each pool is a group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import attention_backends, get_disagg, get_exec

from kvrelay import Error
from kvrelay._digests import CACHE_DTYPES
from kvrelay.engine import Cache, Group, Identity, Layer, Part

# This backend writes a window's KV to the window pool's slots, and reads it at the full pool's.
# The two are equal only by chance, and never after a load.
MISREADS_WINDOWS = ("torch_native",)
_FP8 = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}


@dataclass(frozen=True)
class Rank:
    """A rank's place among those that divide the attention heads."""

    index: int
    count: int
    kv_heads: dict[Any, int]
    """The whole model's, for each of SGLang's pool names."""

    def shards(self, pool_name: Any, held: int) -> dict[str, Any]:
        # With fewer heads than ranks, neighbouring ranks have copies.
        total = self.kv_heads[pool_name]
        owners = total if held == 1 and self.count % total == 0 else self.count
        return {
            "first_shard": self.index * owners // self.count * held,
            "total_shards": owners * held,
        }


class Pools:
    def __init__(self, params: Any) -> None:
        _refuse_unsupported(params)
        self._page, self._window = params.page_size, params.swa_retain_window
        cache = params.token_to_kv_pool_allocator.get_kvcache()
        self.by_name: dict[Any, Any] = {PoolName.KV: cache}
        """In the order of the groups."""
        self._layer_ids: dict[Any, Sequence[int]] = {}
        if type(cache) is SWAKVPool:
            self.by_name = {PoolName.KV: cache.full_kv_pool, PoolName.SWA: cache.swa_kv_pool}
            for name in self.by_name:
                mapping = cache.layers_mapping.items()
                self._layer_ids[name] = [
                    n for n, (_, it) in mapping if it == (name == PoolName.SWA)
                ]
        elif type(cache) is HybridLinearKVPool:
            self.by_name = {PoolName.KV: cache.full_kv_pool, PoolName.MAMBA: cache.mamba_pool}
            self._layer_ids[PoolName.KV] = list(cache.full_attention_layer_id_mapping)
        for name, pool in self.by_name.items():
            if name != PoolName.MAMBA:
                _check_attention(pool)

    @property
    def dtype(self) -> str:
        """As vLLM spells it."""
        dtype = self.by_name[PoolName.KV].dtype
        return _FP8.get(dtype) or str(dtype).removeprefix("torch.")

    def describe(self, identity: Identity, rank: Rank) -> Cache:
        groups, layers, memory = [], list[Layer](), list[torch.Tensor]()
        for index, (name, pool) in enumerate(self.by_name.items()):
            if name == PoolName.MAMBA:
                group = Group(self._page, pool.size + 1, recurrent=True, pool=index)
                described = _states(pool, rank)
            else:
                # SGLang's window leaves out the current token.
                window = self._window + 1 if name == PoolName.SWA else None
                group = Group(self._page, pool.size // self._page + 1, window=window, pool=index)
                described = self._attention(name, pool, group.num_blocks, rank)
            groups.append(group)
            for layer_name, parts, tensors in described:
                layers.append(Layer(layer_name, index, parts))
                memory += tensors
        return Cache(identity, groups, layers, memory, resume_step=self._page)

    def _attention(
        self, name: Any, pool: Any, blocks: int, rank: Rank
    ) -> Iterator[tuple[str, list[Part], list[torch.Tensor]]]:
        dtype = CACHE_DTYPES[self.dtype]
        is_latent = type(pool) is MLATokenToKVPool
        buffers = (
            {"latent": pool.kv_buffer} if is_latent else {"k": pool.k_buffer, "v": pool.v_buffer}
        )
        shards: dict[str, Any] = (
            {"total_shards": 1} if is_latent else rank.shards(name, pool.head_num)
        )

        def part(part_name: str, tensor: torch.Tensor) -> Part:
            if not is_latent and pool.use_hnd:
                by_head = ("block", "shard", "token", "channel")
                return Part.of(part_name, tensor, by_head, dtype=dtype, **shards)  # type: ignore[arg-type]
            paged = tensor[: blocks * self._page].unflatten(0, (blocks, self._page))
            return Part.of(
                part_name, paged, ("block", "token", "shard", "channel"), dtype=dtype, **shards
            )

        ids = self._layer_ids.get(name, pool.model_layer_ids)
        for nth, layer in enumerate(ids):
            tensors = {part_name: buffer[nth] for part_name, buffer in buffers.items()}
            parts = [part(part_name, tensor) for part_name, tensor in tensors.items()]
            # vLLM's name for the layer, in most models.
            yield f"model.layers.{layer}.self_attn.attn", parts, list(tensors.values())


def _states(pool: Any, rank: Rank) -> Iterator[tuple[str, list[Part], list[torch.Tensor]]]:
    """The states are opaque, so they move only between SGLang engines of one TP."""
    if pool._slot_siblings:
        raise Error("kvrelay does not support this model: it has states beside SGLang's MambaPool")
    states = {f"conv.{nth}": it for nth, it in enumerate(pool.mamba_cache.conv)}
    states["temporal"] = pool.mamba_cache.temporal
    for nth, layer in enumerate(pool.mamba_layer_ids):
        tensors = {name: state[nth] for name, state in states.items() if state.numel()}
        parts = [
            Part.of(
                name,
                it,
                ["block", *["channel"] * (it.dim() - 1)],  # type: ignore[list-item]
                first_shard=rank.index,
                total_shards=rank.count,
                packing=f"SGLang on {it.device.type} {tuple(it.shape[1:])} {it.stride()[1:]}",
            )
            for name, it in tensors.items()
        ]
        yield f"model.layers.{layer}.mixer", parts, list(tensors.values())


def _check_attention(pool: Any) -> None:
    """A subclass may keep more than these pools' tensors, such as an indexer's keys or scales."""
    if type(pool) not in (MHATokenToKVPool, MLATokenToKVPool):
        raise Error(f"kvrelay does not support SGLang's {type(pool).__name__}")
    if pool.dtype not in (torch.bfloat16, torch.float16, torch.float32, *_FP8):
        raise Error(f"kvrelay does not support a KV cache of {pool.dtype} in SGLang")
    if type(pool) is MHATokenToKVPool:
        if pool.kv_cache_layout not in ("nhd", "hnd"):
            raise Error(f"kvrelay does not support SGLang's KV layout `{pool.kv_cache_layout}`")
        if pool.k_scale_buffer is not None:
            raise Error("kvrelay does not support a KV cache with scales for each block in SGLang")


def _refuse_unsupported(params: Any) -> None:
    allocator = params.token_to_kv_pool_allocator
    drafts = params.is_eagle or params.mtp_draft_device_pools or params.sidecar_draft_device_pools
    backends = [it for it in attention_backends() if it in MISREADS_WINDOWS]
    unsupported = {
        f"sliding windows on the backends {backends}": backends
        and type(allocator.get_kvcache()) is SWAKVPool,
        "--enable-int8-mamba-checkpoint": get_exec().mamba.enable_int8_mamba_checkpoint,
        "a drafter that keeps KV": drafts,
        "context parallelism": params.attn_cp_size > 1 or allocator.page_size != params.page_size,
        "--disaggregation-mode decode": get_disagg().disaggregation_mode == "decode",
        "pipeline parallelism": params.pp_size > 1,
        "a unified memory pool": allocator.storage is not None,
        "a window that is kept outside the radix tree": not params.swa_gates_prefix_match
        or params.decoder_swa_bounded_replay,
        "recurrent state that is kept outside the radix tree": params.request_mamba_only,
    }
    for what, is_used in unsupported.items():
        if is_used:
            raise Error(f"kvrelay does not support {what} in SGLang")
