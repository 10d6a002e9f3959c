"""Makes vLLM believe that it has an NVIDIA GPU, so that it picks a GPU's backends and cache specs.

No kernel runs: models are built on PyTorch's meta device. vLLM picks its platform once, so
`install` must be called in a new process, before anything else imports vLLM.
"""

import os
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

_CAPABILITIES = {"H100": (9, 0), "B200": (10, 0)}
_KERNELS = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "_flashmla_C",
    "_flashmla_extension_C",
    "_flashkda_C",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)
_card = "H100"


class _Operators:
    def __getattr__(self, name):
        operator = mock.Mock(name=name, return_value=0)
        setattr(self, name, operator)
        return operator


def install():
    os.environ |= {"VLLM_TARGET_DEVICE": "cuda", "VLLM_LOGGING_LEVEL": "CRITICAL"}
    # This hides any real GPU, and makes vLLM keep Triton, which the models' modules import.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # vLLM's compiled extensions cannot be loaded without NVIDIA's driver.
    sys.modules.update({f"vllm.{name}": ModuleType(name) for name in _KERNELS})
    # Its backend would compile kernels for half a minute as a model is built.
    sys.modules["tokenspeed_mla"] = mock.MagicMock(__spec__=ModuleSpec("tokenspeed_mla", None))

    import torch
    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class Platform(CudaPlatformBase):
        device_type = "meta"
        get_device_capability = classmethod(
            lambda *_, **__: DeviceCapability(*_CAPABILITIES[_card])
        )
        get_device_name = classmethod(lambda *_, **__: f"NVIDIA {_card}")
        get_device_total_memory = classmethod(lambda *_, **__: 80 << 30)
        num_compute_units = classmethod(lambda *_, **__: 132)
        current_device = classmethod(lambda _: torch.device("meta"))
        device_count = classmethod(lambda _: 8)
        is_pin_memory_available = classmethod(lambda _: False)
        is_integrated_gpu = classmethod(lambda *_, **__: False)

    vllm.platforms._current_platform = Platform()
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock
    torch.cuda.get_device_capability = lambda *_: _CAPABILITIES[_card]

    # Layers look their kernels up when they are built, and ask some whether they are supported.
    import vllm._cpu_ops
    import vllm._custom_ops

    torch.ops._C = torch.ops._flashkda_C = _Operators()

    from vllm.distributed.device_communicators import nvlink_fabric
    from vllm.model_executor.model_loader import base_loader, utils
    from vllm.model_executor.models import registry
    from vllm.utils import flashinfer

    # No collective runs, and FlashInfer's kernels need not be compiled.
    nvlink_fabric.in_the_same_node_as = lambda *_, **__: [False]
    nvlink_fabric.has_cross_node_nvlink = lambda _: False
    flashinfer.has_flashinfer_cubin = lambda: True

    def without_weights(_, vllm_config, model_config, prefix=""):
        return utils.initialize_model(vllm_config, model_config=model_config, prefix=prefix)

    base_loader.BaseModelLoader.load_model = without_weights
    # vLLM would start a process to inspect each model's class.
    registry._run_in_subprocess = lambda inspect: inspect()


def run_recipe(name):
    """The tests' own process must not import `run`, which needs this module's platform."""
    from recipes.run import run

    return run(name)


def use_card(name):
    global _card
    _card = name
    from vllm.v1.attention import selector

    selector._cached_get_attn_backend.cache_clear()


def use_conv_layout(name):
    from vllm.model_executor.layers.mamba import mamba_utils

    os.environ["VLLM_SSM_CONV_STATE_LAYOUT"] = name
    mamba_utils.get_conv_state_layout.cache_clear()


@contextmanager
def building():
    """Puts new tensors on the meta device, also those that a layer asks to have on the GPU."""
    import torch
    from vllm.v1.worker import workspace

    class OffTheGpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "cuda" in str((kwargs or {}).get("device")):
                kwargs = kwargs | {"device": "meta"}
            return function(*args, **kwargs or {})

    major, minor = _CAPABILITIES[_card]
    card = SimpleNamespace(multi_processor_count=132, major=major, minor=minor)
    with (
        torch.device("meta"),
        OffTheGpu(),
        mock.patch("torch.cuda.get_device_properties", lambda *_: card),
        mock.patch("torch.accelerator.current_device_index", lambda: 0),
        mock.patch("torch.distributed.all_reduce"),
        mock.patch.object(workspace, "_manager", mock.MagicMock()),
    ):
        yield


def _group(size, rank=0):
    return mock.Mock(
        world_size=size,
        rank=rank,
        rank_in_group=rank,
        ranks=list(range(size)),
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        device_group=SimpleNamespace(size=lambda: size, rank=lambda: rank),
        device_communicator=SimpleNamespace(ca_comm=None),
        cpu_group=None,
    )


@contextmanager
def as_rank(vllm_config):
    """Gives vLLM a rank's config and process groups."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state

    parallel = vllm_config.parallel_config
    tp, dcp = parallel.tensor_parallel_size, parallel.decode_context_parallel_size
    stage, tp_rank = divmod(parallel.rank, tp)
    with (
        mock.patch.multiple(
            parallel_state,
            _WORLD=_group(parallel.world_size, parallel.rank),
            _PP=_group(parallel.pipeline_parallel_size, stage),
            _TP=_group(tp, tp_rank),
            _EP=_group(tp, tp_rank),
            _DCP=_group(dcp, tp_rank % dcp),
            **{name: _group(1) for name in ("_DP", "_PCP", "_PP_SINGLE_STAGE")},
        ),
        set_current_vllm_config(vllm_config),
    ):
        yield
