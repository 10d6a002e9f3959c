"""vLLM's real scheduler, worker-side calls and aggregator, around a model of `model.py`."""

import copy
import pickle
import random
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count
from unittest import mock

import torch
from deployment import Deployment
from model import prefix_hashes
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu import kv_connector as runner_calls
from vllm.v1.worker.utils import allocate_kv_cache

SAMPLED_TOKEN = 7
PATIENCE_S = 60

kv_cache_utils.init_none_hash(sha256)


def text(tokens, seed=0):
    """Texts of one seed are prefixes of each other."""
    draw = random.Random(seed)
    return [draw.randrange(10, 30000) for _ in range(tokens)]


def across_processes(message):
    return pickle.loads(pickle.dumps(message))


@dataclass
class Answer:
    request: Request
    finish: str | None = None
    params: dict | None = None
    sources: tuple | None = None
    """Prompt tokens computed, found locally and loaded, as vLLM's metrics get them."""
    ran: list = field(default_factory=list)
    """The ranges of tokens that the model has computed."""


class Rank:
    def __init__(self, deployment, vllm_config, cache_config, rank):
        self.place = deployment.places()[rank]
        self.layers = deployment.layers(self.place)
        self.groups = cache_config.kv_cache_groups
        self.num_blocks = cache_config.num_blocks
        config = copy.copy(vllm_config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        kernel_sizes = [
            group.block_size
            if kv_cache_utils.is_mamba_group(group)
            else deployment.kernel_block_size or group.block_size
            for group in self.groups
        ]
        layout = KVCacheLayout[deployment.layout]
        self.tensors = allocate_kv_cache(cache_config, torch.device("cpu"), layout, kernel_sizes)
        self.model = torch.nn.Linear(8, 3)
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, cache_config
        )
        with mock.patch.object(runner_calls, "get_kv_transfer_group", lambda: self.connector):
            self.calls = runner_calls.ActiveKVConnector(config, self.tensors)

    def get_model(self):
        """As vLLM's model runner has it. No KV depends on these weights."""
        return self.model

    def fill(self, blocks, value):
        for tensor in self.tensors.values():
            tensor.view(torch.int16).unflatten(0, (self.num_blocks, -1))[list(blocks)] = value

    def execute(self, step, batch):
        if not batch:
            return copy.copy(self.calls.no_forward(step))
        self.fill(step.new_block_ids_to_zero or (), 0)
        self.calls.pre_forward(step)
        for tables, hashes, start in batch:
            for group, table in zip(self.groups, tables, strict=True):
                for name in group.layer_names:
                    self.layers[name].forward(
                        name, self.tensors[name], self.place, table, group.block_size, hashes, start
                    )
        self.calls.finish_forward()
        output = self.calls.post_forward(step.finished_req_ids)
        return ModelRunnerOutput(req_ids=[], kv_connector_output=output)


class Engine:
    rank_class = Rank

    def __init__(self, model, transfer, **settings):
        deployment = Deployment(model, transfer, **settings)
        config = self.config = deployment.vllm_config()
        cache_configs = deployment.cache_configs(config)
        self.ranks = [
            self.rank_class(deployment, config, it, rank) for rank, it in enumerate(cache_configs)
        ]
        cache_config = kv_cache_utils.generate_scheduler_kv_cache_config(cache_configs)
        block_size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache_config, config)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=cache_config,
            structured_output_manager=StructuredOutputManager(config),
            block_size=block_size,
            hash_block_size=hash_size,
            collect_stats=True,
        )
        self.connector = self.scheduler.connector
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.stopped = False
        self.answers = {}
        self.stats = []
        self.hit_sources = Counter()
        self._hasher = kv_cache_utils.get_request_block_hasher(hash_size, sha256, 0)
        self._aggregator = KVOutputAggregator.from_connector(self.connector, len(self.ranks))
        self._in_flight = deque()
        self._poisoned = set()
        self._names = count()
        try:
            self.handshake()
        except BaseException:
            self.stop()
            raise

    def handshake(self):
        handshakes = {
            (rank.place.stage, rank.place.tp_rank): rank.connector.get_handshake_metadata()
            for rank in self.ranks
        }
        self.connector.set_xfer_handshake_metadata_pp_aware(across_processes(handshakes))

    def add(self, prompt, params=None, *, max_tokens=2, sampling=None, **fields):
        extra = {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **sampling or {})
        name = f"request-{next(self._names)}"
        request = Request(name, prompt, sampling, None, block_hasher=self._hasher, **fields)
        self.answers[name] = Answer(request)
        self.scheduler.add_request(request)
        return self.answers[name]

    def abort(self, answer):
        if self.scheduler.finish_requests(
            answer.request.request_id, RequestStatus.FINISHED_ABORTED
        ):
            answer.finish = "abort"

    def ask(self, prompt, params=None, **options):
        answer = self.add(prompt, params, **options)
        self.run_until(lambda: answer.finish)
        return answer

    def serve(self, prompt, params=None, **options):
        """Also waits for the request's saves."""
        answer = self.ask(prompt, params, **options)
        self.settle()
        return answer

    def prefill(self, prompt, *, tell_workers=True):
        """Returns the params for a decoder. Its read waits until the workers have the lease."""
        answer = self.ask(prompt, {"do_remote_decode": True}, max_tokens=1)
        if tell_workers:
            self.step()
        return answer.params

    def run_until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert self.has_work(), "vLLM would now sleep until its next request"
            assert time.monotonic() < deadline, "the engine makes no progress"
            self.step()

    def settle(self):
        self.run_until(lambda: not self.has_work())

    def has_work(self):
        return self.scheduler.has_requests() or any(
            step.total_num_scheduled_tokens for step, _ in self._in_flight
        )

    def step(self):
        self.launch()
        while len(self._in_flight) >= self.config.max_concurrent_batches or (
            self._in_flight and not self._in_flight[-1][0].total_num_scheduled_tokens
        ):
            self.land()

    def launch(self):
        self.poison_free_blocks()
        step = self.scheduler.schedule()
        batch, sampled = self.batch_of(step), []
        for name, scheduled in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            end = request.num_computed_tokens
            sampled.append([SAMPLED_TOKEN] if end >= request.num_tokens else [])
            self.answers[name].ran.append(range(end - scheduled, end))
        step.kv_connector_metadata = across_processes(step.kv_connector_metadata)
        outputs = [across_processes(rank.execute(step, batch)) for rank in self.ranks]
        output = self._aggregator.aggregate(outputs)
        output.req_ids, output.sampled_token_ids = list(step.num_scheduled_tokens), sampled
        self._in_flight.append((step, output))
        if not sampled:
            # As vLLM's own loop does.
            time.sleep(0.001)

    def batch_of(self, step):
        batch = []
        for name, scheduled in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            end = request.num_computed_tokens
            tokens = [*request.all_token_ids, *[SAMPLED_TOKEN] * (end - request.num_tokens)][:end]
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            batch.append((tables, prefix_hashes(request, tokens), end - scheduled))
        return batch

    def land(self):
        for outputs in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
            if stats := outputs.scheduler_stats:
                self.stats += filter(None, [stats.kv_connector_stats])
                self.hit_sources.update(stats.connector_prefix_cache_stats.hits_by_source)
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

    def poison_free_blocks(self):
        unused = {
            block.block_id
            for block in self.pool.blocks
            if block.ref_cnt == 0 and block.block_hash is None
        }
        for rank in self.ranks:
            rank.fill(unused - self._poisoned, -1)
        self._poisoned = unused

    def used_blocks(self):
        return self.pool.num_gpu_blocks - 1 - self.pool.get_num_free_blocks()

    def empty_own_cache(self):
        self.settle()
        assert self.scheduler.reset_prefix_cache()

    def counted(self, metric, **labels):
        return sum(
            values[0]
            for stats in self.stats
            for name, _, _, its_labels, values in stats["samples"]
            if name == f"kvrelay_{metric}_total" and labels.items() <= its_labels.items()
        )

    def stop(self):
        self.stopped = True
        self.scheduler.shutdown()
        for rank in self.ranks:
            rank.connector.shutdown()
