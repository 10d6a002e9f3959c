"""One worker: its cache tensors, its layers, and the calls that vLLM's model runner makes."""

import copy
import inspect
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.gpu import kv_connector as runner_calls

from kvrelay.vllm._harness.deployment import Deployment
from kvrelay.vllm._harness.drafter import Run
from kvrelay.vllm._internals.groups import Group, groups

# Several times what a load of one of the harness's prompts takes from host memory.
_LOAD_S = 0.005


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
        # By request and group, the block to which its last step's drafts have moved its state.
        self._moved_states: dict[tuple[str, int], int] = {}
        self._has_drafter = vllm_config.speculative_config is not None
        self.model = torch.nn.Linear(8, 3)
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, cache_config
        )
        self.has_loads = False
        # The step whose blocks are yet to be prepared, and whether it has a forward pass.
        self._unprepared: tuple[Any, bool] | None = None
        # A fence that the connector takes here comes after all that the step has queued.
        wait_for_save = self.connector.wait_for_save

        def prepare_and_wait_for_save() -> None:
            self._prepare_blocks()
            wait_for_save()

        self.connector.wait_for_save = prepare_and_wait_for_save
        with mock.patch.object(runner_calls, "get_kv_transfer_group", lambda: self.connector):
            self.calls = _runner_calls(config, cache_config, self.tensors)

    def get_model(self) -> torch.nn.Module:
        """As vLLM's model runner has it. No KV depends on these weights."""
        return self.model

    def fill(self, blocks: Iterable[int], value: int) -> None:
        for tensor in self.tensors.values():
            tensor.view(torch.int16).unflatten(0, (self.num_blocks, -1))[list(blocks)] = value

    def copy_block(self, source: int, target: int, layers: Iterable[str]) -> None:
        for name in layers:
            pages = self.tensors[name].unflatten(0, (self.num_blocks, -1))
            pages[target] = pages[source]

    def execute(self, step: Any, runs: Sequence[Run]) -> Any:
        # Before 0.36, `pre_forward` does this.
        if hasattr(self.calls, "handle_preemptions"):
            self.calls.handle_preemptions(step)
        self._unprepared = (step, bool(runs))
        # A sibling's synchronous load is queued behind that work, and so cannot overtake it.
        if not self.has_loads:
            self._prepare_blocks()
        if not runs:
            output = copy.copy(self.calls.no_forward(step))
            self._prepare_blocks()
            return output
        self.calls.pre_forward(step)
        self._prepare_blocks()
        self.run_layers(runs)
        self.calls.finish_forward()
        output = copy.copy(EMPTY_MODEL_RUNNER_OUTPUT)
        # From 0.35 on, vLLM takes a step's transfer results before the drafter runs.
        if self._has_drafter and hasattr(self.calls, "finalize_step"):
            results = self.calls.post_forward(step.finished_req_ids, defer_finalize=True)
            self._run_drafter(runs)
            self.calls.finalize_step()
        else:
            self._run_drafter(runs)
            results = self.calls.post_forward(step.finished_req_ids)
        output.kv_connector_output = results
        # Where vLLM polls for transfers, it holds their results until the step's kernels have run.
        if hasattr(self.calls, "poll") and (take_results := self.calls.transfer_results_taker()):
            self.while_kernels_run()
            take_results(output)
        return output

    def run_layers(self, runs: Sequence[Run]) -> None:
        for run in runs:
            self._run_model(run)

    def while_kernels_run(self) -> None:
        """Here vLLM's worker would poll for transfers. The harness's layers take no time."""

    def let_loads_run(self) -> None:
        """Gives a load the time to write its blocks, as if the GPU were busy with earlier work."""
        time.sleep(_LOAD_S)

    def _prepare_blocks(self) -> None:
        """Does the work on blocks that vLLM queues on the GPU before it calls the connector.

        A GPU may get to that work only after the step's loads have started, and so does this. If a
        load writes one of those blocks, the layers then find wrong KV there.
        """
        if self._unprepared is None:
            return
        (step, has_forward_pass), self._unprepared = self._unprepared, None
        if self.has_loads and (step.new_block_ids_to_zero or step.kv_cache_block_copies):
            self.let_loads_run()
        self.fill(step.new_block_ids_to_zero or (), 0)
        # After a hit that ends inside a block, the request goes on in a copy of that block.
        for source, target in step.kv_cache_block_copies or ():
            self.copy_block(source, target, self.tensors)
        for layer in self.layers.values() if has_forward_pass else ():
            if hasattr(layer, "begin_step"):
                layer.begin_step(step)

    def _run_model(self, run: Run) -> None:
        for index, (group, table) in enumerate(zip(self.groups, run.tables, strict=True)):
            if group.recurrent:
                self._advance_state(run, index)
            else:
                self._forward(
                    self._layers_of(group, draft=False), group, table, run.hashes, run.start
                )

    def _run_drafter(self, runs: Sequence[Run]) -> None:
        for run in runs if self._has_drafter else ():
            for group, table in zip(self.groups, run.tables, strict=True):
                layers = self._layers_of(group, draft=True)
                self._forward(layers, group, table, run.drafter_hashes, run.drafter_start)

    def _advance_state(self, run: Run, index: int) -> None:
        """Leaves a recurrent group's state in the block in which vLLM's kernels would.

        A layer knows only the block of the state's position. After a step with drafts, the state
        is instead in the block of the last draft, plus one for each draft that was accepted.
        """
        group, table = self.groups[index], run.tables[index]
        size, key = group.block_size, (run.request.request_id, index)
        if (moved := self._moved_states.pop(key, None)) and run.continues:
            self.copy_block(moved, table[(run.start - 1) // size], group.specs)
        # vLLM also keeps the state at a block's end that the accepted drafts pass.
        boundary = run.end // size * size
        start = run.start
        for end in sorted({run.end, boundary} if run.accepted and boundary > start else {run.end}):
            self._forward(group.specs, group, table, run.hashes[:end], start)
            start = end
        usual = table[(run.end - 1) // size]
        actual = table[(run.end + run.rejected - 1) // size + run.accepted]
        if actual != usual:
            self.copy_block(usual, actual, group.specs)
            self._moved_states[key] = actual
            if run.end != boundary:
                self.fill([usual], -1)

    def _layers_of(self, group: Group, draft: bool) -> Iterator[str]:
        return (name for name in group.specs if self.layers[name].draft == draft)

    def _forward(
        self,
        layers: Iterable[str],
        group: Group,
        table: list[int],
        hashes: torch.Tensor,
        start: int,
    ) -> None:
        for name in layers:
            self.layers[name].forward(
                name, self.tensors[name], self.place, table, group.block_size, hashes, start
            )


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
