"""The parameters of a worker's model."""

from typing import Any

from vllm.model_executor.parameter import SharedWeightParameter


def partitions_of(weight: Any) -> list[Any] | None:
    """The tensors of a parameter that has no data of its own. None for any other parameter."""
    return list(weight.partitions.values()) if isinstance(weight, SharedWeightParameter) else None
