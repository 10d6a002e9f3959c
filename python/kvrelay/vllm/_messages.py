"""The drivers' messages, in the envelopes that vLLM carries."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    message: bytes


@dataclass
class Step(KVConnectorMetadata):
    message: bytes
    weight_check: int | None
    """The number of a reset, after which each rank is to say whether its weights have changed."""


@dataclass
class Reports(KVConnectorWorkerMetadata):
    messages: list[bytes]
    weight_checks: list[tuple[int, bool]]
    """From each rank: the number of the reset, and whether the weights are those it loaded."""

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.messages + other.messages, self.weight_checks + other.weight_checks)
