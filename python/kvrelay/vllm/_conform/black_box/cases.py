"""The cases for any connector. Each is named after its rule in `docs/contract.md`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

from vllm.lora.request import LoRARequest

from kvrelay.vllm._conform.black_box.trial import BLOCK, PROMPT_TOKENS, Path, Trial, loaded
from kvrelay.vllm._conform.trial import NothingToCheck
from kvrelay.vllm._harness import layers
from kvrelay.vllm._harness.checks import require
from kvrelay.vllm._harness.engine import SAMPLED_TOKEN, Answer, text

Body = Callable[[Trial], None]


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    paths: tuple[Path, ...]
    siblings: tuple[str | None, ...]
    """Each sibling beside which the case runs in vLLM's MultiConnector. `None` stands for alone."""
    run: Body


CASES: list[Case] = []
_TIER, _HANDOFF, _BOTH = (Path.TIER,), (Path.HANDOFF,), tuple(Path)
# The harness limits a request to a third of the pool, so three prompts fill this one.
_SMALL_POOL = 64


def _case(
    paths: tuple[Path, ...], about: str, siblings: tuple[str | None, ...] = (None, "WithHma")
) -> Callable[[Body], Body]:
    def add(run: Body) -> Body:
        CASES.append(Case(run.__name__, about, paths, siblings, run))
        return run

    return add


@_case(_BOTH, "A request is aborted after each step of its load")
def k01_an_abort_during_a_load(trial: Trial) -> None:
    trial.start()
    trial.serves_again()
    for steps in range(1, 5):
        _abort_after(trial, steps)
    trial.serves_again()


@_case(_BOTH, "A request is aborted before vLLM has scheduled it")
def k02_an_abort_in_the_queue(trial: Trial) -> None:
    trial.start()
    trial.serves_again()
    _abort_after(trial, 0)
    trial.serves_again()


def _abort_after(trial: Trial, steps: int) -> None:
    prompt = trial.new_prompt()
    answer = trial.add(trial.loader, prompt, trial.make_loadable(prompt), max_tokens=20)
    trial.note(f"abort it after {steps} steps")
    for _ in range(steps):
        trial.turn()
    trial.loader.abort(answer)
    trial.check_at_rest()


@_case(_HANDOFF, "The decoder has the prompt already, and must still release the prefiller")
def k02_the_decoder_has_the_prompt(trial: Trial) -> None:
    trial.start()
    prompt = trial.new_prompt(16 * BLOCK + 1)
    for _ in range(2):
        trial.serve(trial.loader, prompt, trial.make_loadable(prompt))


@_case(_BOTH, "Other prompts take every free block as soon as a request has ended")
def k03_blocks_are_reused_at_once(trial: Trial) -> None:
    trial.start(num_blocks=_SMALL_POOL)
    prompt, others = trial.new_prompt(), [trial.new_prompt() for _ in range(5)]
    params = None if trial.is_tier else trial.make_loadable(prompt)
    prompts = [prompt, *others] if trial.is_tier else others
    trial.finish(*[trial.add(trial.source, it, max_tokens=1) for it in prompts])
    if trial.is_tier:
        trial.lose_own_cache(trial.source)
    trial.expect_hit(prompt, params)


@_case(_TIER, "Requests outgrow the pool, and vLLM preempts them")
def k03_preemptions(trial: Trial) -> None:
    trial.start(num_blocks=_SMALL_POOL)
    prompts = [trial.new_prompt(15 * BLOCK - 5) for _ in range(4)]
    answers = [trial.add(trial.source, prompt, max_tokens=2 * BLOCK) for prompt in prompts]
    trial.finish(*answers)
    if not any(answer.request.num_preemptions for answer in answers):
        raise NothingToCheck("vLLM preempted no request")
    trial.lose_own_cache(trial.source)
    _skip_unless_loaded([trial.serve(trial.source, prompt) for prompt in prompts])


def _skip_unless_loaded(answers: list[Answer]) -> None:
    if not any(map(loaded, answers)):
        raise NothingToCheck("nothing was loaded")


@_case(_HANDOFF, "A prefiller's params are sent again, after the prefiller has reused their blocks")
def k04_params_are_replayed(trial: Trial) -> None:
    trial.start(num_blocks=_SMALL_POOL)
    prompt = trial.new_prompt()
    params = trial.make_loadable(prompt)
    trial.expect_hit(prompt, copy.deepcopy(params))
    trial.lose_own_cache(trial.loader)
    trial.finish(*[trial.add(trial.source, trial.new_prompt()) for _ in range(4)])
    trial.serve(trial.loader, prompt, params)


@_case(_BOTH, "A prompt ends at a block's end, where a hit must leave a token to compute")
def k06_a_prompt_of_whole_blocks(trial: Trial) -> None:
    trial.start()
    prompt = trial.new_prompt(16 * BLOCK)
    trial.expect_hit(prompt, trial.make_loadable(prompt))


@_case(_BOTH, "vLLM's own cache has the start of the prompt")
def k06_a_partial_local_hit(trial: Trial) -> None:
    trial.start()
    prompt = trial.new_prompt()
    params = trial.make_loadable(prompt)
    trial.serve(trial.loader, prompt[: 3 * BLOCK + 1])
    answer = trial.serve(trial.loader, prompt, params)
    require(answer.finish == "length", f"the request ended with `{answer.finish}`")
    require(loaded(answer), "nothing was loaded after the local hit")


@_case(_BOTH, "A request waits for blocks, so vLLM asks for its hit again and again")
def k06_a_hit_is_asked_for_again(trial: Trial) -> None:
    trial.start(num_blocks=_SMALL_POOL)
    trial.serves_again()
    prompt = trial.new_prompt()
    params = trial.make_loadable(prompt)
    others = [trial.add(trial.loader, trial.new_prompt(), max_tokens=20) for _ in range(3)]
    trial.wait(lambda: all(other.ran for other in others))
    answer = trial.serve(trial.loader, prompt, params)
    trial.finish(*others)
    require(loaded(answer), "nothing was loaded for the request that had waited")


@_case(_BOTH, "A prompt is loaded, and not computed")
def k07_a_prompt_is_loaded(trial: Trial) -> None:
    trial.start()
    trial.serves_again()


@_case(_BOTH, "A prompt is computed 100 tokens at a step")
def k07_a_chunked_prefill(trial: Trial) -> None:
    trial.start(step_tokens=100)
    trial.serves_again()


@_case(_TIER, "A reply ends at a chunk's end, and its last token has no KV. The next turn has it")
def k07_a_reply_ends_on_a_boundary(trial: Trial) -> None:
    trial.start()
    prompt = trial.new_prompt(512 - 7)
    trial.make_loadable(prompt, max_tokens=7)
    _skip_unless_loaded([trial.serve(trial.loader, prompt + [SAMPLED_TOKEN] * 7 + text(9))])


@_case(_BOTH, "Some layers have a sliding window")
def k08_a_sliding_window(trial: Trial) -> None:
    trial.start((layers.Attention(), layers.Attention(window=4 * BLOCK)) * 2)
    trial.serves_again()


@_case(_BOTH, "Blocks have 64 tokens where a prompt is computed, and 32 where it is loaded")
def k09_blocks_of_64_to_32(trial: Trial) -> None:
    _between_block_sizes(trial, 64, 32)


@_case(_BOTH, "Blocks have 32 tokens where a prompt is computed, and 64 where it is loaded")
def k09_blocks_of_32_to_64(trial: Trial) -> None:
    _between_block_sizes(trial, 32, 64)


def _between_block_sizes(trial: Trial, computing: int, loading: int) -> None:
    """A refusal at start-up or a miss is right too."""
    trial.start(block_size=computing, loader={"block_size": loading})
    prompt = trial.new_prompt()
    answer = trial.serve(trial.loader, prompt, trial.make_loadable(prompt))
    ended = f"both engines started, and the request ended with `{answer.finish}`"
    require(answer.finish == "length", ended)


@_case(_TIER, "A prompt differs from a saved one in its first token only")
def k10_a_changed_token(trial: Trial) -> None:
    trial.start()
    prompt = trial.new_prompt()
    trial.expect_hit(prompt, trial.make_loadable(prompt))
    changed = [prompt[0] + 1, *prompt[1:]]
    trial.make_loadable(changed)
    # Under shared keys, one of the two gets the other's KV, whichever the connector has kept.
    trial.serve(trial.loader, changed)
    trial.serve(trial.loader, prompt)


@_case(_TIER, "A saved prompt comes with a cache salt")
def k10_another_salt(trial: Trial) -> None:
    _keep_apart(trial, cache_salt="another tenant")


@_case(_TIER, "A saved prompt comes with a LoRA adapter")
def k10_another_adapter(trial: Trial) -> None:
    _keep_apart(trial, lora_request=LoRARequest("adapter", 1, "adapter"))


def _keep_apart(trial: Trial, **fields: object) -> None:
    trial.start()
    prompt = trial.new_prompt()
    trial.expect_hit(prompt, trial.make_loadable(prompt))
    trial.lose_own_cache(trial.loader)
    trial.serve(trial.loader, prompt, None, **fields)


@_case(_TIER, "vLLM resets the connector, as after an update of the weights")
def k10_a_reset(trial: Trial) -> None:
    trial.start()
    prompt = trial.new_prompt()
    trial.expect_hit(prompt, trial.make_loadable(prompt))
    trial.lose_own_cache(trial.loader)
    trial.note("reset the connector")
    if trial.loader.connector.reset_cache() is False:
        raise NothingToCheck("the connector declines to be reset")
    tokens = loaded(trial.serve(trial.loader, prompt))
    require(not tokens, f"{tokens} tokens from before the reset were loaded")


@_case(_BOTH, "A sibling without HMA makes vLLM call `request_finished`", ("WithoutHma",))
def k11_vllm_36547(trial: Trial) -> None:
    k07_a_prompt_is_loaded(trial)


@_case(_BOTH, "A sibling has the hit too, and is chosen to load it", ("MemoryTier",))
def k11_a_sibling_loads(trial: Trial) -> None:
    trial.start()
    prompt = trial.new_prompt(16 * BLOCK + 1)
    if not trial.is_tier:
        trial.serve(trial.loader, prompt)
        trial.lose_own_cache(trial.loader)
    answer = trial.serve(trial.loader, prompt, trial.make_loadable(prompt), max_tokens=20)
    require(loaded(answer), f"nothing was loaded, and the request ended with `{answer.finish}`")


@_case(_BOTH, "More loads arrive at once than the pool can hold")
def k12_a_tight_pool(trial: Trial) -> None:
    if trial.is_tier:
        trial.start(num_blocks=_SMALL_POOL)
    else:
        trial.start(loader={"num_blocks": _SMALL_POOL})
    prompts = [trial.new_prompt(PROMPT_TOKENS + 7) for _ in range(5)]
    loadable = [(prompt, trial.make_loadable(prompt)) for prompt in prompts]
    answers = [trial.add(trial.loader, *it, max_tokens=BLOCK) for it in loadable]
    trial.finish(*answers)
    _skip_unless_loaded(answers)


@_case(_HANDOFF, "The prefiller stops before its KV is read. The request may fail, but must end")
def k13_the_prefiller_has_gone(trial: Trial) -> None:
    trial.start()
    prompt = trial.new_prompt()
    params = trial.make_loadable(prompt)
    trial.note("stop the prefiller")
    trial.source.stop()
    trial.source.ranks[0].fill(range(trial.source.pool.num_gpu_blocks), -1)
    trial.serve(trial.loader, prompt, params)
    require(trial.serve(trial.loader, trial.new_prompt()).finish == "length", "the next one failed")


@_case(_HANDOFF, "A client sends params with a field missing, or with a field of the wrong type")
def k17_malformed_params(trial: Trial) -> None:
    trial.start()
    real = trial.make_loadable(prompt := trial.new_prompt()) or {}
    trial.expect_hit(prompt, copy.deepcopy(real))
    # Addresses stay as they are, so that nothing outside the run is dialled.
    lists = [key for key, value in real.items() if isinstance(value, list | tuple)]
    for params in ({"do_remote_prefill": True}, real | dict.fromkeys(lists, 7)):
        trial.note(f"use the params {params}")
        trial.serve(trial.loader, trial.new_prompt(), params)
    trial.serves_again()
