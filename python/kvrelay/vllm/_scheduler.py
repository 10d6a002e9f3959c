"""The connector's scheduler side, which connects vLLM's scheduler to the scheduler driver."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kvrelay import _native
from kvrelay.vllm._config import HANDOFFS, Config, kinds_by_name
from kvrelay.vllm._events import Events
from kvrelay.vllm._internals import connector, requests
from kvrelay.vllm._internals.groups import Group
from kvrelay.vllm._internals.scheduler import Blocks
from kvrelay.vllm._log import logger
from kvrelay.vllm._messages import Step
from kvrelay.vllm._refusals import Refusals
from kvrelay.vllm._requests import (
    Progress,
    Prompt,
    Prompts,
    TrackedRequest,
    asks_for,
    params_of,
)
from kvrelay.vllm._resets import WeightCheck

# Reading a block table takes time in proportion to its length. So while a request decodes, its
# progress is reported to the driver only once in this many tokens.
_DECODE_STRIDE = 256
_SOURCES = dict.fromkeys(HANDOFFS, "P2P") | {
    "OffloadingConnector": "HOST",
    "StoreConnector": "DISK",
}


class ConnectorScheduler:
    def __init__(
        self, config: Config, groups: list[Group], scheduler: Any, handshakes: list[bytes]
    ) -> None:
        self.handshakes = handshakes
        self._blocks = Blocks(scheduler)
        hash_size = self._blocks.hash_block_size if self._blocks.events_enabled else None
        self._events = Events(groups, hash_size) if hash_size else None
        self.driver = _native.Scheduler(config.to_json(), handshakes, hash_size)
        self._kinds = dict(kinds_by_name(config.stack))
        self._groups = groups
        self._requests: dict[str, TrackedRequest] = {}
        self._last_admission: dict[str, int] = {}
        self._weight_check = WeightCheck(len(handshakes))
        self._refusals = Refusals(scheduler)
        self._prompts = Prompts(scheduler.vllm_config, config.fingerprint_model)

    def wait_for_peers(self) -> None:
        """Blocks start-up until the listed peers have paired.

        vLLM never asks a connector for its health, so this is the only way not to serve before
        then.
        """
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
        tracked = self._requests[request.request_id] = TrackedRequest(request, prompt.for_decoder)
        if stop_at < request.num_prompt_tokens and not requests.must_compute_prompt(request):
            tracked.stop_after(stop_at, self._blocks.hash_block_size)
        if self._events:
            self._events.remember(request)
            self.driver.set_block_hashes(request.request_id, request.block_hashes)

    def lookup(self, request: Any, local: int) -> int | None:
        if self._weight_check.is_due:
            self._weight_check.defer(request)
            return None
        if self._refusals.end_if_refused(request):
            return None
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            return 0
        tracked.hit_tokens = (local, 0)
        if requests.has_failed_load(request) and self._is_refused_after_failure(tracked, local):
            return None
        may_load = not requests.must_compute_prompt(request)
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
        self._apply_pins()
        local, promised = tracked.hit_tokens
        tracked.hit_tokens = (local, external)
        if external:
            self._keep_window_heads_uncached(request.request_id, local, local + external)
        elif local + promised > request.num_computed_tokens > 0:
            requests.correct_sources(request, local)

    def hit_sources(self, external: int) -> dict[Any, int]:
        """Divides the `external` tokens of the request just admitted among vLLM's sources."""
        sources: Counter[str] = Counter()
        for name, tokens in self._last_admission.items():
            kind = self._kinds.get(name) or self._kinds.get(name.rpartition("#")[0], "")
            sources[_SOURCES.get(kind, "EXTERNAL_UNSPECIFIED")] += tokens
        sources["EXTERNAL_UNSPECIFIED"] += external - sources.total()
        return connector.hit_sources(+sources)

    def step(self, output: Any) -> Step:
        scheduled = output.num_scheduled_tokens
        offered = output.kv_connector_block_state.boundary_state_offloads
        preempted = [
            name
            for name in output.preempted_req_ids or ()
            # A request that a reset has preempted may be scheduled again in this same step.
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
        self._apply_pins()
        return step

    def handle_output(self, output: Any) -> None:
        if (reports := output.kv_connector_worker_meta) and reports.messages:
            self.driver.handle_reports(reports.messages)
            self._apply_pins()
        if reports and (same := self._weight_check.add_answers(reports.weight_checks)) is not None:
            self.driver.reset(same)
            self._apply_pins()
        if received := self.driver.take_received():
            output.finished_recving = {*(output.finished_recving or ()), *received}

    def finish(self, request: Any, tables: Sequence[list[int]]) -> dict[str, Any] | None:
        tracked = self._requests.pop(request.request_id, None)
        if tracked is None:
            return None
        if tracked.is_loading():
            # vLLM counts a load's tokens as computed as soon as the load starts. Left so, it would
            # put a state that never arrived in its prefix cache as it frees the request.
            request.num_computed_tokens = 0
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        # A step that is still in flight is overwriting the recurrent states, so they are not final.
        settled = computed > 0 and request.num_in_flight_tokens == 0
        states = self._running_states(tables, computed) if settled else []
        progress = tracked.progress(computed, tables, states)
        params = self.driver.finish(progress, requests.is_completed(request))
        self._apply_pins()
        return json.loads(params) | tracked.for_decoder if params else None

    def reset(self) -> None:
        # If an earlier reset's check is still due, no request has been admitted since, and the
        # driver has nothing new to forget.
        if not self._weight_check.is_due:
            self.driver.reset(None)
            self._apply_pins()
        self._weight_check.reset()

    def take_events(self) -> list[Any]:
        return self._events.translate(self.driver.take_events()) if self._events else []

    def _is_refused_after_failure(self, tracked: TrackedRequest, local: int) -> bool:
        """Ends a request that cannot do without its failed load, with that failure as the reason.

        vLLM allows no second load, but a lookup that may not load would give that as the reason.
        """
        request = tracked.request
        self.driver.lookup(request.request_id, tracked.take_new_tokens(), local, True)
        if reason := self.driver.take_refusal():
            self._refusals.add(request, reason)
        return self._refusals.end_if_refused(request)

    def _hash_as_in_keys(self, request: Any, prompt: Prompt) -> None:
        """Makes vLLM's block hashes tell apart all the media that kvrelay's keys do.

        Otherwise vLLM's prefix cache could serve another image's KV, which tiers would then save
        under this request's keys.
        """
        in_keys = prompt.placeholders
        if asks_for(request, "do_remote_prefill"):
            in_keys = self.driver.placeholders(request.request_id)
        if in_keys == prompt.placeholders:
            if prompt.for_prefix_cache is not None:
                requests.hash_with(request, prompt.for_prefix_cache)
            return
        requests.hash_with(request, in_keys)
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
        tables = self._blocks.tables(name)
        # A block that is no longer in the table may have gone to another request in this step.
        states = [state for state in offered if state[1] in tables[state[0]]]
        return tracked.progress(computed, tables, states)

    def _running_states(
        self, tables: Sequence[list[int]], position: int
    ) -> list[tuple[int, int, int]]:
        """The blocks that hold each recurrent group's current state, after `position` tokens."""
        return [
            (index, block, position)
            for index, group in enumerate(self._groups)
            if group.recurrent
            for block in tables[index][(position - 1) // group.block_size :][:1]
            if block != self._blocks.null_id
        ]

    def _keep_window_heads_uncached(self, name: str, local: int, resume: int) -> None:
        """Keeps a sliding window's partly loaded first block out of vLLM's prefix cache.

        That block is loaded only from the window's first token on. vLLM would cache it as a full
        block, and could give it to a request whose window starts earlier.
        """
        for index, group in enumerate(self._groups):
            start = resume - group.window + 1 if group.window else 0
            if start > local and start % group.block_size:
                self._blocks.keep_uncached(name, index, start // group.block_size + 1)

    def _apply_pins(self) -> None:
        """Applies the driver's new pins and unpins to the reference counts of vLLM's blocks."""
        pins, unpins = self.driver.take_pins()
        if pins:
            self._blocks.pin(pins)
        if unpins:
            self._blocks.unpin(unpins)
