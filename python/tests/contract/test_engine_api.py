"""`kvrelay.engine`, as an engine's author uses it."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from configs import offload, patient, store

from kvrelay import Error
from kvrelay.engine import Cache, Group, Identity, Layer, Part, Prompt, Replica

PROMPT = Prompt(range(200))
HEADS = 4
AXES = ("block", "token", "shard", "channel")


def cache_of(tensor, first_head=0):
    part = Part.of("k", tensor, AXES, first_shard=first_head, total_shards=HEADS)
    groups = [Group(tensor.shape[1], len(tensor))]
    return Cache(Identity("tiny", "f32"), groups, [Layer("layer", 0, [part])], [tensor])


def on_two_ranks(work):
    """Runs `work(rank, all_gather)` on two threads, and returns their futures."""
    barrier, messages = threading.Barrier(2, timeout=60), [b"", b""]

    def run(rank):
        def all_gather(message):
            messages[rank] = message
            barrier.wait()
            gathered = list(messages)
            barrier.wait()
            return gathered

        return work(rank, all_gather)

    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(run, rank) for rank in range(2)]


def test_the_example_loads_its_second_request():
    example = Path(__file__).parents[3] / "examples/python-engine.py"
    run = "import runpy, sys; runpy.run_path(sys.argv[1])"
    printed = subprocess.check_output([sys.executable, "-c", run, example], text=True)
    assert printed == "0 of 600 tokens were loaded\n512 of 600 tokens were loaded\n"


def test_two_ranks_load_their_heads_of_what_one_has_saved(tmp_path):
    config, saved = patient(store(tmp_path)), torch.rand(32, 16, HEADS, 8)
    writer = Replica(config, cache_of(saved))
    writer.wait(writer.save(PROMPT, 200, [range(13)]))
    writer.close()

    def load(rank, all_gather):
        # Head-major pages of 8 tokens.
        tensor = torch.zeros(64, 2, 8, 8).transpose(1, 2)
        replica = Replica(config, cache_of(tensor, 2 * rank), rank=rank, all_gather=all_gather)
        hit = replica.wait(replica.lookup(PROMPT, local_tokens=32))
        replica.wait(replica.load(hit, [range(40, 60)]))
        replica.close()
        return hit.tokens, tensor[40:60].flatten(0, 1)

    for rank, future in enumerate(on_two_ranks(load)):
        tokens, loaded = future.result()
        assert tokens == 192
        assert torch.equal(loaded, saved.flatten(0, 1)[32:192, 2 * rank : 2 * rank + 2])


@pytest.mark.parametrize(
    ("heads", "configs", "cause"),
    [
        ((0, 2), (offload(), offload(unknown=1)), "rank 1: .*unknown"),
        ((0, 0), (offload(), offload()), "rank 0: .*shard"),
    ],
)
def test_if_one_rank_cannot_start_both_raise(heads, configs, cause):
    def start(rank, all_gather):
        cache = cache_of(torch.zeros(8, 16, 2, 8), heads[rank])
        return Replica(configs[rank], cache, rank=rank, all_gather=all_gather)

    for future in on_two_ranks(start):
        with pytest.raises(Error, match=cause):
            future.result()


def test_wrong_blocks_are_refused_and_a_reset_forgets():
    replica = Replica(offload(), cache_of(torch.rand(32, 16, HEADS, 8)))
    replica.wait(replica.save(PROMPT, 200, [range(13)]))
    hit = replica.wait(replica.lookup(PROMPT))
    with pytest.raises(Error, match="no block at place 0"):
        replica.wait(replica.load(hit, [[20]]))
    with pytest.raises(Error, match="must end with the block of the last token"):
        replica.wait(replica.save(PROMPT, 128, [range(13)]))
    assert replica.wait(replica.lookup(PROMPT, at_most=100)).tokens == 100
    replica.reset()
    assert replica.wait(replica.lookup(PROMPT)).tokens == 0


@pytest.mark.parametrize(
    ("data", "axes", "cause"),
    [
        (torch.zeros(2, 2), AXES, "must name each of"),
        (torch.zeros(2, 2), ("block", "head"), "'head' is not one of"),
        (torch.zeros(2, 2), ("block", 2), "or below 2"),
        (torch.zeros(2, dtype=torch.int16), ("block",), "those of its size are: bf16, f16"),
        (b"read-only", ("block",), "writable contiguous buffers"),
    ],
)
def test_a_bad_part_is_refused(data, axes, cause):
    with pytest.raises(Error, match=cause):
        Part.of("k", data, axes, total_shards=1)


def test_a_description_may_not_pass_the_end_of_its_memory():
    cache = cache_of(torch.zeros(8, 16, HEADS, 8))
    with pytest.raises(Error, match="region"):
        Replica(offload(), Cache(cache.identity, [Group(16, 9)], cache.layers, cache.memory))
    with pytest.raises(Error, match="lies in none of"):
        Replica(offload(), Cache(cache.identity, cache.groups, cache.layers, [torch.zeros(1)]))
