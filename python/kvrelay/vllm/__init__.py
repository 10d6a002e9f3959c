"""kvrelay's connectors for vLLM.

Add `"kv_connector_module_path": "kvrelay.vllm"` to `--kv-transfer-config`.
"""

import inspect
from typing import NoReturn

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

import kvrelay
from kvrelay.vllm._config import unknown_connector as _unknown_connector
from kvrelay.vllm._connector import Connector as _Connector

__all__ = [
    "MultiConnector",
    "NixlConnector",
    "NixlPullConnector",
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "StoreConnector",
    "TcpConnector",
]


class MultiConnector(_Connector):
    """A stack of kvrelay's connectors, in order of preference."""


class NixlConnector(_Connector):
    """Prefill-to-decode handoff over NIXL."""


class NixlPullConnector(_Connector):
    """vLLM's other name for `NixlConnector`."""


class TcpConnector(_Connector):
    """Prefill-to-decode handoff over TCP."""


class OffloadingConnector(_Connector):
    """A tier in host memory."""


class SimpleCPUOffloadConnector(_Connector):
    """A tier in host memory or a directory, with the keys of vLLM's connector of this name."""


class StoreConnector(_Connector):
    """A tier in a directory, Valkey or S3."""


def __getattr__(name: str) -> NoReturn:
    # vLLM's factory replaces an AttributeError with its own message, so it gets our error, which
    # lists the valid names. Any other caller, such as `hasattr` or an import, relies on getting an
    # AttributeError.
    frame = inspect.currentframe()
    caller = frame.f_back if frame else None
    if caller and caller.f_globals.get("__name__") == KVConnectorFactory.__module__:
        raise _unknown_connector(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _register(name: str) -> None:
    # A vendor's wheel may link more connectors than those above. Give each a class.
    globals().setdefault(name, type(name, (_Connector,), {"__module__": __name__}))
    # vLLM looks a MultiConnector's children up in its own registry, to see that they support HMA.
    if name not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(name, __name__, name)


for _name in kvrelay.connectors():
    _register(_name)
