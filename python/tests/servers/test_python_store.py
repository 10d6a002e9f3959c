"""The example store, installed by pip beside the wheel."""

import subprocess
import sys
from pathlib import Path

from configs import store
from packages import EXAMPLE

PROMPT = list(range(100, 800))


def test_it_passes_the_kit_and_serves_a_whole_server(launch, tmp_path, monkeypatch):
    site, programs = tmp_path / "site", Path(sys.executable).parent
    subprocess.run([programs / "pip", "install", "--quiet", "--target", site, EXAMPLE], check=True)
    monkeypatch.setenv("PYTHONPATH", str(site))
    kit = [programs / "kvrelay", "conform", "--store", f"folder://{tmp_path}/kit", "--quick"]
    subprocess.run(kit, check=True)

    server = launch(store(f"folder://{tmp_path}/kv"))
    cold = server.ask(PROMPT, "salt")
    server.empty_own_cache()
    warm = server.ask(PROMPT, "salt")
    assert (cold.sources, warm.sources, warm.texts) == ((700, 0, 0), (60, 0, 640), cold.texts)
