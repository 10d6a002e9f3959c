"""A sound tier for dense models, which takes hits away from the connector under test."""

from dataclasses import dataclass, field
from typing import Any

from kvrelay.vllm._conform.stand_in import WithoutHma
from kvrelay.vllm._internals.connector import KVConnectorMetadata

Prefix = tuple[int, ...]
_pages: dict[Prefix, dict[str, Any]] = {}


@dataclass
class _Copies(KVConnectorMetadata):
    loads: list[tuple[Prefix, int]] = field(default_factory=list)
    saves: list[tuple[Prefix, int]] = field(default_factory=list)


class MemoryTier(WithoutHma):
    """It loads before the forward pass. A prompt must take one step, and have no local hit."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._block_size = vllm_config.cache_config.block_size
        self._copies = _Copies()

    def _prefixes(self, request: Any) -> list[Prefix]:
        ends = range(self._block_size, request.num_prompt_tokens, self._block_size)
        return [tuple(request.prompt_token_ids[:end]) for end in ends]

    def get_num_new_matched_tokens(self, request: Any, *_: Any) -> tuple[int, bool]:
        return self._block_size * sum(it in _pages for it in self._prefixes(request)), False

    def update_state_after_alloc(self, request: Any, blocks: Any, tokens: int, **_: Any) -> None:
        copies = self._copies.loads if tokens else self._copies.saves
        copies += zip(self._prefixes(request), blocks.get_block_ids()[0], strict=False)

    def build_connector_meta(self, *_: Any) -> _Copies:
        copies, self._copies = self._copies, _Copies()
        return copies

    def register_kv_caches(self, caches: dict[str, Any]) -> None:
        self._caches = caches

    def start_load_kv(self, *_: Any, **__: Any) -> None:
        for prefix, block in self._get_connector_metadata().loads:
            for name, cache in self._caches.items():
                cache[block] = _pages[prefix][name]

    def wait_for_save(self) -> None:
        for prefix, block in self._get_connector_metadata().saves:
            _pages[prefix] = {name: cache[block].clone() for name, cache in self._caches.items()}
