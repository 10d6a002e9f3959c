"""Decides whether the plugin can run in the installed release of vLLM.

This module must be importable beside any release, so it imports nothing of vLLM's at the top.
"""

import os

from kvrelay import Error
from kvrelay.vllm._internals import probes

OLDEST, NEWEST = (0, 31), (0, 36)
"""The contract tests pass on these releases, and on each one between them."""

_OVERRIDE = "KVRELAY_ALLOW_UNTESTED_VLLM"
_TESTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)


def release() -> str:
    return ".".join(probes.version().split(".")[:2])


def check() -> None:
    """Refuses a vLLM that is too old, or that lacks an internal which the plugin relies on."""
    number = probes.version_number()
    # A build from a shallow clone calls itself 0.1, whatever it holds.
    if number and number < OLDEST and os.environ.get(_OVERRIDE) != "1":
        raise Error(
            f"kvrelay supports vLLM {_TESTED}, and this is {probes.version()}. Upgrade vLLM. "
            f"For a build from source whose version number is wrong, set {_OVERRIDE}=1"
        )
    if failed := probes.failures():
        raise Error(
            f"kvrelay cannot run in vLLM {probes.version()}: {'; '.join(failed)}. "
            f"Upgrade kvrelay, or install one of vLLM {_TESTED}"
        )


def warn_if_untested() -> None:
    from kvrelay.vllm._log import logger

    number = probes.version_number()
    if not (number and OLDEST <= number <= NEWEST):
        logger.warning_once(
            "kvrelay has been tested with vLLM %s, and this is %s. It has all that kvrelay relies "
            "on. To check the bytes that your config loads, run "
            "`python -m kvrelay.vllm conform CONFIG.json`",
            _TESTED,
            probes.version(),
        )
