"""Takes the place of another project's connector among the children of vLLM's MultiConnector.

The real one would use its own ports and servers, and expect a real model. This one has no KV. It
takes any name, because kvrelay refuses some siblings by their names.
"""

import functools
from typing import Any

from kvrelay.vllm._internals.connector import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


class _Nothing(KVConnectorMetadata):
    pass


class _StandIn(KVConnectorBase_V1, SupportsHMA):
    def get_num_new_matched_tokens(self, *_: Any) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, *_: Any) -> _Nothing:
        return _Nothing()

    def request_finished_all_groups(self, *_: Any) -> tuple[bool, None]:
        return False, None

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    set_xfer_handshake_metadata_pp_aware = update_state_after_alloc = _ignore
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _ignore


@functools.cache
def __getattr__(name: str) -> type:
    if name.startswith("_"):
        raise AttributeError(name)
    return type(name, (_StandIn,), {})
