"""Makes any build of vLLM run its scheduler on the CPU, and leave the machine's GPUs alone."""

import os


def set_environment() -> None:
    """Call it before vLLM is imported: vLLM picks its platform once."""
    os.environ |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }


def use_cpu() -> None:
    set_environment()
    from vllm.platforms.cpu import CpuPlatform

    # It would turn off async scheduling, and look for the CPU's kernels, which vLLM's official
    # wheel lacks.
    CpuPlatform.check_and_update_config = classmethod(lambda *_: None)
