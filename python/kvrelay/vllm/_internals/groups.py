"""vLLM's cache groups, and the specs of their layers."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Group:
    """One of vLLM's cache groups."""

    policy: str
    """`FullAttention`, `SlidingWindow`, `Mamba`, or one that is not supported."""
    block_size: int
    window: int | None
    specs: dict[str, Any]
    """The spec of each layer that this process's config lists, by the layer's name."""
    transferable: bool

    @property
    def recurrent(self) -> bool:
        return self.policy == "Mamba"


def groups(kv_cache_config: Any) -> list[Group]:
    return [
        (_managed_group if hasattr(group, "manager_config") else _spec_group)(group)
        for group in kv_cache_config.kv_cache_groups
    ]


def _managed_group(group: Any) -> Group:
    """Reads a group of vLLM 0.35 or later, where the class of its manager gives the policy."""
    policy = group.manager_cls.__name__.removesuffix("Manager")
    return Group(
        policy=policy,
        block_size=group.block_size,
        window=group.manager_config.params.sliding_window if policy == "SlidingWindow" else None,
        specs=group.kv_cache_specs,
        transferable=_is_transferable(group) and group.prefix_cacheable,
    )


def _spec_group(group: Any) -> Group:
    """Reads a group of vLLM 0.34 or earlier, where the class of its spec gives the policy."""
    shared = group.kv_cache_spec
    each = getattr(shared, "kv_cache_specs", {})
    first = next(iter(each.values()), shared)
    policy = type(first).__name__.removesuffix("Spec")
    policy = {"MLAAttention": "FullAttention"}.get(policy, policy)
    return Group(
        policy=policy,
        block_size=shared.block_size,
        window=first.sliding_window if policy == "SlidingWindow" else None,
        specs={name: each.get(name, shared) for name in group.layer_names},
        transferable=_is_transferable(group) and shared.prefix_cacheable,
    )


def _is_transferable(group: Any) -> bool:
    return bool(group.enable_kv_transfer) and not group.host_resident


def state_alignment(spec: Any) -> int:
    """The alignment in bytes of each tensor of a recurrent state. vLLM 0.34 and 0.35 pad them."""
    return int(getattr(spec, "state_alignment", 1))


def is_non_causal(spec: Any) -> bool:
    """Whether the spec says that its layer attends both ways. Specs say so up to vLLM 0.34."""
    return bool(getattr(spec, "non_causal", False))
