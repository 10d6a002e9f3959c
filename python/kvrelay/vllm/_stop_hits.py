"""Lets a prefiller with recurrent state hand off a prompt whose last state it has loaded.

Such a prefiller cuts a prompt of 60 tokens to 59, and hands off the state after those. When a tier
or a decoder has that very state, nothing is left to compute, but vLLM runs at least one token of
each request. So the request gets its 60th token back. Just before the forward pass advances the
state, vLLM copies the state to a spare block, and that block is handed off.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvrelay.vllm._internals import requests
from kvrelay.vllm._internals.groups import Group, most_blocks
from kvrelay.vllm._internals.scheduler import Blocks, copy_before_step
from kvrelay.vllm._requests import State, TrackedRequest


class StopHits:
    def __init__(self, groups: list[Group], blocks: Blocks, drafts: int) -> None:
        self._groups, self._blocks = groups, blocks
        self._recurrent = [index for index, group in enumerate(groups) if group.recurrent]
        # Each recurrent group takes its spare block, and a block for each draft.
        self._extra_blocks = len(self._recurrent) * (1 + drafts)
        self._spares: dict[TrackedRequest, list[int]] = {}
        self._looked_up: TrackedRequest | None = None
        if self._recurrent:
            blocks.after_allocation(self._take_spares)

    def has_room(self, tracked: TrackedRequest) -> bool:
        """Whether the pool has the spare blocks, beside all that the request itself needs."""
        needed = most_blocks(self._groups, tracked.prompt_tokens) + self._extra_blocks
        return tracked.is_cut() and needed <= self._blocks.count_free()

    def reserve(self, tracked: TrackedRequest) -> None:
        """Has the request take its spare blocks as soon as vLLM has allocated its own.

        Until then, the blocks of its local hit are still free, and one could become a spare.
        """
        self._looked_up = tracked

    def release(self, tracked: TrackedRequest) -> None:
        self._looked_up = None
        if spares := self._spares.pop(tracked, None):
            self._blocks.unpin(spares)

    def admit(self, tracked: TrackedRequest) -> None:
        if tracked in self._spares and sum(tracked.hit_tokens) == tracked.prompt_tokens:
            tracked.run_past_stop()
            requests.correct_sources(tracked.request, *tracked.hit_tokens)

    @contextmanager
    def step(self, scheduler_output: Any) -> Iterator[dict[str, list[State]]]:
        """Yields the states that this step copies, by request. Pin them within the context."""
        copied = {
            tracked.request.request_id: self._copy_states(tracked, scheduler_output)
            for tracked in self._spares
            if tracked.runs_past_stop
            and tracked.request.request_id in scheduler_output.num_scheduled_tokens
        }
        yield copied
        for tracked in list(self._spares):
            if not (tracked.is_loading() or requests.awaits_load(tracked.request)):
                self.release(tracked)

    def _take_spares(self, request: Any, is_allocated: bool) -> None:
        tracked, self._looked_up = self._looked_up, None
        if tracked and tracked.request is request and is_allocated:
            self._spares[tracked] = self._blocks.allocate(len(self._recurrent))

    def _copy_states(self, tracked: TrackedRequest, scheduler_output: Any) -> list[State]:
        tables, stop = self._blocks.tables(tracked.request.request_id), tracked.prompt_tokens
        states = []
        for group, spare in zip(self._recurrent, self._spares[tracked], strict=True):
            loaded = tables[group][(stop - 1) // self._groups[group].block_size]
            copy_before_step(scheduler_output, loaded, spare)
            states.append((group, spare, stop))
        return states
