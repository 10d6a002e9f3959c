"""Drives a stack of connectors on one rank of an engine."""

import json
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar

from kvrelay import _metrics, _native
from kvrelay._native import Error
from kvrelay.engine._cache import Cache, to_json
from kvrelay.engine._memory import Array, gpu_of

Blocks = Sequence[Sequence[int]]
"""For each group, a list of block ids that ends with the block of the last token.

A list may start anywhere, so a window lists only its last blocks. A recurrent group lists the one
block with the state after that token.
"""
_T = TypeVar("_T")
_NO_LIMIT = 2**32 - 1
_PAUSE_S = 0.0002


@dataclass(frozen=True)
class Prompt:
    """A request's tokens, and all else about the request that affects its KV."""

    tokens: Sequence[int]
    _: KW_ONLY
    salt: str | None = None
    adapter: str | None = None
    adapter_digest: str | None = None
    media: Sequence[tuple[int, str]] = ()
    """The first token and a digest of each picture, sound or embedding."""


@dataclass(frozen=True)
class Hit:
    """A lookup's answer. Give it to `Replica.load` or `Replica.release`."""

    tokens: int
    """The request could resume after this many, those of the engine's own cache included."""
    _transfer: _native.Transfer = field(repr=False)


class Replica:
    """One rank's handle on a stack of connectors.

    With several ranks, each makes the same calls in the same order, with the same block ids.
    `all_gather` then takes this rank's bytes, and returns those of all ranks in order. Each future
    ends in the same `poll` on every rank, with the same result, and cannot be cancelled.

    Until its future has ended, a load's blocks must not be read or reused, and a save's blocks must
    not be written. Use a replica from one thread.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        cache: Cache,
        *,
        rank: int = 0,
        all_gather: Callable[[bytes], Sequence[bytes]] = lambda message: [message],
    ) -> None:
        """`config` is a `kv_transfer_config`. If any rank cannot start, all raise `Error`."""
        self._all_gather = all_gather
        self._futures: dict[_native.Transfer, Future[Any]] = {}

        def start() -> bytes:
            arrays = [Array.of(data) for data in cache.memory]
            text = json.dumps(dict(config))
            self._native = _native.Replica(text, to_json(cache), rank, gpu_of(arrays), arrays)
            return self._native.handshake()

        def join() -> bytes:
            self._native.join(handshakes)
            return b""

        handshakes = self._on_all_ranks(start)
        self._on_all_ranks(join)

    def lookup(
        self,
        prompt: Prompt,
        *,
        local_tokens: int = 0,
        at_most: int | None = None,
        params: Mapping[str, Any] | None = None,
        name: str = "",
    ) -> Future[Hit]:
        """The engine's own cache has the first `local_tokens`. `name` is for logs.

        On a decoder, `params` are the prefiller's `kv_transfer_params`. Look up even a prompt that
        is cached whole, so that the prefiller can free its blocks.
        """
        limit, text = _NO_LIMIT if at_most is None else at_most, json.dumps(dict(params or {}))
        return self._future(self._native.lookup(name, _fields(prompt), text, local_tokens, limit))

    def load(self, hit: Hit, blocks: Blocks) -> Future[None]:
        """Loads the tokens after `local_tokens` into fresh blocks. A failure gives an `Error`."""
        if hit._transfer in self._futures:
            raise Error("this hit is already being loaded")
        self._native.load(hit._transfer, blocks)
        return self._future(hit._transfer)

    def release(self, hit: Hit) -> None:
        """Lets the tiers evict a hit that will not be loaded, or cancels its load."""
        self._native.release(hit._transfer)

    def save(
        self,
        prompt: Prompt,
        tokens: int,
        blocks: Blocks,
        *,
        generated: Sequence[int] = (),
        name: str = "",
    ) -> Future[None]:
        """Offers the first `tokens` of `prompt` and `generated`. Tiers skip what they have."""
        return self._future(self._native.save(name, _fields(prompt), generated, tokens, blocks))

    def hand_off(
        self,
        prompt: Prompt,
        tokens: int,
        blocks: Blocks,
        params: Mapping[str, Any],
        *,
        name: str = "",
    ) -> tuple[dict[str, Any] | None, Future[None]]:
        """Like `save`, for a finished prefill whose `params` ask for a handoff.

        `tokens` must reach the prompt's last token but one, so cut the prompt to hand off less.
        Rank 0 gets the params for the decoder. The future ends when the lease has.
        """
        text = json.dumps(dict(params))
        transfer, answer = self._native.hand_off(name, _fields(prompt), text, tokens, blocks)
        return json.loads(answer) if answer else None, self._future(transfer)

    def poll(self, *streams: Any) -> None:
        """Starts copies and ends futures. Call it in each turn of the engine's loop, on all ranks.

        On a GPU, give each `torch.cuda.Stream` that uses the cache. Copies then wait for the work
        that those streams have now. While nothing is pending, this makes no all-gather.
        """
        if not self._native.has_pending_work():
            return
        messages = self._all_gather(self._native.begin_round())
        handles = [stream.cuda_stream for stream in streams]
        for transfer, tokens, error in self._native.end_round(messages, handles):
            future = self._futures.pop(transfer)
            if error is not None:
                future.set_exception(Error(error))
            else:
                future.set_result(None if tokens is None else Hit(tokens, transfer))

    def wait(self, future: Future[_T], *streams: Any) -> _T:
        """Polls until `future` has ended, and returns its result."""
        while not future.done():
            self.poll(*streams)
            time.sleep(_PAUSE_S)
        return future.result()

    def reset(self) -> None:
        """Call this when the weights have changed. The engine then shares KV with no other."""
        self._native.reset()

    def close(self) -> None:
        """Stops this rank's connectors. Futures that have not ended get an `Error`."""
        self._native.close()
        while self._futures:
            self._futures.popitem()[1].set_exception(Error("the replica has been closed"))

    def export_metrics(self, labels: Mapping[str, object]) -> None:
        """Updates kvrelay's metrics in `prometheus_client`'s registry. Only rank 0 has any."""
        if samples := self._native.take_samples():
            # An engine must choose the folder for several processes before this is imported.
            from prometheus_client import Counter, Gauge, Histogram

            classes = {"counter": Counter, "gauge": Gauge, "histogram": Histogram}
            _metrics.export(samples, classes, labels)

    def _future(self, transfer: _native.Transfer) -> Future[Any]:
        future = self._futures[transfer] = Future()
        future.set_running_or_notify_cancel()
        return future

    def _on_all_ranks(self, step: Callable[[], bytes]) -> list[bytes]:
        """A rank that raised alone would leave the others waiting in their next all-gather."""
        try:
            message = b"+" + step()
        except Error as error:
            message = b"-" + str(error).encode()
        messages = self._all_gather(message)
        for rank, each in enumerate(messages):
            if each.startswith(b"-"):
                raise Error((f"rank {rank}: " if len(messages) > 1 else "") + each[1:].decode())
        return [each[1:] for each in messages]


def _fields(prompt: Prompt) -> Any:
    tokens = array("I", prompt.tokens).tobytes()
    return SimpleNamespace(**vars(prompt) | {"tokens": tokens, "placeholders": []})
