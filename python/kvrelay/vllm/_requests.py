"""Converts a vLLM request into what the scheduler driver takes, and tracks its progress."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvrelay.vllm._adapters import Adapters
from kvrelay.vllm._internals import requests
from kvrelay.vllm._media import Media

_NONCE = "kvrelay_nonce"
# Extracts the id of the client's API call from a request id. vLLM's frontend appends 8 random hex
# digits to the call's id. For a completion it puts the prompt's index before those, and with
# several samples it puts the sample's index in front, as in `1_cmpl-ID-0-0123abcd`.
_REQUEST_ID = re.compile(r"(?:\d+_)?(?:(cmpl-.+)-\d+-[0-9a-f]{8}|(.+-[0-9a-f]{8}))", re.DOTALL)


@dataclass
class Prompt:
    """Everything about a request that affects its KV."""

    tokens: bytes
    salt: str | None
    adapter: str | None
    adapter_digest: str | None
    placeholders: list[tuple[int, int, str]]
    """The first token, the end and the digest of each picture, sound and video."""
    for_prefix_cache: list[tuple[int, int, str]] | None
    """The placeholders to put in vLLM's block hashes, if its own would identify the media less
    exactly than `placeholders` do. Otherwise None.
    """
    media: list[tuple[int, str]]
    """The first token and the digest of other inputs, such as prompt embeddings. Unlike with
    placeholders, a decoder must be given these itself.
    """
    for_decoder: dict[str, str]
    """Extra `kv_transfer_params` that a decoder needs to compute the same keys."""


@dataclass
class Progress:
    """How far a request has been computed, and which blocks hold it.

    `states` has the group, the block and the position of each snapshot of a recurrent state.
    """

    name: str
    new_tokens: list[int]
    computed: int
    tables: Sequence[list[int]]
    states: list[tuple[int, int, int]]


class Prompts:
    """Builds the `Prompt` of each of an engine's requests."""

    def __init__(self, vllm_config: Any, fingerprint_adapters: bool) -> None:
        self._media = Media(vllm_config)
        self._adapters = Adapters(fingerprint_adapters)
        self._vllm_config = vllm_config

    def read(self, request: Any) -> Prompt:
        tokens, lora, nonce = requests.tokens_of(request), request.lora_request, _nonce_of(request)
        adapter = self._adapters.identify(lora, nonce) if lora else None
        if adapter and adapter.replaces_another:
            # vLLM's prefix cache identifies an adapter only by name and path, so it could serve the
            # old weights' KV, which tiers would then save under the new keys.
            salt = json.dumps([adapter.weights, request.cache_salt])
            requests.hash_as_if(request, cache_salt=salt)
        placeholders = [self._media.placeholder(it, tokens, nonce) for it in request.mm_features]
        items = zip(placeholders, request.mm_features, strict=True)
        as_in_vllm = all(digest.endswith(item.identifier) for (*_, digest), item in items)
        if not placeholders and (delta := requests.position_delta(self._vllm_config, request)):
            as_in_vllm = False
            # The delta replaces media that the decoder lacks. As a placeholder, it is in turn
            # replaced by the prefiller's list of media when a handoff has one.
            placeholders = [(0, 0, f"positions {delta}")]
        # Leave the nonce out of vLLM's hashes, so that media of unknown content still hit in vLLM's
        # own prefix cache, as they would without kvrelay.
        without_nonce = [(start, end, text.replace(nonce, "")) for start, end, text in placeholders]
        names = [adapter.key if adapter else "", *(digest for _, _, digest in placeholders)]
        return Prompt(
            tokens=tokens.tobytes(),
            salt=request.cache_salt or None,
            adapter=adapter.key if adapter else None,
            adapter_digest=adapter.weights if adapter else None,
            placeholders=placeholders,
            for_prefix_cache=None if as_in_vllm else without_nonce,
            media=list(_other_inputs(request)),
            for_decoder={_NONCE: nonce} if any(nonce in name for name in names) else {},
        )

    def lacks_positions(self, request: Any) -> bool:
        """Whether the model needs M-RoPE positions that depend on media which the request lacks."""
        return (
            self._vllm_config.model_config.uses_mrope
            and not request.mm_features
            and requests.position_delta(self._vllm_config, request) is None
        )


def _nonce_of(request: Any) -> str:
    """A random value for the keys of KV whose inputs cannot be identified.

    No other request then shares that KV. A decoder takes its prefiller's value, so that the handoff
    still works.
    """
    given = asks_for(request, "do_remote_prefill") and request.kv_transfer_params.get(_NONCE)
    return (
        given
        if isinstance(given, str) and len(given) == 32 and given.isalnum()
        else uuid.uuid4().hex
    )


def _other_inputs(request: Any) -> Iterator[tuple[int, str]]:
    if request.prompt_embeds is not None:
        yield 0, _digest_of_embeddings(request)
    pooling = (request.pooling_params and request.pooling_params.extra_kwargs) or {}
    if (token_types := pooling.get("compressed_token_type_ids")) is not None:
        yield 0, f"token types {token_types}"


def _digest_of_embeddings(request: Any) -> str:
    digest = hashlib.sha256(request.prompt_embeds.contiguous().view(torch.uint8).numpy())
    digest.update(bytes(request.prompt_is_token_ids or ()))
    return f"embeddings {digest.hexdigest()}"


def asks_for(request: Any, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and params.get(flag) is True


def params_of(request: Any) -> str:
    """The request's `kv_transfer_params` as JSON, with the name of its API call for a prefill.

    They come from a client, so this never raises. If they cannot be serialised it returns "", which
    the driver counts as malformed.
    """
    params = request.kv_transfer_params or {}
    if asks_for(request, "do_remote_decode") and (
        call := _REQUEST_ID.fullmatch(request.request_id)
    ):
        params = params | {"kvrelay_call": call[1] or call[2]}
    try:
        return json.dumps(params)
    except (TypeError, ValueError, RecursionError):
        return ""


class TrackedRequest:
    """A request that has been added to the driver, and what the driver has been told of it."""

    def __init__(self, request: Any, for_decoder: dict[str, str]) -> None:
        self.request = request
        self.for_decoder = for_decoder
        self.declared = 0
        """How many tokens the last `progress` declared final."""
        self.hit_tokens = (0, 0)
        """The numbers of local and external tokens at its last lookup or admission."""
        self._tokens_sent: int | None = request.num_tokens
        """How many of its tokens the driver has. None if it is to get no more."""

    def is_loading(self) -> bool:
        """Whether it has been admitted for a load, and has not been scheduled to run since."""
        return self.hit_tokens[1] > 0

    def take_new_tokens(self) -> list[int]:
        sent = self._tokens_sent
        if sent is None or sent == self.request.num_tokens:
            return []
        self._tokens_sent = self.request.num_tokens
        return list(self.request.all_token_ids[sent:])

    def progress(
        self, computed: int, tables: Sequence[list[int]], states: list[tuple[int, int, int]]
    ) -> Progress:
        """Declares up to `computed` tokens final, leaving out drafts and unsampled tokens."""
        request = self.request
        known = request.num_prompt_tokens if self._tokens_sent is None else request.num_tokens
        self.declared = max(0, min(computed, known))
        return Progress(request.request_id, self.take_new_tokens(), self.declared, tables, states)

    def stop_after(self, tokens: int, hash_block_size: int) -> None:
        """Cuts the prompt to `tokens`, so that a prefiller stops where its decoder resumes.

        The decoder needs the recurrent state at exactly that position, and a state cannot be
        rewound.
        """
        requests.cut_prompt(self.request, tokens, hash_block_size)
        # The token that vLLM samples after the cut is not the real prompt's next token, so it must
        # not enter the keys.
        self._tokens_sent = None
