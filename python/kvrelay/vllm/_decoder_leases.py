"""Frees the blocks that a decoder keeps for next turns, when vLLM needs them."""

import sys
from typing import Any

from kvrelay import _native
from kvrelay.vllm._internals.groups import Group, most_blocks
from kvrelay.vllm._internals.scheduler import Blocks, is_paused


class DecoderLeases:
    def __init__(
        self, driver: _native.Scheduler, scheduler: Any, blocks: Blocks, groups: list[Group]
    ) -> None:
        self._driver, self._scheduler = driver, scheduler
        self._blocks, self._groups = blocks, groups
        blocks.after_allocation(self._make_room)

    def give_up_if_paused(self) -> None:
        """A pause empties vLLM's prefix cache once no work is pending, and fails on any pin."""
        if is_paused(self._scheduler):
            self._driver.give_up_decoder_leases(sys.maxsize)

    def _make_room(self, request: Any, is_allocated: bool) -> None:
        if is_allocated:
            return
        # If this is too few, vLLM fails to allocate again, and the next oldest lease goes.
        tokens = max(0, request.num_tokens - request.num_computed_tokens)
        lacking = most_blocks(self._groups, tokens) - self._blocks.count_free()
        self._driver.give_up_decoder_leases(max(1, lacking))
