"""Runs one check of the wheel on PyTorch's tensors, and prints its figures as JSON.

Without a GPU the tensors are the CPU's, and a check that needs CUDA is skipped.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext

import torch
from torch_engine import Engine

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# Layers, KV heads and chunks. On a GPU each prompt has 1 GB.
SHAPES = {
    "pages of 8 KiB": (80, 1, 96 if ON_GPU else 2),
    # PyTorch maps virtual memory in chunks of 20 MiB, so some of these pages lie in two chunks.
    "pages of 72 KiB": (32, 9, 26 if ON_GPU else 1),
}
TIER_BYTES = 2 << 30 if ON_GPU else 64 << 20
ROUNDS = 3


@contextmanager
def engine_with(tier: str, shape: str, forward_pass: Callable[[], object]) -> Iterator[Engine]:
    """An engine whose tier has the prompt 1."""
    with tempfile.TemporaryDirectory(
        dir=os.environ.get("KVRELAY_BUNDLE_MOUNT", "/dev/shm")
    ) as mount:
        connector, keys = {
            "offload": ("OffloadingConnector", {"cpu_bytes_to_use": TIER_BYTES}),
            "shm": ("StoreConnector", {"url": f"shm://kv?mount={mount}", "max_bytes": TIER_BYTES}),
        }[tier]
        keys |= {"lookup_timeout_s": 30, "save_hold_fraction": 1}
        config = {"kv_connector": connector, "kv_connector_extra_config": keys}
        with closing(Engine(config, DEVICE, *SHAPES[shape])) as engine:
            engine.compute(1, forward_pass)
            yield engine


def matrix_products() -> Callable[[], torch.Tensor]:
    """Stands for a forward pass. On a GPU it returns long before its kernels have ended."""
    size, dtype = (4096, torch.bfloat16) if ON_GPU else (64, torch.float32)
    weights = torch.randn(size, size, dtype=dtype, device=DEVICE) / size**0.5

    def forward_pass() -> torch.Tensor:
        hidden = weights
        for _ in range(16):
            hidden = hidden @ weights
        return hidden

    return forward_pass


def seconds_of(work: Callable[[], object]) -> float:
    """It waits only for the current stream, and not for kvrelay's."""
    began = time.perf_counter()
    work()
    if ON_GPU:
        torch.cuda.current_stream().synchronize()
    return time.perf_counter() - began


def time_loads(tier: str, shape: str) -> dict[str, float]:
    # Long enough for a save that does not wait to pin its memory and start.
    work = matrix_products()
    with engine_with(tier, shape, lambda: [work().shape for _ in range(100)]) as engine:
        ours = min(engine.load(engine.new_request(1)) for _ in range(ROUNDS))
    host = torch.ones(engine.kept_bytes, dtype=torch.uint8, pin_memory=ON_GPU)
    gpu = torch.empty_like(host, device=DEVICE)
    plain = min(seconds_of(lambda: gpu.copy_(host, non_blocking=True)) for _ in range(ROUNDS))
    return {"load_gb_per_s": engine.kept_bytes / ours / 1e9, "ratio_to_one_copy": plain / ours}


def streams() -> dict:
    """A save that did not wait for the engine's stream would read zeros."""
    with torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else nullcontext():
        return {
            f"{tier}, {shape}": time_loads(tier, shape)
            for tier in ("offload", "shm")
            for shape in SHAPES
        }


def virtual_memory() -> dict:
    """vLLM's cache is mapped from several physical chunks, and so is this one."""
    figures = {shape: time_loads("offload", shape) for shape in SHAPES}
    if not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()):
        raise AssertionError("PyTorch has not used virtual memory")
    return figures


def graphs() -> dict:
    """In its default mode, a capture fails if any thread makes a call that could disturb it."""
    forward_pass, captures = matrix_products(), []
    right = forward_pass()

    def capture_and_replay() -> None:
        # `torch.cuda.graph` would first wait for the whole GPU, and so for the load.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        output = forward_pass()
        time.sleep(0.002)
        graph.capture_end()
        graph.replay()
        captures.append(torch.equal(output, right))

    with torch.cuda.stream(torch.cuda.Stream()):
        for shape in SHAPES:
            with engine_with("offload", shape, forward_pass) as engine:
                for _ in range(ROUNDS):
                    engine.load(engine.new_request(1), capture_and_replay)
    if not captures:
        raise AssertionError("every load has ended before a capture could begin")
    if not all(captures):
        raise AssertionError("a graph that was captured during a load gives a wrong result")
    return {"captures_during_loads": len(captures)}


def forward_pass() -> dict:
    def slowdown(shape: str) -> float | None:
        work, beside = matrix_products(), []
        with engine_with("offload", shape, work) as engine:
            alone = statistics.median(seconds_of(work) for _ in range(20))
            for _ in range(ROUNDS):
                engine.load(engine.new_request(1), lambda: beside.append(seconds_of(work)))
        return statistics.median(beside) / alone if beside else None

    return {shape: {"time_beside_a_load_over_time_alone": slowdown(shape)} for shape in SHAPES}


def main() -> None:
    checks = {check.__name__: check for check in (streams, virtual_memory, graphs, forward_pass)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    check = checks[parser.parse_args().check]
    if check in (virtual_memory, graphs) and not ON_GPU:
        print(json.dumps({"skipped": "PyTorch sees no GPU"}))
        return
    if check is virtual_memory:
        # PyTorch reads this at its first allocation.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    print(json.dumps({"torch": torch.__version__, "device": str(DEVICE), **check()}))


if __name__ == "__main__":
    main()
