"""Runs each row in a process of its own, and reports medians."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import child
import scaling

# The ratio that each row is to reach.
TARGETS = {
    "scheduler_2k": 25,
    "scheduler_32k": 25,
    "scheduler_in_vllm_32k": 5,
    "offload_save": 0.9,
    "offload_load": 0.9,
    "offload_load_busy": 0.8,
    "reshape": 0.9,
    "transpose": 0.7,
    "nixl_equal": 0.9,
    "nixl_resharded": 4,
    "tcp_equal": 0.85,
    "streamed_ttft": 1.6,
    "streamed_ttft_unlimited": 1,
    "shm_load": 0.9,
    "directory_load": 0.7,
    "directory_load_cold": 0.85,
    "valkey_load": 0.8,
    "s3_load": 0.8,
    "python_store_load": 0.8,
    "vllm_handoff_ttft": 1.2,
    "vllm_offload_ttft": 2,
    "vllm_streamed_ttft": 1.5,
}
# These run whole vLLM servers, in an environment of their own.
PEER_ROWS = ("vllm_handoff_ttft", "vllm_offload_ttft", "vllm_streamed_ttft")
ROOT = Path(__file__).parents[1]


def peer_command(row: str) -> list[str | Path]:
    if subprocess.run([ROOT / "scripts/setup-python", "peers"], stdout=sys.stderr).returncode:
        raise child.Failed(f"the environment for the row {row} cannot be installed")
    return [ROOT / ".tools/vllm-peers/bin/python", ROOT / "bench/vllm_ttft.py", row]


def measure(program: str, row: str) -> dict[str, float]:
    """`ours` and `baseline` are seconds, and a `ratio` above 1 means that we are faster."""
    command = peer_command(row) if row in PEER_ROWS else [program, row]
    if row.startswith("scheduler"):
        command[:0] = [
            os.environ["KVRELAY_PYTHON"],
            str(Path(__file__).with_name("vllm_scheduler.py")),
        ]
    if row == "python_store_load":
        command = [os.environ["KVRELAY_PYTHON"], ROOT / "bench/python_store.py"]
    if "streamed" in row:
        command[:0] = [ROOT / "bench/linked"]
    rounds = child.figures(command, f"the row {row}")
    ours, baseline = (statistics.median(rounds[side]) for side in ("ours", "baseline"))
    return {"ours": ours, "baseline": baseline, "ratio": baseline / ours, "target": TARGETS[row]}


def line(row: str, result: dict[str, float]) -> str:
    ours, baseline = (result[side] * 1e3 for side in ("ours", "baseline"))
    missed = "  missed" if result["ratio"] < result["target"] else ""
    return f"{row:24}{ours:10.3f}{baseline:10.3f}{result['ratio']:8.2f}{result['target']:8}{missed}"


def finish(results: dict[str, dict], as_json: bool) -> None:
    """Exits with status 1 if a row has failed, once the other rows have been printed."""
    if as_json:
        print(json.dumps(results, indent=2))
    if errors := [result["error"] for result in results.values() if "error" in result]:
        sys.exit("\n".join(errors))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("program", help=argparse.SUPPRESS)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(TARGETS)}")
    parser.add_argument("--json", action="store_true", help="print one object, keyed by row")
    parser.add_argument("--peers", action="store_true", help="add the rows with vLLM's servers")
    parser.add_argument("--scaling", action="store_true", help="instead: idle cost, and growth")
    arguments = parser.parse_intermixed_args()

    def say(text: str) -> None:
        if not arguments.json:
            print(text, flush=True)

    if arguments.scaling:
        if arguments.rows or arguments.peers:
            parser.error("--scaling takes no rows")
        finish(scaling.measure(arguments.program, say), arguments.json)
        return
    if unknown := [row for row in arguments.rows if row not in TARGETS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(TARGETS)}")

    rows = arguments.rows or [row for row in TARGETS if row not in PEER_ROWS]
    if arguments.peers:
        rows += [row for row in PEER_ROWS if row not in rows]
    say(f"{'ms':24}{'ours':>10}{'baseline':>10}{'ratio':>8}{'target':>8}")
    results = {}
    for row in rows:
        try:
            results[row] = measure(arguments.program, row)
            say(line(row, results[row]))
        except child.Failed as failure:
            results[row] = {"error": str(failure)}
            say(f"{row:24}{'failed':>10}")
    finish(results, arguments.json)


if __name__ == "__main__":
    main()
