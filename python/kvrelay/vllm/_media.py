"""Identifies a request's images, sounds and videos, for its keys.

vLLM's own identifier of an item is used only if it is a hash of the content. It may instead be a
uuid that the client chose, or a counter of one process, and then two different images could get the
same key.
"""

import hashlib
import os
import re
from typing import Any

import torch

from kvrelay.vllm._internals.media import EncoderInputs, digest_of_inputs, is_clients_uuid
from kvrelay.vllm._log import logger

_TRUST_UUIDS = "KVRELAY_TRUST_MEDIA_UUIDS"
_COUNTER = re.compile(r"renderer\d+-mm-\d+-")


class Media:
    def __init__(self, vllm_config: Any) -> None:
        settings = vllm_config.model_config.multimodal_config
        # With the processor cache and prefix caching both off, vLLM numbers the items instead of
        # hashing them. If a request has processor kwargs, it hashes the number with those, and the
        # result only looks like a content hash.
        self._numbered = (
            settings is not None
            and settings.mm_processor_cache_gb == 0
            and not vllm_config.cache_config.enable_prefix_caching
        )
        self._inputs = EncoderInputs(vllm_config)
        self._trust_uuids = os.environ.get(_TRUST_UUIDS) == "1"

    def placeholder(self, item: Any, tokens: Any, nonce: str) -> tuple[int, int, str]:
        """The first token, the end and the digest of one of a request's `mm_features`.

        If the item's content cannot be identified, the digest includes the request's random
        `nonce`, so that no other request shares its KV.
        """
        place = item.mm_position
        start, end = place.offset, place.offset + place.length
        digest = f"{item.modality} {place.length} {self._name(item, nonce)}"
        if place.is_embed is not None and not _follows_from(place.is_embed, tokens[start:end]):
            digest += f" mask {hashlib.sha256(bytes(place.is_embed.tolist())).hexdigest()}"
        return start, end, digest

    def _name(self, item: Any, nonce: str) -> str:
        # With a LoRA adapter on the encoder, `identifier` is the adapter's name followed by
        # `mm_hash`.
        own = item.mm_hash or item.identifier
        if self._names_content(own):
            return str(item.identifier)
        # A uuid is the same on the prefiller and the decoder, so it can be in the key. A counter
        # differs between them, so it cannot.
        is_uuid = is_clients_uuid(own) and not _COUNTER.search(own)
        if self._inputs.are_in(item) and (digest := digest_of_inputs(item)):
            # Keep the uuid in the key too. vLLM's encoder cache goes by uuid, so the model may get
            # an earlier item's embeddings and not those of these inputs.
            name = f"{item.identifier} " if is_uuid else item.identifier.removesuffix(own)
            return f"{name}inputs {digest}"
        logger.warning_once(
            "kvrelay's tiers serve no KV of media that have neither a content hash nor inputs "
            "to hash. If each uuid names one content for good, set %s=1",
            _TRUST_UUIDS,
        )
        return f"unknown {nonce} {item.identifier if is_uuid else ''}"

    def _names_content(self, mm_hash: str) -> bool:
        """Whether `mm_hash` can be trusted to stand for the same content in every process."""
        if _COUNTER.search(mm_hash):
            return False
        return self._trust_uuids if is_clients_uuid(mm_hash) else not self._numbered


def _follows_from(is_embed: torch.Tensor, tokens: Any) -> bool:
    """Whether the token ids determine the `is_embed` mask, so that keys need not include it.

    That is assumed if the mask is true for exactly the tokens with certain ids, and the most common
    id is one of those. Processors build their masks in that way.
    """
    ids, mask = torch.tensor(list(tokens)), is_embed.bool().cpu()
    if ids.shape != mask.shape or not len(ids):
        return False
    picked = ids[mask].unique()
    return bool(ids.mode().values in picked) and torch.equal(torch.isin(ids, picked), mask)
