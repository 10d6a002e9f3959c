"""How vLLM names a request's images, sounds and videos, and what the scheduler has of them."""

import re
from typing import Any

from vllm.distributed.ec_transfer.ec_connector.utils import PlaceholderMetadataResolver
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.processing import inputs

UUID_PREFIX: str | None = getattr(inputs, "_MM_HASH_TAG_UUID", None)
"""What vLLM puts in front of an item's uuid, from 0.35 on."""

_DIGEST = re.compile(r"[0-9a-f]{64}|[0-9a-f]{128}")


class EncoderInputs:
    def __init__(self, vllm_config: Any) -> None:
        settings = vllm_config.model_config.multimodal_config
        self._may_lack_inputs = settings is not None and settings.allow_missing_mm_embeddings
        self._metadata = PlaceholderMetadataResolver(vllm_config.model_config)

    def are_in(self, item: Any) -> bool:
        """Whether the scheduler has the item's real encoder inputs, and so can hash them."""
        # vLLM's shared-memory cache leaves an address in place of the inputs.
        if not item.data or "monotonic_id" in item.data:
            return False
        if any(field.data is None for field in item.data.values()):
            return False
        # An item whose embeddings come from an encoder instance holds only their shape.
        if getattr(item, "is_metadata_only", False):
            return False
        shape_fields = self._metadata.fields_for(item.modality) if self._may_lack_inputs else set()
        return not item.data.keys() <= shape_fields


def is_clients_uuid(mm_hash: str) -> bool:
    """Where vLLM gives a uuid no prefix, whatever does not look like a hash is a uuid."""
    return mm_hash.startswith(UUID_PREFIX) if UUID_PREFIX else not _DIGEST.fullmatch(mm_hash)


def digest_of_inputs(item: Any) -> str | None:
    """A hash of the encoder's inputs, which already reflect the processor and its kwargs."""
    try:
        return str(MultiModalHasher.hash_kwargs("sha256", **item.data.get_data()))
    except TypeError:
        # The hasher converts tensors to NumPy, which lacks some of torch's dtypes.
        return None
