"""vLLM's connector interface: its base classes, its factory and its logger."""

from typing import Any

from vllm.config import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.logger import init_logger

__all__ = [
    "KVConnectorBase_V1",
    "KVConnectorFactory",
    "KVConnectorHandshakeMetadata",
    "KVConnectorMetadata",
    "KVConnectorPromMetrics",
    "KVConnectorStats",
    "KVConnectorTransferResults",
    "KVConnectorWorkerMetadata",
    "SupportsHMA",
    "cache_access",
    "hit_sources",
    "init_logger",
    "register_name",
]


def register_name(name: str, module: str, class_name: str) -> None:
    """Adds a connector to vLLM's registry, unless vLLM has its own of that name."""
    if name not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(name, module, class_name)


def cache_access(registers: bool) -> Any:
    """The answer to `kv_cache_access`, a hook that vLLM has from 0.34 on."""
    access = kv_transfer.KVCacheAccess
    return access.REGISTERS if registers else access.IN_PROCESS


def hit_sources(tokens: dict[str, int]) -> dict[Any, int]:
    """The answer to `get_external_cache_hit_sources`, a hook that vLLM has from 0.32 on.

    `tokens` is keyed by the names of `CacheHitSource`'s members.
    """
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    return {CacheHitSource[name]: count for name, count in tokens.items()}
