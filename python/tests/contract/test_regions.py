"""Which layers' tensors become one region of memory."""

import mmap

import torch

from kvrelay.engine._memory import Array, regions_of


def sizes(*tensors):
    return [len(region) for region in regions_of([Array.of(it) for it in tensors])]


def test_layers_that_follow_each_other_in_one_allocation_are_one_region():
    cache = torch.zeros(4, 100, dtype=torch.int16)
    assert sizes(*reversed(cache)) == [800]
    assert sizes(*cache[:, :90]) == [780]


def test_a_gap_that_may_be_unmapped_or_another_allocation_starts_a_new_region():
    cache = torch.zeros(2, 100 + mmap.PAGESIZE, dtype=torch.int8)
    assert sizes(*cache[:, :100]) == [100, 100]
    memory = bytearray(200)
    halves = [torch.frombuffer(memory, dtype=torch.int8, count=100, offset=at) for at in (0, 100)]
    assert sizes(*halves) == [100, 100]
