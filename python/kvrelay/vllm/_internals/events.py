"""vLLM's cache events, and the form in which they name blocks."""

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)

__all__ = [
    "AllBlocksCleared",
    "BlockRemoved",
    "BlockStored",
    "generate_block_hash_extra_keys",
    "maybe_convert_block_hash",
    "to_event_extra_keys",
]
