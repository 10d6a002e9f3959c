"""Which tokens a rank keeps under context parallelism.

With DCP, token `i` lies on the DCP rank `i // interleave % dcp`. DCP adds no ranks. It spreads the
tokens over ranks that would otherwise hold copies: neighbours in TP that have the same KV head, or
the ranks of PCP. Under PCP without DCP, every rank keeps every token.
"""

from collections.abc import Iterator
from typing import Any

from kvrelay import Error
from kvrelay.vllm._internals.groups import Group
from kvrelay.vllm._parts import Layer, Part

_DCP = "--decode-context-parallel-size"


def interleave(parallel: Any) -> int:
    """vLLM settles it just before it allocates the cache, so only a worker's value is final."""
    return int(parallel.cp_kv_cache_interleave_size)


def dcp_rank(parallel: Any) -> int:
    # Ranks are numbered by pipeline stage, then PCP rank, then TP rank.
    over_pcp = parallel.prefill_context_parallel_size > 1
    position = parallel.rank // parallel.tensor_parallel_size if over_pcp else parallel.rank
    return int(position % parallel.decode_context_parallel_size)


def unsupported(parallel: Any) -> Iterator[str]:
    pcp = parallel.prefill_context_parallel_size
    if pcp > 1 and parallel.decode_context_parallel_size not in (1, pcp):
        yield f"DCP across both PCP and TP (set {_DCP} to 1 or {pcp})"


def check_layer(layer: Layer, group: Group, kernel_block_size: int, parts: list[Part]) -> None:
    """Refuses a layer of a group that DCP shards, if its tokens cannot be told apart by rank."""
    parallel = layer.vllm_config.parallel_config
    first, end, total = parts[0].shards
    copies = parallel.tensor_parallel_size * (end - first) // total
    if parallel.prefill_context_parallel_size == 1 and copies % group.dcp:
        raise Error(
            f"kvrelay does not support DCP over ranks that may hold different KV heads, as of "
            f"layer `{layer.name}` (set {_DCP} to {copies})"
        )
    unit = kernel_block_size if parts[0].packing else parts[0].tokens_per_state
    if interleave(parallel) % unit or group.rank_block_size % interleave(parallel):
        raise Error(
            f"kvrelay does not support DCP with an interleave of {interleave(parallel)} for layer "
            f"`{layer.name}`, whose KV moves in units of {unit} tokens "
            f"(set --cp-kv-cache-interleave-size to {group.rank_block_size})"
        )
