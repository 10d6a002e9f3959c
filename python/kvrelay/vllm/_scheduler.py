"""The connector's scheduler side, which connects vLLM's scheduler to the scheduler driver."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kvrelay import _native
from kvrelay._metrics import Sample
from kvrelay.vllm._config import (
    HANDOFFS,
    Config,
    hands_off,
    hit_sources_by_name,
    is_push,
    kinds_by_name,
    tiers_of,
)
from kvrelay.vllm._decoder_leases import DecoderLeases
from kvrelay.vllm._drafter import Drafter
from kvrelay.vllm._events import Events
from kvrelay.vllm._internals import checksums, children, connector, idle, requests, speculation
from kvrelay.vllm._internals.groups import Group, first_computed
from kvrelay.vllm._internals.scheduler import Blocks, look_up_after_failed_loads
from kvrelay.vllm._log import logger
from kvrelay.vllm._messages import Step
from kvrelay.vllm._refusals import Refusals
from kvrelay.vllm._requests import (
    Progress,
    Prompt,
    Prompts,
    State,
    TrackedRequest,
    asks_for,
    params_of,
)
from kvrelay.vllm._resets import WeightCheck
from kvrelay.vllm._samples import Samples
from kvrelay.vllm._sibling_loads import SiblingLoads
from kvrelay.vllm._siblings import Siblings
from kvrelay.vllm._states import States
from kvrelay.vllm._stop_hits import StopHits
from kvrelay.vllm._windows import Windows

# Reading a block table takes time in proportion to its length. So while a request decodes, its
# progress is reported to the driver only once in this many tokens, and when it completes a chunk
# that a tier keeps.
_DECODE_STRIDE = 256


class ConnectorScheduler:
    def __init__(
        self,
        config: Config,
        groups: list[Group],
        scheduler: Any,
        handshakes: list[bytes],
        siblings: Siblings,
    ) -> None:
        self.handshakes = handshakes
        vllm_config = self._vllm_config = scheduler.vllm_config
        self._blocks = Blocks(scheduler)
        if tiers_of(config.stack):
            self._blocks.allocate_whole_windows()
        hash_size = self._blocks.hash_block_size if self._blocks.events_enabled else None
        hash_lookahead = speculation.hash_lookahead(vllm_config)
        self._events = Events(groups, hash_size, hash_lookahead) if hash_size else None
        self.driver = _native.Scheduler(config.to_json(), handshakes, hash_size)
        self._samples = Samples(self.driver.take_samples, idle.calling_busy_loop())
        self._kinds = dict(kinds_by_name(config.stack))
        self._hit_sources = hit_sources_by_name(config.stack)
        self._groups = groups
        self._requests: dict[str, TrackedRequest] = {}
        self._weight_check = WeightCheck(len(handshakes))
        self._refusals = Refusals(scheduler)
        self._prompts = Prompts(vllm_config, config.fingerprint_model)
        self._states = States(vllm_config, groups, self._blocks)
        self._siblings = siblings
        self._sibling_loads = SiblingLoads(self._blocks, groups)
        drafter = Drafter.of(vllm_config)
        self._lookahead = drafter.lookahead if drafter else 0
        self._checksums = checksums.enabled(vllm_config)
        # A load's end is known here first, and telling vLLM here saves a step. But its workers take
        # a checksum, or close their record of a load, only for an end that they report themselves.
        self._workers_report_loads = self._checksums or children.tracks_loads_on_workers(
            scheduler.connector
        )
        drafts = vllm_config.num_speculative_tokens
        self._windows = Windows(groups, self._blocks, drafts)
        self._stop_hits = StopHits(groups, self._blocks, drafts)
        self._reply_chunk = self.driver.reply_chunk()
        self._is_push = is_push(config)
        # In push mode, the prefills that were running after the last step.
        self._streaming: dict[str, Any] = {}
        self._decoder_leases = None
        if self.driver.hands_back():
            self._decoder_leases = DecoderLeases(self.driver, scheduler, self._blocks, groups)
            # A failed read of a decoder's lease must not end the request. The driver knows which
            # load was one, and refuses the request at its next lookup after any other.
            if hands_off(config):
                look_up_after_failed_loads(scheduler)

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
        changes: dict[str, Any] = dict.fromkeys(self._siblings.flags_left_to_them(), False)
        from_sibling = self._siblings.take_remote_prefills() and asks_for(
            request, "do_remote_prefill"
        )
        # Only the sibling can know whether its prefiller had the same media as this request.
        unknown_media = from_sibling and self._vllm_config.model_config.multimodal_config
        if unknown_media:
            changes["max_offload_tokens"] = 0
        params = params_of(request, changes)
        # A streaming session rewrites its prompt as it runs, so it is neither loaded nor saved.
        if request.resumable:
            self.driver.reject(params)
            if asks_for(request, "do_remote_prefill") and {*HANDOFFS} & {*self._kinds.values()}:
                self._refuse(request, "a streaming-input session cannot take a remote prefill")
            return
        prompt = self._prompts.read(request)
        tracked = TrackedRequest(request, prompt.for_decoder, self._lookahead)
        stop_at, tracked.decoder_resumes_at = self.driver.add_request(
            request.request_id, prompt, params
        )
        tracked.awaits_sibling = from_sibling
        self._requests[request.request_id] = tracked
        if not unknown_media:
            self._hash_as_in_keys(request, prompt)
        if stop_at < request.num_prompt_tokens and not requests.must_compute_prompt(request):
            tracked.stop_after(stop_at, self._blocks.hash_block_size, self._vllm_config)
        if self._events:
            self._events.remember(request, 0)
            tracked.hashes_sent = len(request.block_hashes) if self._reply_chunk else None
            self.driver.set_block_hashes(request.request_id, request.block_hashes)

    def lookup(self, request: Any, local: int) -> int | None:
        name = request.request_id
        tracked = self._requests.get(name)
        # The driver does not ask a connector again that has failed, so another load cannot loop.
        if tracked and tracked.is_loading() and not self.driver.has_blocks(name):
            requests.allow_another_load(request)
        if self._weight_check.is_due:
            self._weight_check.defer(request)
            return None
        if self._refusals.end_if_refused(request):
            return None
        if tracked is None:
            return 0
        self._stop_hits.release(tracked)
        if tracked.runs_past_stop:
            # Its load has failed. vLLM must look in its own cache for the cut prompt again.
            tracked.stop_after(
                tracked.prompt_tokens, self._blocks.hash_block_size, self._vllm_config
            )
            return None
        if tracked.prompt_tokens != request.num_prompt_tokens:
            # A later sibling has cut the prompt for its own handoff.
            self.finish(request, ())
            self.add(request)
            tracked = self._requests[name]
        self._sibling_loads.forget(name)
        tracked.begin_attempt(local)
        # vLLM's MultiConnector takes the first hit, and a tier's is shorter than a remote prefill.
        may_load = not (requests.must_compute_prompt(request) or tracked.awaits_sibling)
        # A sibling may take the load, and vLLM's checksum would be of the advanced state.
        may_reach_stop = not (self._siblings or self._checksums) and self._stop_hits.has_room(
            tracked
        )
        hit = self.driver.lookup(name, tracked.take_new_tokens(), local, may_load, may_reach_stop)
        if hit and may_reach_stop and local + hit == tracked.prompt_tokens:
            self._stop_hits.reserve(tracked)
        if hit is None and (reason := self.driver.take_refusal()):
            self._refusals.add(request, reason)
            self._refusals.end_if_refused(request)
        return hit

    def admit(self, request: Any, external: int) -> None:
        """vLLM has allocated the request's blocks, and this connector is to load `external` tokens.

        After a load, vLLM admits the request a second time, with no external tokens.
        """
        name = request.request_id
        tracked = self._requests.get(name)
        if tracked is None:
            return
        local, external_before = tracked.hit_tokens
        tracked.hit_tokens, tracked.awaits_sibling = (local, external), False
        if self._siblings and not (external or external_before):
            self._sibling_loads.admit(request, local, tracked.decoder_resumes_at is not None)
            # An earlier sibling has kept this connector from deferring the request.
            if self._weight_check.is_due:
                self._sibling_loads.reset()
        elif tracked.shares_a_failed_load:
            # The driver takes the local hit for valid, so nothing of this attempt may be saved.
            self.driver.preempt(name)
        elif external:
            self._start_load(tracked, external)
        else:
            self._start_running(tracked, local, external_before)

    def _start_load(self, tracked: TrackedRequest, external: int) -> None:
        name = tracked.request.request_id
        self._stop_hits.admit(tracked)
        self._windows.prepare(tracked, self.driver.first_whole_blocks(name, external))
        tracked.loaded_by = self.driver.admit(name, external, self._blocks.tables(name))
        self._apply_pins()

    def _start_running(self, tracked: TrackedRequest, local: int, asked_to_load: int) -> None:
        """The request has nothing to load, or its load of `asked_to_load` tokens has ended."""
        request, name = tracked.request, tracked.request.request_id
        # vLLM may keep a local hit that ends inside a block, or drop one that it would replay.
        exact = requests.local_hit(request, local)
        if tracked.loaded_by is None and exact != local:
            tracked.hit_tokens, tracked.loaded_by = (exact, 0), {}
            self.driver.resume(name, exact, exact)
            return
        tracked.loaded_by = self.driver.admit(name, 0, ())
        self._apply_pins()
        load_was_short = local + asked_to_load > request.num_computed_tokens > 0
        if load_was_short and len(self._groups) == 1:
            requests.correct_sources(request, local, request.num_computed_tokens - local)

    def hit_sources(self, request: Any, external: int) -> dict[Any, int]:
        """Divides the request's `external` tokens among vLLM's sources, also before admission."""
        tracked = self._requests.get(request.request_id)
        loaded_by = tracked.loaded_by if tracked else {}
        if loaded_by is None:
            loaded_by = self.driver.tokens_on_offer(request.request_id)
        sources: Counter[str] = Counter()
        for name, tokens in loaded_by.items():
            sources[self._hit_sources.get(name, "EXTERNAL_UNSPECIFIED")] += tokens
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
        if self._siblings:
            for name in preempted:
                self._sibling_loads.cut_short(name)
            for start in self._sibling_loads.take_starts(scheduled):
                self.driver.resume(*start)
        for name, drafts in output.scheduled_spec_decode_tokens.items():
            tracked = self._requests.get(name)
            if tracked and tracked.request.num_computed_tokens < tracked.request.num_prompt_tokens:
                tracked.padding = len(drafts)
        if self._is_push:
            self._note_streaming(scheduled)
        if self._checksums:
            self._cut_checksums(output)
        with self._stop_hits.step(output) as copied:
            progress = [
                update
                for name in (dict.fromkeys(offered, 0) | scheduled if offered else scheduled)
                if (update := self._progress(name, scheduled.get(name, 0), offered.get(name, ())))
            ]
            for update in progress if copied else ():
                update.states += copied.get(update.name, ())
            message = self.driver.step(preempted, progress)
            self._apply_pins()
        received = self.driver.take_received() if self._workers_report_loads else []
        return Step(message, self._weight_check.take_question(), received)

    def handle_output(self, output: Any) -> None:
        if self._siblings and output.invalid_block_ids:
            self._handle_failed_blocks(output.invalid_block_ids)
        if (reports := output.kv_connector_worker_meta) and reports.messages:
            self.driver.handle_reports(reports.messages)
            self._apply_pins()
        if reports and (same := self._weight_check.add_answers(reports.weight_checks)) is not None:
            self.driver.reset(same)
            self._apply_pins()
        if not self._workers_report_loads and (received := self.driver.take_received()):
            output.finished_recving = {*(output.finished_recving or ()), *received}

    def finish(self, request: Any, tables: Sequence[list[int]]) -> dict[str, Any] | None:
        tracked = self._requests.pop(request.request_id, None)
        if tracked is None:
            return None
        if start := self._sibling_loads.finish(request):
            self.driver.resume(*start)
        if tracked.is_loading():
            # vLLM counts a load's tokens as computed as soon as the load starts. Left so, it would
            # put a state that never arrived in its prefix cache as it frees the request.
            request.num_computed_tokens = 0
            # The load may also have ended well, and then failed vLLM's checksum.
            self.driver.preempt(request.request_id)
        self._stop_hits.release(tracked)
        computed = self._states.tokens_at_finish(request)
        progress = self._declare(tracked, computed, tables, self._states.at_finish(tracked))
        params = self.driver.finish(progress, requests.is_completed(request))
        self._apply_pins()
        if not params:
            return None
        returned: dict[str, Any] = json.loads(params)
        tokens = tracked.decoder_resumes_at
        if tokens is None:
            return returned | {"remote_num_tokens": progress.computed}
        # With this, a decoder's frontend checks that the decoder computes no token of the media.
        length = {"remote_num_tokens": first_computed(self._groups, tokens)}
        return returned | tracked.for_decoder | length

    def frees_expected(self) -> bool:
        """A streamed prefill's blocks are leased, so its preemption frees them only once the next
        step has told the driver. Until then vLLM would go on to preempt every other request."""
        just_preempted = any(map(requests.is_preempted, self._streaming.values()))
        return just_preempted or self.driver.frees_expected()

    def has_pending_work(self) -> bool:
        if self._decoder_leases:
            self._decoder_leases.give_up_if_paused()
        return self.driver.has_pending_work()

    def reset(self) -> None:
        # If an earlier reset's check is still due, no request has been admitted since, and the
        # driver has nothing new to forget.
        if not self._weight_check.is_due:
            self.driver.reset(None)
            self._apply_pins()
        self._weight_check.reset()
        self._sibling_loads.reset()

    def take_events(self) -> list[Any]:
        return self._events.translate(self.driver.take_events()) if self._events else []

    def take_samples(self) -> list[Sample]:
        return self._siblings.distinguish(self._samples.take())

    def close(self) -> None:
        self._samples.close()
        self.driver.close()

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

    def _note_streaming(self, scheduled: dict[str, int]) -> None:
        self._streaming = {
            name: tracked.request
            for name in (*self._streaming, *scheduled)
            if (tracked := self._requests.get(name))
            and tracked.decoder_resumes_at is not None
            and not requests.is_preempted(tracked.request)
        }

    def _progress(self, name: str, scheduled: int, offered: Sequence[State]) -> Progress | None:
        tracked = self._requests.get(name)
        if tracked is None or self._sibling_loads.holds_back(name):
            return None
        request = tracked.request
        computed = request.num_computed_tokens + scheduled
        decoding = request.num_computed_tokens >= request.num_prompt_tokens
        if decoding and not offered and 0 <= computed - tracked.declared < _DECODE_STRIDE:
            chunk = self._reply_chunk
            if not chunk or tracked.final_tokens(computed) // chunk <= tracked.declared // chunk:
                return None
        states = self._states.among(offered, tracked, runs=scheduled > 0) if offered else []
        return self._declare(tracked, computed, self._blocks.tables(name), states)

    def _declare(
        self,
        tracked: TrackedRequest,
        computed: int,
        tables: Sequence[list[int]],
        states: list[State],
    ) -> Progress:
        if self._events and tracked.hashes_sent is not None:
            self._events.remember(tracked.request, tracked.hashes_sent)
        return tracked.progress(computed, tables, states)

    def _handle_failed_blocks(self, invalid: set[int]) -> None:
        """vLLM takes invalid blocks only from a cache of one group.

        It puts a sibling's synchronous load in its prefix cache before that load has run, so the
        blocks can also be in the local hit of a request that this connector is loading.
        """
        self._sibling_loads.handle_failures(invalid)
        for name, tracked in self._requests.items():
            if tracked.is_loading():
                count = tracked.hit_tokens[0] // self._groups[0].block_size
                local_blocks = self._blocks.tables(name)[0][:count]
                tracked.shares_a_failed_load |= not invalid.isdisjoint(local_blocks)

    def _cut_checksums(self, output: Any) -> None:
        for name, blocks in checksums.sends(output):
            if (tracked := self._requests.get(name)) and tracked.decoder_resumes_at:
                checksums.end_at(blocks, self._groups, tracked.decoder_resumes_at)
        for name, blocks in checksums.loads(output):
            if tracked := self._requests.get(name):
                for group, _, place in self._windows.starts(tracked):
                    checksums.start_at(blocks, group, place)

    def _apply_pins(self) -> None:
        """Applies the driver's new pins and unpins to the reference counts of vLLM's blocks."""
        pins, unpins = self.driver.take_pins()
        if pins:
            self._blocks.pin(pins)
        if unpins:
            self._blocks.unpin(unpins)
