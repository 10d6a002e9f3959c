"""Random traffic. The model checks every byte that it reads, and `start` that no block leaks."""

import os
import random

import pytest
import releases
from configs import consumer, multi, offload, ours, producer, store
from sibling import sibling

from kvrelay.vllm._conform import traffic
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.drafter import Speculation

MODELS = [model.FULL, model.WINDOW, model.GDN, model.MAMBA2, model.MLA, model.OPAQUE]
DRAFT = (model.Attention(draft=True),)
# Before 0.34, vLLM's own prefix cache is exact only for a drafter without a lookahead.
METHOD = "mtp" if releases.HASHES_LOOKAHEAD else "draft_model"
CASES = [
    *((layers, None) for layers in MODELS),
    (model.GDN + DRAFT, Speculation(METHOD)),
    (model.WINDOW + DRAFT, Speculation(METHOD, modules=3)),
]
SEEDS = range(*map(int, os.environ.get("KVRELAY_SOAK_SEEDS", "0:8").split(":")))


def engine_of(start, draw, layers, speculation, handoff, path):
    tiers = [offload(cpu_bytes_to_use=draw.choice([4e5, 5e7])), store(path)]
    children = [handoff, *draw.sample(tiers, draw.randrange(3))]
    if under_vllm := draw.random() < 0.4:
        children = list(map(ours, children))
        # The sibling cannot make a drafter's KV.
        tokens = 0 if speculation else draw.choice([0, 96])
        children.append(sibling(tokens=tokens, sync=draw.random() < 0.5))
    draw.shuffle(children)
    block_size = 16 if layers == model.OPAQUE else draw.choice([16, 32, 48])
    settings = dict(
        module=None if under_vllm else "kvrelay.vllm",
        speculation=speculation,
        block_size=block_size,
        num_blocks=draw.choice([1800 if speculation else 1300, 1800, 6000]) // block_size,
        max_tokens=400,
        step_tokens=draw.choice([64, 128, 512]),
        prefix_caching=draw.random() < 0.8,
        async_scheduling=draw.random() < 0.5,
        policy=draw.choice(["recompute", "fail"]),
        **({} if layers == model.OPAQUE else draw.choice([{}, {}, {"tp": 2}, {"pp": 2}])),
    )
    if "pp" in settings and not releases.PIPELINES_ASYNCHRONOUSLY:
        settings["async_scheduling"] = False
    return start(layers, multi(*children) | {"kv_role": handoff["kv_role"]}, **settings)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_traffic(start, tmp_path, seed):
    draw = random.Random(seed)
    case = CASES[seed % len(CASES)]
    prefiller = engine_of(start, draw, *case, producer(), tmp_path)
    decoder = engine_of(start, draw, *case, consumer(), tmp_path)
    traffic.run(prefiller, decoder, draw, 200)
    assert [engine.counted("calls_refused") for engine in (prefiller, decoder)] == [0, 0]
