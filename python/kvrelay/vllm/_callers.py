"""Finds objects of vLLM's that it never hands to a connector, among the callers of a hook."""

import inspect
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


def calling_scheduler() -> Any:
    """None on a worker, and for the hooks that vLLM's engine core calls itself."""
    return _nearest(lambda kind: issubclass(kind, Scheduler))


def calling_model_runner() -> Any:
    return _nearest(lambda kind: hasattr(kind, "get_model"))


def _nearest(is_wanted: Callable[[type], bool]) -> Any:
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if is_wanted(type(caller)):
            return caller
        frame = frame.f_back
    return None
