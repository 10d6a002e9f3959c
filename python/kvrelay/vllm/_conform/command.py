"""The command line. It imports vLLM only once the arguments and the file have been read."""

import argparse
import importlib.util
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from kvrelay import Error
from kvrelay.vllm import _releases
from kvrelay.vllm._conform import report
from kvrelay.vllm._harness import platform
from kvrelay.vllm._internals import probes

_FAULT_FOUND, _REFUSED = 1, 2


def main(arguments: list[str], output: TextIO) -> int:
    """Writes the report to `output`, and returns the exit status."""
    with redirect_stdout(output):
        options = _parser().parse_args(arguments)
    try:
        cases = _conform(options)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return _REFUSED
    print(report.as_json(cases) if options.json else report.as_text(cases), file=output)
    return _FAULT_FOUND if report.counts(cases)["failed"] else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m kvrelay.vllm")
    about = "Runs a config on the installed vLLM's scheduler, with a model that checks every byte."
    conform = parser.add_subparsers(dest="command", required=True).add_parser(
        "conform", help=about, description=about
    )
    conform.add_argument("config", type=Path, help="a file with the JSON of --kv-transfer-config")
    conform.add_argument("--json", action="store_true", help="print the report as JSON")
    conform.add_argument(
        "--only", metavar="TEXT", default="", help="run only the cases whose names contain this"
    )
    conform.add_argument(
        "--seed", metavar="N", type=int, default=0, help="choose the tokens and the random traffic"
    )
    conform.add_argument(
        "--live-stores",
        action="store_true",
        help="write to the config's Valkey, S3 and other servers, and not to a temporary directory",
    )
    conform.add_argument(
        "--black-box",
        action="store_true",
        help="run the cases for any connector on the config as it is, with its own servers and "
        "folders. This is the default for a config that has none of kvrelay's connectors",
    )
    return parser


def _conform(options: argparse.Namespace) -> list[report.CaseReport]:
    config = _read(options.config)
    if importlib.util.find_spec("vllm") is None:
        raise Error(f"vLLM is not installed for {sys.executable}")
    platform.set_environment()
    _releases.check()
    try:
        platform.use_cpu()
        from kvrelay.vllm._conform import isolation, kit
        from kvrelay.vllm._conform.black_box import kit as black_box
    except ImportError as cause:
        raise Error(
            f"this command cannot drive the scheduler of vLLM {probes.version()}: {cause}. "
            "Upgrade kvrelay"
        ) from cause
    try:
        if options.black_box or not any(node.is_ours for node in isolation.nodes(config)):
            return black_box.run(config, options.only, options.seed)
        runner = kit.Kit(config, seed=options.seed, live_stores=options.live_stores)
    except Error as error:
        raise Error(f"{options.config}: {error}") from error
    return [*runner.left_out(), *map(runner.run, kit.cases_with(options.only))]


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as cause:
        raise Error(f"cannot read {path}: {cause.strerror}") from cause
    except (ValueError, RecursionError) as cause:
        raise Error(f"{path} is not JSON: {cause}") from cause
    if not (isinstance(config, dict) and isinstance(config.get("kv_connector"), str)):
        raise Error(
            f"{path}: it must hold the JSON of --kv-transfer-config, which is an object with a "
            "connector's name in `kv_connector`"
        )
    return config
