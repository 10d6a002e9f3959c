"""Offload and store under vLLM's scheduler."""

import uuid
from pathlib import Path

import pytest
import torch
from configs import multi, offload, store
from media import picture, without_encoder
from releases import by_source
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.lora.request import LoRARequest

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.deployment import model_config
from kvrelay.vllm._harness.engine import text

PROMPT = text(333)
COLD, WARM = (333, 0, 0), (13, 0, 320)
MODELS = [model.FULL, model.WINDOW, model.GDN]


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("layers", [model.GDN, model.OPAQUE])
def test_a_long_reply_follows_a_hit(start, layers, async_scheduling):
    engine = start(layers, offload(), tp=2, async_scheduling=async_scheduling)
    assert engine.serve(PROMPT).sources == COLD
    engine.empty_own_cache()
    assert engine.serve(PROMPT, max_tokens=300).sources == WARM
    assert engine.hit_sources == by_source(host=320)


@pytest.mark.parametrize("layers", MODELS)
def test_a_hit_that_ends_inside_a_block_leaves_a_right_prefix_cache(start, tmp_path, layers):
    start(layers, store(tmp_path), tp=2, block_size=32).serve(PROMPT)
    reader = start(layers, store(tmp_path), pp=2, block_size=48, layout="BLNHC")
    assert reader.serve(PROMPT).sources == WARM
    assert reader.hit_sources == by_source(disk=320)
    assert reader.serve(text(400)).sources[0] < 400


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("layers", MODELS)
def test_preempted_requests_load_their_prompts_again(start, layers, async_scheduling):
    blocks = 36 if layers == model.FULL else 48
    engine = start(layers, offload(), num_blocks=blocks, async_scheduling=async_scheduling)
    answers = [engine.add(text(70, seed), max_tokens=110) for seed in range(8)]
    engine.settle()
    assert [answer.finish for answer in answers] == ["length"] * 8
    assert any(answer.request.num_preemptions for answer in answers)
    assert engine.counted("loaded_bytes") > 0
    assert engine.counted("load_failures") == engine.counted("calls_refused") == 0


def _lora(name):
    return {"lora_request": LoRARequest(name, 1, f"/adapters/{name}")}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "b"}),
        ({"cache_salt": "a"}, {}),
        (_lora("a"), _lora("b")),
        (picture("cat"), picture("dog")),
    ],
)
def test_salts_adapters_and_media_keep_caches_apart(start, first, second):
    engine = without_encoder(start(model.FULL, offload(), prefix_caching=False))
    sources = [engine.serve(PROMPT, **fields).sources for fields in (first, second, first)]
    assert sources == [COLD, COLD, WARM]


@pytest.mark.skipif(not hasattr(LoRARequest, "tensorizer_config_dict"), reason="only 0.31 has it")
def test_an_adapter_is_keyed_by_its_tensorizer_settings(start):
    engine = start(model.FULL, offload(), prefix_caching=False)
    loras = [LoRARequest("a", 1, "/a", tensorizer_config_dict={"lora_dir": it}) for it in "xyx"]
    assert [engine.serve(PROMPT, lora_request=it).sources for it in loras] == [COLD, COLD, WARM]


def test_embeddings_are_keyed_by_their_values(start):
    engine = start(model.FULL, offload(), prefix_caching=False)
    embeds = [torch.full((333, 4), value, dtype=torch.bfloat16) for value in (1, 2, 1)]
    assert [engine.serve(None, prompt_embeds=it).sources for it in embeds] == [COLD, COLD, WARM]


def test_shared_memory_counts_as_host_memory_beside_a_directory(start, tmp_path):
    segment = Path("/dev/shm", f"kvrelay-test-{uuid.uuid4().hex}")
    shared = store(f"shm://{segment.name}", max_bytes=1e7)
    try:
        start(model.FULL, shared, tp=2).serve(PROMPT[:200])
        start(model.FULL, store(tmp_path)).serve(PROMPT)
        reader = start(model.FULL, multi(shared, store(tmp_path)))
        assert reader.serve(PROMPT).sources == WARM
        assert reader.hit_sources == by_source(host=192, disk=128)
    finally:
        segment.unlink(missing_ok=True)


def test_a_request_drops_its_salt_from_the_tier(start):
    engine = start(model.WINDOW, offload(), prefix_caching=False)
    for salt in ("a", "b", None):
        engine.serve(PROMPT, cache_salt=salt)
    assert engine.serve(PROMPT, {"drop_cache_salt": True}, cache_salt="a").sources == COLD
    hits = [engine.serve(PROMPT, cache_salt=salt).sources[2] > 0 for salt in ("a", "b", None, "a")]
    assert hits == [False, True, True, True]
    assert engine.counted("offload_entries_erased") > 0


def test_a_request_limits_the_tiers(start):
    engine = start(model.FULL, offload(), prefix_caching=False)
    engine.serve(PROMPT, {"max_offload_tokens": 200})
    assert engine.serve(PROMPT, {"max_load_tokens": 0, "max_offload_tokens": 0}).sources == COLD
    assert engine.serve(PROMPT).sources == (141, 0, 192)


def test_a_streaming_session_is_left_alone(start):
    engine = start(model.FULL, offload(), prefix_caching=False)
    engine.serve(PROMPT)
    session = engine.ask(PROMPT, resumable=True)
    assert session.sources == COLD
    engine.abort(session)


@pytest.mark.skipif(
    not hasattr(KVConnectorBase_V1, "restore_kv_caches"), reason="this vLLM has no such hook"
)
def test_tiers_outlive_a_sleep_that_does_not_reset_them(start):
    engine = start(model.FULL, offload())
    engine.serve(PROMPT)
    engine.empty_own_cache()
    engine.ranks[0].connector.unregister_kv_caches()
    engine.ranks[0].connector.restore_kv_caches()
    engine.handshake()
    assert engine.serve(PROMPT).sources == WARM


def test_weights_versions_keep_a_store_apart(start, tmp_path):
    def engine(version):
        config = store(tmp_path)
        config["kv_connector_extra_config"]["weights_version"] = version
        return start(model.FULL, config)

    assert [engine(version).serve(PROMPT).sources for version in "aba"] == [COLD, COLD, WARM]


def test_long_rope_keeps_a_store_apart_by_the_longest_request(start, tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 1024}
    monkeypatch.setattr(model_config().hf_text_config, "rope_parameters", rope)
    # A small pool shortens max_model_len.
    engines = [start(model.FULL, store(tmp_path), num_blocks=blocks) for blocks in (99, 400, 120)]
    assert [engine.serve(PROMPT).sources for engine in engines] == [COLD, COLD, WARM]
