"""Takes the driver's metrics for vLLM, and has them sent also while the engine has no requests."""

import threading
from collections.abc import Callable
from typing import Any

from kvrelay._metrics import Sample
from kvrelay.vllm._internals import idle

_INTERVAL_S = 0.25


class Samples:
    def __init__(self, take_from_driver: Callable[[], list[Sample]], engine_core: Any) -> None:
        """Without an `engine_core`, samples are sent only with steps."""
        self._take_from_driver = take_from_driver
        self._unsent: list[Sample] = []
        # A gauge's samples must keep their order.
        self._lock = threading.Lock()
        self._closed = threading.Event()
        if engine_core is not None:
            threading.Thread(
                target=self._watch, args=(engine_core,), name="kvrelay-metrics", daemon=True
            ).start()

    def take(self) -> list[Sample]:
        with self._lock:
            samples, self._unsent = self._unsent + self._take_from_driver(), []
        return samples

    def close(self) -> None:
        self._closed.set()

    def _watch(self, engine_core: Any) -> None:
        while not self._closed.wait(_INTERVAL_S):
            with self._lock:
                # While one batch waits for vLLM, later samples stay in the driver, which merges
                # them. So `_unsent` cannot grow.
                self._unsent = self._unsent or self._take_from_driver()
                is_due = bool(self._unsent)
            if is_due:
                idle.send_stats_when_idle(engine_core)
