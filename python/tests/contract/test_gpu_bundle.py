"""The `run` of `scripts/gpu-bundle`, as far as it goes without a GPU."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import kvrelay

SOURCES = Path(__file__).parents[3] / "bench/gpu_bundle"


def test_steps_that_need_a_gpu_hide_none_of_the_others(tmp_path):
    bundle, report = shutil.copytree(SOURCES, tmp_path / "bundle"), tmp_path / "report.json"
    (bundle / "kvrelay").symlink_to(os.environ["KVRELAY_COMMAND"])
    with zipfile.ZipFile(bundle / "kvrelay-0-py3-none-any.whl", "w") as wheel:
        package = Path(kvrelay.__file__).parent
        for file in (*package.glob("*.*"), *package.glob("engine/*.py")):
            wheel.write(file, file.relative_to(package.parent))

    command = [sys.executable, bundle / "run.py", report]
    ended = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"})

    steps = json.loads(report.read_text())
    assert {name: step["status"] for name, step in steps.items()} == {
        "copies": "failed",
        "torch_streams": "passed",
        "torch_virtual_memory": "skipped",
        "torch_graphs": "skipped",
        "torch_forward_pass": "passed",
        "kit": "failed",
    }, steps
    assert ended.returncode == 1 and "CUDA" in steps["kit"]["log"]
    assert steps["torch_streams"]["result"]["shm, pages of 8 KiB"]["load_gb_per_s"] > 0
