"""vLLM's real scheduler, worker-side calls and aggregator, around a model of `layers.py`."""

import inspect
import pickle
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from unittest import mock

from vllm import SamplingParams
from vllm.distributed import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvrelay.vllm._harness.checks import require
from kvrelay.vllm._harness.deployment import Deployment
from kvrelay.vllm._harness.drafter import SAMPLED_TOKEN, Attempt, Run, Sampler, attempt_of
from kvrelay.vllm._harness.layers import Model
from kvrelay.vllm._harness.rank import Rank
from kvrelay.vllm._internals.speculation import hash_lookahead

__all__ = ["PATIENCE_S", "SAMPLED_TOKEN", "Answer", "Engine", "Params", "text"]

Params = dict[str, Any] | None
"""A request's `kv_transfer_params`."""

PATIENCE_S = 60

kv_cache_utils.init_none_hash(sha256)


def text(tokens: int, seed: int = 0) -> list[int]:
    """Texts of one seed are prefixes of each other."""
    draw = random.Random(seed)
    return [draw.randrange(10, 30000) for _ in range(tokens)]


def across_processes(message: Any) -> Any:
    return pickle.loads(pickle.dumps(message))


@dataclass
class Answer:
    request: Request
    finish: str | None = None
    params: Params = None
    sources: tuple[int, int, int] | None = None
    """Prompt tokens computed, found locally and loaded, as vLLM's metrics get them."""
    ran: list[range] = field(default_factory=list)
    """The ranges of tokens that the model has computed."""
    drafted: int = 0
    accepted: int = 0


class Executor:
    """What a connector may use of vLLM's executor."""

    def __init__(self, ranks: list[Rank]) -> None:
        self._ranks = ranks

    def collective_rpc(self, method: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
        results = []
        for rank in self._ranks:
            with mock.patch.object(
                kv_transfer, "get_kv_transfer_group", lambda it=rank: it.connector
            ):
                results.append(across_processes(across_processes(method)(rank, *args)))
        return results


class Engine:
    deployment_class = Deployment
    rank_class = Rank

    def __init__(
        self,
        model: Model,
        transfer: dict[str, Any],
        *,
        rejected: float = 0.4,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        """`settings` are those of `Deployment`. With speculation, each draft is wrong by chance."""
        deployment = self.deployment_class(model, transfer, **settings)
        config = self.config = deployment.vllm_config()
        cache_config, of_ranks = deployment.cache_configs(config)
        self.ranks = [
            self.rank_class(deployment, config, it, rank) for rank, it in enumerate(of_ranks)
        ]
        self.model_executor = Executor(self.ranks)
        self._sampler = Sampler(config, rejected, seed)
        block_size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache_config, config)
        scheduler_class = config.scheduler_config.get_scheduler_cls()
        parameters = inspect.signature(Scheduler).parameters
        self.scheduler = scheduler_class(
            vllm_config=config,
            kv_cache_config=cache_config,
            structured_output_manager=StructuredOutputManager(config),
            block_size=block_size,
            hash_block_size=hash_size,
            **{"log_stats" if "log_stats" in parameters else "collect_stats": True},
        )
        self.connector = self.scheduler.connector
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.stopped = False
        self.answers: dict[str, Answer] = {}
        self.stats: list[Any] = []
        self.hit_sources: Counter[str] = Counter()
        lookahead = [tokens] if (tokens := hash_lookahead(config)) else []
        self._hasher = kv_cache_utils.get_request_block_hasher(hash_size, sha256, *lookahead)
        self._aggregator = KVOutputAggregator.from_connector(self.connector, len(self.ranks))
        self._in_flight: deque[tuple[Any, Any]] = deque()
        # For each step in flight, the drafts that it has rejected.
        self._rejections: deque[dict[Attempt, int]] = deque()
        self._poisoned: set[int] = set()
        self._names = count()
        try:
            self.handshake()
        except BaseException:
            self.stop()
            raise

    def handshake(self) -> None:
        handshakes = {
            (rank.place.stage, rank.place.tp_rank): handshake
            for rank in self.ranks
            if (handshake := rank.connector.get_handshake_metadata()) and not rank.place.pcp_rank
        }
        self.connector.set_xfer_handshake_metadata_pp_aware(across_processes(handshakes))

    def add(
        self,
        prompt: list[int],
        params: Params = None,
        *,
        max_tokens: int = 2,
        sampling: dict[str, Any] | None = None,
        name: str = "",
        **fields: Any,
    ) -> Answer:
        extra = {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **sampling or {})
        name = name or f"request-{next(self._names)}"
        request = Request(name, prompt, sampling, None, block_hasher=self._hasher, **fields)
        self.answers[name] = Answer(request)
        self.scheduler.add_request(request)
        return self.answers[name]

    def abort(self, answer: Answer) -> None:
        if self.scheduler.finish_requests(
            answer.request.request_id, RequestStatus.FINISHED_ABORTED
        ):
            answer.finish = "abort"

    def ask(self, prompt: list[int], params: Params = None, **options: Any) -> Answer:
        answer = self.add(prompt, params, **options)
        self.run_until(lambda: answer.finish)
        return answer

    def serve(self, prompt: list[int], params: Params = None, **options: Any) -> Answer:
        """Also waits for the request's saves."""
        answer = self.ask(prompt, params, **options)
        self.settle()
        return answer

    def prefill(self, prompt: list[int], *, tell_workers: bool = True) -> Params:
        """Returns the params for a decoder. Its read waits until the workers have the lease."""
        answer = self.ask(prompt, {"do_remote_decode": True}, max_tokens=1)
        if tell_workers:
            self.step()
        return answer.params

    def run_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            require(self.has_work(), "vLLM would now sleep until its next request")
            require(time.monotonic() < deadline, "the engine makes no progress")
            self.step()

    def settle(self) -> None:
        self.run_until(lambda: not self.has_work())

    def has_work(self) -> bool:
        return self.scheduler.has_requests() or any(
            step.total_num_scheduled_tokens for step, _ in self._in_flight
        )

    def step(self) -> None:
        self.launch()
        while len(self._in_flight) >= self.config.max_concurrent_batches or (
            self._in_flight and not self._in_flight[-1][0].total_num_scheduled_tokens
        ):
            self.land()

    def launch(self) -> None:
        self.poison_free_blocks()
        step = self.scheduler.schedule()
        runs = [self._run_of(name, step) for name in step.num_scheduled_tokens]
        self._rejections.append({attempt_of(run.request): run.rejected for run in runs})
        step.kv_connector_metadata = across_processes(step.kv_connector_metadata)
        batch = self.batch_of(runs)
        statuses = {request.status for request in self.scheduler.requests.values()}
        for rank in self.ranks:
            rank.has_loads = RequestStatus.WAITING_FOR_REMOTE_KVS in statuses
        outputs = [across_processes(rank.execute(step, batch)) for rank in self.ranks]
        output = self._aggregator.aggregate(outputs)
        output.req_ids = list(step.num_scheduled_tokens)
        output.sampled_token_ids = [run.sampled for run in runs]
        if hasattr(output, "req_id_to_index"):
            output.req_id_to_index = {name: index for index, name in enumerate(output.req_ids)}
        self._in_flight.append((step, output))
        if not runs:
            # As vLLM's own loop does.
            time.sleep(0.001)

    def batch_of(self, runs: list[Run]) -> list[Run]:
        """What the ranks are to run. A benchmark of the scheduler gives them nothing."""
        return runs

    def _run_of(self, name: str, step: Any) -> Run:
        request, scheduled = self.scheduler.requests[name], step.num_scheduled_tokens[name]
        # vLLM takes a step's drafts for accepted until that step's output has landed.
        rejected = sum(it.get(attempt_of(request), 0) for it in self._rejections)
        start = request.num_computed_tokens - scheduled - rejected
        drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        run = self._sampler.run(request, tables, start, scheduled, drafts)
        answer = self.answers[name]
        answer.ran.append(range(start, start + scheduled))
        answer.drafted += drafts
        answer.accepted += run.accepted
        return run

    def land(self) -> None:
        step, result = self._in_flight.popleft()
        self._rejections.popleft()
        for outputs in self.scheduler.update_from_output(step, result).values():
            if stats := outputs.scheduler_stats:
                self.stats += filter(None, [stats.kv_connector_stats])
                hits = stats.connector_prefix_cache_stats
                self.hit_sources.update(getattr(hits, "hits_by_source", {}))
            for output in outputs.outputs:
                answer = self.answers[output.request_id]
                if prefill := output.prefill_stats:
                    answer.sources = (
                        prefill.num_computed_tokens,
                        prefill.num_local_cached_tokens,
                        prefill.num_external_cached_tokens,
                    )
                if output.finish_reason is not None:
                    answer.finish = str(output.finish_reason)
                    answer.params = output.kv_transfer_params
        # With async scheduling, the drafts stay on the workers, and vLLM schedules placeholders.
        if self.config.speculative_config and not self.config.scheduler_config.async_scheduling:
            sampled = zip(result.req_ids, result.sampled_token_ids, strict=True)
            names = [name for name, tokens in sampled if tokens]
            drafts = [[SAMPLED_TOKEN] * self.scheduler.num_spec_tokens for _ in names]
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))

    def poison_free_blocks(self) -> None:
        unused = {
            block.block_id
            for block in self.pool.blocks
            if block.ref_cnt == 0 and block.block_hash is None
        }
        for rank in self.ranks:
            rank.fill(unused - self._poisoned, -1)
        self._poisoned = unused

    def used_blocks(self) -> int:
        return int(self.pool.num_gpu_blocks - 1 - self.pool.get_num_free_blocks())

    def empty_own_cache(self) -> None:
        self.settle()
        require(self.scheduler.reset_prefix_cache(), "an idle engine still has blocks in use")

    def counted(self, metric: str, **labels: str) -> float:
        return sum(
            float(values[0])
            for stats in self.stats
            for name, _, _, its_labels, values in _samples_in(stats)
            if name == f"kvrelay_{metric}_total" and labels.items() <= its_labels.items()
        )

    def stop(self) -> None:
        self.stopped = True
        self.scheduler.shutdown()
        for rank in self.ranks:
            rank.connector.shutdown()


def _samples_in(stats: dict[str, Any]) -> Iterator[Any]:
    """kvrelay's samples in a connector's stats. vLLM's MultiConnector nests its children's."""
    yield from stats.get("samples", ())
    for child in stats.values():
        if isinstance(child, dict):
            yield from _samples_in(child)
