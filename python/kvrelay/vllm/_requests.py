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
from kvrelay.vllm._internals import requests, speculation
from kvrelay.vllm._media import Media

State = tuple[int, int, int]
"""The group, the block and the position of a snapshot of a recurrent state."""

_NONCE = "kvrelay_nonce"
# Extracts the id of the client's API call from a request id. vLLM's frontend appends 8 random hex
# digits to the call's id. For a completion it puts the prompt's index before those, and with
# several samples it puts the sample's index in front, as in `1_cmpl-ID-0-0123abcd`.
_REQUEST_ID = re.compile(r"(?:\d+_)?(?:(cmpl-.+)-\d+-[0-9a-f]{8}|(.+-[0-9a-f]{8}))", re.DOTALL)
# In such an id, the part that a router has given as `X-Request-Id`.
_ROUTERS_ID = re.compile(
    r"(?:\d+_)?(?:cmpl-(.+)-\d+|(?:chatcmpl|generate-tokens)-(.+))-[0-9a-f]{8}", re.DOTALL
)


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
    """How far a request has been computed, and which blocks hold it."""

    name: str
    new_tokens: list[int]
    new_hashes: list[bytes]
    computed: int
    tables: Sequence[list[int]]
    states: list[State]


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


def params_of(request: Any, changes: dict[str, Any]) -> str:
    """The request's `kv_transfer_params` as JSON, with the name of its API call for a prefill.

    `changes` replace the request's own values. Those come from a client, so this never raises. If
    they cannot be serialised it returns "", which the driver counts as malformed.
    """
    params = request.kv_transfer_params or {}
    if changes and isinstance(params, dict):
        params = params | changes
    if asks_for(request, "do_remote_decode") and (
        call := _REQUEST_ID.fullmatch(request.request_id)
    ):
        params = params | {"kvrelay_call": call[1] or call[2]}
    if isinstance(params, dict) and not params.get("transfer_id"):
        # In push mode, vLLM's example proxy pairs the two requests by their `X-Request-Id`.
        is_prefill = asks_for(request, "do_remote_decode")
        name = request.request_id if is_prefill else params.get("remote_request_id")
        if isinstance(name, str) and (given := _ROUTERS_ID.fullmatch(name)):
            params = params | {"transfer_id": given[1] or given[2]}
    try:
        return json.dumps(params)
    except (TypeError, ValueError, RecursionError):
        return ""


class TrackedRequest:
    """A request that has been added to the driver, and what the driver has been told of it."""

    def __init__(self, request: Any, for_decoder: dict[str, str], lookahead: int) -> None:
        self.request = request
        self.for_decoder = for_decoder
        self.prompt_tokens: int = request.num_prompt_tokens
        """The prompt's length as kvrelay has read or cut it. A sibling may cut it afterwards."""
        self.decoder_resumes_at: int | None = None
        """Set if the request is to be handed off."""
        self.awaits_sibling = False
        """It has a remote prefill that a sibling is to load, and has not been admitted yet."""
        self.declared = 0
        """How many tokens the last `progress` declared final."""
        self.hit_tokens = (0, 0)
        """The numbers of local and external tokens at its last lookup or admission."""
        self.loaded_by: dict[str, int] | None = None
        """The external tokens by connector. None between a lookup and its admission."""
        self.padding = 0
        """The dummy drafts that vLLM has scheduled after the prompt's last token, in one step."""
        self.shares_a_failed_load = False
        """Its local hit has blocks that a sibling has since failed to load for another request."""
        self.hashes_sent: int | None = None
        """How many of its block hashes the driver has, if the driver needs those of the reply."""
        self.runs_past_stop = False
        """Its prompt was cut, and has got a token back: see `_stop_hits.py`."""
        self._lookahead = lookahead
        self._whole_prompt: dict[str, Any] | None = None
        self._tokens_sent: int = request.num_tokens
        self._token_after_cut: int | None = None

    def begin_attempt(self, local: int) -> None:
        """vLLM looks the request up, with `local` tokens in its own cache."""
        self.hit_tokens, self.loaded_by = (local, 0), None
        self.padding, self.shares_a_failed_load = 0, False

    def is_loading(self) -> bool:
        """Whether it has been admitted for a load, and has not been scheduled to run since."""
        return self.hit_tokens[1] > 0

    def take_new_tokens(self) -> list[int]:
        sent = self._tokens_sent
        # After a cut, the driver has the whole prompt, which the sampled token does not follow.
        if sent == self.request.num_tokens or self._token_after_cut is not None:
            return []
        self._tokens_sent = self.request.num_tokens
        return list(self.request.all_token_ids[sent:])

    def final_tokens(self, computed: int) -> int:
        """How many of `computed` tokens are final.

        That leaves out drafts and unsampled tokens, and the tokens before those whose KV in the
        drafter depends on them.
        """
        return max(0, min(computed, self._known_tokens() - self._lookahead))

    def progress(self, computed: int, tables: Sequence[list[int]], states: list[State]) -> Progress:
        """Declares the final ones of `computed` tokens."""
        request, hashes = self.request, []
        self.declared = self.final_tokens(computed)
        if self.hashes_sent is not None and not self.is_cut():
            hashes = request.block_hashes[self.hashes_sent :]
            self.hashes_sent += len(hashes)
        tokens = self.take_new_tokens()
        return Progress(request.request_id, tokens, hashes, self.declared, tables, states)

    def is_cut(self) -> bool:
        return self._token_after_cut is not None

    def run_past_stop(self) -> None:
        """Gives a cut prompt its next token back."""
        request, self.runs_past_stop = self.request, True
        whole = self._whole_prompt or {}
        requests.set_prompt(request, whole, self.prompt_tokens + 1, len(request.block_hashes))

    def stop_after(self, tokens: int, hash_block_size: int, vllm_config: Any) -> None:
        """Cuts the prompt to `tokens`, so that a prefiller stops where its decoder resumes.

        The decoder needs the recurrent state at exactly that position, and a state cannot be
        rewound. A drafter such as EAGLE makes its KV for the last token from the token that is
        sampled next, so the request is made to sample the token that was cut off.
        """
        request = self.request
        token = self._token_after_cut = request.all_token_ids[tokens]
        hashed = max(0, tokens - speculation.hash_lookahead(vllm_config))
        self._whole_prompt = self._whole_prompt or requests.prompt_of(request)
        requests.set_prompt(request, self._whole_prompt, tokens, hashed // hash_block_size)
        self.prompt_tokens, self.runs_past_stop = tokens, False
        can_be_sampled = (
            request.sampling_params and token < vllm_config.model_config.get_vocab_size()
        )
        if self._lookahead and can_be_sampled:
            speculation.force_first_token(request, token)

    def _known_tokens(self) -> int:
        """How many of the tokens that the engine has run, or is to run, the driver has too."""
        request = self.request
        if self._token_after_cut is None:
            return int(request.num_tokens)
        if self.runs_past_stop:
            return self.prompt_tokens + self._lookahead
        sampled = list(request.output_token_ids[:1])
        return self.prompt_tokens + (sampled == [self._token_after_cut])
