"""Installs store packages into a folder, and runs the `kvrelay` command with them."""

import os
import subprocess
import sys
from pathlib import Path

PYTHON = Path(__file__).parents[1]
EXAMPLE = PYTHON.parent / "examples/python-store"


def install(site, package, schemes, source=None):
    """As pip would. `schemes` maps each scheme to its `module:Class`."""
    info = site / f"{package}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    points = "".join(f"{scheme} = {target}\n" for scheme, target in schemes.items())
    (info / "entry_points.txt").write_text(f"[kvrelay.stores]\n{points}")
    if source:
        (site / f"{package}.py").write_text(source)


def environment(site):
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [site, PYTHON, EXAMPLE]))}


def kvrelay(site, *arguments):
    command = [sys.executable, "-m", "kvrelay", *map(str, arguments)]
    return subprocess.run(command, env=environment(site), capture_output=True, text=True)
