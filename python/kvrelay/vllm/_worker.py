"""The connector's worker side, which connects one of vLLM's workers to a worker driver."""

from typing import Any

import torch

from kvrelay import _native
from kvrelay.engine._cache import to_json
from kvrelay.engine._memory import Array, gpu_of
from kvrelay.vllm._config import Config, ranks_per_engine
from kvrelay.vllm._geometry import describe
from kvrelay.vllm._identity import digests, identity
from kvrelay.vllm._internals.connector import KVConnectorTransferResults
from kvrelay.vllm._internals.groups import Group
from kvrelay.vllm._loaded_weights import LoadedWeights
from kvrelay.vllm._messages import Handshake, Reports, Step

# Between steps, vLLM takes a worker's reports only if it also has a transfer result. A failure of a
# request that does not exist is such a result, and vLLM's scheduler ignores it.
_NO_REQUEST = "kvrelay has a report"


class ConnectorWorker:
    def __init__(
        self,
        vllm_config: Any,
        config: Config,
        num_blocks: int,
        groups: list[Group],
        tensors: dict[str, torch.Tensor],
    ) -> None:
        rank = vllm_config.parallel_config.rank % ranks_per_engine(vllm_config.parallel_config)
        # The scheduler takes the identity from rank 0, so only that rank reads the model's files.
        model = identity(vllm_config, config, digests(vllm_config, config) if rank == 0 else {})
        cache = describe(vllm_config, model, num_blocks, groups, tensors, config.legacy_packings)
        arrays = [Array.of(tensor) for tensor in cache.memory]
        self._gpu = gpu_of(arrays)
        self.driver = _native.Worker(config.to_json(), to_json(cache), rank, self._gpu, arrays)
        self._results = KVConnectorTransferResults()
        self._bad_blocks: set[int] = set()
        self._weights = LoadedWeights()
        self._weight_checks: list[tuple[int, bool]] = []
        self._reports: list[bytes] = []
        self._in_step = False

    def handshake(self) -> Handshake:
        # Wait for the warm-up's writes to the cache. No fence covers them, and the first step may
        # already start a load.
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        self._weights.record()
        return Handshake(self.driver.handshake())

    def begin_step(self, step: Step) -> None:
        # With speculative decoding, vLLM 0.32 calls `wait_for_save` only on the last pipeline
        # stage. On the others, end the previous step here: all its kernels have been launched by
        # now.
        if self._in_step:
            self.end_step()
        self._in_step = True
        if step.weight_check is not None:
            self._weight_checks.append((step.weight_check, self._weights.are_unchanged()))
        failed, short, bad_blocks = self.driver.begin_step(step.message)
        self._results.failed_recving.update(failed)
        self._results.finished_recving.update(failed, short, step.received)
        self._bad_blocks.update(bad_blocks)

    def end_step(self) -> None:
        self._in_step = False
        stream = 0 if self._gpu is None else torch.cuda.current_stream(self._gpu).cuda_stream
        self.driver.end_step(stream)

    def take_results(self, between_steps: bool) -> Any:
        if between_steps and self._collect_report():
            self._results.failed_recving.add(_NO_REQUEST)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_reports(self) -> Reports:
        """Returns a `Reports` even if it is empty.

        Without one, vLLM would skip `update_connector_output`, which passes it the loads that have
        ended.
        """
        self._collect_report()
        reports = Reports(self._reports, self._weight_checks)
        self._reports, self._weight_checks = [], []
        return reports

    def _collect_report(self) -> bool:
        if report := self.driver.take_report():
            self._reports.append(report)
        return bool(report)
