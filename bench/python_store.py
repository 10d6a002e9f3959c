"""The row `python_store_load`: a load from the example Python store, against that store's `get`."""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import packages
import torch

ROUNDS = 9
# The whole chunks of 8,000 tokens, in Llama-3.1-8B's geometry.
SHAPE = {"layers": 32, "heads": 8, "chunks": 31}


def bare_reads(store, names: list[str], threads: int) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda name: len(store.get([name])[0]), names))
    return time.perf_counter() - began


def measure(folder: Path) -> dict[str, list[float]]:
    packages.install(folder / "site", "example", {"folder": "kvrelay_example_store:FolderStore"})
    sys.path += [str(folder / "site"), str(packages.EXAMPLE)]
    # kvrelay reads the entry points when it is imported.
    from gpu_bundle.torch_engine import Engine
    from kvrelay_example_store import FolderStore

    url = f"folder://{folder}/kv"
    config = {"kv_connector": "StoreConnector", "kv_connector_extra_config": {"url": url}}
    config["kv_load_failure_policy"] = "recompute"
    engine = Engine(config, torch.device("cpu"), **SHAPE)
    engine.compute(1, lambda: None)
    store, names = FolderStore(url), [file.name for file in (folder / "kv").iterdir()]
    ours, baselines = [], {threads: [] for threads in (1, 2, 4)}
    for _ in range(ROUNDS):
        ours.append(engine.load(engine.new_request(1)))
        for threads, rounds in baselines.items():
            rounds.append(bare_reads(store, names, threads))
    engine.close()
    return {"ours": ours, "baseline": min(baselines.values(), key=sum)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(measure(Path(temporary))))
