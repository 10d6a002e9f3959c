"""Converts the tiers' cache events into vLLM's event classes.

They leave `ownership` empty, because Dynamo drops an event with an owner that it does not know.
"""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any, NamedTuple

from kvrelay.vllm._internals.events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from kvrelay.vllm._internals.groups import Group

if TYPE_CHECKING:
    from kvrelay._native import _Event

# A block is announced soon after its request arrives, so only recent blocks' extra keys are kept.
_REMEMBERED_BLOCKS = 1 << 18


class _Extras(NamedTuple):
    """What vLLM hashed into a block besides its tokens, for routers that recompute hashes."""

    keys: Any = None
    lora: Any = None


class Events:
    def __init__(self, groups: list[Group], block_size: int, lookahead: int) -> None:
        """With a drafter, each of vLLM's hashes also covers `lookahead` tokens after its block."""
        self.block_size = block_size
        self._lookahead = lookahead
        self._groups = groups
        self._extras: OrderedDict[bytes, _Extras] = OrderedDict()

    def remember(self, request: Any, first: int) -> None:
        """Records the extra keys of the request's blocks from `first` on, for later events."""
        lora, embeds = request.lora_request, request.prompt_embeds
        if not (request.cache_salt or request.mm_features or lora or embeds is not None):
            return
        item = 0
        for index, block_hash in enumerate(request.block_hashes[first:], first):
            start = index * self.block_size
            keys, item = extra_keys(request, start, start + self.block_size, self._lookahead, item)
            if keys:
                self._extras[block_hash] = _Extras(keys, lora)
                self._extras.move_to_end(block_hash)
        while len(self._extras) > _REMEMBERED_BLOCKS:
            self._extras.popitem(last=False)

    def translate(self, events: "list[_Event]") -> list[Any]:
        # A reset clears every tier at once, and `AllBlocksCleared` names no medium, so one is
        # enough.
        cleared = any(event["change"] == "cleared" for event in events)
        return [AllBlocksCleared()] * cleared + [
            self._stored(event) if event["change"] == "stored" else _removed(event)
            for event in events
            if event["change"] != "cleared"
        ]

    def _stored(self, event: "_Event") -> Any:
        group, parent = self._groups[event["group"]], event["parent"]
        extras = [self._extras.get(block_hash, _Extras()) for block_hash in event["hashes"]]
        lora = extras[0].lora
        kind = "sliding_window" if group.window else "full_attention"
        return BlockStored(
            **self._lookahead_field(event),
            block_hashes=[maybe_convert_block_hash(block) for block in event["hashes"]],
            parent_block_hash=maybe_convert_block_hash(parent) if parent else None,
            token_ids=event["tokens"],
            block_size=self.block_size,
            lora_id=lora.adapter_id if lora else None,
            lora_name=lora.name if lora else None,
            medium=event["medium"],
            extra_keys=to_event_extra_keys([block.keys for block in extras]),
            group_idx=event["group"],
            kv_cache_spec_kind="mamba" if group.recurrent else kind,
            kv_cache_spec_sliding_window=group.window,
        )

    def _lookahead_field(self, event: "_Event") -> dict[str, list[list[int]]]:
        if not self._lookahead:
            return {}
        tokens = event["tokens"] + event["lookahead"]
        ends = range(self.block_size, len(event["tokens"]) + 1, self.block_size)
        return {"lookahead_token_ids": [tokens[end : end + self._lookahead] for end in ends]}


def _removed(event: "_Event") -> Any:
    hashes = [maybe_convert_block_hash(block) for block in event["hashes"]]
    return BlockRemoved(block_hashes=hashes, medium=event["medium"], group_idx=event["group"])
