"""vLLM's own configs and cache planning, for a model of `layers.py`."""

import copy
import json
import tempfile
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from kvrelay.vllm._harness import planning
from kvrelay.vllm._harness.layers import HEAD_SIZE, KV_HEADS, Layer, Model, Place
from kvrelay.vllm._internals.groups import groups

MAX_TOKENS = 2048


@cache
def model_config() -> Any:
    settings = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4 * HEAD_SIZE,
        "num_attention_heads": 4,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": 4,
        "max_position_embeddings": MAX_TOKENS,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return ModelConfig(model=folder, skip_tokenizer_init=True, dtype="bfloat16")


@dataclass
class Deployment:
    model: Model
    transfer: dict[str, Any]
    """The `kv_transfer_config`. `module` and `policy` are defaults for two of its keys."""
    block_size: int = 16
    kernel_block_size: int | None = None
    layout: str = "LBHNC"
    tp: int = 1
    pp: int = 1
    pcp: int = 1
    dcp: int = 1
    interleave: int = 1
    speculation: Any = None
    """Its `config(model_config, parallel_config)` gives vLLM's `SpeculativeConfig`."""
    num_blocks: int = 400
    prefix_caching: bool = True
    async_scheduling: bool = False
    step_tokens: int = 128
    max_tokens: int = MAX_TOKENS
    module: str | None = "kvrelay.vllm"
    policy: str = "recompute"
    other: dict[str, Any] = field(default_factory=dict)
    _drafts: int = field(default=0, init=False)

    def vllm_config(self) -> Any:
        model = copy.copy(model_config())
        parallel = ParallelConfig(tensor_parallel_size=self.tp, pipeline_parallel_size=self.pp)
        drafter = self.speculation and {
            "speculative_config": self.speculation.config(model, parallel)
        }
        config = VllmConfig(
            model_config=model,
            device_config=DeviceConfig("cpu"),
            parallel_config=parallel,
            cache_config=CacheConfig(
                block_size=self.block_size,
                enable_prefix_caching=self.prefix_caching,
                num_gpu_blocks_override=self.num_blocks,
            ),
            scheduler_config=SchedulerConfig(
                max_model_len=self.max_tokens,
                is_encoder_decoder=False,
                max_num_seqs=8,
                max_num_batched_tokens=self.step_tokens,
                enable_chunked_prefill=True,
                async_scheduling=self.async_scheduling,
            ),
            kv_transfer_config=self.transfer_config(),
            **(drafter or {}) | self.other,
        )
        # vLLM would check these against the model's config, which is the same for all layers here.
        parallel.decode_context_parallel_size = self.dcp
        parallel.prefill_context_parallel_size = self.pcp
        parallel.cp_kv_cache_interleave_size = self.interleave
        parallel.world_size *= self.pcp
        self._drafts = config.num_speculative_tokens
        config.model_config.max_model_len = min(
            self.max_tokens, self.num_blocks * self.block_size // 3
        )
        config.cache_config.kv_cache_layout = self.layout
        if self.prefix_caching and hasattr(config.cache_config, "mamba_cache_mode"):
            config.cache_config.mamba_cache_mode = "align"
        config.cache_config.num_gpu_blocks = self.num_blocks
        for name, layer in self.layers().items():
            module = config.compilation_config.static_forward_context[name] = layer.module()
            module.is_draft_layer, module.num_spec = layer.draft, self._drafts
        return config

    def places(self) -> list[Place]:
        """In the order of vLLM's ranks."""
        return [
            Place(
                self.tp,
                tp_rank,
                stage,
                pcp_rank=pcp_rank,
                dcp=self.dcp,
                dcp_rank=(pcp_rank if self.pcp > 1 else tp_rank) % self.dcp,
                interleave=self.interleave,
                drafts=self._drafts,
            )
            for stage, pcp_rank, tp_rank in product(range(self.pp), range(self.pcp), range(self.tp))
        ]

    def layers(self, place: Place | None = None) -> dict[str, Layer]:
        """The layers of the rank at `place`, or all. A drafter's are on the last pipeline stage."""
        of_target = sum(not layer.draft for layer in self.model)
        return {
            f"model.layers.{index}.mixer": layer
            for index, layer in enumerate(self.model)
            if place is None or min(index * self.pp // of_target, self.pp - 1) == place.stage
        }

    def cache_configs(self, vllm_config: Any) -> tuple[Any, list[Any]]:
        """The `KVCacheConfig` of the scheduler, and those of the ranks."""
        layers = [
            {
                name: layer.config(place, self.block_size, self.prefix_caching)
                for name, layer in self.layers(place).items()
            }
            for place in self.places()
        ]
        return planning.plan(vllm_config, layers)

    def worker_config(self, vllm_config: Any, rank: int) -> Any:
        config = copy.copy(vllm_config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        return config

    def allocate(self, worker_config: Any, cache_config: Any) -> dict[str, torch.Tensor]:
        """One rank's cache, as a tensor for each layer. Each is bound to its layer's module."""
        kernel_sizes = [
            group.rank_block_size
            if group.recurrent
            else self.kernel_block_size or group.rank_block_size
            for group in groups(worker_config, cache_config)
        ]
        tensors: dict[str, torch.Tensor] = allocate_kv_cache(
            cache_config, torch.device("cpu"), KVCacheLayout[self.layout], kernel_sizes
        )
        for name, tensor in tensors.items():
            worker_config.compilation_config.static_forward_context[name].kv_cache = tensor
        return tensors

    def transfer_config(self) -> Any:
        given = copy.deepcopy(self.transfer)
        if isinstance(extra := given.setdefault("kv_connector_extra_config", {}), dict):
            # A busy machine must not turn a hit into a lookup that has timed out.
            extra.setdefault("lookup_timeout_s", 60)
        defaults = {"kv_connector_module_path": self.module, "kv_load_failure_policy": self.policy}
        return KVTransferConfig(**defaults | given)
