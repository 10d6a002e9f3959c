"""vLLM's own decoder reads what kvrelay publishes, through libzmq.

KVRELAY_COMMAND names a `kvrelay` binary that was built with the feature `zmq`.
"""

import json
import os
import socket
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pytest
import zmq
from vllm.distributed.kv_events import (
    BlockRemoved,
    BlockStored,
    KVEventBatch,
    ZmqEventPublisher,
)

PATIENCE_S = 120
TOPIC = b"kv@decode"
DECODER = msgspec.msgpack.Decoder(KVEventBatch)

ATTENTION = {"kind": "attention", "kv_heads": 4, "head_dim": 64}
MAMBA = {
    "kind": "mamba2",
    "heads": 4,
    "head_dim": 8,
    "state_size": 32,
    "groups": 2,
    "conv_kernel": 4,
}
BLOCK = 16
CHUNK = 256
CHUNK_BYTES = CHUNK * 2 * 4 * 64 * 2


@pytest.fixture
def context() -> Iterator[Any]:
    context = zmq.Context()
    context.setsockopt(zmq.RCVTIMEO, PATIENCE_S * 1000)
    yield context
    context.destroy(linger=0)


def free_endpoints(count: int) -> list[str]:
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    endpoints = [f"tcp://127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    for probe in probes:
        probe.close()
    return endpoints


def connector(name: str, /, **keys: Any) -> dict[str, Any]:
    return {"kv_connector": name, "kv_connector_extra_config": keys}


@contextmanager
def running(
    folder: Path, layers: list[Any], stack: Any, requests: int, **events: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs one engine on prompts of four chunks that are all unlike."""
    scenario = {
        "model": {"name": "tiny", "layers": layers},
        "decode": {
            "kv_transfer_config": stack,
            "kv_events_config": {"topic": TOPIC.decode(), "wait_for_subscriber": True, **events},
        },
        "workload": {"requests": [{"prompt_tokens": 4 * CHUNK + 1, "count": requests}]},
    }
    (folder / "scenario.json").write_text(json.dumps(scenario))
    program = os.path.abspath(os.environ["KVRELAY_COMMAND"])
    command = [program, "run", "scenario.json", "--json"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as run:
        try:
            yield run
        finally:
            run.kill()


def events_until_hang_up(subscriber: Any, monitor: Any) -> list[Any]:
    """libzmq has queued all that came on a connection before it reports its end."""
    poller = zmq.Poller()
    poller.register(subscriber, zmq.POLLIN)
    poller.register(monitor, zmq.POLLIN)
    events: list[Any] = []
    sequence = 0
    while True:
        assert poller.poll(PATIENCE_S * 1000), "the publisher is silent"
        if not subscriber.poll(0):
            return events
        topic, number, payload = subscriber.recv_multipart()
        assert (topic, int.from_bytes(number, "big")) == (TOPIC, sequence)
        batch = DECODER.decode(payload)
        assert batch.data_parallel_rank == 0
        events += batch.events
        sequence += 1


def test_an_index_of_the_events_equals_the_tiers(tmp_path: Path, context: Any) -> None:
    subscriber = context.socket(zmq.SUB)
    subscriber.subscribe(b"kv@")
    monitor = subscriber.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    port = subscriber.bind_to_random_port("tcp://127.0.0.1")
    tiers = [
        connector("OffloadingConnector", cpu_bytes_to_use=6.5 * CHUNK_BYTES),
        connector("StoreConnector", url="kv", max_bytes=5e6, name="disk"),
    ]
    stack = connector("MultiConnector", connectors=tiers, lookup_timeout_s=PATIENCE_S)
    endpoint = f"tcp://127.0.0.1:{port}"
    with running(tmp_path, [ATTENTION], stack, 10, endpoint=endpoint, connect=True) as run:
        events = events_until_hang_up(subscriber, monitor)
        report = json.loads(run.communicate(timeout=PATIENCE_S)[0])
        assert run.returncode == 0

    index: dict[Any, set[Any]] = {"CPU": set(), "STORAGE": set()}
    stored: Counter[Any] = Counter()
    chains = {None}
    for event in events:
        assert event.ownership is None, "Dynamo would drop the event"
        tier, hashes = index[event.medium], set(event.block_hashes)
        if isinstance(event, BlockStored):
            assert not tier & hashes and all(isinstance(each, int) for each in hashes)
            assert (event.block_size, len(event.token_ids)) == (BLOCK, BLOCK * len(hashes))
            stored[event.medium] += len(event.token_ids)
            stored["roots"] += event.parent_block_hash is None
            chains.add(event.parent_block_hash)
            tier |= hashes
        else:
            assert isinstance(event, BlockRemoved) and hashes <= tier
            tier -= hashes

    assert stored == {"CPU": 40 * CHUNK, "STORAGE": 40 * CHUNK, "roots": 20}
    assert len(chains) == 1 + 30, "both tiers name the same three parents in each prompt"
    assert report["counters"]["bytes_saved"] == 80 * CHUNK_BYTES
    assert len(index["CPU"]) * BLOCK == 6 * CHUNK
    # With one rank, a chunk is one file.
    files = len(list(tmp_path.glob("kv/*/*.kv")))
    assert 0 < files < 40 and len(index["STORAGE"]) * BLOCK == files * CHUNK


def test_a_replay_repeats_what_was_published(tmp_path: Path, context: Any) -> None:
    endpoint, replay_endpoint = free_endpoints(2)
    subscriber, replay = context.socket(zmq.SUB), context.socket(zmq.DEALER)
    subscriber.subscribe(b"")
    subscriber.connect(endpoint)
    replay.connect(replay_endpoint)
    with running(
        tmp_path,
        [ATTENTION, {**ATTENTION, "window": 40}, MAMBA],
        connector("OffloadingConnector", cpu_bytes_to_use=50e6),
        # The run must outlast the test, which ends it.
        100_000,
        endpoint=endpoint,
        replay_endpoint=replay_endpoint,
        int_block_hashes=False,
    ):
        live = [subscriber.recv_multipart() for _ in range(4)]
        replay.send_multipart([b"", (1).to_bytes(8, "big")])
        replayed = list(iter(replay.recv_multipart, [b"", b"", ZmqEventPublisher.END_SEQ, b""]))
    assert replayed[:3] == [[b"", *message] for message in live[1:]]

    events = [event for message in live for event in DECODER.decode(message[2]).events]
    stored = [event for event in events if isinstance(event, BlockStored)]
    assert {len(each) for event in stored for each in event.block_hashes} == {32}
    assert {
        (event.group_idx, event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window)
        for event in stored
    } == {(0, "full_attention", None), (1, "sliding_window", 40), (2, "mamba", None)}
    states = [event for event in stored if event.kv_cache_spec_kind == "mamba"]
    assert {(len(event.block_hashes), len(event.token_ids)) for event in states} == {(1, 0)}
