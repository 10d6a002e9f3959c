"""These tests run vLLM's official wheel, which has no CPU kernels, without a model."""

import os

# Importing the plugin imports vLLM, which picks its platform once.
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

import pytest

from kvrelay.vllm._harness.platform import use_cpu

use_cpu()


@pytest.fixture
def start():
    """Starts engines. At the end each must come to rest with every block free."""
    from kvrelay.vllm._harness.engine import Engine

    engines = []

    def start_engine(*args, **kwargs):
        engines.append(Engine(*args, **kwargs))
        return engines[-1]

    yield start_engine
    try:
        for engine in reversed(engines):
            if not engine.stopped:
                engine.settle()
                assert engine.used_blocks() == 0
    finally:
        for engine in engines:
            engine.stop()
