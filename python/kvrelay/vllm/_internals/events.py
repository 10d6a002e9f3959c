"""vLLM's cache events, and the form in which they name blocks."""

from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_utils import (
    maybe_convert_block_hash,
    to_event_extra_keys,
)

__all__ = [
    "AllBlocksCleared",
    "BlockRemoved",
    "BlockStored",
    "extra_keys",
    "maybe_convert_block_hash",
    "to_event_extra_keys",
]


def extra_keys(request: Any, start: int, end: int, lookahead: int, item: int) -> tuple[Any, int]:
    """What vLLM hashes into a block besides its tokens, and the media item for the next block."""
    found: tuple[Any, int] = (
        kv_cache_utils.generate_lookahead_block_hash_extra_keys(
            request, start, end, end + lookahead, item
        )
        if lookahead
        else kv_cache_utils.generate_block_hash_extra_keys(request, start, end, item)
    )
    return found
