"""Where PyTorch's tensors and Python's buffers lie in memory."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay._native import Error


@dataclass(frozen=True)
class Array:
    """A tensor or a buffer. Its strides are in bytes."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int
    dtype: str
    """PyTorch's name, or the buffer's format."""
    allocation: int
    device: str
    owner: object
    """Keeps the memory alive, and a buffer from being resized."""

    @classmethod
    def of(cls, data: Any) -> "Array":
        if hasattr(data, "data_ptr"):
            size, storage = data.element_size(), data.untyped_storage().data_ptr()
            strides = [stride * size for stride in data.stride()]
            dtype, device = str(data.dtype).removeprefix("torch."), str(data.device)
            return cls(data.data_ptr(), data.shape, strides, size, dtype, storage, device, data)
        try:
            view = memoryview(data)
            address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        except (TypeError, ValueError) as cause:
            raise Error(
                f"a cache's memory must be tensors, or writable contiguous buffers: {cause}"
            ) from cause
        shape, steps = view.shape or (), view.strides or ()
        return cls(address, shape, steps, view.itemsize, view.format, address, "cpu", view)

    @property
    def span(self) -> range:
        steps = zip(self.shape, self.strides, strict=True)
        last = sum((extent - 1) * stride for extent, stride in steps)
        return range(self.address, self.address + last + self.itemsize)


def regions_of(arrays: Sequence[Array]) -> list[range]:
    """The address ranges of the arrays. Those that overlap or follow in one allocation are merged.

    One copy can then move a block's pages of all layers. Other arrays stay separate regions, since
    the memory between them may not be mapped, and NIXL registers each allocation by itself.
    """
    regions: list[range] = []
    last_allocation = None
    for array in sorted(arrays, key=lambda it: it.address):
        # A gap that is shorter than a page of memory cannot hold an unmapped one.
        longest_gap = mmap.PAGESIZE if array.allocation == last_allocation else 0
        last_allocation = array.allocation
        if regions and array.address < regions[-1].stop + longest_gap:
            regions[-1] = range(regions[-1].start, max(regions[-1].stop, array.span.stop))
        else:
            regions.append(array.span)
    return regions


def gpu_of(arrays: Sequence[Array]) -> int | None:
    devices = sorted({array.device for array in arrays})
    if devices in ([], ["cpu"]):
        return None
    # PyTorch calls AMD's GPUs `cuda` too.
    is_rocm = sys.modules["torch"].version.hip
    if len(devices) == 1 and devices[0].startswith("cuda:") and not is_rocm:
        return int(devices[0].removeprefix("cuda:"))
    where = "ROCm" if is_rocm else " and ".join(devices)
    raise Error(f"kvrelay does not support a KV cache on {where}: only on a CPU or one CUDA GPU")
