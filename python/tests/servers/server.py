"""A whole `vllm serve` on the CPU, kept on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from configs import patient
from prometheus_client.parser import text_string_to_metric_families

# The hub's name, unless a folder has the model's files.
SMOL = os.environ.get("KVRELAY_TEST_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCES = ("local_compute", "local_cache_hit", "external_kv_transfer")
PATIENCE_S = 600
# The worker runs in the engine's process, and the first request for logprobs compiles no kernel.
QUICK_START = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCH_COMPILE_DISABLE": "1"}
_SHUTDOWN_S = 20

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # For /reset_prefix_cache.
    "VLLM_SERVER_DEV_MODE": "1",
}
# The plugin is to find the NIXL wheel by itself, and vLLM starts slowly without bytecode.
_UNSET = ("KVRELAY_NIXL_LIBRARY", "PYTHONDONTWRITEBYTECODE")


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"it has not happened: {what}"
        time.sleep(0.1)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def new_salt():
    """A request with it finds every cache cold."""
    return uuid.uuid4().hex


@dataclass
class Answer:
    body: dict
    sources: tuple
    """The rise in vLLM's `prompt_tokens_by_source`."""

    @property
    def texts(self):
        return [choice["text"] for choice in self.body["choices"]]

    @property
    def prompt_tokens(self):
        return self.body["usage"]["prompt_tokens"]


@dataclass(frozen=True)
class Host:
    """Where a service runs. `launcher` is the command that enters another network namespace."""

    address: str = "127.0.0.1"
    launcher: tuple = ()


LOOPBACK = Host()


class Service:
    """A command of this environment that answers HTTP on `port`, with all that it starts."""

    health_path = "/health"
    programs = Path(sys.executable).parent

    def __init__(self, log, port, program, *arguments, environment=(), host=LOOPBACK):
        inherited = {key: value for key, value in os.environ.items() if key not in _UNSET}
        path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        inherited["PYTHONPATH"] = os.pathsep.join(path)
        self.log, self.port, self.address = log, port, host.address
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*host.launcher, self.programs / program, *map(str, arguments)],
                env=inherited | _ENVIRONMENT | dict(environment),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def is_healthy(self):
        assert self._process.poll() is None, f"the server has ended; see {self.log}"
        try:
            return self._send("GET", self.health_path).getresponse().status == 200
        except ConnectionError:
            return False

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        if self._process.returncode is None:
            self.signal(signal.SIGKILL)
            self._process.wait()

    def shut_down(self):
        """Unlike `kill`, it lets the server remove its shared memory."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SHUTDOWN_S)
        self.signal(signal.SIGKILL)
        self._process.wait()

    def chat(self, messages, salt, **fields):
        body = {"model": "model", "messages": messages, "temperature": 0, "cache_salt": salt}
        return self._send("POST", "/v1/chat/completions", json.dumps(body | fields))

    def _send(self, method, path, body=None, headers=()):
        connection = HTTPConnection(self.address, self.port, timeout=PATIENCE_S)
        connection.request(method, path, body, {"Content-Type": "application/json"} | dict(headers))
        return connection


class Server(Service):
    def __init__(
        self,
        log,
        transfer,
        *options,
        model=SMOL,
        block_size=32,
        environment=(),
        plugin=True,
        host=LOOPBACK,
    ):
        """Without `plugin`, `transfer` names a connector that vLLM itself knows."""
        if plugin:
            transfer = {"kv_load_failure_policy": "recompute"} | patient(transfer)
            transfer["kv_connector_module_path"] = "kvrelay.vllm"
        port = free_port()
        command = [
            *("vllm", "serve", model, "--tokenizer", SMOL),
            *("--host", host.address, "--port", port, "--served-model-name", "model"),
            *("--enforce-eager", "--max-model-len", 4096, "--block-size", block_size),
            *("--kv-cache-memory-bytes", 1 << 28, "--gpu-memory-utilization", 0.1),
            *("--kv-transfer-config", json.dumps(transfer), *options),
        ]
        super().__init__(log, port, *command, environment=environment, host=host)

    def submit(self, prompt, salt, params=None, headers=(), **fields):
        body = {"model": "model", "prompt": prompt, "temperature": 0, "max_tokens": 12}
        body |= {"cache_salt": salt, "kv_transfer_params": params} | fields
        return self._send("POST", "/v1/completions", json.dumps(body), headers)

    def answer(self, connection, sources_before):
        response = connection.getresponse()
        body = response.read()
        assert response.status == 200, f"{body}; see {self.log}"
        return Answer(json.loads(body), self.sources_since(sources_before))

    def ask(self, prompt, salt, params=None, **fields):
        before = self.sources()
        return self.answer(self.submit(prompt, salt, params, **fields), before)

    def prefill(self, prompt, salt):
        """Asks as llm-d's sidecar does, and returns what that passes to the decoder."""
        nulls = dict.fromkeys(
            ["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]
        )
        params = {"do_remote_decode": True, "do_remote_prefill": False} | nulls
        return self.ask(prompt, salt, params, max_tokens=1).body["kv_transfer_params"]

    def metric(self, name, **labels):
        page = self._send("GET", "/metrics").getresponse().read().decode()
        values = [
            sample.value
            for family in text_string_to_metric_families(page)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"/metrics has no {name} with {labels}"
        return sum(values)

    def sources(self):
        return [self.metric("vllm:prompt_tokens_by_source_total", source=it) for it in SOURCES]

    def sources_since(self, before):
        return tuple(now - then for now, then in zip(self.sources(), before, strict=True))

    def wait_for_free_blocks(self):
        wait_until(lambda: self.metric("vllm:kv_cache_usage_perc") == 0, "all blocks are free")

    def empty_own_cache(self):
        self.wait_for_free_blocks()
        self.post("/reset_prefix_cache")

    def post(self, path, **body):
        response = self._send("POST", path, json.dumps(body)).getresponse()
        assert response.status == 200, f"{response.read()}; see {self.log}"


class Router(Service):
    """`vllm-router`, which sends each request to a prefiller and then to the next decoder."""

    def __init__(self, log, prefillers, decoders):
        port = free_port()
        command = [
            *("vllm-router", "--vllm-pd-disaggregation", "--policy", "round_robin"),
            *("--host", "127.0.0.1", "--port", port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
            *("--worker-startup-check-interval", 1, "--health-check-timeout-secs", PATIENCE_S),
            # A retry would hide a request that has failed.
            "--disable-retries",
        ]
        for flag, servers in (("--prefill", prefillers), ("--decode", decoders)):
            for server in servers:
                command += [flag, f"http://127.0.0.1:{server.port}"]
        super().__init__(log, port, *command)
