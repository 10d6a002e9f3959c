"""Runs each trial in a process of its own, since a connector may crash, hang or keep globals."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

# A trial gives up on its own waits sooner. This is for a call of the connector that never returns.
_LONGEST_SILENCE_S = 120


@dataclass
class Ended:
    events: list[str]
    result: Any = None
    lost: str = ""
    """Why there is no result."""


def run(work: Callable[[Callable[[str], None]], Any]) -> Ended:
    """`work` gets a function that notes an event. A fork has vLLM imported already."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def in_child() -> None:
        os.setpgid(0, 0)
        writer.send([work(writer.send)])
        # A connector's threads and destructors must not keep the process.
        os._exit(0)

    child, ended = context.Process(target=in_child), Ended([])
    child.start()
    writer.close()
    group = cast(int, child.pid)
    try:
        while reader.poll(_LONGEST_SILENCE_S):
            if not isinstance(message := reader.recv(), str):
                [ended.result] = message
                return ended
            ended.events.append(message)
        ended.lost = f"a call has not returned for {_LONGEST_SILENCE_S} s"
    except EOFError:
        child.join()
        ended.lost = f"the engine's process has ended with status {child.exitcode}"
    finally:
        # The group has whatever the connector has started, too.
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
        child.kill()
        child.join()
        reader.close()
    return ended
