#!/usr/bin/env python3
"""Checks and times kvrelay on this machine's GPU, and stops within eight minutes.

The exit status is 0 only if every step has passed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
GPU = [str(BUNDLE / "kvrelay"), "gpu", "--json"]
TORCH = [sys.executable, str(BUNDLE / "torch_checks.py")]
# Each step's command, and its limit in seconds. The copies run with only one of the kit's cases,
# so that their figures outlive a hang in any other.
STEPS = {
    "copies": ([*GPU, "--only", "k07_a_prompt_hits_again"], 60),
    "torch_streams": ([*TORCH, "streams"], 60),
    "torch_virtual_memory": ([*TORCH, "virtual_memory"], 40),
    "torch_graphs": ([*TORCH, "graphs"], 40),
    "torch_forward_pass": ([*TORCH, "forward_pass"], 40),
    "kit": ([*GPU, "--mib", "1"], 220),
}
LOG_CHARACTERS = 4000


def last_lines(log: bytes) -> str:
    return log.decode(errors="replace")[-LOG_CHARACTERS:]


def run_step(command: list[str], limit: int, environment: dict[str, str]) -> dict:
    """Each step is a process, so a crash or a hang ends only that step."""
    began = time.monotonic()
    try:
        # A step that is killed cannot delete its shared memory.
        with tempfile.TemporaryDirectory(dir="/dev/shm") as mount:
            environment = environment | {"KVRELAY_BUNDLE_MOUNT": mount}
            ended = subprocess.run(command, env=environment, capture_output=True, timeout=limit)
    except subprocess.TimeoutExpired as error:
        return {"status": "timed out", "seconds": limit, "log": last_lines(error.stderr or b"")}
    except OSError as error:
        return {"status": "failed", "log": str(error)}
    try:
        result = json.loads(ended.stdout)
    except ValueError:
        result = None
    status = "failed" if ended.returncode or result is None else "passed"
    return {
        "status": "skipped" if status == "passed" and "skipped" in result else status,
        "exit_status": ended.returncode,
        "seconds": round(time.monotonic() - began, 1),
        "result": result,
        "log": last_lines(ended.stderr),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default="kvrelay-gpu-report.json")
    path, report = parser.parse_args().report, {}
    with tempfile.TemporaryDirectory() as unpacked:
        # The machine may lack pip.
        for wheel in BUNDLE.glob("kvrelay-*.whl"):
            zipfile.ZipFile(wheel).extractall(unpacked)
        paths = filter(None, [unpacked, os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        for name, (command, limit) in STEPS.items():
            report[name] = run_step(command, limit, environment)
            path.write_text(json.dumps(report, indent=2))
            print(f"{name:24}{report[name]['status']}", flush=True)
    print(f"The report is {path}")
    sys.exit(any(step["status"] != "passed" for step in report.values()))


if __name__ == "__main__":
    main()
