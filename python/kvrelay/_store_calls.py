"""Runs the connector's calls to a Python store, on daemon threads.

Those are the only threads that take the GIL for a store. They check and copy the bytes without it.
"""

import ctypes
import operator
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

from kvrelay._native import Buffer, Call, Calls, Error
from kvrelay._store_backend import Backend

Read = tuple[str, int, int]
"""An object's name, and the start and end of a range that may pass the object's end."""
Answer = tuple[bytes | Buffer, int, int] | None
"""A range of some bytes, unless there is no such object."""

# Twice a load's batch, by default.
_AREA_BYTES = 32 << 20
# No object is this long, and a library may refuse a larger number.
_LAST_OFFSET = 1 << 50
# The memory of `get_into`. None is ever freed, so a backend may register each area with a NIC.
_idle_areas: list[tuple[Buffer, memoryview]] = []
# After a failed `get_into`, a transfer may still write to its area. So no later call gets that one.
_abandoned_areas: list[tuple[Buffer, memoryview]] = []
_MOST_ABANDONED = 8


def serve(backend: Backend, calls: Calls) -> None:
    """Starts a thread that takes calls. There is always one more thread than running calls."""
    idle = threading.Semaphore(0)

    def take_calls() -> None:
        while (call := calls.take()) is not None:
            if not idle.acquire(blocking=False):
                start_thread()
            _run(backend, call)
            idle.release()

    def start_thread() -> None:
        threading.Thread(target=take_calls, name="kvrelay-store", daemon=True).start()

    start_thread()


def _run(backend: Backend, call: Call) -> None:
    try:
        if call.kind == "read":
            with ExitStack() as areas:
                call.answer(_read(backend, call.reads(), areas))
        elif call.kind == "put" and (objects := call.take_objects()):
            backend.call("put", {name: _view_of(buffer) for name, buffer in objects})
        elif call.kind == "delete" and (names := call.take_names()):
            backend.call("delete", list(dict.fromkeys(names)))
        call.succeed(backend.listing() if call.kind == "list" else [])
    except Exception as error:
        call.fail(str(error))


def _view_of(buffer: Buffer) -> memoryview:
    array = (ctypes.c_ubyte * buffer.size).from_address(buffer.address)
    # A backend may keep the view.
    vars(array)["owner"] = buffer
    return memoryview(array).cast("B")


@contextmanager
def _area() -> Iterator[tuple[Buffer, memoryview]]:
    try:
        area = _idle_areas.pop()
    except IndexError:
        area = (buffer := Buffer(_AREA_BYTES), _view_of(buffer))
    try:
        yield area
    except Error:
        _abandoned_areas.append(area)
        raise
    _idle_areas.append(area)


def _read(backend: Backend, reads: list[Read], areas: ExitStack) -> list[Answer]:
    if not reads:
        return []
    merged, places = _merge_neighbours(reads)
    lengths = [end - start for _, start, end in merged]
    has_areas = len(_abandoned_areas) < _MOST_ABANDONED
    if not any(lengths) and backend.has("exists"):
        exist = backend.answers(
            "exists", [name for name, _, _ in merged], "a Python bool", operator.index
        )
        found: list[Answer] = [(b"", 0, 0) if it else None for it in exist]
    elif backend.has("get_into") and sum(lengths) <= _AREA_BYTES and has_areas:
        found = _get_into(backend, merged, *areas.enter_context(_area()))
    elif backend.has("get_ranges"):
        parts = backend.answers("get_ranges", merged, "bytes", _as_bytes)
        found = [None if it is None else (it, 0, len(it)) for it in parts]
    elif not any(lengths):
        # One at a time, or a lookup would hold a whole prompt's objects at once.
        found = [(b"", 0, 0) if _get(backend, [read])[0] else None for read in merged]
    else:
        found = _get(backend, merged)
    return [_part_of(found[index], start, end) for index, start, end in places]


def _merge_neighbours(reads: list[Read]) -> tuple[list[Read], list[tuple[int, int, int]]]:
    """Also returns, for each of `reads`, the index of its merged read and its range in there."""
    merged: list[Read] = []
    places = []
    for name, start, end in reads:
        start, end = min(start, _LAST_OFFSET), min(max(start, end), _LAST_OFFSET)
        if merged and merged[-1][0] == name and merged[-1][1] <= start <= merged[-1][2]:
            merged[-1] = (name, merged[-1][1], max(merged[-1][2], end))
        else:
            merged.append((name, start, end))
        places.append((len(merged) - 1, start - merged[-1][1], end - merged[-1][1]))
    return merged, places


def _part_of(answer: Answer, start: int, end: int) -> Answer:
    if answer is None:
        return None
    data, first, last = answer
    return data, min(first + start, last), min(first + end, last)


def _as_bytes(answer: Any) -> bytes:
    return answer if isinstance(answer, bytes) else memoryview(answer).tobytes()


def _get(backend: Backend, reads: list[Read]) -> list[Answer]:
    names = list(dict.fromkeys(name for name, _, _ in reads))
    answers = backend.answers("get", names, "bytes", _as_bytes)
    whole = {n: (it, 0, len(it)) for n, it in zip(names, answers, strict=True) if it is not None}
    return [_part_of(whole.get(name), start, end) for name, start, end in reads]


def _get_into(backend: Backend, reads: list[Read], area: Buffer, view: memoryview) -> list[Answer]:
    offsets = list(accumulate((end - start for _, start, end in reads), initial=0))
    asked = [
        (name, start, view[offsets[n] : offsets[n + 1]]) for n, (name, start, _) in enumerate(reads)
    ]
    found: list[Answer] = []
    for n, count in enumerate(backend.answers("get_into", asked, "an int", operator.index)):
        room = offsets[n + 1] - offsets[n]
        if count is not None and not 0 <= count <= room:
            raise Error(f"{backend.name}: `get_into` returned {count} for a buffer of {room} bytes")
        found.append(None if count is None else (area, offsets[n], offsets[n] + count))
    return found
