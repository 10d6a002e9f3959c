"""Finds the store backends that packages name under the entry point group `kvrelay.stores`."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from inspect import iscoroutinefunction

from kvrelay import _native
from kvrelay._native import Error
from kvrelay._store_backend import Backend
from kvrelay._store_calls import serve

_REQUIRED = ("get", "put", "delete")
_METHODS = (*_REQUIRED, "exists", "get_ranges", "get_into", "list")


@dataclass(frozen=True)
class _Declared:
    """What the connector must know of a backend before any call."""

    reads_ranges: bool
    lists: bool
    overwrites: bool
    reads_are_requests: bool


def register_installed() -> None:
    """A backend is imported only when a URL has its scheme, so a broken one harms no other."""
    claims = defaultdict(list)
    for point in entry_points(group="kvrelay.stores"):
        claims[point.name.lower()].append(point)
    for scheme, points in claims.items():
        try:
            _native.register_store(scheme, partial(_open, points))
        except Error:
            logging.getLogger("kvrelay").warning(
                "%s is ignored, because kvrelay has the scheme `%s`", _describe(points[0]), scheme
            )


def _describe(point: EntryPoint) -> str:
    return f"the store {point.value} of the package {point.dist.name if point.dist else '?'}"


def _open(points: list[EntryPoint], url: str, calls: _native.Calls) -> _Declared:
    point, *rivals = points
    name = _describe(point)
    if rivals:
        raise Error(f"{name} and {_describe(rivals[0])} both claim `{point.name}`. Uninstall one")
    try:
        store_class = point.load()
    except (Exception, SystemExit) as cause:
        raise Error(f"{name} cannot be imported: {type(cause).__name__}: {cause}") from cause
    backend = Backend(name, store_class, url)
    if lacking := [method for method in _REQUIRED if not backend.has(method)]:
        raise Error(f"{name} lacks the method `{lacking[0]}`")
    if waiting := [it for it in _METHODS if iscoroutinefunction(getattr(store_class, it, None))]:
        raise Error(f"{name}: `{waiting[0]}` is async, and kvrelay calls it from a plain thread")
    backend.start()
    serve(backend, calls)
    return _Declared(
        reads_ranges=backend.has("get_ranges") or backend.has("get_into"),
        lists=backend.has("list"),
        overwrites=bool(getattr(store_class, "overwrites", True)),
        reads_are_requests=bool(getattr(store_class, "reads_are_requests", False)),
    )
