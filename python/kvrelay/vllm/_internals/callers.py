"""Finds vLLM's scheduler, executor and model runner by walking up the call stack of a hook.

vLLM never passes those objects to a connector.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


def calling_scheduler() -> Any:
    """The vLLM `Scheduler` that is calling the current hook.

    It is None on a worker, and in the hooks that vLLM's engine core calls directly.
    """
    return _nearest(lambda caller: isinstance(caller, Scheduler))


def calling_model_runner() -> Any:
    return _nearest(lambda caller: hasattr(type(caller), "get_model"))


def calling_engine_core() -> Any:
    """The engine core that is calling the current hook, or None."""
    return _nearest(lambda caller: "model_executor" in getattr(caller, "__dict__", ()))


def calling_executor() -> Any:
    """The executor of the engine core that is calling the current hook, or None."""
    core = calling_engine_core()
    return core and core.model_executor


def calling_frames() -> Iterator[dict[str, Any]]:
    """The local variables of each calling function, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_locals
        frame = frame.f_back


def _nearest(is_wanted: Callable[[Any], bool]) -> Any:
    """The `self` of the innermost calling method that satisfies `is_wanted`, or None."""
    callers = (names.get("self") for names in calling_frames())
    return next(filter(is_wanted, callers), None)
