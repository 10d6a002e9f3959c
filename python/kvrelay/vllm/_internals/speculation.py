"""vLLM's speculative decoding: how far a drafter's KV looks ahead, and what guards against that."""

import copy
from typing import Any

from vllm.v1.request import RequestStatus

# These make their KV from the model's hidden states alone. Before 0.35, vLLM does not say so.
_WITHOUT_LOOKAHEAD = ("dflash", "dspark")


def method(speculative_config: Any) -> str:
    """The method's name, which from 0.34 on may be one that a vLLM plugin has registered."""
    return str(getattr(speculative_config, "custom_method", None) or speculative_config.method)


def kv_lookahead(vllm_config: Any) -> int:
    """How many later tokens the drafter's KV at a token depends on. It is 0 without a drafter."""
    settings = vllm_config.speculative_config
    if settings is None:
        return 0
    declared = getattr(settings, "speculator_config", None)
    by_method = settings.method not in _WITHOUT_LOOKAHEAD
    depends = getattr(declared, "draft_kv_depends_on_lookahead", by_method)
    return int(vllm_config.num_prefill_lookahead_tokens) if depends else 0


def hash_lookahead(vllm_config: Any) -> int:
    """How many later tokens vLLM's own block hashes cover.

    Before 0.34 they cover none when there is a connector, and vLLM drops the last block of each
    local hit instead.
    """
    return int(getattr(vllm_config, "num_hash_lookahead_tokens", 0))


def keeps_last_block(speculative_config: Any) -> bool:
    """Whether the operator has told vLLM not to drop the last block of a local hit."""
    return bool(getattr(speculative_config, "disable_eagle_block_drop", False))


def force_first_token(request: Any, token: int) -> None:
    """Makes the request sample `token`, and lifts each of its own rules that could forbid that."""
    params = request.sampling_params = copy.copy(request.sampling_params)
    params.allowed_token_ids = [token]
    params.min_tokens = 0
    params.logit_bias = params.bad_words = params._bad_words_token_ids = None
    params.thinking_token_budget = params.structured_outputs = None
    if request.structured_output_request is not None:
        request.structured_output_request = None
        request.status = RequestStatus.WAITING
