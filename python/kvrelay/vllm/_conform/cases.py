"""The cases. Each is named after the rule of `docs/contract.md` that it checks."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from kvrelay.vllm._conform import setups, traffic
from kvrelay.vllm._conform.setups import Setup
from kvrelay.vllm._conform.trial import NothingToCheck, Trial, recomputes
from kvrelay.vllm._harness.checks import require
from kvrelay.vllm._harness.engine import Engine, Params, text


class Needs(Enum):
    """What a case needs of a config. Each value is the reason to skip it otherwise."""

    ANYTHING = ""
    TIER = "the config has no tier"
    SEVERAL_TIERS = "the config has fewer than two tiers"
    STORE = "the config has no store"
    DIRECTORY = "the config has no store in a directory"
    HANDOFF = "the config has no handoff connector"


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    needs: Needs
    setups: tuple[Setup, ...]
    run: Callable[[Trial], None]

    @property
    def rule(self) -> int:
        return int(self.name[1:3])


CASES: list[Case] = []
Body = Callable[[Trial], None]


def _case(needs: Needs, on: tuple[Setup, ...], about: str) -> Callable[[Body], Body]:
    def add(run: Body) -> Body:
        CASES.append(Case(run.__name__, about, needs, on, run))
        return run

    return add


@_case(Needs.HANDOFF, setups.FEW, "A request that is aborted during its load frees both engines")
def k02_an_aborted_handoff(trial: Trial) -> None:
    prefiller, decoder = trial.start_pair()
    answer = decoder.add(trial.prompt, trial.prefill(prefiller, trial.prompt))
    trial.note("abort the request once the decoder has given it blocks")
    decoder.run_until(decoder.used_blocks)
    decoder.abort(answer)
    trial.check_at_rest()
    require(not prefiller.counted("leases_expired"), "the lease ended only when it expired")
    prompt = text(len(trial.prompt), trial.seed + 1)
    trial.expect_handoff(decoder, trial.prefill(prefiller, prompt), prompt)


@_case(Needs.TIER, (setups.DENSE, setups.GDN), "A preempted request loads its prompt again")
def k02_a_preempted_request(trial: Trial) -> None:
    # vLLM's forced reset fails while a step is in flight.
    engine = trial.start("engine", trial.setup.first | {"async_scheduling": False})
    trial.expect_miss(engine, trial.prompt)
    trial.forget(engine)
    trial.note("serve the prompt again, and preempt the request while it decodes")
    answer = engine.add(trial.prompt, max_tokens=1000)
    engine.run_until(lambda: answer.sources and not engine.connector.has_pending_push_work())
    engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    steps, before = len(answer.ran), engine.counted("loaded_bytes")
    engine.run_until(lambda: len(answer.ran) > steps)
    found, least = answer.ran[steps].start, trial.promised(engine, trial.tiers).start
    require(found >= least, f"the request went on from token {found}, and not from {least}")
    trial.bytes_verified += int(engine.counted("loaded_bytes") - before)
    engine.abort(answer)


@_case(
    Needs.ANYTHING,
    (setups.WINDOW, setups.GDN),
    "No request reads a wrong byte under random requests, aborts and resets in small pools",
)
def k03_random_traffic(trial: Trial) -> None:
    prefiller, decoder = trial.start_pair(num_blocks=80)
    trial.note("run 150 turns of random traffic")
    traffic.run(prefiller, decoder, random.Random(trial.seed), 150)
    trial.check_at_rest()
    if not (prefiller.counted("loaded_bytes") or decoder.counted("loaded_bytes")):
        raise NothingToCheck("the config loaded nothing for the traffic's short prompts")


@_case(Needs.HANDOFF, (setups.DENSE,), "A prefiller's params serve no other prompt")
def k04_a_handle_for_another_prompt(trial: Trial) -> None:
    prefiller, decoder = trial.start_pair()
    params = trial.prefill(prefiller, trial.prompt)
    trial.note("send another prompt with those params to the decoder")
    other = decoder.add(text(len(trial.prompt), trial.seed + 1), params)
    decoder.run_until(lambda: other.ran or other.finish)
    require(not (other.ran and other.ran[0].start), "the other prompt was given KV")
    trial.note("send the prefiller's own prompt with them")
    own = decoder.add(trial.prompt, params)
    decoder.settle()
    wanted = (1, 0, len(trial.prompt) - 1)
    require(own.sources == wanted, f"its tokens by source were {own.sources}, and not {wanted}")
    missed = int(decoder.counted("remote_prefills_missed"))
    require(missed == 1, f"the decoder counts {missed} missed prefills, and not 1")
    trial.bytes_verified += int(decoder.counted("loaded_bytes"))


@_case(Needs.TIER, setups.ALL, "The tiers serve a prompt that vLLM's own cache has lost")
def k07_a_prompt_hits_again(trial: Trial) -> None:
    engine = trial.start("engine", trial.setup.first)
    trial.expect_miss(engine, trial.prompt)
    trial.forget(engine)
    trial.expect(engine, trial.prompt, trial.promised(engine, trial.tiers))


@_case(Needs.HANDOFF, setups.ALL, "A decoder of another shape computes one token of a prompt")
def k09_unequal_engines(trial: Trial) -> None:
    prefiller, decoder = trial.start_pair()
    trial.expect_handoff(decoder, trial.prefill(prefiller, trial.prompt), trial.prompt)


@_case(Needs.STORE, setups.ALL, "A store serves an engine of another shape")
def k10_another_engine_hits(trial: Trial) -> None:
    writer = trial.start("writer", trial.setup.first)
    trial.expect_miss(writer, trial.prompt)
    stores = [tier for tier in trial.tiers if tier.is_shared]
    reader = trial.start("reader", trial.setup.second)
    trial.expect(reader, trial.prompt, trial.promised(writer, stores))


@_case(
    Needs.TIER,
    (setups.DENSE, setups.EAGLE),
    "A tier serves nothing under another salt, or that depends on a changed token",
)
def k10_a_salt_or_a_changed_token(trial: Trial) -> None:
    engine = trial.start("engine", trial.setup.first | {"prefix_caching": False})
    trial.expect_miss(engine, trial.prompt)
    trial.expect_miss(engine, trial.prompt, cache_salt="another tenant")
    promised = trial.promised(engine, trial.tiers)
    # A drafter's KV of the hit's last token depends on this one.
    changed, end = list(trial.prompt), promised.start
    changed[end] += 1
    trial.note(f"change token {end}")
    trial.expect(engine, changed, range(end if trial.setup.speculation else end + 1))
    trial.expect(engine, trial.prompt, promised)


@_case(Needs.SEVERAL_TIERS, (setups.WINDOW,), "Each tier serves a prompt without the others")
def k11_each_tier_alone(trial: Trial) -> None:
    k07_a_prompt_hits_again(trial)


@_case(Needs.HANDOFF, setups.FEW, "A prefiller that has gone costs one request its handoff")
def k13_a_prefiller_has_gone(trial: Trial) -> None:
    prefiller, decoder = trial.start_pair()
    params = trial.prefill(prefiller, trial.prompt)
    trial.note("stop the prefiller")
    prefiller.stop()
    _expect_the_failure_policy(trial, decoder, params)
    missed = int(decoder.counted("remote_prefills_missed"))
    require(missed == 1, f"the decoder counts {missed} missed prefills, and not 1")


@_case(Needs.DIRECTORY, setups.FEW, "No byte of a damaged object reaches the model")
def k14_damaged_objects(trial: Trial) -> None:
    trial.expect_miss(trial.start("writer", trial.setup.first), trial.prompt)
    objects = [path for folder in trial.subject.folders for path in folder.glob("*/*.kv")]
    require(objects, "the store has no objects")
    trial.note("flip a bit in the last byte of every object's body")
    for path in objects:
        data = bytearray(path.read_bytes())
        # A lookup would notice damage in the label after the body, and no load would be tried.
        label_length = int.from_bytes(data[-10:-8], "little")
        data[-label_length - 1] ^= 1
        path.write_bytes(data)
    reader = trial.start("reader", trial.setup.second)
    _expect_the_failure_policy(trial, reader, None)
    require(reader.counted("store_objects_damaged"), "the reader counts no damaged object")


def _expect_the_failure_policy(trial: Trial, engine: Engine, params: Params) -> None:
    """The prompt's KV cannot be had. Its request is recomputed or fails, and the next is served."""
    answer = trial.serve(engine, trial.prompt, params)
    found = (answer.finish, answer.sources)
    wanted = ("length", (len(trial.prompt), 0, 0)) if recomputes(engine) else ("error", None)
    require(found == wanted, f"its end and tokens by source were {found}, and not {wanted}")
    trial.expect_miss(engine, text(len(trial.prompt), trial.seed + 1))
