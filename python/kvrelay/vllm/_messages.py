"""The drivers' serialised messages, wrapped in the metadata classes that vLLM carries."""

from dataclasses import dataclass

from kvrelay.vllm._internals.connector import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    message: bytes


@dataclass
class Step(KVConnectorMetadata):
    message: bytes
    weight_check: int | None
    """If set, each rank is to check whether its weights have changed since start-up. The value is
    the number of the reset that caused the check.
    """
    received: list[str]
    """The requests whose loads have ended, if vLLM must hear that from its workers."""


@dataclass
class Reports(KVConnectorWorkerMetadata):
    messages: list[bytes]
    weight_checks: list[tuple[int, bool]]
    """Each rank's answer: the number of the reset, and whether its weights are unchanged."""

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.messages + other.messages, self.weight_checks + other.weight_checks)
