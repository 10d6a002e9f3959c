"""Moves and keeps the KV cache of an LLM inference engine.

`kvrelay.vllm` and `kvrelay.sglang` are those engines' plugins. `kvrelay.engine` is for any other.
"""

from kvrelay import _store_plugins
from kvrelay._native import Error, __version__, connectors

__all__ = ["Error", "__version__", "connectors"]

_store_plugins.register_installed()
