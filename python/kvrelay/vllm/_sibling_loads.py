"""Finds out when KV that a sibling in vLLM's `MultiConnector` has loaded is really there.

vLLM admits a request that a sibling loads for just as it admits one that loads nothing. So beside
siblings, the driver hears of such an admission only when the request is scheduled to run, and
vLLM's count of its computed tokens can be believed:

- After an asynchronous load, that is at once. vLLM has already cut the count if the load failed.
- A synchronous load runs in the request's first step, and may fail there. That request, and any
  that shares its blocks, is held back until the step's output has come. If one of them is aborted
  or preempted before then, its blocks are evicted from vLLM's prefix cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvrelay.vllm._internals import requests
from kvrelay.vllm._internals.groups import Group
from kvrelay.vllm._internals.scheduler import Blocks


class Start(NamedTuple):
    """A request that runs from `tokens`, of which vLLM's own cache has given `local`."""

    name: str
    local: int
    tokens: int


@dataclass
class _Admission:
    request: Any
    local: int
    is_handed_off: bool
    loaded: bool = False
    """Nothing is left to load: an asynchronous load has ended, or a synchronous one has failed."""
    start: Start | None = None
    """Set when the request is first scheduled."""
    loading: set[int] = field(default_factory=set)
    """The request's blocks, if a synchronous load is writing to some of them."""
    unconfirmed: list[int] = field(default_factory=list)
    """Its blocks after the local hit, while it runs on a synchronous load that may yet fail."""
    unusable: bool = False
    """The request runs on KV that must not be saved."""


class SiblingLoads:
    def __init__(self, blocks: Blocks, groups: list[Group]) -> None:
        self._blocks = blocks
        self._groups = groups
        self._admissions: dict[str, _Admission] = {}

    def admit(self, request: Any, local: int, is_handed_off: bool) -> None:
        """Records an admission without a load of ours. vLLM repeats it after a sibling's load."""
        if earlier := self._admissions.get(request.request_id):
            earlier.loaded = True
        else:
            local = requests.local_hit(request, local)
            self._admissions[request.request_id] = _Admission(request, local, is_handed_off)

    def forget(self, name: str) -> None:
        self._admissions.pop(name, None)

    def cut_short(self, name: str) -> None:
        """Call it when the request is aborted or preempted.

        vLLM caches a synchronous load's blocks before the load runs, and evicts those that fail
        only for requests that still run. A later request could hit the others, and save them.
        """
        if admission := self._admissions.pop(name, None):
            self._blocks.evict(admission.unconfirmed)

    def holds_back(self, name: str) -> bool:
        return name in self._admissions

    def take_starts(self, scheduled: dict[str, int]) -> list[Start]:
        """The requests whose KV is known to be there, as of the step that is being scheduled."""
        first_runs = [
            admission
            for name, admission in self._admissions.items()
            if admission.start is None and name in scheduled and not admission.unusable
        ]
        for admission in first_runs:
            self._schedule(admission)
        starts = [
            admission.start
            for admission in self._admissions.values()
            if admission.start and not admission.unusable and _has_run(admission)
        ]
        for start in starts:
            self.forget(start.name)
        loading = set().union(*(admission.loading for admission in self._admissions.values()))
        for admission in first_runs:
            if admission.start and not self._must_wait(admission, loading):
                starts.append(admission.start)
                self.forget(admission.start.name)
        for admission in self._admissions.values():
            admission.unconfirmed = self._unconfirmed_blocks(admission)
        return starts

    def finish(self, request: Any) -> Start | None:
        """The start of a held-back request that has completed, so its load cannot have failed."""
        if not requests.is_completed(request):
            self.cut_short(request.request_id)
        admission = self._admissions.pop(request.request_id, None)
        return admission.start if admission and not admission.unusable else None

    def handle_failures(self, invalid: set[int]) -> None:
        """Call it with a step's invalid blocks, which vLLM takes only from a cache of one group."""
        for admission in self._admissions.values():
            if admission.start is None:
                continue
            table = self._blocks.tables(admission.start.name)[0]
            places = [place for place, block in enumerate(table) if block in invalid]
            if places:
                # Before 0.36, vLLM rewinds only the first of the requests that share a bad block.
                valid_tokens = places[0] * self._groups[0].block_size
                admission.unusable |= admission.request.num_computed_tokens > valid_tokens
                admission.start, admission.loaded, admission.loading = None, True, set()

    def reset(self) -> None:
        """Their KV may be that of the weights before the reset."""
        for admission in self._admissions.values():
            admission.unusable = True

    def _schedule(self, admission: _Admission) -> None:
        name, tokens = admission.request.request_id, admission.request.num_computed_tokens
        admission.start = Start(name, min(admission.local, tokens), tokens)
        if tokens > admission.local and not admission.loaded:
            admission.loading = set(self._blocks_of(name))

    def _must_wait(self, admission: _Admission, loading: set[int]) -> bool:
        # The driver must pin a window for the decoder before vLLM frees it. With several groups,
        # a failed synchronous load stops the engine, so no lease is granted on it.
        if not loading or (admission.is_handed_off and len(self._groups) > 1):
            return False
        return not loading.isdisjoint(self._blocks_of(admission.request.request_id))

    def _unconfirmed_blocks(self, admission: _Admission) -> list[int]:
        if admission.start is None or _has_run(admission) or len(self._groups) > 1:
            return []
        table = self._blocks.tables(admission.start.name)[0]
        return table[admission.start.local // self._groups[0].block_size :]

    def _blocks_of(self, name: str) -> Iterator[int]:
        tables = self._blocks.tables(name)
        return (block for table in tables for block in table if block != self._blocks.null_id)


def _has_run(admission: _Admission) -> bool:
    """Whether vLLM has taken in the output of the request's first step."""
    request, start = admission.request, admission.start
    landed: int = request.num_computed_tokens - request.num_in_flight_tokens
    return start is not None and landed > start.tokens
