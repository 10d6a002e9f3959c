"""vLLM's own configs and cache planning, for a model of `layers.py`."""

import copy
import json
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
)

from kvrelay.vllm._harness import planning
from kvrelay.vllm._harness.layers import HEAD_SIZE, KV_HEADS, Layer, Model, Place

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
    num_blocks: int = 400
    prefix_caching: bool = True
    async_scheduling: bool = False
    step_tokens: int = 128
    max_tokens: int = MAX_TOKENS
    module: str | None = "kvrelay.vllm"
    policy: str = "recompute"
    other: dict[str, Any] = field(default_factory=dict)

    def vllm_config(self) -> Any:
        config = VllmConfig(
            model_config=copy.copy(model_config()),
            device_config=DeviceConfig("cpu"),
            parallel_config=ParallelConfig(
                tensor_parallel_size=self.tp, pipeline_parallel_size=self.pp
            ),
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
            kv_transfer_config=self._transfer_config(),
            **self.other,
        )
        config.model_config.max_model_len = min(
            self.max_tokens, self.num_blocks * self.block_size // 3
        )
        config.cache_config.kv_cache_layout = self.layout
        if self.prefix_caching and hasattr(config.cache_config, "mamba_cache_mode"):
            config.cache_config.mamba_cache_mode = "align"
        config.cache_config.num_gpu_blocks = self.num_blocks
        config.compilation_config.static_forward_context.update(
            {name: layer.module() for name, layer in self.layers().items()}
        )
        return config

    def places(self) -> list[Place]:
        return [Place(self.tp, rank, stage) for stage in range(self.pp) for rank in range(self.tp)]

    def layers(self, place: Place | None = None) -> dict[str, Layer]:
        return {
            f"model.layers.{index}.mixer": layer
            for index, layer in enumerate(self.model)
            if place is None or index * self.pp // len(self.model) == place.stage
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

    def _transfer_config(self) -> Any:
        given = copy.deepcopy(self.transfer)
        if isinstance(extra := given.setdefault("kv_connector_extra_config", {}), dict):
            # A busy machine must not turn a hit into a lookup that has timed out.
            extra.setdefault("lookup_timeout_s", 60)
        defaults = {"kv_connector_module_path": self.module, "kv_load_failure_policy": self.policy}
        return KVTransferConfig(**defaults | given)
