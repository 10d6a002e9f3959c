"""The least engine that drives the wheel as its vLLM plugin does, on PyTorch's tensors."""

import json
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from kvrelay import _native
from kvrelay.engine import Cache, Group, Identity, Layer, Part
from kvrelay.engine._cache import to_json

BLOCK = 16
CHUNK = 256
HEAD_DIM = 128
# Only turns a hang into an error.
PATIENCE_S = 30


@dataclass
class Request:
    name: str
    table: list[int]
    kv: torch.Tensor
    """What the request's blocks must hold, by layer and block."""


class Engine:
    """One rank of a dense model in bfloat16. Each prompt has `chunks` chunks and one token."""

    def __init__(self, config: dict, device: torch.device, layers: int, heads: int, chunks: int):
        self.device, self.kept_tokens = device, chunks * CHUNK
        self._blocks = self.kept_tokens // BLOCK + 1
        # As in vLLM, all layers share one allocation, and block 0 is never used. Integers compare
        # exactly, where random floats would include NaN.
        shape = (layers, 2 * self._blocks, heads, BLOCK, 2 * HEAD_DIM)
        self.cache = torch.zeros(shape, dtype=torch.int16, device=device)
        self.kept_bytes = self.cache[:, : self._blocks - 1].numel() * 2
        self.wait_for_device()
        text = json.dumps(config)
        self._worker = _native.Worker(text, self._describe(), 0, device.index, [self.cache])
        self._scheduler = _native.Scheduler(text, [self._worker.handshake()], None)
        self._requests = 0

    def close(self) -> None:
        self._scheduler.close()
        self._worker.close()

    def wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def compute(self, text: int, work_before: Callable[[], object]) -> None:
        """Serves a new prompt, whose forward pass writes its KV only after `work_before`."""
        request = self.new_request(text)
        self._admit(request, expected=0)
        table = torch.tensor(request.table, device=self.device)

        def forward() -> None:
            work_before()
            self.cache[:, table] = request.kv

        self._step([self._progress(request, self.kept_tokens + 1)], forward)
        self._finish(request, self.kept_tokens + 1)

    def new_request(self, text: int) -> Request:
        """A request in scattered blocks, of a cache that is cleared first."""
        self._requests += 1
        self.cache.zero_()
        table = (torch.randperm(2 * self._blocks - 1)[: self._blocks] + 1).tolist()
        shape = (len(self.cache), self._blocks, *self.cache.shape[2:])
        seeded = torch.Generator(self.device).manual_seed(text)
        kv = torch.randint(
            1, 1 << 15, shape, generator=seeded, dtype=torch.int16, device=self.device
        )
        self.wait_for_device()
        prompt = SimpleNamespace(
            tokens=array("I", range(text, text + self.kept_tokens + 1)).tobytes(),
            salt=None,
            adapter=None,
            adapter_digest=None,
            placeholders=[],
            media=[],
        )
        self._scheduler.add_request(str(self._requests), prompt, "{}")
        return Request(str(self._requests), table, kv)

    def load(self, request: Request, meanwhile: Callable[[], object] = lambda: None) -> float:
        """Loads a computed prompt and checks every byte. Returns the load's seconds."""
        began = time.perf_counter()
        self._admit(request, expected=self.kept_tokens)
        self._step_until(self._scheduler.take_received, meanwhile)
        seconds = time.perf_counter() - began

        right = torch.zeros_like(self.cache)
        right[:, request.table[:-1]] = request.kv[:, :-1]
        if not torch.equal(self.cache, right):
            raise AssertionError(
                f"{int((self.cache != right).sum())} values are wrong after a load"
            )
        self._finish(request, self.kept_tokens)
        return seconds

    def _admit(self, request: Request, expected: int) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while (hit := self._scheduler.lookup(request.name, [], 0, True, False)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError("a lookup has not ended")
        if hit != expected:
            raise AssertionError(f"the hit has {hit} tokens, and must have {expected}")
        self._scheduler.admit(request.name, hit, [request.table])

    def _finish(self, request: Request, computed: int) -> None:
        self._scheduler.finish(self._progress(request, computed), True)
        self._step_until(lambda: not self._scheduler.has_pending_work(), lambda: None)
        self._scheduler.take_pins()

    def _progress(self, request: Request, computed: int) -> SimpleNamespace:
        return SimpleNamespace(
            name=request.name,
            new_tokens=[],
            new_hashes=[],
            computed=computed,
            tables=[request.table],
            states=[],
        )

    def _step_until(self, is_done: Callable[[], object], meanwhile: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            self._step([], lambda: None)
            if is_done():
                return
            if time.monotonic() > deadline:
                raise TimeoutError("a load or a save has not ended")
            meanwhile()
            time.sleep(0.0001)

    def _step(self, progress: list[SimpleNamespace], forward: Callable[[], None]) -> None:
        failed, short, _ = self._worker.begin_step(self._scheduler.step([], progress))
        if failed or short:
            raise AssertionError("a load has failed")
        forward()
        on_gpu = self.device.type == "cuda"
        self._worker.end_step(torch.cuda.current_stream(self.device).cuda_stream if on_gpu else 0)
        if report := self._worker.take_report():
            self._scheduler.handle_reports([report])

    def _describe(self) -> str:
        halves = self.cache.unflatten(-1, (2, HEAD_DIM))

        def part(name: str, layer: int) -> Part:
            axes = (layer, "block", "shard", "token", "kv".index(name), "channel")
            return Part.of(name, halves, axes, total_shards=halves.shape[2], dtype="bf16")

        layers = [Layer(f"layers.{n}", 0, [part("k", n), part("v", n)]) for n in range(len(halves))]
        groups = [Group(BLOCK, self.cache.shape[1])]
        return to_json(Cache(Identity("made-up", "bf16"), groups, layers, [self.cache]))
