"""Picks the blocks in which a request's recurrent states are final."""

from collections.abc import Sequence
from typing import Any

from kvrelay.vllm._internals import requests
from kvrelay.vllm._internals.groups import Group
from kvrelay.vllm._internals.scheduler import Blocks
from kvrelay.vllm._requests import State, TrackedRequest


class States:
    """With speculative decoding, only the states that a prompt leaves are final.

    Once a draft is accepted, the temporal state is in one of the speculative blocks and the conv
    state is some rows further on. Only the workers know which.
    """

    def __init__(self, vllm_config: Any, groups: list[Group], blocks: Blocks) -> None:
        self._speculates = vllm_config.speculative_config is not None
        self._recurrent = {
            index: group.block_size for index, group in enumerate(groups) if group.recurrent
        }
        self._blocks = blocks

    def among(self, offered: Sequence[State], tracked: TrackedRequest, runs: bool) -> list[State]:
        """Those of the snapshots that vLLM offers in this step that are final after it.

        `runs` says whether the request is scheduled in this step.
        """
        request = tracked.request
        tables = self._blocks.tables(request.request_id)
        last = request.num_prompt_tokens - bool(tracked.padding)
        return [
            (group, block, position)
            for group, block, position in offered
            if position <= last or not self._speculates
            # A block that is not in the table is a copy that this step makes, or has been freed
            # and may have gone to another request in this step.
            if block in tables[group] or (runs and self._blocks.caches(block, request, position))
        ]

    def tokens_at_finish(self, request: Any) -> int:
        """How many tokens a request that has finished has computed.

        With async scheduling, a request that samples its stop token has one more step in flight.
        That step computes the stop token and overwrites the states, so it is counted for them.
        """
        counts_last_step = (
            self._recurrent
            and not self._speculates
            and requests.is_completed(request)
            and request.num_computed_tokens <= request.num_tokens
        )
        in_flight = 0 if counts_last_step else request.num_in_flight_tokens
        return int(request.num_computed_tokens - in_flight)

    def at_finish(self, tracked: TrackedRequest) -> list[State]:
        """The request's current state in each recurrent group."""
        request = tracked.request
        position = request.num_computed_tokens
        if not (self._recurrent and position) or self.tokens_at_finish(request) < position:
            return []
        if self._speculates and position > request.num_prompt_tokens:
            return []
        # vLLM rejects all padding, but has chosen the block as if the padding were real tokens.
        last_scheduled = position + tracked.padding - 1
        tables = self._blocks.tables(request.request_id)
        return [
            (index, block, position)
            for index, block_size in self._recurrent.items()
            for block in tables[index][last_scheduled // block_size :][:1]
            if block != self._blocks.null_id
        ]
