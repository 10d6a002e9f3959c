"""What Dynamo and llm-d require of the events that go out through vLLM's publisher."""

from collections import Counter

from configs import multi, offload, store
from test_telemetry import with_events
from vllm.distributed.kv_events import BlockRemoved, BlockStored

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import text


def test_tier_events_have_no_owner_and_each_removal_has_its_own_store(start, tmp_path):
    stack = multi(offload(cpu_bytes_to_use=200_000), offload(), store(tmp_path))
    engine, events = with_events(start, model.FULL, stack)
    for seed in range(4):
        engine.serve(text(200, seed))
    assert {event.ownership for event in events} == {None}

    # Both routers count a block's stores and removals for each medium.
    copies = Counter()
    for event in events:
        change = 1 if isinstance(event, BlockStored) else -1
        copies.update({(event.medium, block): change for block in event.block_hashes})
    assert any(isinstance(event, BlockRemoved) and event.medium == "CPU" for event in events)
    held = Counter(medium for (medium, _), count in copies.items() if count > 0)
    assert (held["CPU"], held["STORAGE"]) == (4 * 192 // 16,) * 2
