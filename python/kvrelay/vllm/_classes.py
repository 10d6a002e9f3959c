"""The classes that vLLM finds in `kvrelay.vllm`: one for each connector's name."""

import kvrelay
from kvrelay.vllm._connector import Connector
from kvrelay.vllm._internals.connector import register_name

_MODULE = "kvrelay.vllm"


class MultiConnector(Connector):
    """A stack of kvrelay's connectors, in order of preference."""


class NixlConnector(Connector):
    """Prefill-to-decode handoff over NIXL."""


class NixlPullConnector(Connector):
    """vLLM's other name for `NixlConnector`."""


class NixlPushConnector(Connector):
    """`NixlConnector` with the `transfer_mode` push."""


class TcpConnector(Connector):
    """Prefill-to-decode handoff over TCP."""


class OffloadingConnector(Connector):
    """A tier in host memory."""


class SimpleCPUOffloadConnector(Connector):
    """A tier in host memory or a directory, with the keys of vLLM's connector of this name."""


class StoreConnector(Connector):
    """A tier in a directory, Valkey or S3."""


def register() -> dict[str, type]:
    """Makes the connectors known to vLLM, and returns their classes by name."""
    classes: dict[str, type] = {kind.__qualname__: kind for kind in Connector.__subclasses__()}
    for name in kvrelay.connectors():
        # A vendor's wheel may link more connectors than those above. Give each a class.
        if name not in classes:
            classes[name] = type(name, (Connector,), {})
        # vLLM looks a MultiConnector's children up in its registry, to see that they support HMA.
        register_name(name, _MODULE, name)
    for name, kind in classes.items():
        kind.__module__ = _MODULE
        # vLLM's MultiConnector files a child's stats under its class's `__name__`, and asks its
        # registry for the class that reads them. Under vLLM's own names it would find vLLM's.
        kind.__name__ = f"kvrelay.{name}"
        register_name(kind.__name__, _MODULE, name)
    return classes
