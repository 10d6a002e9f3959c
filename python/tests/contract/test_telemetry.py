"""Our events and metrics, out of vLLM's own."""

from queue import Queue
from types import SimpleNamespace

import msgspec
import prometheus_client
from configs import multi, offload, store
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorLogging,
    KVConnectorProm,
)
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequestType

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import text
from kvrelay.vllm._internals import idle

PROMPT = text(333)


def with_events(start, layers, config):
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    engine, published = start(layers, config, other={"kv_events_config": events}), []

    def publish(batch):
        published.extend(
            msgspec.msgpack.decode(msgspec.msgpack.encode(batch), type=KVEventBatch).events
        )

    engine.scheduler.kv_event_publisher.publish = publish
    return engine, published


def index(events, medium):
    """All that a router learns of each block."""
    blocks = {}
    for event in events:
        if isinstance(event, AllBlocksCleared):
            blocks.clear()
        elif event.medium == medium and isinstance(event, BlockRemoved):
            for block in event.block_hashes:
                del blocks[event.group_idx, block]
        elif event.medium == medium and isinstance(event, BlockStored):
            parents, size = [event.parent_block_hash, *event.block_hashes], event.block_size
            for at, block in enumerate(event.block_hashes):
                blocks[event.group_idx, block] = (
                    parents[at],
                    event.token_ids[at * size :][:size],
                    event.extra_keys[at],
                    event.lora_name,
                    event.kv_cache_spec_kind,
                )
    return blocks


def test_tiers_announce_the_blocks_that_vllm_does(start, tmp_path):
    engine, events = with_events(start, model.FULL, multi(offload(), store(tmp_path)))
    engine.serve(PROMPT)
    engine.serve(PROMPT, cache_salt="tenant", lora_request=LoRARequest("sql", 1, "/sql"))
    own = index(events, "GPU")
    assert len(own) == 40
    assert index(events, "CPU") == index(events, "STORAGE") == own

    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.step()
    assert index(events, "CPU") == index(events, "STORAGE") == {}


def test_evictions_are_announced(start):
    engine, events = with_events(start, model.FULL, offload(cpu_bytes_to_use=200_000))
    answers = [engine.serve(text(200, seed)) for seed in range(8)]
    held = index(events, "CPU")
    assert 0 < len(held) < 8 * 12
    engine.empty_own_cache()
    for answer in answers:
        prompt = answer.request.prompt_token_ids
        again = engine.serve(prompt, {"max_offload_tokens": 0})
        announced = [
            key
            for key in held
            if held[key][1] in (prompt[at : at + 16] for at in range(0, 200, 16))
        ]
        assert again.sources[2] == 16 * len(announced)


def test_metrics_reach_prometheus_and_the_log(start):
    engine = start(model.FULL, multi(offload(name="host")))
    engine.serve(PROMPT)
    engine.empty_own_cache()
    engine.serve(PROMPT)

    exporter = KVConnectorProm(engine.config, ["engine"], {0: ["0"]})
    log = KVConnectorLogging(engine.config.kv_transfer_config)
    for stats in engine.stats:
        stats = msgspec.msgpack.decode(msgspec.msgpack.encode(stats))
        exporter.observe(stats)
        log.observe(stats)

    def value(name, **labels):
        return prometheus_client.REGISTRY.get_sample_value(
            f"kvrelay_{name}", labels | {"engine": "0"}
        )

    assert value("prompt_tokens_total", source="local_compute") == 333 + 13
    assert value("loaded_tokens_total", connector="host") == 320
    assert value("loaded_bytes_total", connector="host") == 320 * 2 * 2 * 32 * 2
    assert value("load_duration_seconds_count", connector="host") == 1
    assert value("holds", connector="host", kind="save") == 0
    assert value("load_failures_total") == 0
    assert log.transfer_stats_accumulator.reduce()["loaded_tokens.host"] == 320


def test_an_engine_without_requests_sends_its_metrics(start, monkeypatch):
    core = SimpleNamespace(_idle_state_callbacks=[], input_queue=Queue(), output_queue=Queue())
    monkeypatch.setattr(idle, "calling_busy_loop", lambda: core)
    engine = start(model.FULL, offload())
    core.scheduler = engine.scheduler

    assert core.input_queue.get(timeout=60) == (EngineCoreRequestType.WAKEUP, None)
    core._idle_state_callbacks.pop()(core)
    _, outputs = core.output_queue.get_nowait()
    assert "kvrelay_healthy" in str(outputs.scheduler_stats.kv_connector_stats)
