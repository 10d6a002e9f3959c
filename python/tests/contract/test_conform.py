"""`python -m kvrelay.vllm conform`: its cases on the installed vLLM, and the command itself."""

import io
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from configs import connector, consumer, multi, offload, producer, store
from valkey_server import Valkey

from kvrelay.vllm._conform import report, setups
from kvrelay.vllm._conform.cases import CASES
from kvrelay.vllm._conform.command import main
from kvrelay.vllm._conform.kit import Kit, cases_with
from kvrelay.vllm._connector import Connector
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import text
from kvrelay.vllm._internals.scheduler import Blocks
from kvrelay.vllm._requests import Prompts
from kvrelay.vllm._scheduler import ConnectorScheduler

ROOT = Path(__file__).parents[3]
RECOMPUTE = {"kv_load_failure_policy": "recompute"}


def ours(config):
    return config | {"kv_connector_module_path": "kvrelay.vllm"}


def result_of(config, name, setup=setups.WINDOW):
    [case] = cases_with(name)
    return Kit(config).run(replace(case, setups=(setup,))).result


@pytest.fixture
def conform(tmp_path, capsys):
    """Runs the command, and returns its exit status, its report and its errors."""

    def run(config, *options):
        path, output = tmp_path / "config.json", io.StringIO()
        if config is not None:
            path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        status = main(["conform", str(path), *options], output)
        return status, output.getvalue(), capsys.readouterr().err

    return run


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_stack_passes_in_every_setup(tmp_path, case):
    config = ours(multi(offload(), store(tmp_path), consumer())) | RECOMPUTE
    result = Kit(config).run(case).result
    assert isinstance(result, report.Passed), result
    assert result.setups >= len(case.setups)
    assert result.bytes_verified or case.rule in (3, 13, 14)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [case.name for case in CASES])
def test_children_of_vllms_multi_connector_pass_under_the_fail_policy(tmp_path, name):
    files = connector("OffloadingConnector", spec_name="FSOffloadingSpec", root_dir=str(tmp_path))
    tiers = multi(offload(block_size=None, blocks_per_chunk=3), files)
    config = multi(ours(producer("NixlConnector")), connector("LMCacheConnectorV1"), ours(tiers))
    result = result_of(config, name)
    assert isinstance(result, report.Passed), result


def test_a_live_engines_ports_and_files_are_left_alone(conform, start, tmp_path, monkeypatch):
    folder = tmp_path / "store"
    start(model.FULL, store(folder)).serve(text(333))

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(port))
        handoff = producer(port=port, first_rank_port=port, peers=[f"127.0.0.1:{port}"])
        valkey = store(f"valkey://:secret@127.0.0.1:{port}")
        config = ours(multi(handoff, store(f"FILE://{folder}"), valkey))
        runs = [conform(config, "--only", case) for case in ("k04", "k14")]
        taken.setblocking(False)
        with pytest.raises(BlockingIOError):
            taken.accept()
    assert contents() == before
    for status, output, errors in runs:
        assert (status, output.splitlines()[-1]) == (0, "1 passed, 0 failed, 1 skipped")
        assert "skipped: its valkey server is written to only with --live-stores" in output
        assert "secret" not in output + errors


def test_live_stores_are_written_to_under_new_keys_and_never_damaged(conform, tmp_path):
    with Valkey(tmp_path) as valkey:
        valkey.start()
        config = ours(store(valkey.url))
        # Each run requires a miss first, so the second shows that its keys are new.
        runs = [conform(config, "--live-stores", "--only", "k02_a_pre") for _ in range(2)]
        _, damage, _ = conform(config, "--live-stores", "--only", "k14")
        objects = valkey.count_objects()
    assert [output.splitlines()[-1] for _, output, _ in runs] == [
        "1 passed, 0 failed, 0 skipped"
    ] * 2
    assert "skipped: the config has no store in a directory" in damage
    assert objects > 0


def loads_into_other_blocks(monkeypatch):
    admit, tables = Connector.update_state_after_alloc, Blocks.tables

    def with_reversed_tables(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Blocks, "tables", lambda *it: [table[::-1] for table in tables(*it)])
            admit(*arguments)

    monkeypatch.setattr(Connector, "update_state_after_alloc", with_reversed_tables)


def never_saves(monkeypatch):
    add = ConnectorScheduler.add

    def without_saves(self, request):
        request.kv_transfer_params = {"max_offload_tokens": 0}
        add(self, request)

    monkeypatch.setattr(ConnectorScheduler, "add", without_saves)


def never_unpins(monkeypatch):
    monkeypatch.setattr(Blocks, "unpin", lambda *_: None)


def ignores_salts(monkeypatch):
    read = Prompts.read
    monkeypatch.setattr(Prompts, "read", lambda *args: replace(read(*args), salt=None))


def counts_nothing(monkeypatch):
    monkeypatch.setattr(ConnectorScheduler, "take_samples", lambda _: [])


@pytest.mark.parametrize(
    ("flaw", "case", "rule", "seen"),
    [
        (loads_into_other_blocks, "k07", "K7", "has wrong KV for"),
        (never_saves, "k07", "K7", "0 of 333 tokens were loaded, and not 320"),
        (never_unpins, "k09", "K2", "the decoder is idle, and 7 of its blocks are in use"),
        (ignores_salts, "k10_a_salt", "K10", "has wrong KV for 320 tokens"),
        (counts_nothing, "k09", "K16", "and kvrelay (0, 0, 0)"),
    ],
)
def test_a_flawed_connector_fails(conform, monkeypatch, flaw, case, rule, seen):
    flaw(monkeypatch)
    status, output, _ = conform(ours(multi(offload(), consumer())), "--only", case, "--json")
    found = json.loads(output)
    [failure] = found.pop("cases")
    assert (status, found) == (1, {"passed": 0, "failed": 1, "skipped": 0})
    assert list(failure) == [
        "name",
        "about",
        "outcome",
        "rule",
        "link",
        "seen",
        "setup",
        "seed",
        "events",
    ]
    assert (failure["rule"].split()[0], seen in failure["seen"]) == (rule, True), failure


def test_a_failure_is_printed_as_the_rust_command_prints_one(conform, monkeypatch):
    never_saves(monkeypatch)
    assert conform(ours(offload()), "--only", "k07", "--seed", "7")[:2] == (
        1,
        """\
k07_a_prompt_hits_again  FAILED: The tiers serve a prompt that vLLM's own cache has lost
  rule:   K7 Faithful saves (docs/contract.md#k7-faithful-saves)
  seen:   0 of 333 tokens were loaded, and not 320 to 332
  setup:  dense cache
  seed:   7
  events:
       1. start the engine with tp=4, layout=LBNHC
       2. serve 333 tokens on the engine
       3. empty the prefix cache of the engine
       4. serve 333 tokens on the engine

0 passed, 1 failed, 0 skipped
""",
    )


def test_the_manual_has_each_rule_and_each_case():
    contract = (ROOT / "docs/contract.md").read_text()
    assert all(f"## K{number} {title}\n" in contract for number, title in report.RULES.items())
    page = (ROOT / "docs/vllm-conformance.md").read_text()
    assert [case.name for case in CASES if f"| `{case.name}` | {case.about} |" not in page] == []


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "cannot read"),
        (b"{", "is not JSON: Expecting property name"),
        (b"\xff\xfe\xfd", "is not JSON"),
        ([], "must hold the JSON of --kv-transfer-config"),
        (connector("NoSuchConnector"), "Unsupported connector type: NoSuchConnector"),
        (ours(offload(cpu_bytes_to_us=1)), "cpu_bytes_to_us"),
        (ours(offload(lookup_timeout_s="soon")), "lookup_timeout_s"),
        (ours(connector("TcpConector")), "The nearest is TcpConnector"),
        (ours(multi(offload(), 3)), "connectors[1]: it must be an object with a connector's name"),
        (multi(ours(offload()), {"kv_connector": []}), "connectors[1]: it must be an object"),
        (ours(store("/dev/null/store")), "cannot make a folder for the store in `/dev/null/store`"),
        (ours(offload()) | {"kv_role": "both"}, "vLLM refuses it: kv_role"),
        (ours(offload()) | {"kv_conector": 1}, "vLLM refuses it: kv_conector"),
        (multi(connector("NixlConnector"), ours(consumer())), "would answer the same requests"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(conform, config, cause):
    status, output, errors = conform(config)
    assert (status, output) == (2, "")
    assert "config.json" in errors and cause in errors


def test_traffic_that_loads_nothing_does_not_pass():
    result = result_of(ours(offload(block_size=512)), "k03", setups.DENSE)
    assert result == report.Skipped("the config loaded nothing for the traffic's short prompts")


def test_only_must_name_a_case(conform):
    status, _, errors = conform(ours(offload()), "--only", "k99")
    assert (status, errors) == (2, "error: --only: no case has `k99` in its name\n")


def test_the_command_runs_without_pytest_and_prints_only_its_report(tmp_path):
    (tmp_path / "pytest.py").write_text("raise ImportError('the wheel does not depend on pytest')")
    (tmp_path / "config.json").write_text(json.dumps(ours(offload())))
    # The command must choose vLLM's platform by itself.
    env = {name: value for name, value in os.environ.items() if name != "VLLM_TARGET_DEVICE"}
    env |= {"PYTHONPATH": f"{tmp_path}:{ROOT / 'python'}", "VLLM_LOGGING_LEVEL": "INFO"}
    command = [sys.executable, "-m", "kvrelay.vllm", "conform", "config.json", "--json"]
    run = subprocess.run([*command, "--only=k02"], cwd=tmp_path, env=env, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    skipped, passed = json.loads(run.stdout)["cases"]
    assert (skipped["outcome"], skipped["reason"]) == (
        "skipped",
        "the config has no handoff connector",
    )
    assert (passed["outcome"], passed["setups"]) == ("passed", 2)
    assert passed["bytes_verified"] > 0
