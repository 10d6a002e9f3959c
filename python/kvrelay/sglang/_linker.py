"""SGLang's external linker, on a `Replica`."""

import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any, ClassVar

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import (
    UnifiedCacheLinker,
    _PendingOffload,
)
from sglang.srt.runtime_context import get_parallel, get_serving, process_model_config

from kvrelay import Error
from kvrelay.engine import Hit, Prompt, Replica
from kvrelay.sglang import _config, _hooks, _params
from kvrelay.sglang._geometry import Pools, Rank
from kvrelay.sglang._identity import identity
from kvrelay.sglang._prompts import Prompts

_POOL_NAMES = {
    ComponentType.FULL: PoolName.KV,
    ComponentType.SWA: PoolName.SWA,
    ComponentType.MAMBA: PoolName.MAMBA,
}
# SGLang keeps a node locked until all earlier saves have ended too, so a slow store could lock the
# whole pool. Beyond this share no more saves start, and a later request offers those nodes again.
_MOST_LOCKED = 0.5


class Linker(UnifiedCacheLinker):
    """Loads are prefetches: they end before a request is admitted, and a failed one recomputes."""

    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)
    prefetch_async_lookup = True
    layer_done_counter = None

    _open: ClassVar[weakref.WeakSet["Linker"]] = weakref.WeakSet()
    _weights_have_changed: ClassVar[bool] = False

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: set[Any],
        extra_config: Any,
        forward_stream: Any = None,
    ) -> None:
        pools, model = Pools(params), process_model_config()
        if {_POOL_NAMES.get(it) for it in components} != pools.by_name.keys():
            names = ", ".join(sorted(it.name for it in components))
            raise Error(f"kvrelay does not support this cache, whose radix tree has: {names}")
        if get_parallel().attn_dcp_size > 1:
            raise Error("kvrelay does not support context parallelism in SGLang")
        self.pools, self.forward_stream = pools.by_name, forward_stream
        self._page, self._window = params.page_size, params.swa_retain_window
        self._group = params.attn_tp_cache_group or params.tp_cache_group
        rank = _rank(self._group, model)
        self._engine_index = int(get_parallel().dp_rank or 0)
        config = _config.read(extra_config, self._engine_index, rank.count)
        cache = pools.describe(identity(model, pools.dtype, config), rank)
        gather: Any = self._all_gather if rank.count > 1 else lambda message: [message]
        self._replica = Replica(config.stack, cache, rank=rank.index, all_gather=gather)
        self._device = cache.memory[0].device
        self._prompts = Prompts()
        self._exports_metrics = params.enable_metrics

        # What the hooks have seen of the call in which SGLang now is.
        self._request: Any = None
        self._inserted_tokens: Sequence[int] = ()
        self._node: tuple[Any, Any] = (None, None)

        self._unclaimed_hits: list[Hit] = []
        self._open_transfers = 0
        self._leases: list[Future[None]] = []
        self._has_old_kv = self._weights_have_changed
        self._remote_prefill: dict[str, Any] | None = None
        # Each with the slots of its node, in every pool.
        self._saves: deque[tuple[Future[None], dict[Any, int]]] = deque()
        self._open.add(self)
        self.reset()
        self._export_metrics()

    # The hooks.

    @contextmanager
    def around_prefetch(self, _: Any, request: Any) -> Iterator[None]:
        self._prompts.add(request)
        # A retracted request is queued again, when its prefiller's lease has long ended.
        is_new = not (request.output_ids or request.retraction_count)
        self._remote_prefill = _params.asked(request, "do_remote_prefill") if is_new else None
        with self.around_insert(None, request, ()):
            yield
        # SGLang has not looked the prompt up, as when it has all of it. The lease must still end.
        if self._remote_prefill and (prompt := self._prompts.of(request, request.origin_input_ids)):
            self._look_up(request, prompt, request.prefix_len)

    @contextmanager
    def around_insert(self, _: Any, request: Any, tokens: Sequence[int]) -> Iterator[None]:
        self._request, self._inserted_tokens = request, tokens
        try:
            yield
        finally:
            self._request, self._inserted_tokens = None, ()

    @contextmanager
    def around_offload(self, tree: Any, node: Any, _: Any) -> Iterator[None]:
        self._node = (tree, node)
        yield

    @contextmanager
    def after_insert(self, tree: Any, node: Any) -> Iterator[None]:
        yield
        request = self._request
        is_done = request is not None and node is not None and request.finished()
        if not (is_done and (params := _params.asked(request, "do_remote_decode"))):
            return
        if len(request.output_ids) == 1:
            self._hand_off(request, params, tree, node)
        else:
            # Only the response to a prefill's one token can still be given the params.
            logging.getLogger(__name__).warning(
                "kvrelay does not hand %s off: it needs max_new_tokens 1", request.rid
            )

    @contextmanager
    def around_events(self, tree: Any) -> Iterator[None]:
        """SGLang acts on each hit that the poll brings, so one that it leaves is unwanted."""
        self._replica.poll(*self._streams())
        yield
        self._release_unclaimed_hits()
        self._stay_busy_during_leases(tree)
        self._export_metrics()

    @classmethod
    def weights_change(cls) -> None:
        cls._weights_have_changed = True
        for linker in cls._open:
            linker._replica.reset()
            linker._has_old_kv = True

    # SGLang's interface.

    def submit_lookup(self, rid: str, transfers: list[Any]) -> Future[tuple[int, Hit]] | None:
        request = self._request
        if (prompt := self._prompts.of(request, request.full_untruncated_fill_ids)) is None:
            return None
        start, answer = request.prefix_len, Future[tuple[int, Hit]]()

        def on_hit(found: Future[Hit]) -> None:
            hit = found.result()
            if answer.set_running_or_notify_cancel():
                answer.set_result(((hit.tokens - start) // self._page, hit))

        end = start + len(transfers[0].keys) * self._page
        self._look_up(request, prompt, end).add_done_callback(on_hit)
        return answer

    def select_prefetch_path(
        self, result: Any, num_pages: int, *_: Any
    ) -> tuple[int, Callable[[list[Any]], Future[bool]] | None]:
        """The ranks already agree, so this needs no reduction."""
        if not result:
            return 0, None
        pages, hit = result
        return pages, partial(self._load, hit)

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        request, (tree, node) = self._request, self._node
        prompt = self._prompts.of(request, request and request.origin_input_ids)
        if prompt is None or self._locks_too_much():
            return False
        locked = {it.name: len(it.device_indices) for it in transfers}
        tokens, blocks = self._locked_blocks(tree, node)
        generated = list(self._inserted_tokens[len(prompt.tokens) : tokens])
        saved = self._replica.save(prompt, tokens, blocks, generated=generated, name=request.rid)
        self._saves.append((self._track(saved), locked))
        return True

    def num_completed_offloads(self) -> int:
        return sum(1 for _ in takewhile(lambda save: save[0].done(), self._saves))

    def pop_completed_offload(self) -> bool:
        self._saves.popleft()
        return True

    def reset(self) -> None:
        """SGLang is flushing its own cache. The tiers keep theirs, unless the weights are new."""
        while self._open_transfers:
            self._replica.poll(*self._streams())
            time.sleep(0.001)
        self._release_unclaimed_hits()
        self._saves.clear()
        # Since the update, requests may have saved what SGLang's cache had of the old weights.
        if self._has_old_kv:
            self._replica.reset()
            self._has_old_kv = False

    def close(self) -> None:
        if self in self._open:
            self.reset()
            self._open.remove(self)
            self._replica.close()

    def start_layer_wise_loading(self) -> int:
        return -1

    def lookup(self, *_: Any, **__: Any) -> Any:
        raise Error("kvrelay needs the load_mode `prefetch`, with prefetch_async_lookup left on")

    load = finish_layer_wise_loading = cancel_queued_load = lookup

    def _look_up(self, request: Any, prompt: Prompt, end: int) -> Future[Hit]:
        params, self._remote_prefill = self._remote_prefill, None
        found = self._replica.lookup(
            prompt, local_tokens=request.prefix_len, at_most=end, params=params, name=request.rid
        )
        found.add_done_callback(lambda _: self._unclaimed_hits.append(found.result()))
        return self._track(found)

    def _hand_off(self, request: Any, params: dict[str, Any], tree: Any, node: Any) -> None:
        """The tree has only whole pages, so the decoder computes the rest of the prompt."""
        tokens, blocks = self._locked_blocks(tree, node)
        prompt = self._prompts.of(request, request.origin_input_ids[: tokens + 1])
        if prompt is None or not tokens:
            return
        answer, ended = self._replica.hand_off(prompt, tokens, blocks, params, name=request.rid)
        lock = tree.inc_lock_ref(node).to_dec_params()
        self._track(ended).add_done_callback(lambda _: tree.dec_lock_ref(node, lock))
        self._leases.append(ended)
        self._stay_busy_during_leases(tree)
        if answer:
            _params.answer(request, answer)

    def _stay_busy_during_leases(self, tree: Any) -> None:
        """Without a pending offload SGLang would be idle, and take a lease's slots for a leak.

        The offload that this adds ends in the next step, so that later saves never wait behind it.
        """
        self._leases = [lease for lease in self._leases if not lease.done()]
        if self._leases and not self._saves:
            root, ended = tree.root_node_handle(), Future[None]()
            no_lock = tree.inc_lock_ref(root).to_dec_params()
            offload = _PendingOffload(root, no_lock, [], time.perf_counter())
            tree.linker.pending_offloads.append(offload)
            ended.set_result(None)
            self._saves.append((ended, {}))

    def _load(self, hit: Hit, transfers: list[Any]) -> Future[bool]:
        blocks = self._blocks({it.name: it.device_indices for it in transfers})
        loaded = Future[bool]()
        # SGLang frees the slots once this has ended, so its `cancel` must fail.
        loaded.set_running_or_notify_cancel()
        load = self._track(self._replica.load(hit, blocks))
        load.add_done_callback(lambda _: loaded.set_result(load.exception() is None))
        self._unclaimed_hits.remove(hit)
        return loaded

    def _blocks(self, slots: dict[Any, torch.Tensor]) -> list[list[int]]:
        def of(name: Any) -> list[int]:
            page = 1 if name == PoolName.MAMBA else self._page
            return (slots[name][::page] // page).tolist() if slots[name] is not None else []

        return [of(name) for name in self.pools]

    def _locked_blocks(self, tree: Any, node: Any) -> tuple[int, list[list[int]]]:
        """The tokens up to the node's end, and the blocks that a lock on the node protects.

        Those are more than the node's own, since a chunk may start in an earlier node.
        """
        slots, core = {PoolName.KV: tree.path_device_indices(node)}, tree.tree_core
        if PoolName.MAMBA in self.pools:
            slots[PoolName.MAMBA] = core.get_component_device_value(node, ComponentType.MAMBA)
        if PoolName.SWA in self.pools:
            window: list[torch.Tensor] = []
            for each in reversed(core.collect_path_info([node])[0]):
                value = core.get_component_device_value(each.node_id, ComponentType.SWA)
                if value is None or sum(map(len, window)) >= self._window:
                    break
                window.insert(0, value)
            slots[PoolName.SWA] = torch.cat(window) if window else None
        return len(slots[PoolName.KV]), self._blocks(slots)

    def _locks_too_much(self) -> bool:
        return any(
            sum(locked.get(name, 0) for _, locked in self._saves) > _MOST_LOCKED * pool.size
            for name, pool in self.pools.items()
        )

    def _track(self, future: Future[Any]) -> Future[Any]:
        def on_end(_: object) -> None:
            self._open_transfers -= 1

        self._open_transfers += 1
        future.add_done_callback(on_end)
        return future

    def _release_unclaimed_hits(self) -> None:
        while self._unclaimed_hits:
            self._replica.release(self._unclaimed_hits.pop())

    def _streams(self) -> list[Any]:
        if self._device.type != "cuda":
            return []
        return [torch.cuda.current_stream(self._device), *filter(None, [self.forward_stream])]

    def _all_gather(self, message: bytes) -> list[bytes]:
        messages = [b""] * torch.distributed.get_world_size(self._group)
        torch.distributed.all_gather_object(messages, message, self._group)
        return messages

    def _export_metrics(self) -> None:
        if self._exports_metrics:
            # SGLang's data-parallel engines share one endpoint.
            labels = {"model_name": get_serving().served_model_name, "engine": self._engine_index}
            self._replica.export_metrics(labels)


def _rank(group: Any, model: Any) -> Rank:
    heads = {PoolName.KV: model.get_num_kv_heads(1), PoolName.SWA: model.get_swa_num_kv_heads(1)}
    if group is None:
        return Rank(0, 1, heads)
    return Rank(torch.distributed.get_rank(group), torch.distributed.get_world_size(group), heads)


_hooks.install(Linker)
