import contextlib
import os
import socket
import sys
from pathlib import Path

import pytest

STAND_INS = str(Path(__file__).with_name("stand_ins"))
sys.path.append(STAND_INS)
os.environ |= {
    # SGLang builds its hash function with this environment's ninja.
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


@pytest.fixture(autouse=True, scope="session")
def only_loopback():
    """SGLang listens on all interfaces, and probes a public address to learn its own."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use scripts/test sglang"


@pytest.fixture
def running():
    """Takes a server, and kills it after the test."""
    with contextlib.ExitStack() as servers:

        def add(server):
            servers.callback(server.kill)
            return server

        yield add
