"""kvrelay's connectors for vLLM.

Add `"kv_connector_module_path": "kvrelay.vllm"` to `--kv-transfer-config`.
"""

import functools
import inspect
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvrelay.vllm._classes import (
        MultiConnector,
        NixlConnector,
        NixlPullConnector,
        NixlPushConnector,
        OffloadingConnector,
        SimpleCPUOffloadConnector,
        StoreConnector,
        TcpConnector,
    )

__all__ = [
    "MultiConnector",
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "StoreConnector",
    "TcpConnector",
]


@functools.cache
def _load() -> None:
    """Checks the installed vLLM, and only then imports the code that relies on it."""
    from kvrelay.vllm._releases import check

    check()
    from kvrelay.vllm._classes import register

    globals().update(register())


def __getattr__(name: str) -> type:
    if not name.startswith("_"):
        _load()
        from kvrelay.vllm._config import unknown_connector
        from kvrelay.vllm._internals.connector import KVConnectorFactory

        if isinstance(kind := globals().get(name), type):
            return kind
        # vLLM's factory replaces an AttributeError with its own message, so it gets our error,
        # which lists the valid names. Any other caller, such as `hasattr` or an import, relies on
        # getting an AttributeError.
        frame = inspect.currentframe()
        caller = frame.f_back if frame else None
        if caller and caller.f_globals.get("__name__") == KVConnectorFactory.__module__:
            raise unknown_connector(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# `python -m kvrelay.vllm` must set vLLM's environment before vLLM is imported. While Python imports
# the package for that command, `sys.argv[0]` is "-m".
if not (sys.argv[:1] == ["-m"] and {__name__, f"-m{__name__}"} & {*sys.orig_argv}):
    _load()
