"""After a reset, finds out from the ranks whether the weights have changed."""

from typing import Any

from kvrelay.vllm import _versions


class WeightCheck:
    """vLLM resets its connector before an update of the weights, and says nothing after it. The
    first lookup shows that the engine has resumed, so the ranks are asked only then. Until they
    have answered, no request is admitted."""

    def __init__(self, ranks: int) -> None:
        self.is_due = False
        self._ranks = ranks
        self._resets = 0
        self._asked = False
        self._question: int | None = None
        self._answers: list[bool] = []
        self._held: dict[Any, dict[str, Any]] = {}

    def reset(self) -> None:
        self.is_due = True
        self._resets += 1
        self._asked, self._question, self._answers = False, None, []

    def hold(self, request: Any) -> None:
        """Call it from a lookup, which must then leave the request waiting."""
        self._held.setdefault(request, _versions.obey_lookup(request))
        if not self._asked:
            self._asked, self._question = True, self._resets

    def take_question(self) -> int | None:
        question, self._question = self._question, None
        return question

    def take_in(self, answers: list[tuple[int, bool]]) -> bool | None:
        """Once every rank has answered for the last reset: whether all have the loaded weights."""
        self._answers += [unchanged for reset, unchanged in answers if reset == self._resets]
        if not self.is_due or len(self._answers) < self._ranks:
            return None
        self.is_due = False
        for request, fields in self._held.items():
            vars(request).update(fields)
        self._held.clear()
        return all(self._answers)
