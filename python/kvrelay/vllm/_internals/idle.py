"""Makes an idle engine core send its stats to the frontend, which vLLM does only after a step."""

from typing import Any

from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc

from kvrelay.vllm._internals.callers import calling_engine_core


def calling_busy_loop() -> Any:
    """The calling engine core if it has a loop of its own, as in `vllm serve`, or else None."""
    core = calling_engine_core()
    return core if isinstance(core, EngineCoreProc) else None


def send_stats_when_idle(core: Any) -> None:
    """Call it from any thread. It does nothing while the core is still being built.

    No step is run, so the workers are left alone, also while they sleep.
    """
    callbacks = getattr(core, "_idle_state_callbacks", None)
    if callbacks is not None and _send_stats not in callbacks:
        callbacks.append(_send_stats)
        core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))


def _send_stats(core: Any) -> None:
    of_connector = core.scheduler.connector.get_kv_connector_stats()
    if of_connector is None or of_connector.is_empty():
        return
    if stats := core.scheduler.make_stats(None, of_connector):
        core.output_queue.put_nowait((0, EngineCoreOutputs(scheduler_stats=stats)))
