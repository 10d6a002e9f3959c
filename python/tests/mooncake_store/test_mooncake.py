"""`mooncake://` with a real master. Mooncake listens on all interfaces, so `scripts/test mooncake`
runs this in a network namespace that has only `lo`."""

import contextlib
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from configs import store
from servers.server import Server, free_port, new_salt, wait_until

KVRELAY = Path(sys.executable).with_name("kvrelay")
PROMPT = list(range(100, 800))


class Master:
    def __init__(self):
        self.port = free_port()
        self.url = f"mooncake://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        program = Path(find_spec("mooncake").origin).with_name("mooncake_master")
        addresses = ["--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"]
        ports = [f"--rpc_port={self.port}", f"--metrics_port={free_port()}"]
        self._process = subprocess.Popen([program, *addresses, *ports], stderr=subprocess.DEVNULL)
        wait_until(self._listens, "the master listens")

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def master():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use scripts/test mooncake"
    master = Master()
    yield master
    master.kill()


def test_the_backend_passes_the_kit(master):
    url = f"{master.url}?segment_bytes={2 << 30}"
    kit = [KVRELAY, "conform", "--store", url, "--quick"]
    result = subprocess.run(kit, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("rest", "cause"),
    [("", "write mooncake://HOST"), ("127.0.0.1?segment=1", "there is no option `segment`")],
)
def test_a_bad_url_is_refused(rest, cause):
    command = [KVRELAY, "store", "ls", f"mooncake://{rest}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_servers_share_a_prompt_and_outlive_their_master(master, tmp_path):
    keys = {"io_timeout_s": 2, "retry_after_s": 1}
    with contextlib.ExitStack() as servers:
        pool = store(f"{master.url}?segment_bytes={1 << 30}", **keys)
        writer = Server(tmp_path / "writer.log", pool)
        servers.callback(writer.kill)
        reader = Server(tmp_path / "reader.log", store(master.url, **keys), block_size=64)
        servers.callback(reader.kill)
        wait_until(lambda: writer.is_healthy() and reader.is_healthy(), "vLLM is healthy")

        def on_both(salt):
            cold = writer.ask(PROMPT, salt)
            writer.wait_for_free_blocks()
            answer = reader.ask(PROMPT, salt)
            assert answer.texts == cold.texts
            return answer.sources

        assert on_both("first") == (60, 0, 640)
        master.kill()
        assert on_both(new_salt()) == (700, 0, 0)
        master.start()
        wait_until(lambda: on_both(new_salt()) == (60, 0, 640), "hits have returned")
