"""`mooncake://HOST:PORT`: a pool of Mooncake Store, through its Python client."""

import ctypes
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, urlsplit

try:
    from mooncake.store import MooncakeDistributedStore
except ImportError as cause:
    raise ImportError(
        f"{cause}. It needs `pip install kvrelay[mooncake]`, and libibverbs"
    ) from cause

_OPTIONS = ("devices", "local_hostname", "metadata_server", "protocol", "segment_bytes")
_DEFAULT_PORT = 50051
# Mooncake's own staging buffer. No call here goes through it.
_LOCAL_BUFFER_BYTES = 1 << 20
_PREFIX = "kvrelay-"
# Mooncake's REPLICA_IS_NOT_READY and OBJECT_NOT_FOUND.
_ABSENT = (-703, -704)

# A client has threads, ports and perhaps a segment, so a process's scheduler and rank share one.
_clients: dict[str, Any] = {}
_connecting = threading.Lock()
_registered_areas: set[tuple[str, int]] = set()


class MooncakeStore:
    # A second `put` of a key succeeds, and keeps the old value.
    overwrites = False

    def __init__(self, url: str) -> None:
        with _connecting:
            if url not in _clients:
                _clients[url] = _connect(url)
        self._url, self._client = url, _clients[url]

    def exists(self, names: Sequence[str]) -> list[bool]:
        return [_checked(it) == 1 for it in self._client.batch_is_exist(_keys(names))]

    def get(self, names: Sequence[str]) -> list[memoryview | None]:
        sizes = self._sizes(names)
        views = {name: memoryview(bytearray(size)) for name, size in sizes.items()}
        with self._registered(views) as buffers:
            counts = dict(
                zip(views, map(_checked, self._client.batch_get_into(*buffers)), strict=True)
            )
        return [None if counts.get(it) is None else views[it][: counts[it]] for it in names]

    def get_into(self, reads: Sequence[tuple[str, int, memoryview]]) -> list[int | None]:
        # Mooncake refuses a range that is empty or passes the object's end.
        sizes = self._sizes([name for name, _, _ in reads])
        counts = [
            min(len(view), max(0, sizes[name] - start)) if name in sizes else None
            for name, start, view in reads
        ]
        wanted = [n for n, count in enumerate(counts) if count]
        if not wanted:
            return counts
        area = self._register_area(reads[0][2])
        [results] = self._client.get_into_ranges(
            [area],
            [_keys([reads[n][0] for n in wanted])],
            [[[_address(reads[n][2]) - area] for n in wanted]],
            [[[reads[n][1]] for n in wanted]],
            [[[counts[n]] for n in wanted]],
        )
        for n, [result] in zip(wanted, results, strict=True):
            counts[n] = _checked(result)
        return counts

    def put(self, objects: Mapping[str, memoryview]) -> None:
        with self._registered(objects) as buffers:
            if failures := [it for it in self._client.batch_put_from(*buffers) if it < 0]:
                raise OSError(f"Mooncake's error {failures[0]}")

    def delete(self, names: Sequence[str]) -> None:
        # Without force, Mooncake keeps an object for some seconds after each read.
        for result in self._client.batch_remove(_keys(names), True):
            _checked(result)

    def _sizes(self, names: Sequence[str]) -> dict[str, int]:
        """Of those that exist."""
        names = list(dict.fromkeys(names))
        present = (name for name, exists in zip(names, self.exists(names), strict=True) if exists)
        sizes = ((name, _checked(self._client.get_size(_PREFIX + name))) for name in present)
        return {name: size for name, size in sizes if size is not None}

    def _register_area(self, view: memoryview) -> int:
        area = memoryview(view.obj)
        address = _address(area)
        # A call's area is its own, so no other thread registers this one.
        if (self._url, address) not in _registered_areas:
            _checked(self._client.register_buffer(address, area.nbytes))
            _registered_areas.add((self._url, address))
        return address

    @contextmanager
    def _registered(
        self, views: Mapping[str, memoryview]
    ) -> Iterator[tuple[list[str], list[int], list[int]]]:
        """Gives the keys, addresses and sizes that Mooncake's batched calls take."""
        addresses = []
        try:
            for view in views.values():
                _checked(self._client.register_buffer(_address(view), len(view)))
                addresses.append(_address(view))
            yield _keys(list(views)), addresses, [len(view) for view in views.values()]
        finally:
            for address in addresses:
                self._client.unregister_buffer(address)


def _connect(url: str) -> Any:
    parts = urlsplit(url)
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if not parts.hostname or parts.path.strip("/") or parts.username:
        raise ValueError("write mooncake://HOST[:PORT][?OPTION=VALUE&…], with the master's address")
    if unknown := sorted(options.keys() - _OPTIONS):
        raise ValueError(f"there is no option `{unknown[0]}` (valid: {', '.join(_OPTIONS)})")
    segment_bytes = options.get("segment_bytes", "0")
    if not segment_bytes.isdecimal():
        raise ValueError(f"segment_bytes is `{segment_bytes}`, which is not a whole number")
    master = (parts.hostname, parts.port or _DEFAULT_PORT)
    # Mooncake's client would retry for a long time. This also finds our address towards the master.
    with socket.create_connection(master, timeout=2) as probe:
        own_address = probe.getsockname()[0]
    client = MooncakeDistributedStore()
    result = client.setup(
        options.get("local_hostname", own_address),
        options.get("metadata_server", "P2PHANDSHAKE"),
        int(segment_bytes),
        _LOCAL_BUFFER_BYTES,
        options.get("protocol", "tcp"),
        options.get("devices", ""),
        parts.netloc if parts.port else f"{parts.netloc}:{_DEFAULT_PORT}",
    )
    if result:
        raise ConnectionError(f"Mooncake's setup gave the error {result}")
    return client


def _keys(names: Sequence[str]) -> list[str]:
    return [_PREFIX + name for name in names]


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def _checked(result: int) -> int | None:
    """`None` if the object is absent."""
    if result < 0 and result not in _ABSENT:
        raise OSError(f"Mooncake's error {result}")
    return None if result < 0 else result
