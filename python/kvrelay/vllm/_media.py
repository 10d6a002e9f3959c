"""What names a request's pictures, sounds and videos in a key.

vLLM's identifier of an item enters a key only if it names the content in every process.
"""

import hashlib
import os
import re
from typing import Any

import torch
from vllm.distributed.ec_transfer.ec_connector.utils import PlaceholderMetadataResolver
from vllm.multimodal.hasher import MultiModalHasher

from kvrelay.vllm import _versions
from kvrelay.vllm._versions import logger

_TRUST_UUIDS = "KVRELAY_TRUST_MEDIA_UUIDS"
_COUNTER = re.compile(r"renderer\d+-mm-\d+-")
_DIGEST = re.compile(r"[0-9a-f]{64}|[0-9a-f]{128}")


class Media:
    def __init__(self, vllm_config: Any) -> None:
        settings = vllm_config.model_config.multimodal_config
        # With both caches off, vLLM numbers the items instead of hashing them. It hashes that
        # number with a request's processor kwargs, and the result looks like a content hash.
        self._numbered = (
            settings is not None
            and settings.mm_processor_cache_gb == 0
            and not vllm_config.cache_config.enable_prefix_caching
        )
        self._may_lack_inputs = settings is not None and settings.allow_missing_mm_embeddings
        self._metadata = PlaceholderMetadataResolver(vllm_config.model_config)
        self._trust_uuids = os.environ.get(_TRUST_UUIDS) == "1"

    def placeholder(self, item: Any, tokens: Any, nonce: str) -> tuple[int, int, str]:
        """The first token, the end and the digest of one of a request's `mm_features`.
        The digest of an item whose content is unknown holds `nonce`."""
        place = item.mm_position
        start, end = place.offset, place.offset + place.length
        digest = f"{item.modality} {place.length} {self._name(item, nonce)}"
        if place.is_embed is not None and not _follows_from(place.is_embed, tokens[start:end]):
            digest += f" mask {hashlib.sha256(bytes(place.is_embed.tolist())).hexdigest()}"
        return start, end, digest

    def _name(self, item: Any, nonce: str) -> str:
        # With an adapter on the encoder, the identifier is the hash behind the adapter's name.
        own = item.mm_hash or item.identifier
        if self._names_content(own):
            return str(item.identifier)
        # A router gives both engines the same uuid, but each counts for itself.
        is_uuid = _is_clients_uuid(own) and not _COUNTER.search(own)
        if self._has_inputs(item) and (digest := _digest_of_inputs(item)):
            # The uuid stays, since vLLM's encoder cache may answer for it with earlier content.
            name = f"{item.identifier} " if is_uuid else item.identifier.removesuffix(own)
            return f"{name}inputs {digest}"
        logger.warning_once(
            "kvrelay's tiers serve no KV of media that have neither a content hash nor inputs "
            "to hash. If each uuid names one content for good, set %s=1",
            _TRUST_UUIDS,
        )
        return f"unknown {nonce} {item.identifier if is_uuid else ''}"

    def _has_inputs(self, item: Any) -> bool:
        # vLLM's shared-memory cache leaves an address in place of the inputs.
        if not item.data or "monotonic_id" in item.data:
            return False
        if any(field.data is None for field in item.data.values()):
            return False
        # An item whose embeddings come from an encoder instance holds only their shape.
        if _versions.release() != "0.32" and item.is_metadata_only:
            return False
        shape_fields = self._metadata.fields_for(item.modality) if self._may_lack_inputs else set()
        return not item.data.keys() <= shape_fields

    def _names_content(self, mm_hash: str) -> bool:
        if _COUNTER.search(mm_hash):
            return False
        return self._trust_uuids if _is_clients_uuid(mm_hash) else not self._numbered


def _is_clients_uuid(mm_hash: str) -> bool:
    """0.35 marks a uuid as one, and 0.32 passes it on as it is."""
    if _versions.release() == "0.32":
        return not _DIGEST.fullmatch(mm_hash)
    return mm_hash.startswith("uuid:")


def _digest_of_inputs(item: Any) -> str | None:
    """Of what the encoder gets, which the processor and its kwargs have already shaped."""
    try:
        return str(MultiModalHasher.hash_kwargs("sha256", **item.data.get_data()))
    except TypeError:
        # NumPy has no such dtype.
        return None


def _follows_from(is_embed: torch.Tensor, tokens: Any) -> bool:
    """Whether the mask picks tokens by their ids, the commonest among them, as processors do."""
    ids, mask = torch.tensor(list(tokens)), is_embed.bool().cpu()
    if ids.shape != mask.shape or not len(ids):
        return False
    picked = ids[mask].unique()
    return bool(ids.mode().values in picked) and torch.equal(torch.isin(ids, picked), mask)
