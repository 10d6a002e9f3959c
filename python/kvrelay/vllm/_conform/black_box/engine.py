"""The harness's engine, with the parts of vLLM that other connectors use and kvrelay's does not."""

import copy
import os
import socket
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context

from kvrelay.vllm._harness.deployment import Deployment
from kvrelay.vllm._harness.drafter import Run
from kvrelay.vllm._harness.engine import Engine
from kvrelay.vllm._harness.rank import Rank

_ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
}


class _Deployment(Deployment):
    def transfer_config(self) -> Any:
        # Each engine gets an id of its own.
        return KVTransferConfig(**copy.deepcopy(self.transfer) | {"engine_id": None})

    def vllm_config(self) -> Any:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        os.environ |= _ON_LOOPBACK | {"VLLM_NIXL_SIDE_CHANNEL_PORT": port}
        return super().vllm_config()


class _Rank(Rank):
    def __init__(
        self, deployment: Deployment, vllm_config: Any, cache_config: Any, rank: int
    ) -> None:
        self._config = vllm_config
        with set_current_vllm_config(vllm_config):
            if not parallel_state.model_parallel_is_initialized():
                parallel_state.init_distributed_environment(1, 0, "tcp://127.0.0.1:0", 0, "gloo")
                parallel_state.initialize_model_parallel()
            super().__init__(deployment, vllm_config, cache_config, rank)
        self._attention = {name: SimpleNamespace() for name in self.layers}

    def execute(self, step: Any, runs: Sequence[Run]) -> Any:
        with set_forward_context(self._attention if runs else None, self._config):
            return super().execute(step, runs)

    def run_layers(self, runs: Sequence[Run]) -> None:
        """vLLM makes these calls around each attention layer. Here they surround all layers."""
        names = [name for group in self.groups if not group.recurrent for name in group.specs]
        for name in names:
            self.connector.wait_for_layer_load(name)
        super().run_layers(runs)
        for name in names:
            self.connector.save_kv_layer(name, self.tensors[name], self._attention[name])


class AnyConnectorEngine(Engine):
    """It has one rank, because a connector asks for its rank through globals of its process."""

    deployment_class = _Deployment
    rank_class = _Rank

    def poison_free_blocks(self) -> None:
        """vLLM lets a connector read a free block until the block is allocated again."""

    def is_at_rest(self) -> bool:
        return not (self.used_blocks() or self.has_work())

    def lose_own_cache(self) -> None:
        """The engine must be idle. A hit that the connector then fails to load finds wrong KV."""
        self.empty_own_cache()
        super().poison_free_blocks()
        self._poisoned.clear()
