"""A vLLM request in the driver's terms."""

import hashlib
import json
import re
import uuid
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector import utils as connector_utils
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from kvrelay.vllm import _versions
from kvrelay.vllm._adapters import Adapters
from kvrelay.vllm._media import Media

_NONCE = "kvrelay_nonce"
# vLLM's frontend adds 8 random digits to an id, the prompt's number to that of a completion, and
# the sample's number in front of both.
_REQUEST_ID = re.compile(r"(?:\d+_)?(?:(cmpl-.+)-\d+-[0-9a-f]{8}|(.+-[0-9a-f]{8}))", re.DOTALL)


@dataclass
class Prompt:
    """All that decides a request's KV."""

    tokens: bytes
    salt: str | None
    adapter: str | None
    adapter_digest: str | None
    placeholders: list[tuple[int, int, str]]
    """The first token, the end and the digest of each picture, sound and video."""
    for_prefix_cache: list[tuple[int, int, str]] | None
    """What vLLM's prefix cache must go by instead, if `placeholders` say more than its hashes."""
    media: list[tuple[int, str]]
    """The other inputs, which no decoder can do without."""
    for_decoder: dict[str, str]
    """What a decoder needs in its params to arrive at the same keys."""


@dataclass
class Progress:
    name: str
    new_tokens: list[int]
    computed: int
    tables: Sequence[list[int]]
    states: list[tuple[int, int, int]]


class Prompts:
    """Reads the requests of one engine."""

    def __init__(self, vllm_config: Any, fingerprint_adapters: bool) -> None:
        self._media = Media(vllm_config)
        self._adapters = Adapters(fingerprint_adapters)
        self._vllm_config = vllm_config

    def read(self, request: Any) -> Prompt:
        tokens, lora, nonce = request._all_token_ids, request.lora_request, _nonce_of(request)
        adapter = self._adapters.identify(lora, nonce) if lora else None
        if adapter and adapter.replaces_another:
            # vLLM's prefix cache knows an adapter by name and path, and tiers save what it serves.
            _hash_as_if(request, cache_salt=json.dumps([adapter.weights, request.cache_salt]))
        placeholders = [self._media.placeholder(it, tokens, nonce) for it in request.mm_features]
        items = zip(placeholders, request.mm_features, strict=True)
        as_in_vllm = all(digest.endswith(item.identifier) for (*_, digest), item in items)
        if not placeholders and (delta := _position_delta(self._vllm_config, request)):
            as_in_vllm = False
            # It stands in for media, so it gives way to the prefiller's list of them.
            placeholders = [(0, 0, f"positions {delta}")]
        # Media of unknown content still hit in vLLM's own cache, by vLLM's names for them.
        without_nonce = [(start, end, text.replace(nonce, "")) for start, end, text in placeholders]
        names = [adapter.key if adapter else "", *(digest for _, _, digest in placeholders)]
        return Prompt(
            tokens=(tokens if isinstance(tokens, array) else array("i", tokens)).tobytes(),
            salt=request.cache_salt or None,
            adapter=adapter.key if adapter else None,
            adapter_digest=adapter.weights if adapter else None,
            placeholders=placeholders,
            for_prefix_cache=None if as_in_vllm else without_nonce,
            media=list(_other_inputs(request)),
            for_decoder={_NONCE: nonce} if any(nonce in name for name in names) else {},
        )

    def lacks_positions(self, request: Any) -> bool:
        """Whether the model would place the tokens after the prefiller's media wrongly."""
        return (
            self._vllm_config.model_config.uses_mrope
            and not request.mm_features
            and _position_delta(self._vllm_config, request) is None
        )


def _nonce_of(request: Any) -> str:
    """It keeps KV of unknown content from every request but the two halves of one handoff."""
    given = asks_for(request, "do_remote_prefill") and request.kv_transfer_params.get(_NONCE)
    return (
        given
        if isinstance(given, str) and len(given) == 32 and given.isalnum()
        else uuid.uuid4().hex
    )


def hash_with(request: Any, placeholders: list[tuple[int, int, str]]) -> None:
    """Makes vLLM's prefix cache know the request by `placeholders`, and not by its own media."""
    features = [
        MultiModalFeatureSpec(None, "image", digest, PlaceholderRange(start, max(1, end - start)))
        for start, end, digest in placeholders
    ]
    _hash_as_if(request, mm_features=features)


def _hash_as_if(request: Any, **fields: Any) -> None:
    """Only the block hashes see `fields`. The model still gets the request's own."""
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


def _position_delta(vllm_config: Any, request: Any) -> int | None:
    """From 0.35 on, a decoder without a prompt's media shifts its M-RoPE positions by this."""
    if _versions.release() == "0.32" or not request.kv_transfer_params:
        return None
    delta: int | None = connector_utils.get_transferred_mrope_position_delta(
        vllm_config, request.sampling_params
    )
    return delta


def _other_inputs(request: Any) -> Iterator[tuple[int, str]]:
    if request.prompt_embeds is not None:
        yield 0, _digest_of_embeddings(request)
    pooling = (request.pooling_params and request.pooling_params.extra_kwargs) or {}
    if (token_types := pooling.get("compressed_token_type_ids")) is not None:
        yield 0, f"token types {token_types}"


def _digest_of_embeddings(request: Any) -> str:
    digest = hashlib.sha256(request.prompt_embeds.contiguous().view(torch.uint8).numpy())
    digest.update(bytes(_versions.prompt_is_token_ids(request) or ()))
    return f"embeddings {digest.hexdigest()}"


def asks_for(request: Any, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and params.get(flag) is True


def params_of(request: Any) -> str:
    """They come from a client, and the driver counts what is malformed."""
    params = request.kv_transfer_params or {}
    if asks_for(request, "do_remote_decode") and (
        call := _REQUEST_ID.fullmatch(request.request_id)
    ):
        params = params | {"kvrelay_call": call[1] or call[2]}
    try:
        return json.dumps(params)
    except (TypeError, ValueError, RecursionError):
        return ""


class Tracked:
    """A request that the driver knows."""

    def __init__(self, request: Any, for_decoder: dict[str, str]) -> None:
        self.request = request
        self.for_decoder = for_decoder
        self.declared = 0
        """The tokens that were final at its last progress."""
        self.promised = (0, 0)
        """The local and external tokens of its last admission."""
        self._told: int | None = request.num_tokens

    def is_parked(self) -> bool:
        """It has been admitted for a load, and not yet to run."""
        return self.promised[1] > 0

    def take_new_tokens(self) -> list[int]:
        told = self._told
        if told is None or told == self.request.num_tokens:
            return []
        self._told = self.request.num_tokens
        return list(self.request.all_token_ids[told:])

    def progress(
        self, computed: int, tables: Sequence[list[int]], states: list[tuple[int, int, int]]
    ) -> Progress:
        """Drafts and tokens that are still being sampled are not final."""
        request = self.request
        known = request.num_prompt_tokens if self._told is None else request.num_tokens
        self.declared = max(0, min(computed, known))
        return Progress(request.request_id, self.take_new_tokens(), self.declared, tables, states)

    def stop_after(self, tokens: int, hash_block_size: int) -> None:
        """A recurrent state cannot be rewound, so a prefiller stops where its decoder resumes."""
        request = self.request
        if request.prompt_token_ids is not None:
            request.prompt_token_ids = type(request.prompt_token_ids)(
                request.prompt_token_ids[:tokens]
            )
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:tokens]
        if (mask := _versions.prompt_is_token_ids(request)) is not None:
            request.prompt_is_token_ids = mask[:tokens]
        del request._all_token_ids[tokens:]
        del request.block_hashes[tokens // hash_block_size :]
        request.num_prompt_tokens = tokens
        request.max_tokens = 1
        # The token that vLLM samples now is not the prompt's next.
        self._told = None
