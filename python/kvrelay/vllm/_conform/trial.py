"""One run of one case in one setup: its engines, what it has done, and the checks on an answer."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from kvrelay.vllm._conform.isolation import MODULE_KEY, Isolated, with_role
from kvrelay.vllm._conform.setups import Setup
from kvrelay.vllm._harness.checks import CheckFailed, require
from kvrelay.vllm._harness.engine import Answer, Engine, Params, text

# A prompt has this many tokens after its last whole chunk, so that it ends inside a block.
_TAIL = 77
_REPLY = 20


class RuleBroken(CheckFailed):
    """A failure that belongs to another rule than its case's own."""

    def __init__(self, rule: int, seen: str) -> None:
        super().__init__(rule, seen)
        self.rule, self.seen = rule, seen

    def __str__(self) -> str:
        return self.seen


class NothingToCheck(Exception):
    """A case has had no chance to fail, so it must not count as passed."""


@dataclass(frozen=True)
class Tier:
    chunk: int
    is_shared: bool


class Trial:
    def __init__(
        self, subject: Isolated, tiers: list[Tier], setup: Setup, seed: int, cleanup: ExitStack
    ) -> None:
        self.subject, self.tiers, self.setup, self.seed = subject, tiers, setup, seed
        chunk = max((tier.chunk for tier in tiers), default=256)
        self.prompt = text(-(-256 // chunk) * chunk + _TAIL, seed)
        self.events: list[str] = []
        self.bytes_verified = 0
        self._cleanup = cleanup
        self._names: dict[Engine, str] = {}

    def start(self, name: str, shape: dict[str, Any], role: str | None = None) -> Engine:
        shown = ", ".join(f"{key}={value}" for key, value in shape.items())
        self.events.append(f"start the {name}" + (f" with {shown}" if shown else ""))
        config = with_role(self.subject.config, role) if role else self.subject.config
        room = max(2048, 2 * len(self.prompt))
        settings = {"max_tokens": room, "num_blocks": room // 8, "step_tokens": room // 16} | shape
        engine = Engine(
            self.setup.model,
            config,
            module=config.get(MODULE_KEY),
            policy="fail",
            speculation=self.setup.speculation,
            seed=self.seed,
            **settings,
        )
        self._cleanup.callback(engine.stop)
        self._names[engine] = name
        return engine

    def start_pair(self, **shape: Any) -> tuple[Engine, Engine]:
        return (
            self.start("prefiller", self.setup.first | shape, "kv_producer"),
            self.start("decoder", self.setup.second | shape, "kv_consumer"),
        )

    def note(self, event: str) -> None:
        self.events.append(event)

    def prefill(self, prefiller: Engine, prompt: list[int]) -> Params:
        """The tiers save nothing of it, so only the handoff can serve the decoder."""
        self.note(f"prefill {len(prompt)} tokens on the prefiller")
        asked = {"do_remote_decode": True, "max_offload_tokens": 0}
        params = prefiller.ask(prompt, asked, max_tokens=1).params
        require(params, "the prefiller returned no kv_transfer_params")
        prefiller.step()
        return params

    def forget(self, engine: Engine) -> None:
        self.note(f"empty the prefix cache of the {self._names[engine]}")
        engine.empty_own_cache()

    def serve(
        self, engine: Engine, prompt: list[int], params: Params = None, **fields: Any
    ) -> Answer:
        """Runs a request and its saves. The model checks each byte that the request has loaded."""
        given = [*(["the prefiller's params"] if params else []), *fields]
        shown = f" with {' and '.join(given)}" if given else ""
        self.note(f"serve {len(prompt)} tokens{shown} on the {self._names[engine]}")
        before = engine.counted("loaded_bytes")
        answer = engine.serve(prompt, params, max_tokens=_REPLY, **fields)
        if answer.sources and answer.sources[2]:
            self.bytes_verified += int(engine.counted("loaded_bytes") - before)
        return answer

    def expect(
        self, engine: Engine, prompt: list[int], loaded: range, params: Params = None, **fields: Any
    ) -> None:
        """Serves a prompt that vLLM's own cache lacks. The tokens loaded must be in `loaded`."""
        before = _counts_of(engine)
        answer = self.serve(engine, prompt, params, **fields)
        require(answer.finish == "length", f"the request ended with `{answer.finish}`")
        found = answer.ran[0].start
        wanted = f"{loaded[0]}" if len(loaded) == 1 else f"{loaded[0]} to {loaded[-1]}"
        require(found in loaded, f"{found} of {len(prompt)} tokens were loaded, and not {wanted}")
        ours = tuple(int(now - then) for now, then in zip(_counts_of(engine), before, strict=True))
        true = (len(prompt) - found, 0, found)
        if not answer.sources == ours == true:
            raise RuleBroken(
                16,
                f"the tokens computed, found locally and loaded were {true}, but vLLM counts "
                f"{answer.sources} and kvrelay {ours}",
            )

    def expect_miss(
        self, engine: Engine, prompt: list[int], params: Params = None, **fields: Any
    ) -> None:
        self.expect(engine, prompt, range(1), params, **fields)

    def expect_handoff(self, decoder: Engine, params: Params, prompt: list[int]) -> None:
        self.expect(decoder, prompt, range(len(prompt) - 1, len(prompt)), params)

    def promised(self, writer: Engine, tiers: Sequence[Tier]) -> range:
        """How many tokens of `prompt` the tiers must load, after `writer` has computed it."""
        tokens = len(self.prompt)
        usable = tokens - 1
        least = min(usable // tier.chunk * tier.chunk for tier in tiers)
        if self.setup.is_recurrent:
            # A state exists only at a block's end, and with a drafter vLLM may skip the last.
            block = writer.config.cache_config.block_size
            least = min(least, (usable // block - bool(self.setup.speculation)) * block)
        return range(least, tokens)

    def check_at_rest(self) -> None:
        self.note("wait until every engine is idle")
        for engine, name in reversed(self._names.items()):
            if engine.stopped:
                continue
            engine.settle()
            if used := engine.used_blocks():
                raise RuleBroken(2, f"the {name} is idle, and {used} of its blocks are in use")
            refused = int(engine.counted("calls_refused"))
            require(not refused, f"the driver of the {name} has refused {refused} of vLLM's calls")


def recomputes(engine: Engine) -> bool:
    return bool(engine.config.kv_transfer_config.kv_load_failure_policy == "recompute")


def _counts_of(engine: Engine) -> list[float]:
    sources = ("local_compute", "local_cache_hit", "external_kv_transfer")
    return [engine.counted("prompt_tokens", source=source) for source in sources]
