"""Takes the place of another project's connector among the children of vLLM's MultiConnector.

The real one would use its own ports and servers, and expect a real model. This one has no KV. It
takes any name, because kvrelay refuses some siblings by their names.
"""

import functools
from typing import Any

from kvrelay.vllm._internals.connector import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


class _Nothing(KVConnectorMetadata):
    pass


class WithoutHma(KVConnectorBase_V1):
    def get_num_new_matched_tokens(self, request: Any, *_: Any) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, *_: Any) -> Any:
        return _Nothing()

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    set_xfer_handshake_metadata_pp_aware = wait_for_layer_load = save_kv_layer = _ignore
    update_state_after_alloc: Any = _ignore
    start_load_kv: Any = _ignore
    wait_for_save: Any = _ignore


class _StandIn(WithoutHma, SupportsHMA):
    def request_finished_all_groups(self, *_: Any) -> tuple[bool, None]:
        return False, None


@functools.cache
def __getattr__(name: str) -> type:
    if name.startswith("_"):
        raise AttributeError(name)
    return type(name, (_StandIn,), {})
