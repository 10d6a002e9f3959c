"""One run of one case: its engines, and the steps that cases are made of."""

import json
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from kvrelay.vllm._conform.black_box.engine import AnyConnectorEngine
from kvrelay.vllm._conform.errors import describe
from kvrelay.vllm._conform.isolation import Json, with_role
from kvrelay.vllm._conform.trial import RuleBroken
from kvrelay.vllm._harness import layers
from kvrelay.vllm._harness.checks import require
from kvrelay.vllm._harness.engine import Answer, Params, text

DENSE = (layers.Attention(),) * 4
BLOCK = 32
PROMPT_TOKENS = 600
"""More than two of LMCache's chunks, and no multiple of a block."""
_DEFAULTS = {"block_size": BLOCK, "num_blocks": 200, "step_tokens": 2048}
# A wait also takes this many turns before it fails, so that a busy machine fails none.
_LEAST_TURNS = 200
# A save may go on where vLLM cannot see it. These are the pauses before each try of a hit.
_PAUSES_S = (0, 0.2, 1)
# What vLLM's example proxy sends a prefiller.
_FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)


class Path(Enum):
    """How KV gets to a request."""

    TIER = "tier"
    HANDOFF = "handoff"


class StartRefused(Exception):
    """An engine has not started."""


@dataclass(frozen=True)
class Subject:
    config: Json
    path: Path
    seed: int
    patience_s: float


class Trial:
    """`source` computes prompts, and `loader` loads them. For a tier they are one engine."""

    source: AnyConnectorEngine
    loader: AnyConnectorEngine

    def __init__(self, subject: Subject, note: Callable[[str], None]) -> None:
        self.subject, self.note, self.is_tier = subject, note, subject.path is Path.TIER
        self.bytes_verified = 0
        self._names: dict[AnyConnectorEngine, str] = {}

    def start(self, model: layers.Model = DENSE, loader: Json | None = None, **shape: Any) -> None:
        """With `loader`, which has the settings that differ there, a tier too gets two engines."""
        self.source = self._start("engine" if self.is_tier else "prefiller", model, shape)
        if self.is_tier and not loader:
            self.loader = self.source
        else:
            name = "second engine" if self.is_tier else "decoder"
            self.loader = self._start(name, model, shape | (loader or {}))

    def _start(self, name: str, model: layers.Model, shape: Json) -> AnyConnectorEngine:
        shown = ", ".join(f"{key}={value}" for key, value in shape.items())
        self.note(f"start the {name}" + (f" with {shown}" if shown else ""))
        config = self.subject.config
        if role := {"prefiller": "kv_producer", "decoder": "kv_consumer"}.get(name):
            config = with_role(config, role)
        try:
            engine = AnyConnectorEngine(model, config, **_DEFAULTS | shape)
        except Exception as cause:
            raise StartRefused(describe(cause)) from cause
        self._names[engine] = name
        return engine

    def new_prompt(self, tokens: int = PROMPT_TOKENS) -> list[int]:
        """No earlier run has put it into the connector's store, whatever the seed."""
        return text(4, uuid.uuid4().int) + text(tokens - 4, self.subject.seed)

    def turn(self) -> None:
        """As vLLM does, an engine steps only while it has work."""
        busy = [engine for engine in self._names if not engine.stopped and engine.has_work()]
        for engine in busy:
            engine.step()
        if not busy:
            time.sleep(0.001)

    def wait(self, condition: Callable[[], object]) -> bool:
        deadline, turns = time.monotonic() + self.subject.patience_s, 0
        while not condition():
            if turns > _LEAST_TURNS and time.monotonic() > deadline:
                return False
            self.turn()
            turns += 1
        return True

    def add(
        self, engine: AnyConnectorEngine, prompt: list[int], params: Params = None, **fields: Any
    ) -> Answer:
        given = [*(["kv_transfer_params"] if params else []), *fields]
        shown = f" with {' and '.join(given)}" if given else ""
        self.note(f"send {len(prompt)} tokens{shown} to the {self._names[engine]}")
        return engine.add(prompt, params, name=f"request-{uuid.uuid4().hex}", **fields)

    def finish(self, *answers: Answer) -> None:
        for answer in answers:
            if not self.wait(partial(getattr, answer, "finish")):
                waited = f"{self.subject.patience_s:g} s"
                raise RuleBroken(12, f"a request is still {answer.request.status} after {waited}")

    def serve(
        self, engine: AnyConnectorEngine, prompt: list[int], params: Params = None, **fields: Any
    ) -> Answer:
        """The model checks each byte that the request has not computed itself."""
        answer = self.add(engine, prompt, params, **fields)
        self.finish(answer)
        self.bytes_verified += loaded(answer) * sum(
            tensor[0].nbytes // tensor.shape[2] for tensor in engine.ranks[0].tensors.values()
        )
        return answer

    def make_loadable(self, prompt: list[int], **fields: Any) -> Params:
        """Has the source compute the prompt. Returns the params for a request that loads it."""
        if self.is_tier:
            self.serve(self.source, prompt, **fields)
            self.lose_own_cache(self.source)
            return None
        params = self.ask_for_prefill(prompt)
        require(params, "the prefiller returned no kv_transfer_params")
        return params

    def ask_for_prefill(self, prompt: list[int]) -> Params:
        """Returns the params for a decoder, as they are after a router has passed them on."""
        params = self.serve(self.source, prompt, dict(_FOR_PREFILL), max_tokens=1).params
        is_handoff = params and params.get("do_remote_prefill")
        return json.loads(json.dumps(params)) if is_handoff else None

    def lose_own_cache(self, engine: AnyConnectorEngine) -> None:
        self.check_at_rest()
        self.note(f"empty the prefix cache of the {self._names[engine]}")
        engine.lose_own_cache()

    def expect_hit(self, prompt: list[int], params: Params) -> None:
        """A tier must load some of the prompt, and a handoff all but a block."""
        least = 1 if self.is_tier else len(prompt) - BLOCK
        for pause in _PAUSES_S if self.is_tier else (0,):
            if pause:
                self.lose_own_cache(self.loader)
                time.sleep(pause)
            answer = self.serve(self.loader, prompt, params)
            require(answer.finish == "length", f"the request ended with `{answer.finish}`")
            if loaded(answer) >= least:
                return
        require(False, f"{loaded(answer)} of {len(prompt)} tokens were loaded")

    def serves_again(self) -> None:
        prompt = self.new_prompt()
        self.expect_hit(prompt, self.make_loadable(prompt))

    def check_at_rest(self) -> None:
        for engine, name in self._names.items():
            if engine.stopped or self.wait(engine.is_at_rest):
                continue
            waited = f"{self.subject.patience_s:g} s after its last request"
            if used := engine.used_blocks():
                raise RuleBroken(2, f"the {name} has {used} blocks in use {waited}")
            raise RuleBroken(12, f"the {name} is still stepping {waited}")


def loaded(answer: Answer) -> int:
    """The prompt tokens that the model did not compute, apart from those in vLLM's own cache."""
    return (
        max(0, min(it.start for it in answer.ran) - answer.sources[1])
        if answer.ran and answer.sources
        else 0
    )
