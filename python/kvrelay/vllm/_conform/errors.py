"""Puts what a trial has raised into words."""

import traceback

from pydantic import ValidationError

from kvrelay import Error
from kvrelay.vllm._harness.checks import CheckFailed


def describe(cause: Exception) -> str:
    if isinstance(cause, ValidationError):
        # Its own text quotes the input, which may hold a password.
        found = ((".".join(map(str, it["loc"])), it["msg"]) for it in cause.errors())
        return "vLLM refuses it: " + "; ".join(f"{at}: {why}" if at else why for at, why in found)
    if isinstance(cause, Error | CheckFailed):
        return str(cause)
    # A bare `assert` has no text, and then only its place says anything.
    place = traceback.extract_tb(cause.__traceback__)[-1]
    first_line, _, _ = (str(cause) or place.line or "").partition("\n")
    return f"{type(cause).__name__} in {place.name}: {first_line}"
