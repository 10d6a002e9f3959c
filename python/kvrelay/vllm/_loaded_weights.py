"""Tells whether a worker still has the weights that it loaded.

vLLM resets its connector in the same way before an update of the weights, as in reinforcement
learning, and for a mere pause. Only the model's memory shows which of the two it was.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from kvrelay.vllm._internals.callers import calling_model_runner
from kvrelay.vllm._internals.worker import models_of, partitions_of


class LoadedWeights:
    """Compares a checksum of the model's parameters with the one taken at start-up.

    Create it within `register_kv_caches`, where the model runner is on the call stack.
    """

    def __init__(self) -> None:
        self._runner = calling_model_runner()
        self._at_start: bytes | None = None

    def record(self) -> None:
        """Takes the start-up checksum, once. Call it after the warm-up, which may move weights."""
        if self._runner is not None and self._at_start is None:
            self._at_start = _checksum(*models_of(self._runner))

    def are_unchanged(self) -> bool:
        """False also if the model could not be found, since that is the safe answer."""
        return self._at_start is not None and _checksum(*models_of(self._runner)) == self._at_start


def _checksum(*models: torch.nn.Module) -> bytes:
    """A hash of the sum of each parameter's bytes. Each sum runs on its parameter's device."""
    weights = (weight for model in models for weight in model.parameters())
    sums = [_sum_of(tensor) for weight in weights for tensor in _plain_tensors(weight)]
    return hashlib.sha256(repr([int(each) for each in sums]).encode()).digest()


def _plain_tensors(weight: Any) -> Iterator[torch.Tensor]:
    if (partitions := partitions_of(weight)) is not None:
        inner = partitions
    elif is_traceable_wrapper_subclass(weight):
        inner = [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    else:
        yield weight.detach()
        return
    for tensor in inner:
        yield from _plain_tensors(tensor)


def _sum_of(tensor: torch.Tensor) -> torch.Tensor:
    """Sums the tensor's bytes as integers, which gives the same result in any order.

    Where it can, it views them as 64-bit words, so that torch need not make a widened copy.
    """
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    data = tensor.permute(by_stride).contiguous().view(-1)
    if data.numel() == 0:
        return torch.zeros((), dtype=torch.int64)
    data = data.as_strided(data.shape, (1,)).view(torch.uint8)
    in_words = data.numel() % 8 == 0 and data.storage_offset() % 8 == 0
    return (data.view(torch.int64) if in_words else data).sum()
