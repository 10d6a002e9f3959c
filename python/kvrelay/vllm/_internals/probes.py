"""Checks that the installed vLLM has each internal that the plugin relies on.

It imports nothing of vLLM's at the top, so that it works beside any release.
"""

import dis
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from operator import attrgetter
from types import CodeType
from typing import Any

from kvrelay.vllm._internals.relied_on import ALWAYS, SINCE


def version() -> str:
    return str(importlib.import_module("vllm").__version__)


def version_number() -> tuple[int, int] | None:
    found = re.match(r"(\d+)\.(\d+)", version())
    return (int(found[1]), int(found[2])) if found else None


def failures() -> list[str]:
    """What is wrong with each name in `relied_on.py` that is missing or has changed."""
    number = version_number() or (0, 0)
    tables = [ALWAYS, *(names for first, names in SINCE.items() if first <= number)]
    found = (it for table in tables for place in table.items() for it in _failures_in(*place))
    return list(dict.fromkeys(found))


def _failures_in(place: str, entries: str) -> Iterator[str]:
    module, _, class_name = f"vllm.{place}".partition(":")
    path = f"{module}.{class_name}" if class_name else module
    try:
        owner: Any = importlib.import_module(module)
    except ImportError as cause:
        yield f"{module} cannot be imported ({cause})"
        return
    try:
        owner = attrgetter(class_name)(owner) if class_name else owner
    except AttributeError:
        yield f"{path} is missing"
        return
    for entry in entries.split():
        name, is_called, parameters = entry.removesuffix(")").partition("(")
        if not (hasattr(owner, name) or (class_name and not is_called and _is_field(owner, name))):
            yield f"{path}.{name} is missing"
        elif is_called and (change := _change_in(getattr(owner, name), parameters)):
            yield f"{path}.{name} {change}"


def _is_field(kind: type, name: str) -> bool:
    """Whether the class declares the field for its instances, or one of its methods sets it."""
    if any(name in inspect.get_annotations(base) for base in kind.__mro__):
        return True
    members = (member for base in kind.__mro__ for member in vars(base).values())
    codes = (inspect.unwrap(it).__code__ for it in members if inspect.isfunction(it))
    return any(name in code.co_names and name in _fields_set_by(code) for code in codes)


@functools.cache
def _fields_set_by(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}


def _change_in(function: Any, parameters: str) -> str | None:
    """How the function's parameters differ from those in `relied_on.py`, if they do."""
    if not callable(function):
        return "is no longer a function"
    wanted = re.findall(r"\w+", parameters)
    found = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    names, further = [it.name for it in found], found[len(wanted) :]
    allowed = all(map(_is_optional, further)) if parameters.endswith("...") else not further
    if allowed and names[: len(wanted)] == wanted:
        return None
    return f"takes ({', '.join(names)}), and kvrelay expects ({', '.join(wanted)})"


def _is_optional(parameter: inspect.Parameter) -> bool:
    is_rest = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return is_rest or parameter.default is not parameter.empty
