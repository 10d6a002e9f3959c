"""Ends one request with an error, whatever `kv_load_failure_policy` says.

vLLM gives a connector no hook for that. Its scheduler does keep the waiting requests that it will
fail at the end of the step, for grammars that do not compile, and a refused request joins them.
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
        """Call it from a lookup, which must then leave the request waiting."""
        reason = self._reasons.get(request)
        if reason is None:
            return False
        failing = self._scheduler.grammar_compile_error_reqs
        _versions.obey_lookup(request)
        if _versions.release() == "0.32":
            failing.add(request.request_id)
        else:
            from vllm.outputs import RequestError

            failing[request.request_id] = RequestError(code="kv_transfer_error", message=reason)
        return True
