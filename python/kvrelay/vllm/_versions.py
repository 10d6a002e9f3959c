"""The versions of vLLM that have been tested, and all that differs between them."""

import os
from dataclasses import dataclass, fields
from typing import Any

import vllm
from vllm.logger import init_logger

from kvrelay import Error

TESTED = ("0.32", "0.35")
_OVERRIDE = "KVRELAY_ALLOW_UNTESTED_VLLM"

# vLLM's logging config shows only loggers whose names start with `vllm`.
logger = init_logger("vllm.kvrelay")


def release() -> str:
    return ".".join(vllm.__version__.split(".")[:2])


def check_version() -> None:
    """Refuses an untested vLLM unless overridden: a changed cache could corrupt KV silently."""
    if release() in TESTED:
        return
    tested = " and ".join(TESTED)
    message = f"kvrelay has been tested with vLLM {tested}, and this is {vllm.__version__}"
    if os.environ.get(_OVERRIDE) != "1":
        raise Error(f"{message}. Set {_OVERRIDE}=1 to run it all the same")
    logger.warning("%s. Check that output after a cache hit is right", message)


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
    """Reads a group of vLLM 0.35, where the class of its manager gives the policy."""
    policy = group.manager_cls.__name__.removesuffix("Manager")
    return Group(
        policy=policy,
        block_size=group.block_size,
        window=group.manager_config.params.sliding_window if policy == "SlidingWindow" else None,
        specs=group.kv_cache_specs,
        transferable=_is_transferable(group) and group.prefix_cacheable,
    )


def _spec_group(group: Any) -> Group:
    """Reads a group of vLLM 0.32, where the class of its spec gives the policy."""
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
    """The alignment in bytes of each tensor of a recurrent state. Only vLLM 0.35 pads them."""
    return int(spec.state_alignment) if release() == "0.35" else 1


def is_non_causal(spec: Any) -> bool:
    """Whether the spec says that its layer attends both ways. Only vLLM 0.32's specs say so."""
    return any(field.name == "non_causal" and spec.non_causal for field in fields(spec))


def must_compute_prompt(request: Any) -> bool:
    """Whether the request may not use a hit, as when it asks for prompt logprobs."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def allow_waiting(request: Any) -> dict[str, Any]:
    """Makes vLLM keep the request waiting when its lookup returns None.

    vLLM would otherwise admit a request that must compute its prompt, whatever the lookup says.
    Returns the changed field with its old value, so that the caller can restore it.
    """
    name, value = (
        ("skip_reading_prefix_cache", False)
        if release() == "0.32"
        else ("prefix_cache_hit_limit", None)
    )
    before = {name: vars(request)[name]}
    setattr(request, name, value)
    return before


def prompt_is_token_ids(request: Any) -> list[bool] | None:
    """In a prompt that mixes tokens with embeddings, which positions are tokens."""
    mask: list[bool] | None = request.prompt_is_token_ids
    return mask
