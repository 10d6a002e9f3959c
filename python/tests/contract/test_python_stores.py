"""Stores in Python, through the wheel's `kvrelay` command."""

import json

import pytest
from configs import patient, store
from packages import EXAMPLE, install, kvrelay

from kvrelay._store_backend import _without_password

WITH_ALL_METHODS = """
import os
from kvrelay_example_store import FolderStore

class Ranges(FolderStore):
    def get_ranges(self, reads):
        whole = super().get([name for name, _, _ in reads])
        return [it and memoryview(it)[start:end] for it, (_, start, end) in zip(whole, reads)]

    def get(self, names):
        raise AssertionError("every read has a range")

    def list(self):
        files = (it for it in os.scandir(self.folder) if not it.name.endswith(".tmp"))
        return [("not an object", 1), *((it.name, it.stat().st_size) for it in files)]

class Buffers(FolderStore):
    def get_into(self, reads):
        return [self.read_into(*read) for read in reads]

    def read_into(self, name, start, buffer):
        try:
            with open(self.folder / name, "rb") as file:
                return os.preadv(file.fileno(), [buffer], start)
        except FileNotFoundError:
            return None

    def exists(self, names):
        return [(self.folder / name).exists() for name in names]
"""
MODEL = {
    "name": "m",
    "layers": [
        {"kind": "attention", "kv_heads": 4, "head_dim": 8},
        {"kind": "attention", "kv_heads": 4, "head_dim": 8, "window": 70},
    ],
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "site"


def plug(site, body="pass", preamble=""):
    """Installs the package `acme`, whose class changes the example's by `body`."""
    source = f"{preamble}\nfrom kvrelay_example_store import *\nclass Store(FolderStore):\n {body}"
    install(site, "acme", {"folder": "acme:Store"}, source)


def run(site, count=1, engine=(), **keys):
    config = patient(store("folder://kv", **keys))
    decode = {"prefix_caching": False, "kv_transfer_config": config} | dict(engine)
    workload = {"requests": [{"prompt_tokens": 700, "text": 1, "count": count}]}
    scenario = site.parent / "scenario.json"
    scenario.write_text(json.dumps({"model": MODEL, "decode": decode, "workload": workload}))
    return kvrelay(site, "run", scenario, "--json")


def report_of(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def loaded(result):
    return report_of(result)["engines"]["decode"]["external_kv_transfer"]


def test_the_example_is_short_and_passes_the_cases_for_a_store(site):
    assert len((EXAMPLE / "kvrelay_example_store.py").read_text().splitlines()) < 30
    plug(site)
    arguments = ("conform", "--store", "folder://kv", "--only", "k14", "--quick", "--json")
    report = report_of(kvrelay(site, *arguments))
    outcomes = {case["name"]: case["outcome"] for case in report["cases"]}
    assert outcomes["k14_a_store_has_several_writers"] == outcomes["k14_vllm_54363"] == "passed"


@pytest.mark.parametrize("name", ["Ranges", "Buffers"])
def test_the_optional_methods_keep_the_contract_and_serve_another_shape(site, name):
    install(site, "acme", {"folder": f"acme:{name}"}, WITH_ALL_METHODS)
    arguments = ("conform", "--store", "folder://kit", "--only", "k14_a_store", "--quick", "--json")
    assert report_of(kvrelay(site, *arguments))["passed"] == (5 if name == "Ranges" else 4)
    assert loaded(run(site, engine={"tp": 4})) == 0
    assert loaded(run(site, engine={"tp": 2, "block_size": 48})) == 640
    listing = kvrelay(site, "store", "verify", "folder://kv")
    assert listing.returncode == (0 if name == "Ranges" else 2), listing.stderr
    assert name == "Ranges" or "acme lacks the method `list`" in listing.stderr


@pytest.mark.parametrize(
    ("body", "preamble", "cause"),
    [
        ("pass", "import no_such_module", "cannot be imported: ModuleNotFoundError"),
        ("pass", "raise SystemExit(3)", "cannot be imported: SystemExit: 3"),
        ("async def put(self, objects): pass", "", "`put` is async"),
        ("delete = None", "", "lacks the method `delete`"),
        ("def __init__(self): pass", "", "`__init__` raised TypeError"),
        (
            "def __init__(self, url): raise ValueError(url)",
            "",
            "`__init__` raised ValueError: its URL",
        ),
    ],
)
def test_a_class_that_cannot_work_stops_start_up(site, body, preamble, cause):
    plug(site, body, preamble)
    result = run(site)
    assert result.returncode == 2
    assert "acme:Store of the package acme" in result.stderr and cause in result.stderr


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("def get(self, names): return {}", "`get` returned dict, and not a list"),
        ("def get(self, names): return []", "`get` returned 0 answers, and not 4"),
        ("def get(self, names): return names", "`get` returned a list with str, not bytes"),
        ("def get(self, names): raise SystemExit(3)", "`get` raised SystemExit: 3"),
        ("def get_into(self, reads): return [-1] * len(reads)", "`get_into` returned -1 for"),
        ("def put(self, objects): raise OSError('full')", "`put` raised OSError: full"),
        ("def __init__(self, url): raise OSError('down')", "`__init__` raised OSError: down"),
    ],
)
def test_a_bad_answer_is_a_miss_that_names_the_package_and_the_method(site, body, cause):
    plug(site, body)
    result = run(site, count=2)
    assert loaded(result) == 0
    assert f"of the package acme: {cause}" in result.stderr


def test_calls_that_hang_stall_neither_requests_nor_the_exit(site):
    plug(site, "def get(self, names): threading.Event().wait()", "import threading")
    report = report_of(run(site, count=40, io_timeout_s=0.01, retry_after_s=0.001))
    assert report["requests"]["completed"] == 40


def test_the_area_of_a_failed_call_is_never_given_out_again(site):
    body = """def get_into(self, reads):
        if any(reads[0][2].obj is it for it in FAILED):
            os._exit(9)
        FAILED.append(reads[0][2].obj)
        raise TimeoutError"""
    plug(site, body, "import os; FAILED = []")
    # After eight failures `get` takes over.
    assert loaded(run(site, count=30, retry_after_s=0.001)) > 0


def test_a_store_that_was_down_at_start_up_is_opened_again(site):
    body = "def __init__(self, url): TRIES.pop()(); super().__init__(url)"
    plug(site, body, "TRIES = [int] * 9 + [lambda: open('/no/such/file')] * 2")
    assert loaded(run(site, count=2)) == 640


def test_a_broken_package_harms_no_other_scheme(site):
    plug(site)
    install(site, "rival", {"twice": "rival:Store", "shm": "rival:Store"})
    install(site, "other", {"twice": "other:Store"})
    result = run(site, count=2)
    assert loaded(result) == 640
    assert "rival is ignored, because kvrelay has the scheme `shm`" in result.stderr
    assert "both claim `twice`" in kvrelay(site, "store", "ls", "twice://").stderr
    assert "folder" in report_of(kvrelay(site, "connectors", "--json"))["store_schemes"]


@pytest.mark.parametrize("quoted", ["db://me:p%40ss@host", "db://me:p%40ss@host:1", "p@ss"])
def test_an_error_shows_no_password(quoted):
    text = _without_password(f"{quoted} is refused", "db://me:p%40ss@host")
    assert text.endswith(" is refused")
    assert "ss" not in text
