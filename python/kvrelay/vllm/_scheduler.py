"""The half beside vLLM's scheduler."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from kvrelay import _native
from kvrelay.vllm import _versions
from kvrelay.vllm._config import HANDOFFS, Config, kinds_by_name
from kvrelay.vllm._events import Events
from kvrelay.vllm._messages import Step
from kvrelay.vllm._refusals import Refusals
from kvrelay.vllm._requests import (
    Progress,
    Prompt,
    Prompts,
    Tracked,
    asks_for,
    hash_with,
    params_of,
)
from kvrelay.vllm._resets import WeightCheck
from kvrelay.vllm._versions import Group, logger

# Reading a block table costs time in its length, so generated tokens are declared this seldom.
_DECODE_STRIDE = 256
_COMPLETED = (
    RequestStatus.FINISHED_STOPPED,
    RequestStatus.FINISHED_LENGTH_CAPPED,
    RequestStatus.FINISHED_REPETITION,
)
_SOURCES = dict.fromkeys(HANDOFFS, CacheHitSource.P2P) | {
    "OffloadingConnector": CacheHitSource.HOST,
    "StoreConnector": CacheHitSource.DISK,
}


class SchedulerHalf:
    def __init__(
        self, config: Config, groups: list[Group], scheduler: Any, greetings: list[bytes]
    ) -> None:
        self.greetings = greetings
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        hash_size = self._pool.hash_block_size if self._pool.enable_kv_cache_events else None
        self._events = Events(groups, hash_size) if hash_size else None
        self.driver = _native.Scheduler(config.to_json(), greetings, hash_size)
        self._kinds = dict(kinds_by_name(config.stack))
        self._groups = groups
        self._requests: dict[str, Tracked] = {}
        self._last_admission: dict[str, int] = {}
        self._weight_check = WeightCheck(len(greetings))
        self._refusals = Refusals(scheduler)
        self._prompts = Prompts(scheduler.vllm_config, config.fingerprint_model)

    def wait_for_peers(self) -> None:
        """vLLM asks no connector for its health, so an engine is held back until it can pair."""
        next_notice = time.monotonic() + 1
        while reason := self.driver.awaited_peer():
            if time.monotonic() >= next_notice:
                logger.info("kvrelay is waiting for a listed peer. %s", reason)
                next_notice += 10
            time.sleep(0.05)

    def add(self, request: Any) -> None:
        # A streaming session rewrites its prompt as it runs, so it is neither loaded nor saved.
        if request.resumable:
            self.driver.reject(params_of(request))
            if asks_for(request, "do_remote_prefill") and {*HANDOFFS} & {*self._kinds.values()}:
                self._refuse(request, "a streaming-input session cannot take a remote prefill")
            return
        prompt = self._prompts.read(request)
        stop_at = self.driver.add_request(request.request_id, prompt, params_of(request))
        self._hash_as_in_keys(request, prompt)
        tracked = self._requests[request.request_id] = Tracked(request, prompt.for_decoder)
        if stop_at < request.num_prompt_tokens and not _versions.must_compute_prompt(request):
            tracked.stop_after(stop_at, self._pool.hash_block_size)
        if self._events:
            self._events.remember(request)
            self.driver.set_block_hashes(request.request_id, request.block_hashes)

    def lookup(self, request: Any, local: int) -> int | None:
        if self._weight_check.is_due:
            self._weight_check.hold(request)
            return None
        if self._refusals.end_if_refused(request):
            return None
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            return 0
        tracked.promised = (local, 0)
        may_load = not _versions.must_compute_prompt(request)
        hit = self.driver.lookup(request.request_id, tracked.take_new_tokens(), local, may_load)
        if hit is None and (reason := self.driver.take_refusal()):
            self._refusals.add(request, reason)
            self._refusals.end_if_refused(request)
        return hit

    def admit(self, request: Any, blocks: Any, external: int) -> None:
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            return
        tables = blocks.get_block_ids() if external else ()
        self._last_admission = self.driver.admit(request.request_id, external, tables)
        self._move_pins()
        local, promised = tracked.promised
        tracked.promised = (local, external)
        if external:
            self._keep_window_heads_uncached(request.request_id, local, local + external)
        elif local + promised > request.num_computed_tokens > 0:
            _correct_sources(request, local)

    def hit_sources(self, external: int) -> dict[Any, int]:
        """For the request that has just been admitted."""
        sources: Counter[Any] = Counter()
        for name, tokens in self._last_admission.items():
            kind = self._kinds.get(name) or self._kinds.get(name.rpartition("#")[0], "")
            sources[_SOURCES.get(kind, CacheHitSource.EXTERNAL_UNSPECIFIED)] += tokens
        sources[CacheHitSource.EXTERNAL_UNSPECIFIED] += external - sources.total()
        return dict(+sources)

    def step(self, output: Any) -> Step:
        scheduled = output.num_scheduled_tokens
        offered = output.kv_connector_block_state.boundary_state_offloads
        preempted = [
            name
            for name in output.preempted_req_ids or ()
            # One that a reset has preempted may be back in this very step.
            if (tracked := self._requests.get(name))
            and name not in scheduled
            and tracked.request.num_computed_tokens == 0
        ]
        progress = [
            update
            for name in (dict.fromkeys(offered, 0) | scheduled if offered else scheduled)
            if (update := self._progress(name, scheduled.get(name, 0), offered.get(name, ())))
        ]
        step = Step(self.driver.step(preempted, progress), self._weight_check.take_question())
        self._move_pins()
        return step

    def handle_output(self, output: Any) -> None:
        if (reports := output.kv_connector_worker_meta) and reports.messages:
            self.driver.handle_reports(reports.messages)
            self._move_pins()
        if reports and (same := self._weight_check.take_in(reports.weight_checks)) is not None:
            self.driver.reset(same)
            self._move_pins()
        if received := self.driver.take_received():
            output.finished_recving = {*(output.finished_recving or ()), *received}

    def finish(self, request: Any, tables: Sequence[list[int]]) -> dict[str, Any] | None:
        tracked = self._requests.pop(request.request_id, None)
        if tracked is None:
            return None
        if tracked.is_parked():
            # vLLM counts a load's tokens from its start, and would cache a state as it frees it.
            request.num_computed_tokens = 0
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        # A step that is still in flight moves the running states on.
        settled = computed > 0 and request.num_in_flight_tokens == 0
        states = self._running_states(tables, computed) if settled else []
        progress = tracked.progress(computed, tables, states)
        params = self.driver.finish(progress, request.status in _COMPLETED)
        self._move_pins()
        return json.loads(params) | tracked.for_decoder if params else None

    def reset(self) -> None:
        # Nothing has been admitted since a reset whose check is still due.
        if not self._weight_check.is_due:
            self.driver.reset(None)
            self._move_pins()
        self._weight_check.reset()

    def take_events(self) -> list[Any]:
        return self._events.translate(self.driver.take_events()) if self._events else []

    def _hash_as_in_keys(self, request: Any, prompt: Prompt) -> None:
        """Tiers save what vLLM's prefix cache serves, so its hashes must say as much as keys."""
        in_keys = prompt.placeholders
        if asks_for(request, "do_remote_prefill"):
            in_keys = self.driver.placeholders(request.request_id)
        if in_keys == prompt.placeholders:
            if prompt.for_prefix_cache is not None:
                hash_with(request, prompt.for_prefix_cache)
            return
        hash_with(request, in_keys)
        if self._prompts.lacks_positions(request):
            self._refuse(
                request,
                "only the prefiller has the prompt's media, and the model's M-RoPE positions "
                "depend on them. Beside media_on_prefiller_only, the router must give the decoder "
                "dummies of the same shape, or pass on vLLM 0.35's mrope_position_delta",
            )

    def _refuse(self, request: Any, reason: str) -> None:
        logger.warning("kvrelay refuses request %s: %s", request.request_id, reason)
        self._refusals.add(request, reason)

    def _progress(
        self, name: str, scheduled: int, offered: Sequence[tuple[int, int, int]]
    ) -> Progress | None:
        tracked = self._requests.get(name)
        if tracked is None:
            return None
        request = tracked.request
        computed = request.num_computed_tokens + scheduled
        decoding = request.num_computed_tokens >= request.num_prompt_tokens
        if decoding and not offered and 0 <= computed - tracked.declared < _DECODE_STRIDE:
            return None
        tables = self._manager.get_block_ids(name)
        # A block that has left the table may have been given away in this step.
        states = [state for state in offered if state[1] in tables[state[0]]]
        return tracked.progress(computed, tables, states)

    def _running_states(
        self, tables: Sequence[list[int]], position: int
    ) -> list[tuple[int, int, int]]:
        return [
            (index, block, position)
            for index, group in enumerate(self._groups)
            if group.recurrent
            for block in tables[index][(position - 1) // group.block_size :][:1]
            if block != self._pool.null_block.block_id
        ]

    def _keep_window_heads_uncached(self, name: str, local: int, resume: int) -> None:
        """A window's first block is loaded only from the window's first token on. vLLM would
        cache it as whole, and give it to a request whose window starts earlier."""
        for index, group in enumerate(self._groups):
            start = resume - group.window + 1 if group.window else 0
            if start > local and start % group.block_size:
                manager = self._manager.coordinator.single_type_managers[index]
                manager.num_cached_block[name] = start // group.block_size + 1

    def _move_pins(self) -> None:
        pins, unpins = self.driver.take_pins()
        blocks = self._pool.blocks
        if pins:
            self._pool.touch([blocks[block] for block in pins])
        if unpins:
            self._pool.free_blocks([blocks[block] for block in unpins])


def _correct_sources(request: Any, local: int) -> None:
    """After a short load vLLM would still count the whole hit."""
    if request.prefill_stats is not None and request.num_preemptions == 0:
        external = request.num_computed_tokens - local
        request.prefill_stats.set(request.num_prompt_tokens, local, external)
