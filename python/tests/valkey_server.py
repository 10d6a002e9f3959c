"""A real Valkey on loopback, which a test may start and stop."""

import os
import socket
import subprocess
from pathlib import Path

from servers.server import free_port, wait_until


class Valkey:
    def __init__(self, folder):
        self.port, self._folder, self._process = free_port(), folder, None
        self.url = f"valkey://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        program = Path(os.environ["KVRELAY_SERVERS"], "valkey-server")
        command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        wait_until(self._listens, "Valkey listens")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def count_objects(self):
        with socket.create_connection(("127.0.0.1", self.port)) as client:
            client.sendall(b"DBSIZE\r\n")
            return int(client.recv(64)[1:])

    def _listens(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0
