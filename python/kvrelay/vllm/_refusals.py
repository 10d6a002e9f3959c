"""Ends one request with an error, whatever `kv_load_failure_policy` says.

vLLM gives a connector no hook for that. But its scheduler keeps a collection of waiting requests
whose grammars did not compile, and fails them at the end of the step. A refused request is added to
that collection.
"""

from typing import Any
from weakref import WeakKeyDictionary

from kvrelay.vllm import _versions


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
        failing = self._scheduler.grammar_compile_error_reqs
        _versions.allow_waiting(request)
        if _versions.release() == "0.32":
            failing.add(request.request_id)
        else:
            from vllm.outputs import RequestError

            failing[request.request_id] = RequestError(code="kv_transfer_error", message=reason)
        return True
