"""`/pause`, `/sleep` and Dynamo's `clear_kv_blocks`, which all reset the connector."""

import time

import pytest
from configs import consumer, multi, offload, producer, store
from releases import by_source
from vllm.v1.core.sched.interface import PauseState

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import PATIENCE_S, text

PROMPT, OTHER = text(333), text(333, seed=1)
COLD, WARM, HANDED_OFF = (333, 0, 0), (13, 0, 320), (1, 0, 332)


def reset(engine):
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)


def update(engine, rank=-1):
    """Changes one value on one rank."""
    engine.ranks[rank].model.weight.data[1, 2] += 1


def is_private(engine):
    samples = [sample for stats in engine.stats for sample in stats["samples"]]
    return [values[0] for name, *_, values in samples if name == "kvrelay_store_private"][-1]


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_with_the_same_weights_an_engine_goes_on_sharing(start, tmp_path, async_scheduling):
    stack = multi(offload(), store(tmp_path))
    engine = start(model.FULL, stack, tp=2, async_scheduling=async_scheduling)
    engine.serve(PROMPT)
    reset(engine)
    reset(engine)
    assert engine.serve(PROMPT).sources == WARM
    assert engine.hit_sources == by_source(disk=320)
    assert engine.serve(OTHER).sources == COLD
    assert start(model.FULL, store(tmp_path)).serve(OTHER).sources == WARM
    assert is_private(engine) == 0


def test_an_update_during_a_pause_makes_the_store_private(start, tmp_path):
    engine = start(model.FULL, store(tmp_path), tp=2, pp=2)
    engine.serve(PROMPT)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    reset(engine)
    queued = engine.add(PROMPT)
    for _ in range(3):
        engine.step()
    update(engine)
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.settle()
    assert (queued.sources, is_private(engine)) == (COLD, 1)

    engine.serve(OTHER)
    engine.empty_own_cache()
    assert engine.serve(OTHER).sources == WARM
    other = start(model.FULL, store(tmp_path))
    assert [other.serve(prompt).sources for prompt in (OTHER, PROMPT)] == [COLD, WARM]


def test_each_update_starts_afresh_and_the_first_weights_share_again(start, tmp_path):
    engine = start(model.FULL, store(tmp_path))
    loaded = engine.ranks[0].model.weight.data.clone()
    engine.serve(PROMPT)
    for _ in range(2):
        update(engine)
        reset(engine)
        assert engine.serve(PROMPT).sources == COLD
    engine.ranks[0].model.weight.data.copy_(loaded)
    reset(engine)
    assert (engine.serve(PROMPT).sources, is_private(engine)) == (WARM, 0)


def test_an_answer_from_before_the_last_reset_does_not_count(start, tmp_path):
    engine = start(model.FULL, store(tmp_path))
    engine.serve(PROMPT)
    reset(engine)
    answer = engine.add(PROMPT)
    engine.launch()
    reset(engine)
    update(engine)
    engine.land()
    engine.settle()
    assert answer.sources == COLD


def test_engines_pair_only_if_both_or_neither_have_been_updated(start):
    prefiller, decoder = start(model.FULL, producer()), start(model.FULL, consumer())
    prompts = (text(333, seed) for seed in range(3))

    def hand_off():
        prompt = next(prompts)
        return decoder.ask(prompt, prefiller.prefill(prompt)).sources

    for engine in (prefiller, decoder):
        reset(engine)
    assert hand_off() == HANDED_OFF
    prefiller.settle()
    update(prefiller)
    reset(prefiller)
    assert hand_off() == COLD
    update(decoder)
    reset(decoder)
    assert hand_off() == HANDED_OFF


def test_a_request_that_queues_during_a_pause_keeps_its_lease(start):
    prefiller = start(model.FULL, producer(kv_lease_duration=3))
    decoder = start(model.FULL, consumer(), policy="fail")
    decoder.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    for engine in (prefiller, decoder):
        reset(engine)
        update(engine)
    queued = decoder.add(PROMPT, prefiller.prefill(PROMPT))
    deadline = time.monotonic() + PATIENCE_S
    while not decoder.counted("lease_renewals"):
        assert time.monotonic() < deadline, "the queued request does not renew its lease"
        decoder.step()
    decoder.scheduler.set_pause_state(PauseState.UNPAUSED)
    decoder.settle()
    assert queued.sources == HANDED_OFF


def test_a_request_for_prompt_logprobs_waits_for_the_check_and_computes_its_prompt(start, tmp_path):
    engine = start(model.FULL, store(tmp_path))
    engine.serve(PROMPT)
    reset(engine)
    assert engine.serve(PROMPT + OTHER, sampling={"prompt_logprobs": 1}).sources == (666, 0, 0)
    assert start(model.FULL, store(tmp_path)).serve(PROMPT + OTHER).sources == (26, 0, 640)
