"""vLLM's connector hooks. Each is forwarded to `ConnectorScheduler` or `ConnectorWorker`."""

from typing import Any

import torch

from kvrelay import Error
from kvrelay.vllm import _drafter, _policy, _releases
from kvrelay.vllm._config import registers_memory, translate
from kvrelay.vllm._internals import children
from kvrelay.vllm._internals.callers import calling_scheduler
from kvrelay.vllm._internals.connector import KVConnectorBase_V1, SupportsHMA, cache_access
from kvrelay.vllm._internals.groups import groups
from kvrelay.vllm._messages import Handshake, Reports, Step
from kvrelay.vllm._metrics import PromMetrics, Stats
from kvrelay.vllm._scheduler import ConnectorScheduler
from kvrelay.vllm._siblings import Child, Siblings
from kvrelay.vllm._support import check_support
from kvrelay.vllm._worker import ConnectorWorker


class Connector(KVConnectorBase_V1, SupportsHMA):
    """A whole stack as one vLLM connector. The config says which connectors it holds."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        _releases.check()
        super().__init__(vllm_config, role, kv_cache_config)
        self._groups = groups(vllm_config, kv_cache_config)
        check_support(vllm_config, self._groups)
        self._vllm_scheduler = calling_scheduler()
        of_parent = children.engine_config(self)
        if self._vllm_scheduler is not None:
            _releases.warn_if_untested()
            _policy.inherit(vllm_config, self._vllm_scheduler.vllm_config)
        elif of_parent is not None:
            _policy.inherit(vllm_config, of_parent)
        self._config = translate(vllm_config)
        if found := "; ".join(_drafter.unsupported(vllm_config, self._groups, self._config)):
            raise Error(f"kvrelay does not support {found}")
        # vLLM does not always carry each rank's handshake. Before 0.35, its MultiConnector gives
        # every child the first child's. With PCP, it drops those of the ranks that hold copies.
        self._fetches_handshakes = (
            of_parent is not None or vllm_config.parallel_config.prefill_context_parallel_size > 1
        )
        self._scheduler_side: ConnectorScheduler | None = None
        self._worker_side: ConnectorWorker | None = None

    @property
    def _scheduler(self) -> ConnectorScheduler:
        if self._scheduler_side is None:
            raise Error("the scheduler has had no handshake from the workers")
        return self._scheduler_side

    @property
    def _worker(self) -> ConnectorWorker:
        if self._worker_side is None:
            raise Error("the worker's KV cache has not been registered")
        return self._worker_side

    # Start-up and shutdown.

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return cache_access(registers_memory(kv_transfer_config))

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return True

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Asks for the layout that needs the fewest reads, although any layout works.

        In LBHNC each head's page is contiguous, so it is one read whatever the peer's TP. vLLM's
        MultiConnector refuses children that disagree, so a sibling's wish comes first.
        """
        for sibling, config in children.sibling_configs():
            if not issubclass(sibling, Connector) and sibling.get_required_kvcache_layout(config):
                return None
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        num_blocks = self._kv_cache_config.num_blocks
        self._worker_side = ConnectorWorker(
            self._vllm_config, self._config, num_blocks, self._groups, kv_caches
        )

    def unregister_kv_caches(self) -> None:
        """vLLM is about to replace the cache's physical pages. No block is pinned by then."""
        if registers_memory(self._kv_transfer_config):
            raise Error(
                "kvrelay cannot release a KV cache that is registered with NIXL. To update "
                "weights, leave room for them with --gpu-memory-utilization"
            )

    def get_handshake_metadata(self) -> Handshake | None:
        return None if self._fetches_handshakes else self._handshake()

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        if self._vllm_scheduler is None:
            raise Error("kvrelay's connector must be built by vLLM's Scheduler or a subclass of it")
        # Another project's wrapper may stand between vLLM and this connector.
        leaves = children.leaves(self._vllm_scheduler.connector)
        leaves = leaves if self in leaves else [self]
        position = leaves.index(self)
        of_ranks: list[Handshake] | None = [metadata[rank] for rank in sorted(metadata)]
        if self._fetches_handshakes:
            of_ranks = children.call_on_workers(position, self._handshake.__name__)
        if of_ranks is None:
            raise Error("kvrelay's connector must get its handshakes from vLLM's engine core")
        handshakes = [handshake.message for handshake in of_ranks]
        # vLLM repeats the handshake after sleep mode, which keeps the cache's addresses.
        if self._scheduler_side is not None:
            if handshakes != self._scheduler_side.handshakes:
                raise Error("kvrelay does not support a KV cache that changes after start-up")
            return
        family = [
            Child(type(leaf).__qualname__, leaf._config if isinstance(leaf, Connector) else None)
            for leaf in leaves
        ]
        self._scheduler_side = ConnectorScheduler(
            self._config, self._groups, self._vllm_scheduler, handshakes, Siblings(family, position)
        )
        self._scheduler_side.wait_for_peers()

    def _handshake(self) -> Handshake:
        return self._worker.handshake()

    def shutdown(self) -> None:
        scheduler, worker = self._scheduler_side, self._worker_side
        self._scheduler_side = self._worker_side = None
        if scheduler is not None:
            scheduler.close()
        if worker is not None:
            worker.driver.close()

    # The scheduler.

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return True

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        external = self._scheduler.lookup(request, num_computed_tokens)
        return external, bool(external)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        return self._scheduler.hit_sources(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.handle_output(connector_output)

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        # Never delay the free: pins already protect the blocks that transfers still need.
        return False, self._scheduler.finish(request, block_ids)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        """vLLM's MultiConnector calls this form if any of its children does not support HMA."""
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_push_work(self) -> bool:
        return self._scheduler_side is not None and self._scheduler.has_pending_work()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.frees_expected()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # Events and metrics. All of them come from the scheduler's process.

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def get_kv_connector_stats(self) -> Stats | None:
        samples = self._scheduler_side and self._scheduler_side.take_samples()
        return Stats({"samples": samples}) if samples else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats({"samples": list((data or {}).get("samples", ()))})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: Any,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # The workers.

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Nothing to do: loads start in `bind_connector_metadata`, before the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing to do: a request runs only after all its layers have been loaded."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Nothing to do: saves start after the whole step, from `wait_for_save`."""

    def wait_for_save(self) -> None:
        self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.take_results(between_steps=not self.has_connector_metadata())

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_blocks()

    def build_connector_worker_meta(self) -> Reports:
        return self._worker.take_reports()
