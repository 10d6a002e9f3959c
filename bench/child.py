"""Takes one measurement in a process of its own."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any


class Failed(Exception):
    """One measurement has no figures. The others can still be taken."""


def figures(command: Sequence[str | Path], what: str) -> dict[str, Any]:
    """The JSON object on the command's last line. Without one, `Failed` names `what`."""
    # On an interrupt, `subprocess.run` would kill the child before it had stopped its servers.
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        output, _ = run.communicate()
    if run.returncode:
        raise Failed(f"{what} has ended with status {run.returncode}")
    try:
        return json.loads(output.splitlines()[-1])
    except (IndexError, ValueError):
        raise Failed(f"{what} has printed no figures") from None
