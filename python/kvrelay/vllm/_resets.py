"""After a reset, finds out from the ranks whether the weights have changed."""

from typing import Any

from kvrelay.vllm._internals.requests import allow_waiting


class WeightCheck:
    """Asks the ranks whether their weights have changed, and collects the answers.

    vLLM resets its connector before an update of the weights, and tells it nothing afterwards. The
    first lookup shows that the engine has resumed, so the ranks are asked only then. No request is
    admitted until they have all answered.
    """

    def __init__(self, ranks: int) -> None:
        self.is_due = False
        self._ranks = ranks
        self._resets = 0
        self._asked = False
        self._question: int | None = None
        self._answers: list[bool] = []
        self._deferred: dict[Any, dict[str, Any]] = {}

    def reset(self) -> None:
        self.is_due = True
        self._resets += 1
        self._asked, self._question, self._answers = False, None, []

    def defer(self, request: Any) -> None:
        """Keeps the request waiting until the check is done, and starts the check if need be.

        Call it from a lookup, which must then return None.
        """
        self._deferred.setdefault(request, {}).update(allow_waiting(request))
        if not self._asked:
            self._asked, self._question = True, self._resets

    def take_question(self) -> int | None:
        """The number of the reset to ask the ranks about in this step, if they are to be asked."""
        question, self._question = self._question, None
        return question

    def add_answers(self, answers: list[tuple[int, bool]]) -> bool | None:
        """Records the ranks' answers.

        Once every rank has answered for the latest reset, this releases the waiting requests and
        returns whether all weights are unchanged. Otherwise it returns None.
        """
        self._answers += [unchanged for reset, unchanged in answers if reset == self._resets]
        if not self.is_due or len(self._answers) < self._ranks:
            return None
        self.is_due = False
        for request, fields in self._deferred.items():
            vars(request).update(fields)
        self._deferred.clear()
        return all(self._answers)
