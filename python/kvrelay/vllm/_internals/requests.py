"""The fields of vLLM's `Request` that are private, are written to, or differ between releases."""

import copy
from array import array
from typing import Any

from vllm.distributed.kv_transfer.kv_connector import utils as connector_utils
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import RequestStatus

_COMPLETED = (
    RequestStatus.FINISHED_STOPPED,
    RequestStatus.FINISHED_LENGTH_CAPPED,
    RequestStatus.FINISHED_REPETITION,
)
_PROMPT_FIELDS = ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids")
# With these values, a request may use a hit. Each release of vLLM has one or two of the fields.
_MAY_HIT = {
    "skip_reading_prefix_cache": False,
    "prefix_cache_hit_limit": None,
    "has_failed_kv_load": False,
}


def tokens_of(request: Any) -> "array[int]":
    """All the request's tokens, as 32-bit integers. They may be vLLM's own: do not change them."""
    tokens = request._all_token_ids
    return tokens if isinstance(tokens, array) else array("i", tokens)


def is_completed(request: Any) -> bool:
    """Whether the request has ended by itself, and not by an abort or an error."""
    return request.status in _COMPLETED


def is_preempted(request: Any) -> bool:
    return bool(request.status == RequestStatus.PREEMPTED)


def awaits_load(request: Any) -> bool:
    """Whether vLLM has given the request blocks for a load. It may tell the connector later."""
    return bool(request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)


def must_compute_prompt(request: Any) -> bool:
    """Whether the request may not use a hit, as when it asks for prompt logprobs.

    From 0.36 on, vLLM also allows no second load after one has failed.
    """
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def allow_waiting(request: Any) -> dict[str, Any]:
    """Makes vLLM keep the request waiting when its lookup returns None.

    vLLM would otherwise admit a request that must compute its prompt, whatever the lookup says.
    Returns the changed fields with their old values, so that the caller can restore them.
    """
    fields = vars(request)
    before = {
        name: fields[name] for name, value in _MAY_HIT.items() if fields.get(name, value) != value
    }
    fields.update({name: _MAY_HIT[name] for name in before})
    return before


def allow_another_load(request: Any) -> None:
    """Lifts the ban that vLLM puts on a request after a failed load, from 0.36 on."""
    if getattr(request, "has_failed_kv_load", False):
        request.has_failed_kv_load = False


def local_hit(request: Any, in_whole_blocks: int) -> int:
    """The tokens that the request has just been admitted with from vLLM's own cache.

    A connector's lookup is told only of whole blocks. vLLM records the exact number for a request's
    first admission.
    """
    if request.prefill_stats is None or request.num_preemptions:
        return in_whole_blocks
    return int(request.prefill_stats.num_local_cached_tokens)


def position_delta(vllm_config: Any, request: Any) -> int | None:
    """The shift of M-RoPE positions for a decoder that lacks the prompt's media, from 0.35 on."""
    read = getattr(connector_utils, "get_transferred_mrope_position_delta", None)
    if read is None or not request.kv_transfer_params:
        return None
    delta: int | None = read(vllm_config, request.sampling_params)
    return delta


def prompt_of(request: Any) -> dict[str, Any]:
    """The fields that hold the request's prompt, for `set_prompt`."""
    fields = {name: getattr(request, name) for name in _PROMPT_FIELDS}
    return fields | {"_all_token_ids": copy.copy(request._all_token_ids)}


def set_prompt(request: Any, whole: dict[str, Any], tokens: int, hashes: int) -> None:
    """Makes the prompt the first `tokens` of `whole`, and has the request end after one token.

    The first `hashes` of its block hashes stay.
    """
    for name in _PROMPT_FIELDS:
        if whole[name] is not None:
            setattr(request, name, whole[name][:tokens])
    if request.prompt_token_ids is not None:
        request.prompt_token_ids = type(whole["prompt_token_ids"])(request.prompt_token_ids)
    # vLLM has a read-only view of this very list.
    request._all_token_ids[:] = whole["_all_token_ids"][:tokens]
    del request.block_hashes[hashes:]
    request.num_prompt_tokens = tokens
    request.max_tokens = 1
    request.update_block_hashes()


def correct_sources(request: Any, local: int, external: int) -> None:
    """Corrects vLLM's count of the prompt's tokens by source, which it took at the lookup."""
    if request.prefill_stats is not None and request.num_preemptions == 0:
        request.prefill_stats.set(request.num_prompt_tokens, local, external)


def hash_with(request: Any, placeholders: list[tuple[int, int, str]]) -> None:
    """Makes vLLM compute the request's block hashes from `placeholders`, and not its own media."""
    features = [
        MultiModalFeatureSpec(None, "image", digest, PlaceholderRange(start, max(1, end - start)))
        for start, end, digest in placeholders
    ]
    hash_as_if(request, mm_features=features)


def hash_as_if(request: Any, **fields: Any) -> None:
    """Recomputes the request's block hashes as if it had `fields`.

    The fields are set only while hashing, so the model still gets the request's own values.
    """
    hasher = request._block_hasher
    if hasher is None:
        return

    def hash_new_blocks(request: Any) -> Any:
        own = {name: vars(request)[name] for name in fields}
        vars(request).update(fields)
        try:
            return hasher(request)
        finally:
            vars(request).update(own)

    request._block_hasher = hash_new_blocks
    request.block_hashes.clear()
    request.update_block_hashes()
