"""Chunked-local attention and sinks, and the caches that are refused."""

from dataclasses import dataclass, replace

import pytest
from configs import consumer, offload, producer, store
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.kv_cache_interface import AttentionSpec

import kvrelay
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness import planning
from kvrelay.vllm._harness.deployment import Deployment
from kvrelay.vllm._harness.engine import text
from kvrelay.vllm._internals.fields import unhandled_fields
from kvrelay.vllm._internals.groups import groups
from kvrelay.vllm._support import check_support

PROMPT = text(333)
BYTES_OF_A_TOKEN = model.KV_HEADS * 2 * model.HEAD_SIZE * 2
"""In one layer."""


@pytest.mark.parametrize(("length", "in_chunk"), [(333, 12), (321, 0), (320, 63), (40, 39)])
def test_a_handoff_carries_only_the_last_attention_chunk(start, length, in_chunk):
    prefiller = start(model.CHUNKED, producer(), tp=2, async_scheduling=True)
    decoder = start(model.CHUNKED, consumer(), block_size=32)
    prompt = PROMPT[:length]
    answer = decoder.serve(prompt, prefiller.prefill(prompt), max_tokens=80)
    assert answer.sources == (1, 0, length - 1)
    assert decoder.counted("loaded_bytes") == (length - 1 + 3 * in_chunk) * BYTES_OF_A_TOKEN


@pytest.mark.parametrize("chunk", [64, 96, 200])
def test_a_store_serves_attention_chunks_of_any_size(start, tmp_path, chunk):
    layers = (model.Attention(chunk=chunk), model.Attention())
    start(layers, store(tmp_path), tp=2).serve(PROMPT)
    reader = start(layers, store(tmp_path), block_size=32)
    assert reader.serve(PROMPT, max_tokens=80).sources == (13, 0, 320)


def test_a_chunk_loaded_from_the_middle_of_a_block_does_not_enter_the_prefix_cache(start):
    layers = (model.Attention(chunk=200), model.Attention())
    prefiller, decoder = start(layers, producer()), start(layers, consumer())
    answer = decoder.add(PROMPT, prefiller.prefill(PROMPT), max_tokens=5)
    decoder.run_until(lambda: answer.sources)
    assert answer.sources == (1, 0, 332)
    [chunked] = [index for index, group in enumerate(decoder.ranks[0].groups) if group.chunk]
    blocks = decoder.scheduler.kv_cache_manager.get_blocks(answer.request.request_id).blocks
    # The block at index 12 has the tokens from 192 on, of which those from 200 on were loaded.
    assert [block.block_hash is None for block in blocks[chunked][12:14]] == [True, False]


@pytest.mark.skipif(
    not planning.LAYERS_NAME_MANAGERS, reason="this vLLM fails to make its SinkFullAttentionManager"
)
def test_a_model_with_sinks_is_handed_off_and_stored(start, tmp_path):
    layers = (model.Attention(sinks=32, backend="FLASH_ATTN_DIFFKV"),) * 2
    prefiller, decoder = start(layers, producer(), tp=2), start(layers, consumer(), block_size=32)
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT)).sources == (1, 0, 332)
    start(layers, store(tmp_path), tp=2).serve(PROMPT)
    assert start(layers, store(tmp_path)).serve(PROMPT).sources == (13, 0, 320)


@pytest.mark.parametrize(
    ("section", "key", "value", "advice"),
    [
        ("model_config", "enable_sleep_mode", True, "sleep mode .*--enable-cumem-allocator"),
        ("attention_config", "use_non_causal", True, "remove it from --attention-config"),
        (
            "parallel_config",
            "distributed_executor_backend",
            "external_launcher",
            "set --distributed-executor-backend to mp",
        ),
    ],
)
def test_a_setting_is_refused_with_the_flag_that_avoids_it(section, key, value, advice):
    deployment = Deployment(model.FULL, producer("NixlConnector"))
    config = deployment.vllm_config()
    _, [cache_config] = deployment.cache_configs(config)
    setattr(getattr(config, section), key, value)
    with pytest.raises(kvrelay.Error, match=advice):
        KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"kind": "HiSparseHost"}, "remove hisparse_config from --attention-config"),
        ({"kind": "CrossAttention"}, "cross-attention.*without --kv-transfer-config"),
        ({"kind": "RSWA"}, "R-SWA.*without --kv-transfer-config"),
        ({"kind": "Novel"}, r"of the kind Novel \(upgrade kvrelay"),
        ({"kind": "SlidingWindow", "prefix_cacheable": False}, "--no-swa-bounded-replay"),
        ({"transferable": False}, "keeps out of transfers"),
        ({"unhandled_fields": ("Spec.rotated = True",)}, r"Spec.rotated = True \(upgrade kvrelay"),
    ],
)
def test_a_cache_is_refused_with_the_way_to_avoid_it(change, advice):
    deployment = Deployment(model.FULL, offload())
    config = deployment.vllm_config()
    [group] = groups(config, deployment.cache_configs(config)[0])
    check_support(config, [group])
    with pytest.raises(kvrelay.Error, match=advice):
        check_support(config, [replace(group, **change)])


def test_a_decoder_without_the_media_may_not_replay_a_window():
    deployment = Deployment(model.FULL, consumer(media_on_prefiller_only=True))
    config = deployment.vllm_config()
    [full] = groups(config, deployment.cache_configs(config)[0])
    ring = replace(full, kind="CircularBuffer", prefix_cacheable=False)
    check_support(config, [full, ring])
    with pytest.raises(kvrelay.Error, match=r"media_on_prefiller_only .*--no-swa-bounded-replay"):
        check_support(config, [full, replace(ring, kind="SlidingWindow", replayed=128)])


def test_a_later_vllms_field_counts_only_when_it_is_set():
    @dataclass(frozen=True, kw_only=True)
    class Later(AttentionSpec):
        rotated: bool = False

    spec = Later(block_size=16, num_kv_heads=1, head_size=16, dtype=None)
    assert unhandled_fields(spec) == ()
    [found] = unhandled_fields(replace(spec, rotated=True))
    assert found.endswith("Later.rotated = True")
