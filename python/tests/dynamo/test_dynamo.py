"""Dynamo's own frontend, KV router and vLLM workers, with a prefiller that has two tiers."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from configs import connector, multi, offload, patient, store
from servers.prompts import register
from servers.server import SMOL, Server, Service, free_port, wait_until
from transformers import AutoTokenizer

BLOCK = 32
CHUNK = 64
BYTES_PER_TOKEN = 23_040
# Room for one prompt and not for two, so that a second prompt evicts the first.
PREFILL_BLOCKS = 16
# Dynamo takes only ports below 32768. In the test's own network namespace all are free.
STATUS_PORTS = {"prefill": 8081, "decode": 8082}


class Worker(Server):
    """`dynamo.vllm`. Its status port has vLLM's metrics."""

    def __init__(self, log, mode, transfer, *options):
        transfer = patient(transfer) | {"kv_connector_module_path": "kvrelay.vllm"}
        port = STATUS_PORTS[mode]
        command = [
            *("python", "-m", "dynamo.vllm", "--disaggregation-mode", mode),
            *("--model", SMOL, "--served-model-name", "model", "--enforce-eager"),
            *("--max-model-len", (PREFILL_BLOCKS - 1) * BLOCK, "--block-size", BLOCK),
            *("--kv-cache-memory-bytes", 1 << 28, "--gpu-memory-utilization", 0.1),
            *("--kv-transfer-config", json.dumps(transfer), *options),
        ]
        environment = {
            "DYN_SYSTEM_PORT": str(port),
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        Service.__init__(self, log, port, *command, environment=environment)


class Frontend(Service):
    def __init__(self, log):
        port = free_port()
        command = ["python", "-m", "dynamo.frontend", "--router-mode", "kv"]
        super().__init__(log, port, *command, "--http-host", "127.0.0.1", "--http-port", port)

    def complete(self, tokens):
        """The reply's text, or None while the frontend has not found both workers."""
        body = {"model": "model", "prompt": tokens, "temperature": 0, "max_tokens": 6}
        response = self._send("POST", "/v1/completions", json.dumps(body)).getresponse()
        if response.status in (404, 503):
            return None
        body = response.read()
        assert response.status == 200, f"{body}; see {self.log}"
        return json.loads(body)["choices"][0]["text"]


@dataclass
class Graph:
    frontend: Frontend
    prefiller: Worker
    decoder: Worker
    second_router: subprocess.Popen

    def ask(self, tokens):
        """The reply, and the prompt's tokens by source on the prefiller and on the decoder."""
        workers = (self.prefiller, self.decoder)
        before = [worker.sources() for worker in workers]
        text = self.frontend.complete(tokens)
        return text, *(it.sources_since(then) for it, then in zip(workers, before, strict=True))

    def indexed_blocks(self, tokens):
        """The prompt's leading blocks that the router finds in vLLM's own cache, in that cache
        and host memory together, and in those two and the store."""
        print(json.dumps(tokens), file=self.second_router.stdin, flush=True)
        workers = json.loads(self.second_router.stdout.readline())
        tiers = ("device_blocks", "host_pinned_blocks", "disk_blocks")
        return tuple(sum(worker[tier] for worker in workers) for tier in tiers)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    # Dynamo looks for the machine's outside address, and listens on every interface.
    assert socket.if_nameindex() == [(1, "lo")], "run this test by `scripts/test dynamo`"
    folder = tmp_path_factory.mktemp("dynamo")
    os.environ |= {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(folder / "discovery")}
    prefill_config = multi(
        offload(cpu_bytes_to_use=8.5 * CHUNK * BYTES_PER_TOKEN, eviction_policy="lru"),
        store(folder / "store"),
        connector("NixlConnector", "kv_producer", kv_lease_duration=60),
    )
    # One prompt nearly fills the pool, and all of it is to be saved.
    prefill_config["kv_connector_extra_config"]["save_hold_fraction"] = 1
    events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{free_port()}"}
    with ExitStack() as stack:

        def started(service):
            stack.callback(service.kill)
            return service

        prefiller = started(
            Worker(
                folder / "prefill.log",
                "prefill",
                prefill_config,
                *("--num-gpu-blocks-override", PREFILL_BLOCKS),
                *("--kv-events-config", json.dumps(events)),
            )
        )
        nixl = connector("NixlConnector", "kv_consumer", peer_timeout_s=60)
        decoder = started(Worker(folder / "decode.log", "decode", nixl))
        frontend = started(Frontend(folder / "frontend.log"))
        for service in (prefiller, decoder, frontend):
            wait_until(service.is_healthy, f"{service.log.stem} is healthy")
        command = [sys.executable, Path(__file__).with_name("overlap.py"), str(BLOCK)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        second_router = started(stack.enter_context(subprocess.Popen(command, **pipes)))
        graph = Graph(frontend, prefiller, decoder, second_router)
        wait_until(lambda: graph.ask([5, 6, 7])[1] == (3, 0, 0), "requests reach the prefiller")
        yield graph


def prompt(first_word, password):
    """Prompts with different first words share no block."""
    tokens = AutoTokenizer.from_pretrained(SMOL).encode(f"{first_word}\n{register(28, password)}")
    assert 6 * CHUNK < len(tokens) < 7 * CHUNK
    return tokens


def test_a_prompt_is_handed_off_and_the_router_indexes_both_tiers(graph):
    first, second = prompt("Monday", "marmalade"), prompt("Tuesday", "pineapple")

    def hand_off(tokens, password):
        text, on_prefiller, on_decoder = graph.ask(tokens)
        assert password in text
        assert on_prefiller == (len(tokens), 0, 0)
        assert on_decoder == (1, 0, len(tokens) - 1)

    hand_off(first, "marmalade")
    hand_off(second, "pineapple")

    # Each prompt has 6 chunks and offload has room for 8, so offload keeps 2 of the first prompt's.
    def has_taken_the_events():
        on_device, *with_tiers = graph.indexed_blocks(first)
        return on_device < 4 and with_tiers == [2 * CHUNK // BLOCK, 6 * CHUNK // BLOCK]

    wait_until(has_taken_the_events, "the router knows what each tier has of the first prompt")
    on_device = graph.indexed_blocks(first)[0] * BLOCK
    text, on_prefiller, _ = graph.ask(first)
    assert "marmalade" in text
    assert on_prefiller == (len(first) - 6 * CHUNK, on_device, 6 * CHUNK - on_device)
