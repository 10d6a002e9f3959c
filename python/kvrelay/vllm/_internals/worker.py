"""The parameters of a worker's model."""

from typing import Any

from vllm.model_executor.parameter import SharedWeightParameter


def partitions_of(weight: Any) -> list[Any] | None:
    """The tensors of a parameter that has no data of its own. None for any other parameter."""
    return list(weight.partitions.values()) if isinstance(weight, SharedWeightParameter) else None


def models_of(runner: Any) -> list[Any]:
    """The model runner's model, and its drafter's if there is one."""
    has_drafter = hasattr(runner, "get_draft_model")
    drafter = runner.get_draft_model() if has_drafter else None
    return [runner.get_model()] + ([] if drafter is None else [drafter])
