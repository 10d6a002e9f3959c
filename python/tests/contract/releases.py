"""Marks for the tests that need an ability which an older release of vLLM lacks."""

import importlib.util

import pytest
from vllm.distributed.kv_transfer.kv_connector import utils
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvrelay.vllm import _releases
from kvrelay.vllm._internals.media import UUID_PREFIX
from kvrelay.vllm._internals.probes import version_number

IS_NEWEST = _releases.release() == "{}.{}".format(*_releases.NEWEST)
COUNTS_HITS_BY_SOURCE = importlib.util.find_spec("vllm.v1.metrics.cache_hit_source") is not None
TELLS_CLIENTS_WHY = version_number() >= (0, 33)
PIPELINES_ASYNCHRONOUSLY = version_number() >= (0, 34)
"""Older releases refuse PP with async scheduling, on the CPU's model runner."""
HASHES_LOOKAHEAD = hasattr(KVConnectorBase_V1, "supports_lookahead_block_hashes")

newest_only = pytest.mark.skipif(not IS_NEWEST, reason="it is about the newest vLLM's source")
needs_position_deltas = pytest.mark.skipif(
    not hasattr(utils, "get_transferred_mrope_position_delta"),
    reason="this vLLM passes no M-RoPE position delta to a decoder",
)


def by_source(**tokens):
    """What `Engine.hit_sources` must be. vLLM 0.31 has no such count, so there it must be empty."""
    return tokens if COUNTS_HITS_BY_SOURCE else {}


def uuid(name):
    """A client's uuid, or vLLM's counter, as it reaches the scheduler."""
    return f"{UUID_PREFIX or ''}{name}"


def content_hash(digit):
    return ("content:" if UUID_PREFIX else "") + digit * 64
