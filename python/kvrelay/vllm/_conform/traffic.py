"""Random requests, handoffs, aborts and resets on a prefiller and a decoder."""

import random
import time

from kvrelay.vllm._harness.checks import require
from kvrelay.vllm._harness.engine import PATIENCE_S, Answer, Engine, text


def run(prefiller: Engine, decoder: Engine, draw: random.Random, turns: int) -> None:
    """Returns when every request has ended. The model checks each byte that it reads."""
    engines = (prefiller, decoder)
    prefills: list[tuple[list[int], Answer]] = []

    def advance() -> None:
        for engine in engines:
            if engine.has_work():
                engine.step()
        for prompt, answer in [it for it in prefills if it[1].finish]:
            prefills.remove((prompt, answer))
            for _ in range(draw.choice([1, 1, 2]) if answer.params else 0):
                decoder.add(prompt, answer.params, max_tokens=draw.randrange(1, 60))

    for _ in range(turns):
        engine, prompt, dice = draw.choice(engines), _prompt(draw), draw.random()
        if dice < 0.08:
            answer = prefiller.add(prompt, {"do_remote_decode": True}, max_tokens=1)
            prefills.append((prompt, answer))
        elif dice < 0.18:
            engine.add(prompt, max_tokens=draw.randrange(1, 60))
        elif dice < 0.24:
            if live := [answer for answer in engine.answers.values() if not answer.finish]:
                engine.abort(draw.choice(live))
        elif dice < 0.26:
            engine.scheduler.reset_prefix_cache(reset_connector=draw.random() < 0.3)
        advance()
    deadline = time.monotonic() + 3 * PATIENCE_S
    while not all(answer.finish for engine in engines for answer in engine.answers.values()):
        require(time.monotonic() < deadline, "a request never finishes")
        advance()


def _prompt(draw: random.Random) -> list[int]:
    shared = text(draw.randrange(1, 280), seed=draw.randrange(3))
    return shared + text(draw.choice([0, 0, 1, 30]), seed=draw.getrandbits(32))
