"""vLLM's cache groups, and the specs of their layers."""

import math
from dataclasses import dataclass
from typing import Any

from kvrelay.vllm._internals.fields import unhandled_fields

# Managers, and before vLLM 0.35 specs, that keep the same tokens as another. An attention sink's KV
# is a weight of the model, and lies outside every request's blocks.
_SAME_POLICY = {
    "MLAAttention": "FullAttention",
    "SinkFullAttention": "FullAttention",
    "SlidingWindowMLA": "SlidingWindow",
    "DFlashSlidingWindow": "SlidingWindow",
    "KpoolTail": "CircularBuffer",
}


@dataclass(frozen=True)
class Group:
    """One of vLLM's cache groups."""

    kind: str
    """The name of its manager's class without `Manager`. Before vLLM 0.35, that of its spec's."""
    rank_block_size: int
    """The number of tokens that one rank keeps of a block."""
    dcp: int
    """The number of ranks that share out its tokens."""
    window: int | None
    """The sliding window, with the earlier tokens that a drafter may have to compute again."""
    replayed: int
    """How many of a hit's last tokens vLLM computes again, to rebuild this group's window."""
    chunk: int | None
    """The chunk of chunked-local attention."""
    specs: dict[str, Any]
    """The spec of each layer that this process's config lists, by the layer's name."""
    transferable: bool
    prefix_cacheable: bool
    unhandled_fields: tuple[str, ...]
    """The fields that kvrelay does not know and that are in use, as `Class.field = value`."""

    @property
    def policy(self) -> str:
        """Which tokens it keeps, such as `FullAttention`, `SlidingWindow` or `Mamba`."""
        return _SAME_POLICY.get(self.kind, self.kind)

    @property
    def block_size(self) -> int:
        """The number of tokens that one entry of a block table stands for."""
        return self.rank_block_size * self.dcp

    @property
    def recurrent(self) -> bool:
        return self.policy == "Mamba"

    @property
    def rebuilt(self) -> bool:
        """Whether vLLM resumes after a hit without this group's KV, which is then never moved.

        A ring holds the tokens that have not been compressed yet, and at a hit there are none. A
        window that vLLM keeps out of its prefix cache is computed again ("replayed") after a hit.
        """
        return self.policy in ("CircularBuffer", "SlidingWindow") and not self.prefix_cacheable

    def first_needed(self, tokens: int) -> int:
        """The first token whose KV attention reads when a request resumes after `tokens`."""
        if self.window:
            return max(0, tokens - self.window + 1)
        return tokens - tokens % self.chunk if self.chunk else 0


def groups(vllm_config: Any, kv_cache_config: Any) -> list[Group]:
    dcp = vllm_config.parallel_config.decode_context_parallel_size
    return [_read(group, dcp) for group in kv_cache_config.kv_cache_groups]


def most_blocks(cache: list[Group], tokens: int) -> int:
    """The most blocks that a request takes for `tokens` more tokens, without drafts."""
    return sum(2 if group.recurrent else tokens // group.block_size + 2 for group in cache)


def first_computed(cache: list[Group], hit: int) -> int:
    """The first token that vLLM computes after a hit. A replay starts from a block's end.

    With blocks of 64 and a replayed window of 128, that is 512 after a hit of 699.
    """
    replayed = max(group.replayed for group in cache)
    step = math.lcm(*(group.block_size for group in cache)) if replayed else 1
    return max(0, hit // step * step - replayed)


def _read(group: Any, dcp: int) -> Group:
    if hasattr(group, "manager_config"):
        # From vLLM 0.35 on, the class of a group's manager gives its policy.
        shared, specs, params = group, dict(group.kv_cache_specs), group.manager_config.params
        kind = group.manager_cls.__name__.removesuffix("Manager")
    else:
        shared = group.kv_cache_spec
        each = getattr(shared, "kv_cache_specs", {})
        specs = {name: each.get(name, shared) for name in group.layer_names}
        params = next(iter(each.values()), shared)
        kind = type(params).__name__.removesuffix("Spec")
    policy = _SAME_POLICY.get(kind, kind)
    window = None
    if policy == "SlidingWindow" and shared.prefix_cacheable:
        window = params.sliding_window + params.extra_retained_tokens
        # This drafter's first query comes one token after the model's, and vLLM keeps no more.
        window -= kind == "DFlashSlidingWindow"
    return Group(
        kind=kind,
        rank_block_size=shared.block_size,
        dcp=dcp if getattr(params, "dcp_sharded", shared.dcp_sharded) else 1,
        window=window,
        replayed=shared.prefix_replay_tokens,
        chunk=params.attention_chunk_size if policy == "ChunkedLocalAttention" else None,
        specs=specs,
        transferable=bool(group.enable_kv_transfer) and not group.host_resident,
        prefix_cacheable=bool(shared.prefix_cacheable),
        unhandled_fields=unhandled_fields(group, params, *specs.values()),
    )


def state_alignment(spec: Any) -> int:
    """The alignment in bytes of each tensor of a recurrent state. vLLM 0.34 and 0.35 pad them."""
    return int(getattr(spec, "state_alignment", getattr(spec, "component_alignment", 1)))


def declared_states(spec: Any) -> dict[str, dict[str, int]]:
    """The states that a recurrent layer declares, in order, each with its projections' channels.

    A gated delta net gives `{"conv": {"q": 256, "k": 256, "v": 512}, "temporal": {}}`. It is empty
    if the layer does not say how TP divides its states, which no layer does before vLLM 0.36.
    """
    components = getattr(spec, "component_specs", ())
    return {name: dict(getattr(component, "parts", ())) for name, component in components}


def is_non_causal(spec: Any) -> bool:
    """Whether the spec says that its layer attends both ways. Specs say so up to vLLM 0.34."""
    return bool(getattr(spec, "non_causal", False))


def holds_hidden_states(spec: Any) -> bool:
    return type(spec).__name__ == "HiddenStateCacheSpec"
