"""`scripts/bench`'s report, around a stand-in for the program that takes the measurements."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[3] / "bench/run.py"
PROGRAM = """#!/bin/sh
case "$*" in
  reshape | "scaling idle" | "scaling pins"*) exit 3 ;;
  transpose) echo done ;;
  scaling*) echo '{"seconds": 1, "bytes": 2, "one_more_seconds": 3}' ;;
  *) echo '{"ours": [1, 2, 9], "baseline": [6]}' ;;
esac
"""
ROWS = ("offload_save", "reshape", "transpose", "tcp_equal")


@pytest.fixture
def bench(tmp_path):
    program = tmp_path / "program"
    program.write_text(PROGRAM)
    program.chmod(0o755)
    return lambda *arguments: subprocess.run(
        [sys.executable, "-B", RUN, program, *arguments], capture_output=True, text=True
    )


def test_a_failed_row_leaves_the_others_in_the_json(bench):
    run = bench("--json", *ROWS)
    rows = json.loads(run.stdout)
    assert rows["offload_save"]["ratio"] == rows["tcp_equal"]["ratio"] == 3
    assert rows["reshape"] == {"error": "the row reshape has ended with status 3"}
    assert rows["transpose"] == {"error": "the row transpose has printed no figures"}
    assert run.returncode == 1 and "reshape" in run.stderr


def test_a_failed_row_leaves_the_others_in_the_table(bench):
    run = bench(*ROWS)
    cells = [line.split()[1] for line in run.stdout.splitlines()[1:]]
    assert (cells, run.returncode) == (["2000.000", "failed", "failed", "2000.000"], 1)
    assert bench("offload_save", "tcp_equal").returncode == 0


def test_a_failed_workload_leaves_the_others(bench):
    run = bench("--json", "--scaling")
    rows = json.loads(run.stdout)
    assert [name for name in rows if "error" in rows[name]] == ["idle", "pins OffloadingConnector"]
    assert (rows["peers TcpConnector"]["whole"]["bytes"], run.returncode) == (2, 1)
