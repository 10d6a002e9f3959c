"""vLLM's scheduler, its cache manager and its block pool."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy, get_block_hash
from vllm.v1.core.sched.interface import PauseState


class Blocks:
    """The blocks of one scheduler's cache, and the requests' tables of them."""

    def __init__(self, scheduler: Any) -> None:
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        self.hash_block_size: int = self._pool.hash_block_size
        self.events_enabled: bool = self._pool.enable_kv_cache_events
        self.caching: bool = self._manager.enable_caching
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

    def count_free(self) -> int:
        return int(self._pool.get_num_free_blocks())

    def allocate(self, count: int) -> list[int]:
        """Takes free blocks that belong to no request. `unpin` frees them."""
        return [block.block_id for block in self._pool.get_new_blocks(count)]

    def fill_table(self, request_id: str, group: int, places: range) -> None:
        """Gives the request a fresh block at each of `places`, which its window has passed.

        vLLM frees those blocks as it next allocates for the request, after it has cached them.
        """
        table = self._manager.coordinator.single_type_managers[group].req_to_blocks[request_id]
        table[places.start : places.stop] = self._pool.get_new_blocks(len(places))

    def after_allocation(self, callback: Callable[[Any, bool], None]) -> None:
        """Calls `callback` with each request that vLLM allocates for, and whether that succeeded.

        vLLM tells a connector only of a running request's shortage, and not whose it is. It may
        tell of a load's blocks some steps after it has allocated them.
        """
        allocate_slots = self._manager.allocate_slots

        def allocate_and_tell(request: Any, *arguments: Any, **options: Any) -> Any:
            blocks = allocate_slots(request, *arguments, **options)
            callback(request, blocks is not None)
            return blocks

        self._manager.allocate_slots = allocate_and_tell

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


def copy_before_step(scheduler_output: Any, source: int, target: int) -> None:
    """Has each worker copy a block before the step's forward pass."""
    copies = scheduler_output.kv_cache_block_copies or ()
    scheduler_output.kv_cache_block_copies = [*copies, KVCacheBlockCopy(source, target)]


def is_paused(scheduler: Any) -> bool:
    return bool(scheduler.pause_state != PauseState.UNPAUSED)


def look_up_after_failed_loads(scheduler: Any) -> None:
    """Has vLLM look a request up again after a failed load, whatever the failure policy is."""
    scheduler.recompute_kv_load_failures = True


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
