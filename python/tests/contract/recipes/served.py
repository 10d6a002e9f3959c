"""The harness's engine around a whole vLLM model, with the cache that vLLM plans for it."""

import copy
import json
import tempfile
from contextlib import ExitStack
from itertools import chain, product
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.worker_base import WorkerBase

from kvrelay.vllm._harness.engine import Engine
from kvrelay.vllm._harness.layers import Place
from kvrelay.vllm._harness.rank import Rank
from recipes import gpu, pages

_folder = tempfile.TemporaryDirectory()
_paths = {}


def _path_of(config):
    """A folder with this `config.json`. Engines that are to pair must be given the same."""
    text = json.dumps(config)
    if text not in _paths:
        _paths[text] = Path(_folder.name, str(len(_paths)))
        _paths[text].mkdir()
        (_paths[text] / "config.json").write_text(text)
    return str(_paths[text])


class Worker:
    """One rank's model and drafter, on the meta device."""

    def __init__(self, config):
        self.config, self.speculator = config, None
        with self.running(), gpu.building(), set_default_torch_dtype(torch.bfloat16):
            models = [get_model(vllm_config=config)]
            parallel = config.parallel_config
            last = parallel.rank >= parallel.world_size - parallel.tensor_parallel_size
            if config.speculative_config and last:
                self.speculator = init_speculator(config, torch.device("meta"), mock.MagicMock())
                self.speculator.load_model(models[0])
                models.append(self.speculator.model)
            current_platform.update_block_size_for_backend(config)
        self.owners = {
            child: module
            for model in models
            for module in model.modules()
            for child in module.children()
        }

    def running(self):
        return gpu.as_rank(self.config)

    def layer_configs(self):
        dcp = self.config.parallel_config.decode_context_parallel_size
        runner = SimpleNamespace(vllm_config=self.config, speculator=self.speculator, dcp_size=dcp)
        with self.running():
            return GPUModelRunner.get_kv_cache_layer_configs(runner)

    def layouts(self):
        with self.running():
            worker = SimpleNamespace(vllm_config=self.config)
            return WorkerBase.get_supported_kv_cache_layouts(worker)

    def allocate(self, cache_config):
        """Allocates the cache in host memory and binds it to the layers, as a GPU worker does."""
        modules = self.config.compilation_config.static_forward_context
        cache_config, cpu = copy.deepcopy(cache_config), torch.device("cpu")
        # Attention's metadata is for kernels, and its builders allocate on a GPU.
        builders = mock.MagicMock(return_value=mock.MagicMock(requires_block_table_width=False))
        backends = {module.get_attn_backend() for module in modules.values() if _caches(module)}
        with self.running(), ExitStack() as patches:
            for backend in backends:
                patches.enter_context(mock.patch.object(backend, "get_builder_cls", builders))
            patches.enter_context(mock.patch.object(attn_utils, "get_attn_cg_support"))
            groups, _, sizes = attn_utils.init_attn_backend(cache_config, self.config, cpu)
            return attn_utils.init_kv_cache(
                modules, cache_config, cpu, sizes, self.config, attn_groups=list(chain(*groups))
            )


def _caches(module):
    return hasattr(module, "get_attn_backend")


class ServedModel:
    """Stands for the harness's `Deployment`. `flags` are those of `vllm serve`."""

    def __init__(self, model, transfer, card="H100", **flags):
        gpu.use_card(card)
        flags = {
            "model": _path_of(model),
            "skip_tokenizer_init": True,
            "load_format": "dummy",
            "enforce_eager": True,
            "language_model_only": True,
            "distributed_executor_backend": "mp",
            "max_model_len": 1024,
            "max_num_seqs": 4,
            "max_num_batched_tokens": 512,
            "num_gpu_blocks_override": 96,
        } | flags
        if drafter := flags.get("speculative_config", {}).get("model"):
            flags["speculative_config"] = flags["speculative_config"] | {"model": _path_of(drafter)}
        extra = {"lookup_timeout_s": 60} | transfer.get("kv_connector_extra_config", {})
        flags["kv_transfer_config"] = KVTransferConfig(
            **transfer | {"kv_connector_extra_config": extra},
            kv_connector_module_path="kvrelay.vllm",
            kv_load_failure_policy="recompute",
        )
        self._config = EngineArgs(**flags).create_engine_config()
        self._workers = []
        for rank in range(self._config.parallel_config.world_size):
            config = copy.deepcopy(self._config)
            config.parallel_config.rank = rank
            self._workers.append(Worker(config))

    def vllm_config(self):
        return self._config

    def worker_config(self, vllm_config, rank):
        return self._workers[rank].config

    def cache_configs(self, vllm_config):
        """Runs the engine core's own planning, with these workers behind its executor."""
        workers, executor = self._workers, mock.MagicMock()

        def tell_workers(section, **settings):
            for worker in workers:
                vars(getattr(worker.config, section)).update(settings)

        def set_layout(layout, interleave):
            tell_workers("cache_config", kv_cache_layout=layout)
            tell_workers("parallel_config", cp_kv_cache_interleave_size=interleave)

        executor.get_kv_cache_layer_configs = lambda: [it.layer_configs() for it in workers]
        executor.get_supported_kv_cache_layouts = lambda: [it.layouts() for it in workers]
        executor.set_mamba_block_size = lambda it: tell_workers("cache_config", mamba_block_size=it)
        executor.set_kv_cache_layout = set_layout
        executor.determine_available_memory = lambda: [1 << 40] * len(workers)
        vllm_config.cache_config.block_size = workers[0].config.cache_config.block_size
        core = mock.MagicMock(model_executor=executor, vllm_config=vllm_config)
        of_scheduler = EngineCore._initialize_kv_caches(core, vllm_config)
        [of_ranks] = executor.initialize_from_config.call_args.args
        self._num_blocks = of_scheduler.num_blocks
        return of_scheduler, of_ranks

    def allocate(self, worker_config, cache_config):
        return self._workers[worker_config.parallel_config.rank].allocate(cache_config)

    def places(self):
        parallel = self._config.parallel_config
        tp, dcp = parallel.tensor_parallel_size, parallel.decode_context_parallel_size
        interleave = parallel.cp_kv_cache_interleave_size
        drafts = self._config.num_speculative_tokens
        return [
            Place(
                tp, rank, stage, dcp=dcp, dcp_rank=rank % dcp, interleave=interleave, drafts=drafts
            )
            for stage in range(parallel.pipeline_parallel_size)
            for rank in range(tp)
        ]

    def layers(self, place):
        worker = self._workers[self.places().index(place)]
        modules = worker.config.compilation_config.static_forward_context
        return {
            name: pages.checker(modules[name], worker.owners[modules[name]], it, self._num_blocks)
            for name, it in worker.layer_configs().items()
        }


class ServedRank(Rank):
    def execute(self, step, batch):
        # The tests run one request at a time.
        for index, group in enumerate(self.groups):
            exported = (step.mamba_prefill_checkpoints or {}).get(index, {})
            for name in group.specs if group.recurrent else ():
                self.layers[name].checkpoint = next(iter(exported.values()), None)
        windows = [layer.window for layer in self.layers.values() if layer.replayed]
        for run, layer in product(batch, self.layers.values()):
            replays = windows and run.request.replay_start
            layer.cached = run.request.replay_start + windows[0] if replays else 0
        return super().execute(step, batch)


class ServedEngine(Engine):
    deployment_class = ServedModel
    rank_class = ServedRank

    def __init__(self, *args, **kwargs):
        # The scheduler would ask the model's processor, which needs a tokenizer, how many tokens a
        # picture takes. The prompts here have no pictures.
        with mock.patch("vllm.v1.core.sched.scheduler.MultiModalBudget", lambda *_: None):
            super().__init__(*args, **kwargs)
