"""Requests with pictures, for a model that has no encoder."""

import hashlib
import re
from types import SimpleNamespace

import torch
from vllm.multimodal.inputs import (
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalSharedField,
    PlaceholderRange,
)

from kvrelay.vllm._internals.media import UUID_PREFIX


def picture(identifier, *, at=3, length=9, is_embed=None, **inputs):
    """The fields of a request with one picture. Each of `inputs` becomes a tensor of that value.

    A plain word as the `identifier`, such as "cat", stands for a hash of the content.
    """
    if not UUID_PREFIX and re.fullmatch("[a-z]{2,}", identifier):
        identifier = hashlib.sha256(identifier.encode()).hexdigest()
    field = MultiModalSharedField(batch_size=1)
    elements = {
        name: MultiModalFieldElem(torch.full((3, 8, 8), value, dtype=torch.bfloat16), field)
        for name, value in inputs.items()
    }
    data = MultiModalKwargsItem(elements) if inputs else None
    place = PlaceholderRange(at, length, is_embed)
    return {"mm_features": [MultiModalFeatureSpec(data, "image", identifier, place)]}


def without_encoder(engine):
    schedule = engine.scheduler._try_schedule_encoder_inputs
    text_only = SimpleNamespace(has_encoder_inputs=False)
    engine.scheduler._try_schedule_encoder_inputs = lambda _, *args, **kwargs: schedule(
        text_only, *args, **kwargs
    )
    return engine
