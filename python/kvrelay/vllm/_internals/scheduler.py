"""vLLM's scheduler, its cache manager and its block pool."""

import sys
from collections.abc import Sequence
from typing import Any

from vllm.v1.core.kv_cache_utils import get_block_hash


class Blocks:
    """The blocks of one scheduler's cache, and the requests' tables of them."""

    def __init__(self, scheduler: Any) -> None:
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        self.hash_block_size: int = self._pool.hash_block_size
        self.events_enabled: bool = self._pool.enable_kv_cache_events
        self.null_id: int = self._pool.null_block.block_id

    def tables(self, request_id: str) -> Sequence[list[int]]:
        """The request's block table in each group."""
        tables: Sequence[list[int]] = self._manager.get_block_ids(request_id)
        return tables

    def caches(self, block: int, request: Any, position: int) -> bool:
        """Whether vLLM's prefix cache has `block` under the request's hash at `position`."""
        cached = self._pool.blocks[block].block_hash
        hashes = request.block_hashes[position // self.hash_block_size - 1 :][:1]
        return cached is not None and get_block_hash(cached) in hashes

    def pin(self, ids: list[int]) -> None:
        self._pool.touch([self._pool.blocks[block] for block in ids])

    def unpin(self, ids: list[int]) -> None:
        self._pool.free_blocks([self._pool.blocks[block] for block in ids])

    def evict(self, ids: list[int]) -> None:
        """Takes the blocks out of vLLM's prefix cache. Requests that have them keep them."""
        self._pool.evict_blocks(set(ids))

    def allocate_whole_windows(self) -> None:
        """Gives a DFlash or DSpark drafter's sliding window blocks for all the tokens of a step.

        From 0.35 on, vLLM gives it blocks only for the window at the step's end. A tier needs the
        window at the end of a chunk, which is earlier.
        """
        for manager in self._manager.coordinator.single_type_managers:
            if hasattr(manager, "tail_tokens"):
                manager.tail_tokens = sys.maxsize

    def keep_uncached(self, request_id: str, group: int, count: int) -> None:
        """Keeps the request's first `count` blocks in a group out of vLLM's prefix cache."""
        self._manager.coordinator.single_type_managers[group].num_cached_block[request_id] = count


def fail_waiting_request(scheduler: Any, request_id: str, reason: str) -> None:
    """Has vLLM end a waiting request with an error, at the end of this step.

    vLLM gives a connector no hook for that. But its scheduler keeps a collection of waiting
    requests whose grammars did not compile, and fails those. The client gets `reason` from vLLM
    0.33 on.
    """
    failing = scheduler.grammar_compile_error_reqs
    if isinstance(failing, set):
        failing.add(request_id)
    else:
        from vllm.outputs import RequestError

        failing[request_id] = RequestError(code="kv_transfer_error", message=reason)
