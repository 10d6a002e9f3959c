"""Calls a package's store class, and checks what each method returns."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar
from urllib.parse import unquote

from kvrelay._native import Error

_T = TypeVar("_T")
# The longest that an `__init__` which hangs delays the engine's start.
_START_TIMEOUT_S = 5
# From `__init__`, these mean that a person must fix the URL or the installation.
_REFUSALS = (ValueError, TypeError, ImportError)


class Backend:
    """Every method raises only `Error`, whose text names the package and the method."""

    def __init__(self, name: str, store_class: Any, url: str) -> None:
        self.name, self._class, self._url = name, store_class, url
        self._store: Any = None
        self._opening = threading.Lock()

    def has(self, method: str) -> bool:
        return callable(getattr(self._class, method, None))

    def start(self) -> None:
        """Makes the instance. A store that is down is tried again by each call."""
        opened: Future[Error | None] = Future()

        def try_to_open() -> None:
            try:
                self._instance()
            except Error as error:
                opened.set_result(error)
            else:
                opened.set_result(None)

        threading.Thread(target=try_to_open, name="kvrelay-store", daemon=True).start()
        wait([opened], _START_TIMEOUT_S)
        error = opened.result() if opened.done() else Error(f"{self.name}: `__init__` hangs")
        if error and isinstance(error.__cause__, _REFUSALS):
            raise error
        if error:
            logging.getLogger("kvrelay").warning("%s. Lookups miss until the store is back", error)

    def call(self, method: str, *arguments: Any) -> Any:
        store = self._instance()
        return self._guarded(method, lambda: getattr(store, method)(*arguments))

    def answers(
        self, method: str, asked: Sequence[Any], wanted: str, read: Callable[[Any], _T]
    ) -> list[_T | None]:
        """Calls a method that returns a list with one answer, or `None`, for each of `asked`.

        `read` converts an answer, and raises `TypeError` for one that is not what is `wanted`.
        """
        answers, problem = self.call(method, list(asked)), f"{self.name}: `{method}` returned"
        if not isinstance(answers, list | tuple):
            raise Error(f"{problem} {type(answers).__name__}, and not a list")
        if len(answers) != len(asked):
            raise Error(f"{problem} {len(answers)} answers, and not {len(asked)}")
        converted: list[_T | None] = []
        for answer in answers:
            try:
                converted.append(None if answer is None else read(answer))
            except TypeError:
                raise Error(
                    f"{problem} a list with {type(answer).__name__}, not {wanted}"
                ) from None
        return converted

    def listing(self) -> list[tuple[str, int]]:
        if not self.has("list"):
            raise Error(f"{self.name} lacks the method `list`")
        store = self._instance()
        listed: list[Any] = self._guarded("list", lambda: list(store.list()))
        for entry in listed:
            match entry:
                case (str(), int(size)) if size >= 0:
                    pass
                case _:
                    raise Error(f"{self.name}: `list` gave {entry!r:.80}, not a name and a size")
        return [(name, size) for name, size in listed]

    def _instance(self) -> Any:
        with self._opening:
            if self._store is None:
                self._store = self._guarded("__init__", lambda: self._class(self._url))
            return self._store

    def _guarded(self, method: str, call: Callable[[], _T]) -> _T:
        try:
            return call()
        # A backend's `sys.exit` must not end the thread either.
        except BaseException as cause:
            text = _without_password(str(cause), self._url)
            raise Error(f"{self.name}: `{method}` raised {type(cause).__name__}: {text}") from cause


def _without_password(text: str, url: str) -> str:
    """A client's error may quote the whole URL, or its password alone."""
    _, _, address = url.partition("://")
    text = text.replace(url, "its URL") if address else text
    _, _, password = address.rpartition("@")[0].partition(":")
    if password:
        text = text.replace(password, "***").replace(unquote(password), "***")
    return text
