"""Decode context parallelism. Each rank checks that it has exactly its own tokens."""

import pytest
import releases
from configs import consumer, offload, producer, store

import kvrelay
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.drafter import Speculation
from kvrelay.vllm._harness.engine import text

PROMPT = text(333)
HYBRID = (model.Recurrent(), model.MLA[0])


def dcp(size, interleave, **more):
    return {"tp": 4, "dcp": size, "interleave": interleave} | more


def over_pcp(size, interleave):
    return {"pcp": size, "dcp": size, "interleave": interleave}


PAIRS = [
    (model.FULL, dcp(2, 1), {}),
    (model.FULL, {"tp": 2}, dcp(2, 16, block_size=32)),
    (model.FULL, dcp(2, 4, layout="LBNHC"), over_pcp(3, 8)),
    (model.MLA, dcp(4, 1), dcp(2, 16)),
    (model.MLA, dcp(2, 8, pp=2), dcp(4, 32, block_size=32, kernel_block_size=16)),
    (model.MLA, over_pcp(3, 2), dcp(4, 1, async_scheduling=True)),
    (HYBRID, dcp(2, 1, tp=2), dcp(2, 16, tp=2, block_size=32)),
]


@pytest.mark.parametrize(("layers", "prefill", "decode"), PAIRS)
def test_any_two_sizes_and_interleaves_pair(start, layers, prefill, decode):
    prefiller, decoder = start(layers, producer(), **prefill), start(layers, consumer(), **decode)
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT), max_tokens=20).sources == (1, 0, 332)
    assert decoder.hit_sources == releases.by_source(p2p=332)


@pytest.mark.parametrize(("layers", "writes", "reads"), PAIRS)
def test_they_share_a_store(start, tmp_path, layers, writes, reads):
    start(layers, store(tmp_path), **writes).serve(PROMPT)
    reader = start(layers, store(tmp_path), **reads)
    assert reader.serve(PROMPT, max_tokens=20).sources == (13, 0, 320)
    assert reader.hit_sources == releases.by_source(disk=320)


@pytest.mark.parametrize(("length", "sources"), [(333, (1, 256, 76)), (305, (1, 304, 0))])
def test_a_local_hit_may_end_inside_a_block(start, length, sources):
    """A block of attention has 64 tokens, and vLLM keeps a recurrent state after 304."""
    prefiller = start(HYBRID, producer("NixlConnector"), **dcp(2, 1, tp=2))
    decoder = start(HYBRID, consumer("NixlConnector"), policy="fail", **dcp(2, 4, tp=2))
    for engine in (prefiller, decoder):
        engine.serve(PROMPT[:305], max_tokens=1)
    assert decoder.serve(PROMPT[:length], prefiller.prefill(PROMPT[:length])).sources == sources
    assert decoder.counted("remote_prefills_missed") == 0
    assert decoder.counted("prompt_tokens", source="local_compute") == 305 + 1


def test_a_rank_loads_only_its_own_tokens(start):
    loaded = []
    for shape in ({}, dcp(4, 1)):
        engine = start(model.MLA, offload(), **shape)
        engine.serve(PROMPT)
        engine.empty_own_cache()
        assert engine.serve(PROMPT).sources == (13, 0, 320)
        loaded.append(engine.counted("loaded_bytes"))
    assert loaded == [320 * len(model.MLA) * model.HEAD_SIZE * 2] * 2


def test_a_drafters_layer_may_be_whole_on_every_rank(start):
    whole = (*model.MLA, model.Attention(backend="FLASHMLA", draft=True, sharded=False))
    prefiller = start(whole, producer(), speculation=Speculation("mtp"), **dcp(2, 1, tp=2))
    decoder = start(whole, consumer(), speculation=Speculation("mtp"))
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT)).sources == (1, 0, 332)


def test_opaque_pages_pair_where_each_page_has_consecutive_tokens(start):
    prefiller = start(model.OPAQUE, producer(), **dcp(2, 16))
    decoder = start(model.OPAQUE, consumer(), tp=2)
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT)).sources == (1, 0, 332)


@pytest.mark.parametrize(
    ("layers", "shape", "advice"),
    [
        (model.OPAQUE, dcp(2, 1), "--cp-kv-cache-interleave-size to 16"),
        (model.FULL, dcp(4, 1), "--decode-context-parallel-size to 2"),
        (model.MLA, dcp(4, 1, tp=2, pcp=2), "--decode-context-parallel-size to 1 or 2"),
    ],
)
def test_a_refusal_gives_the_flag_that_avoids_it(start, layers, shape, advice):
    with pytest.raises(kvrelay.Error, match=rf"does not support DCP .*\(set {advice}\)"):
        start(layers, offload(), **shape)
