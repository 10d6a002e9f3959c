"""vLLM's `enable_kv_checksum`, which compares a decoder's blocks with its prefiller's.

vLLM picks the blocks as its own connectors move them: the whole prompt, and whole blocks of a
window. kvrelay moves only the tokens that the decoder needs, so these functions cut vLLM's choice
down to those. vLLM's scheduler keeps the same objects for the comparison.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from kvrelay.vllm._internals.groups import Group


def enabled(vllm_config: Any) -> bool:
    return bool(getattr(vllm_config.kv_transfer_config, "enable_kv_checksum", False))


def sends(scheduler_output: Any) -> Iterator[tuple[str, Any]]:
    """The prefills that end in this step: each request's id, and its blocks to checksum."""
    if scheduled := scheduler_output.kv_checksum_scheduled:
        yield from scheduled.reqs_to_send.items()


def loads(scheduler_output: Any) -> Iterator[tuple[str, Any]]:
    """The handoffs that start in this step: each request's id, and its blocks to checksum."""
    if scheduled := scheduler_output.kv_checksum_scheduled:
        yield from scheduled.reqs_to_recv.items()


def end_at(blocks: Any, groups: Sequence[Group], tokens: int) -> None:
    blocks.num_tokens = tokens
    for index, (start, ids) in blocks.groups.items():
        if not groups[index].recurrent:
            end = -(-tokens // groups[index].block_size)
            blocks.groups[index] = (start, ids[: max(0, end - start)])


def start_at(blocks: Any, group: int, place: int) -> None:
    """Leaves out the group's blocks before index `place` of its table."""
    start, ids = blocks.groups.get(group, (place, []))
    if rest := ids[max(0, place - start) :]:
        blocks.groups[group] = (max(start, place), rest)
    else:
        blocks.groups.pop(group, None)
