"""The servers on each side of the rows in `vllm_ttft.py`, and their settings."""

import json
import signal
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from configs import connector, consumer, offload, producer
from server import LOOPBACK, Host, Server, Service, free_port, wait_until

CACHE_BYTES = TIER_BYTES = 1 << 29
# Without AVX-512, bfloat16 computes several times slower, which would hide the connectors.
DTYPE = "float32"
# The worker runs in the engine's process. In one of its own, each spins while the other works.
ENGINE_ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


class Side:
    """`source` computes a prompt's KV, and `loader` gets it through the connector."""

    plugin: bool
    block_size: int
    options = ()

    def __init__(self, logs):
        logs.mkdir()
        self._logs, self._services = logs, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._signal(signal.SIGCONT)
        with ExitStack() as stack:
            for service in self._services:
                stack.callback(service.shut_down)

    @contextmanager
    def turn(self):
        """Idle servers spin, so outside its turns a side is frozen."""
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)

    def prepare(self, prompt):
        """Does what comes before the clock starts. Returns a function that does the rest of a
        router's work, and returns the timed request's `kv_transfer_params` and headers."""
        return lambda: (None, {})

    def _signal(self, number):
        for service in self._services:
            service.signal(number)

    def _launch(self, name, transfer, host=LOOPBACK, **environment):
        # vLLM would count a load that has failed and been recomputed as a load.
        transfer = transfer | {"kv_load_failure_policy": "fail"}
        server = Server(
            self._logs / f"{name}.log",
            transfer,
            *("--dtype", DTYPE, "--kv-cache-memory-bytes", CACHE_BYTES, *self.options),
            block_size=self.block_size,
            environment=ENGINE_ENVIRONMENT | environment,
            plugin=self.plugin,
            host=host,
        )
        self._services.append(server)
        return server

    def _wait_until_healthy(self):
        wait_until(lambda: all(it.is_healthy() for it in self._services), "all are healthy")


class Handoff(Side):
    # vLLM's default on a CPU.
    block_size = 128
    settings = ()

    def start(self):
        self.source = self._launch_with_port("prefiller", producer)
        self.loader = self._launch_with_port("decoder", consumer)
        self._wait_until_healthy()

    def _launch_with_port(self, name, role):
        return self._launch(
            name,
            role("NixlConnector", **dict(self.settings)),
            VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
            VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port()),
        )

    def prepare(self, prompt):
        params = self.source.prefill(prompt.tokens, prompt.salt)
        return lambda: (params, {})


class OurHandoff(Handoff):
    plugin = True

    def loadable(self, tokens):
        return tokens - 1


class VllmHandoff(Handoff):
    plugin = False
    # Its progress thread spins whatever this is, and no setting stops that.
    settings = (("num_threads", 0),)

    def loadable(self, tokens):
        """It computes the last token again, but counts it as loaded."""
        return tokens


class Linked(Side):
    """A handoff inside `bench/linked`, whose prefill has eight chunks and is timed too."""

    block_size = 128
    options = ("--max-num-batched-tokens", 256)
    kind = "NixlPushConnector"
    prefiller = Host("192.0.2.1", ("ip", "netns", "exec", "prefill"))
    decoder = Host("192.0.2.2")

    def start(self):
        self._port = free_port()
        self.source = self._launch_on(
            self.prefiller, self._port, producer(self.kind, **self._extra())
        )
        config = consumer(self.kind, **self._extra(f"{self.prefiller.address}:{self._port}"))
        self.loader = self._launch_on(self.decoder, free_port(), config)
        self._wait_until_healthy()

    def _launch_on(self, host, port, config):
        role = config["kv_role"]
        return self._launch(
            role,
            config | {"engine_id": role},
            host,
            VLLM_NIXL_SIDE_CHANNEL_HOST=host.address,
            VLLM_NIXL_SIDE_CHANNEL_PORT=str(port),
            # Both ends are on one machine, and must not use its shared memory.
            UCX_TLS="tcp",
            UCX_NET_DEVICES="link0",
        )

    @staticmethod
    def limit_link(bytes_per_second):
        command = [Path(__file__).with_name("limit-link"), str(round(bytes_per_second))]
        subprocess.run(command, check=True)

    def prepare(self, prompt):
        self.source.empty_own_cache()
        return lambda: self._route(prompt)

    def _route(self, prompt):
        headers = {"X-Request-Id": str(uuid.uuid4())}
        # Kept, since a closed connection aborts the prefill.
        self._prefill = self.source.submit(
            prompt.tokens, prompt.salt, {"do_remote_decode": True}, headers, max_tokens=1
        )
        if self.kind == "NixlConnector":
            return json.load(self._prefill.getresponse())["kv_transfer_params"], headers
        params = {"do_remote_prefill": True, "remote_engine_id": "kv_producer", "tp_size": 1}
        params |= {"remote_host": self.prefiller.address, "remote_port": self._port}
        return params | {"remote_request_id": headers["X-Request-Id"]}, headers


class OurPush(Linked, OurHandoff):
    def _extra(self, *peers):
        return {"peers": list(peers), "load_timeout_s": 300}


class VllmPush(Linked, VllmHandoff):
    def _extra(self, *_):
        return dict(VllmHandoff.settings) | {"kv_lease_duration": 300}


class VllmPull(VllmPush):
    kind = "NixlConnector"


class Offload(Side):
    block_size = 32

    def _start_engine(self, transfer, **environment):
        self.source = self.loader = self._launch("engine", transfer, **environment)
        self._wait_until_healthy()


class OurOffload(Offload):
    """With the manual's config for chat, the tier keeps the prompt's exact end."""

    plugin = True

    def start(self):
        keys = {"cpu_bytes_to_use": TIER_BYTES, "block_size": 256, "offload_prompt_only": False}
        self._start_engine(offload(**keys))

    def loadable(self, tokens):
        return tokens - 1


class LMCacheServer(Service):
    health_path = "/healthcheck"


class LMCacheOffload(Offload):
    plugin = False
    # It copies a chunk and a layer at a time, so the fewest chunks are the fastest.
    chunk_size = 992

    def loadable(self, tokens):
        return min(tokens - tokens % self.chunk_size, tokens - 1)

    def start(self):
        port, http_port = free_port(), free_port()
        environment = {"LMCACHE_TRACK_USAGE": "false"}
        command = [
            *("lmcache", "server", "--host", "127.0.0.1", "--port", port),
            *("--http-host", "127.0.0.1", "--http-port", http_port, "--disable-observability"),
            *("--l1-size-gb", TIER_BYTES / 2**30, "--no-l1-use-lazy", "--eviction-policy", "LRU"),
            *("--chunk-size", self.chunk_size, "--worker-reap-timeout-seconds", 0),
            # The engine copies straight from the tier, and not through a socket.
            *("--supported-transfer-mode", "engine_driven", "--shm-name", uuid.uuid4().hex),
        ]
        log = self._logs / "lmcache.log"
        self._services.append(LMCacheServer(log, http_port, *command, environment=environment))
        self._wait_until_healthy()
        settings = {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": port,
            "lmcache.mp.mp_transfer_mode": "engine_driven",
            "lmcache.mp.eager_prefetch": True,
            # A heartbeat must not time out while the side is frozen.
            "lmcache.mp.heartbeat_interval": 600,
        }
        self._start_engine(connector("LMCacheMPConnector", **settings), **environment)
