"""vLLM's own `MultiConnector`, as one of its children sees it."""

from collections.abc import Iterator
from typing import Any

from vllm.distributed import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from kvrelay.vllm._internals.callers import calling_executor, calling_frames
from kvrelay.vllm._internals.connector import KVConnectorBase_V1


def engine_config(connector: Any) -> Any:
    """The engine's own `VllmConfig` if MultiConnectors alone are building `connector`, or None.

    Call it from the connector's constructor.
    """
    callers = (names.get("self") for names in calling_frames())
    parents = [it for it in callers if isinstance(it, KVConnectorBase_V1) and it is not connector]
    is_child = parents and all(isinstance(parent, MultiConnector) for parent in parents)
    return parents[-1]._vllm_config if is_child else None


def leaves(connector: Any) -> list[Any]:
    """The children of a MultiConnector in order, through nested ones. Any other is its own leaf."""
    if not isinstance(connector, MultiConnector):
        return [connector]
    return [leaf for child in connector.sub_connectors for leaf in leaves(child)]


def tracks_loads_on_workers(connector: Any) -> bool:
    """Whether a MultiConnector keeps a record of each load until its workers report the end.

    It does with `"load_policy": "range_aware"`, which vLLM has from 0.36 on.
    """
    return isinstance(connector, MultiConnector) and (
        getattr(connector, "_range_load", False)
        or any(map(tracks_loads_on_workers, connector.sub_connectors))
    )


def sibling_configs() -> Iterator[tuple[Any, Any]]:
    """The class and the `VllmConfig` of each child of the MultiConnector class that is calling."""
    for names in calling_frames():
        parent: Any = names.get("cls")
        if MultiConnector in getattr(parent, "__mro__", ()):
            yield from parent._get_connector_classes_and_configs(names["vllm_config"])


def call_on_workers(position: int, method: str) -> list[Any] | None:
    """Calls a method of each worker's leaf at `position`, and returns the results in rank order.

    Call it from a hook that vLLM's engine core calls. Elsewhere it returns None.
    """
    executor = calling_executor()
    if executor is None:
        return None
    return list(executor.collective_rpc(_call_leaf, args=(position, method)))


def _call_leaf(_worker: Any, position: int, method: str) -> Any:
    return getattr(leaves(kv_transfer.get_kv_transfer_group())[position], method)()
