"""A model without arithmetic. Its KV is a function of the tokens so far, and it checks every
value that a real model would read. It indexes vLLM's tensors by their shapes alone."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from kvrelay.vllm._harness import planning
from kvrelay.vllm._harness.checks import require

KV_HEADS = 2
HEAD_SIZE = 16
PRIME = 32749


@dataclass(frozen=True)
class Place:
    """Where a rank is in its engine."""

    tp: int
    tp_rank: int
    stage: int
    pcp_rank: int = 0
    dcp: int = 1
    dcp_rank: int = 0
    interleave: int = 1
    drafts: int = 0
    """The number of draft tokens in a step of speculative decoding."""


class Layer(Protocol):
    @property
    def draft(self) -> bool:
        """Whether it is a drafter's layer."""

    def module(self) -> Any:
        """Stands in for the layer's `torch.nn.Module`, with what the plugin reads from it."""

    def config(self, place: Place, block_size: int, caching: bool) -> Any:
        """The layer's cache on one rank, as the layer would declare it to vLLM."""

    def forward(
        self,
        name: str,
        tensor: torch.Tensor,
        place: Place,
        table: list[int],
        block_size: int,
        hashes: torch.Tensor,
        start: int,
    ) -> None:
        """Checks the KV of the tokens before `start`, and writes that of the others."""


def prefix_hashes(request: Any, token_ids: Iterable[int]) -> torch.Tensor:
    """One for each token, of all that its KV depends on."""
    lora = request.lora_request
    seed = zlib.crc32(repr((request.cache_salt, lora and lora.lora_name)).encode())
    tokens = list(token_ids)
    for item in request.mm_features:
        tokens[item.mm_position.offset] += zlib.crc32(item.identifier.encode())
    if request.prompt_embeds is not None:
        rows = request.prompt_embeds[: len(tokens)]
        tokens[: len(rows)] = [int(row.sum()) for row in rows]
    chain = accumulate(tokens, lambda so_far, token: (so_far * 31 + token) % 999983, initial=seed)
    return torch.tensor(list(chain)[1:])


def values(hashes: torch.Tensor, name: str, heads: list[int], width: int) -> torch.Tensor:
    """`[position, head, channel]`, and never 0 or negative."""
    mixed = hashes[:, None, None] + 977 * torch.tensor(heads)[:, None] + 13 * torch.arange(width)
    return ((mixed + zlib.crc32(name.encode())) % PRIME + 1).to(torch.int16)


def held_shards(total: int, place: Place) -> list[int]:
    first = place.tp_rank * total // place.tp
    return list(range(first, first + max(1, total // place.tp)))


def slots_of(
    tokens: torch.Tensor, table: list[int], block_size: int, place: Place, sharded: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Those of `tokens` that this rank keeps, with the block of each and its index in that block.

    If the layer is `sharded`, DCP deals a block's tokens out to its ranks, `interleave` at a time.
    """
    ranks, run = (place.dcp, place.interleave) if sharded else (1, 1)
    tokens = tokens[tokens % block_size // run % ranks == place.dcp_rank % ranks]
    within = tokens % block_size
    offsets = within // (run * ranks) * run + within % run
    return tokens, torch.tensor(table, dtype=torch.long)[tokens // block_size], offsets


@dataclass(frozen=True)
class Attention:
    window: int | None = None
    backend: str = "FLASH_ATTN"
    chunk: int | None = None
    """Makes it chunked-local attention."""
    draft: bool = False
    sharded: bool = True
    """Whether DCP shards its tokens."""
    sinks: int = 0
    """The number of learned attention sinks, whose KV is in no request's blocks."""

    @property
    def heads(self) -> int:
        return 1 if "MLA" in self.backend else KV_HEADS

    def module(self) -> Any:
        backend = SimpleNamespace(get_name=lambda: self.backend)
        return SimpleNamespace(get_attn_backend=lambda: backend)

    def config(self, place: Place, block_size: int, caching: bool) -> Any:
        page = {"block_size": block_size, "head_size": HEAD_SIZE, "dtype": torch.bfloat16}
        cache = self._cache(page | {"dcp_sharded": self.sharded}, place)
        return planning.of_drafter(cache) if self.draft else cache

    def _cache(self, page: dict[str, Any], place: Place) -> Any:
        if "MLA" in self.backend:
            return planning.latent_attention(page | {"num_kv_heads": 1, "max_tp_shards": 1})
        page["num_kv_heads"] = len(held_shards(KV_HEADS, place))
        if self.window:
            return planning.attention("SlidingWindow", page, sliding_window=self.window)
        if self.chunk:
            return planning.attention(
                "ChunkedLocalAttention", page, attention_chunk_size=self.chunk
            )
        if self.sinks:
            return planning.attention("SinkFullAttention", page, sink_len=self.sinks)
        return planning.attention("FullAttention", page)

    def first_read(self, start: int) -> int:
        """The first token whose KV is read to compute the token `start`."""
        if self.window:
            return max(0, start - self.window + 1)
        return start // self.chunk * self.chunk if self.chunk else 0

    def forward(
        self,
        name: str,
        tensor: torch.Tensor,
        place: Place,
        table: list[int],
        block_size: int,
        hashes: torch.Tensor,
        start: int,
    ) -> None:
        cache = tensor.view(torch.int16)
        blocks, heads, kernel, width = cache.shape
        if self.backend == "SECRET":
            cache = cache.view(blocks, heads, width, kernel).transpose(2, 3)
        wanted = torch.arange(self.first_read(start), len(hashes))
        positions, block_ids, offsets = slots_of(wanted, table, block_size, place, self.sharded)
        slots = block_ids * (block_size // place.dcp if self.sharded else block_size) + offsets
        expected = values(hashes[positions], name, held_shards(self.heads, place), width)
        old, new = slots[positions < start], slots[positions >= start]
        wrong = (cache[old // kernel, :, old % kernel] != expected[: len(old)]).flatten(1).any(1)
        at = positions[: len(old)][wrong].tolist()
        require(not at, f"{name} has wrong KV for {len(at)} tokens, first at {at[:8]}")
        cache[new // kernel, :, new % kernel] = expected[len(old) :]


@dataclass(frozen=True)
class Recurrent:
    """Two key heads or one group, and four value heads."""

    kind: str = "GDN_ATTN"
    draft: bool = False
    rows = 3
    width = 4

    def module(self) -> Any:
        name = "QwenGatedDeltaNetAttention" if self.kind == "GDN_ATTN" else "MambaMixer2"
        return type(name, (), {"norm": SimpleNamespace(n_groups=1)})()

    def projections(self) -> dict[str, int]:
        return {"q": 2, "k": 2, "v": 4} if self.kind == "GDN_ATTN" else {"x": 4, "b": 1, "c": 1}

    def config(self, place: Place, block_size: int, caching: bool) -> Any:
        channels = self.width * sum(len(held_shards(n, place)) for n in self.projections().values())
        rows = self.rows + place.drafts
        conv = (channels, rows) if is_conv_state_dim_first() else (rows, channels)
        attention = planning.spec_of(Attention().config(place, block_size, caching))
        page = {
            "block_size": block_size if caching else 2048,
            "shapes": (conv, (len(held_shards(4, place)), self.width, self.width)),
            "dtypes": (torch.bfloat16, torch.float32),
            "page_size_padded": attention.page_size_bytes,
            "mamba_type": MambaAttentionBackendEnum[self.kind],
        }
        return planning.recurrent(page, caching, place.drafts)

    def _state(self, name: str, place: Place, prefix: torch.Tensor) -> torch.Tensor:
        """The page after `prefix`. The rows that speculation adds are scratch, and marked -1."""
        conv = torch.cat(
            [
                values(prefix, name + part, held_shards(total, place), self.width * self.rows)
                for part, total in self.projections().items()
            ],
            dim=1,
        ).view(-1, self.rows)
        temporal = values(prefix, name, held_shards(4, place), 2 * self.width**2)
        conv = torch.nn.functional.pad(conv, (0, place.drafts), value=-1)
        conv = conv if is_conv_state_dim_first() else conv.T
        return torch.cat([conv.flatten(), temporal.flatten()])

    def forward(
        self,
        name: str,
        tensor: torch.Tensor,
        place: Place,
        table: list[int],
        block_size: int,
        hashes: torch.Tensor,
        start: int,
    ) -> None:
        pages = tensor.view(torch.int16)[:, 0, 0]
        if start:
            expected = self._state(name, place, hashes[start - 1 : start])
            found = pages[table[(start - 1) // block_size]]
            right = torch.equal(found[expected > 0], expected[expected > 0])
            require(right, f"{name} has a wrong state at {start}")
        pages[table[(len(hashes) - 1) // block_size]] = self._state(name, place, hashes[-1:])


class DeltaProduct(Recurrent):
    """It looks like a gated delta net, and is not."""

    def module(self) -> Any:
        return SimpleNamespace()

    def projections(self) -> dict[str, int]:
        return {"v0": 4, "v1": 4, "v2": 4, "k0": 2, "k1": 2, "k2": 2, "q": 2}


Model = tuple[Layer, ...]

FULL = (Attention(), Attention())
WINDOW = (Attention(), Attention(window=45), Attention(window=45), Attention())
GDN = (Recurrent(), Attention(), Recurrent(), Attention())
MAMBA2 = (Recurrent("MAMBA2"), Attention())
MLA = (Attention(backend="FLASHMLA"),) * 2
CHUNKED = (Attention(chunk=64), Attention(chunk=64), Attention(chunk=64), Attention())
OPAQUE = (Attention(backend="SECRET"),) * 2
