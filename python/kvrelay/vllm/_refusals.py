"""Ends one request with an error, whatever `kv_load_failure_policy` says."""

from typing import Any
from weakref import WeakKeyDictionary

from kvrelay.vllm._internals.requests import allow_waiting
from kvrelay.vllm._internals.scheduler import fail_waiting_request


class Refusals:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._reasons: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    def add(self, request: Any, reason: str) -> None:
        self._reasons[request] = f"kvrelay: {reason}"

    def end_if_refused(self, request: Any) -> bool:
        """Has vLLM fail the request if it was refused, and returns whether it was.

        Call it from a lookup. If it returns True, the lookup must return None, so that the request
        stays in the waiting queue.
        """
        reason = self._reasons.get(request)
        if reason is None:
            return False
        allow_waiting(request)
        fail_waiting_request(self._scheduler, request.request_id, reason)
        return True
