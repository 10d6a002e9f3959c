"""The caches that the cases run on, each with two engines of unlike shapes."""

from dataclasses import dataclass
from typing import Any

from kvrelay.vllm._harness import layers
from kvrelay.vllm._harness.drafter import Speculation


@dataclass(frozen=True)
class Setup:
    cache: str
    model: layers.Model
    first: dict[str, Any]
    """The `Deployment` settings of the engine that computes a prompt."""
    second: dict[str, Any]
    """Those of another engine that loads it."""
    speculation: Speculation | None = None

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer, layers.Recurrent) for layer in self.model)


_DRAFT = (layers.Attention(draft=True),)
_ASYNC = {"async_scheduling": True}
_SPLIT_BLOCKS = {"block_size": 64, "kernel_block_size": 16}

DENSE = Setup(
    "dense", layers.FULL, {"tp": 4, "layout": "LBNHC"}, {"block_size": 48, "layout": "BLHNC"}
)
WINDOW = Setup("window", layers.WINDOW, {"tp": 2} | _ASYNC, {"pp": 2, "block_size": 32})
CHUNKED = Setup("chunked-local", layers.CHUNKED, {"block_size": 32}, {"tp": 2})
MLA = Setup("MLA", layers.MLA, {"tp": 2}, {"block_size": 32})
DCP = Setup("MLA under DCP", layers.MLA, {"tp": 2, "dcp": 2}, {"tp": 4, "dcp": 4, "interleave": 16})
GDN = Setup("gated delta net", layers.GDN, {"tp": 2} | _SPLIT_BLOCKS, {"block_size": 32})
MAMBA2 = Setup("Mamba2", layers.MAMBA2, {"tp": 4}, {"block_size": 32} | _ASYNC)
EAGLE = Setup(
    "dense with EAGLE", layers.FULL + _DRAFT, _ASYNC, {"tp": 2}, speculation=Speculation("eagle")
)
MTP = Setup(
    "gated delta net with MTP",
    layers.GDN + _DRAFT,
    {"tp": 2},
    {"block_size": 32},
    speculation=Speculation("mtp"),
)

ALL = (DENSE, WINDOW, CHUNKED, MLA, DCP, GDN, MAMBA2, EAGLE, MTP)
FEW = (DENSE, WINDOW, GDN)
"""One cache group, several, and recurrent state: vLLM frees and fails each in another way."""
