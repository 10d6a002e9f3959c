"""Tells a linker what SGLang's interface leaves out: tokens, steps, finishes and new weights.

The hooks do nothing for a cache that has another linker, or none.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.managers.scheduler_components.request_retirer import run_release_ops
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from kvrelay.sglang import _params


def install(linker_class: Any) -> None:
    def is_ours(wrapper: Any) -> bool:
        return wrapper is not None and isinstance(wrapper.cache_linker, linker_class)

    def around(hook: Callable[..., AbstractContextManager[None]]) -> Callable[..., Any]:
        def enter(wrapper: Any, *arguments: Any) -> AbstractContextManager[None]:
            return (
                hook(wrapper.cache_linker, wrapper.cache, *arguments)
                if is_ours(wrapper)
                else nullcontext()
            )

        return enter

    for name, hook in (
        ("prefetch", linker_class.around_prefetch),
        ("check_prefetch_events", linker_class.around_events),
        ("_offload_node", linker_class.around_offload),
        ("publish_inserted_kv", linker_class.after_insert),
    ):
        _run_inside(UnifiedCacheLinkerWrapper, name, around(hook))
    _run_inside_inserts(around(linker_class.around_insert))

    def before_responses(
        processor: Any, batch: Any, _: Any, releases: Any, *__: Any
    ) -> AbstractContextManager[None]:
        """SGLang responds before it caches a request, and a handoff's params come from that."""
        wrapper = getattr(processor.tree_cache, "linker", None)
        finished = (request for request in batch.reqs if request.finished())
        if is_ours(wrapper) and any(_params.asked(it, "do_remote_decode") for it in finished):
            run_release_ops(releases)
        return nullcontext()

    _run_inside(SchedulerBatchResultProcessor, "_flush_prefill", before_responses)

    def on_update(*_: Any) -> AbstractContextManager[None]:
        linker_class.weights_change()
        return nullcontext()

    # Every update passes one of these, on every rank.
    _run_inside(SchedulerWeightUpdaterManager, "_observe_weight_load", on_update)
    _run_inside(WeightUpdater, "begin_weight_update", on_update)


def _run_inside(owner: type, name: str, enter: Callable[..., AbstractContextManager[None]]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def hooked(*arguments: Any, **named: Any) -> Any:
        with enter(*arguments, *named.values()):
            return method(*arguments, **named)

    setattr(owner, name, hooked)


def _run_inside_inserts(enter: Callable[..., AbstractContextManager[None]]) -> None:
    """SGLang inserts a request's tokens into its radix tree inside this context."""
    context = UnifiedRadixCache._linker_offload_skip_prefix

    @functools.wraps(context)
    @contextmanager
    def hooked(cache: Any, req: Any, token_ids: Any) -> Iterator[None]:
        with context(cache, req, token_ids), enter(cache.linker, req, token_ids):
            yield

    UnifiedRadixCache._linker_offload_skip_prefix = hooked
