"""Keeps vLLM's prefix cache both right and useful after a load of a sliding window.

A window of 45 at token 703 starts at 659. With blocks of 16, vLLM gives the load blocks from 656
on, and would cache the first as a full one. It could then give that block to a request whose window
starts earlier. But a later hit on this prompt ends at 688, and needs the blocks from 640 on. So the
load fills those blocks too, if a connector has their tokens, and only whole blocks are cached.
"""

from collections.abc import Iterator

from kvrelay.vllm._internals.groups import Group, most_blocks
from kvrelay.vllm._internals.scheduler import Blocks
from kvrelay.vllm._requests import TrackedRequest


class Windows:
    def __init__(self, groups: list[Group], blocks: Blocks, drafts: int) -> None:
        self._groups, self._blocks, self._drafts = groups, blocks, drafts

    def starts(self, tracked: TrackedRequest) -> Iterator[tuple[int, int, int]]:
        """For each window or chunk that starts within a load: its group, and two table places.

        Those are the places of its first block, and of the first block that it fills by itself.
        """
        local, external = tracked.hit_tokens
        for index, group in enumerate(self._groups):
            start = group.first_needed(local + external)
            if start > local:
                yield index, start // group.block_size, -(-start // group.block_size)

    def prepare(self, tracked: TrackedRequest, on_offer: dict[int, int]) -> None:
        """Call this before the load. `on_offer` has each group's first whole block on offer."""
        request = tracked.request
        tokens_left = request.num_tokens - sum(tracked.hit_tokens) + self._drafts
        # The request must still be able to run, although it holds the earlier blocks until then.
        needed = most_blocks(self._groups, tokens_left) + self._drafts * len(self._groups)
        for group, first, first_whole in self.starts(tracked):
            offered = on_offer.get(group, first_whole)
            earlier = range(offered, first)
            if self._blocks.caching and 0 < len(earlier) <= self._blocks.count_free() - needed:
                self._blocks.fill_table(request.request_id, group, earlier)
            else:
                offered = max(offered, first)
            self._blocks.keep_uncached(request.request_id, group, offered)
