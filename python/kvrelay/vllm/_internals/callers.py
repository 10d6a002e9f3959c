"""Finds vLLM's scheduler and model runner by walking up the call stack of a hook.

vLLM never passes those objects to a connector.
"""

import inspect
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


def calling_scheduler() -> Any:
    """The vLLM `Scheduler` that is calling the current hook.

    It is None on a worker, and in the hooks that vLLM's engine core calls directly.
    """
    return _nearest(lambda kind: issubclass(kind, Scheduler))


def calling_model_runner() -> Any:
    return _nearest(lambda kind: hasattr(kind, "get_model"))


def _nearest(is_wanted: Callable[[type], bool]) -> Any:
    """The `self` of the innermost calling method whose class satisfies `is_wanted`, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if is_wanted(type(caller)):
            return caller
        frame = frame.f_back
    return None
