"""One worker: its cache tensors, its layers, and the calls that vLLM's model runner makes."""

import copy
import inspect
from collections.abc import Iterable, Sequence
from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.gpu import kv_connector as runner_calls

from kvrelay.vllm._harness.deployment import Deployment
from kvrelay.vllm._internals.groups import groups

Batch = list[tuple[Sequence[list[int]], torch.Tensor, int]]
"""For each request of a step: its block tables, its prefix hashes and its first token to run."""


class Rank:
    def __init__(
        self, deployment: Deployment, vllm_config: Any, cache_config: Any, rank: int
    ) -> None:
        self.place = deployment.places()[rank]
        self.layers = deployment.layers(self.place)
        config = deployment.worker_config(vllm_config, rank)
        self.groups = groups(config, cache_config)
        self.num_blocks = cache_config.num_blocks
        self.tensors = deployment.allocate(config, cache_config)
        self.model = torch.nn.Linear(8, 3)
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, cache_config
        )
        with mock.patch.object(runner_calls, "get_kv_transfer_group", lambda: self.connector):
            self.calls = _runner_calls(config, cache_config, self.tensors)

    def get_model(self) -> torch.nn.Module:
        """As vLLM's model runner has it. No KV depends on these weights."""
        return self.model

    def fill(self, blocks: Iterable[int], value: int) -> None:
        for tensor in self.tensors.values():
            tensor.view(torch.int16).unflatten(0, (self.num_blocks, -1))[list(blocks)] = value

    def execute(self, step: Any, batch: Batch) -> Any:
        # Before 0.36, `pre_forward` does this.
        if hasattr(self.calls, "handle_preemptions"):
            self.calls.handle_preemptions(step)
        if not batch:
            return copy.copy(self.calls.no_forward(step))
        self.fill(step.new_block_ids_to_zero or (), 0)
        self.calls.pre_forward(step)
        for tables, hashes, start in batch:
            for group, table in zip(self.groups, tables, strict=True):
                for name in group.specs:
                    self.layers[name].forward(
                        name, self.tensors[name], self.place, table, group.block_size, hashes, start
                    )
        self.calls.finish_forward()
        output = self.calls.post_forward(step.finished_req_ids)
        result = copy.copy(EMPTY_MODEL_RUNNER_OUTPUT)
        result.kv_connector_output = output
        return result


def _runner_calls(vllm_config: Any, cache_config: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """vLLM's `ActiveKVConnector`, which takes more arguments from 0.36 on."""
    known = {
        "vllm_config": vllm_config,
        "kv_cache_config": cache_config,
        "kv_caches_dict": tensors,
        "output_copy_stream": None,
    }
    wanted = inspect.signature(runner_calls.ActiveKVConnector).parameters
    return runner_calls.ActiveKVConnector(**{name: known[name] for name in known if name in wanted})
