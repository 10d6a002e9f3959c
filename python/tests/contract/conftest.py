"""These tests run vLLM's official wheel, which has no CPU kernels, without a model."""

import os
from collections import Counter

# Importing the plugin imports vLLM, which picks its platform once.
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

import pytest

from kvrelay.vllm._harness.platform import use_cpu

use_cpu()


class Uncounted(Counter):
    """`Engine.hit_sources` in vLLM 0.31, which does not divide external hits among their sources.

    It equals any count, so that a test's other checks, such as `Answer.sources`, still run there.
    """

    def __eq__(self, _):
        return True


@pytest.fixture
def start():
    """Starts engines. At the end each must come to rest with every block free."""
    from releases import COUNTS_HITS_BY_SOURCE

    from kvrelay.vllm._harness.engine import Engine

    engines = []

    def start_engine(*args, **kwargs):
        engines.append(Engine(*args, **kwargs))
        if not COUNTS_HITS_BY_SOURCE:
            engines[-1].hit_sources = Uncounted()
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
