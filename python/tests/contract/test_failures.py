"""Loads that fail. A request that ran on their blocks would fail the model's check."""

import pytest
from configs import consumer, multi, offload, producer, store

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import SAMPLED_TOKEN, text

PROMPT = text(333)
COLD = (333, 0, 0)
SHAPES = [{}, {"tp": 2, "async_scheduling": True}, {"pp": 2}]


@pytest.fixture
def damaged_store(start, tmp_path):
    """A store that offers the prompt, and fails the checksums of its data."""

    def write(layers):
        start(layers, store(tmp_path)).serve(PROMPT)
        large = [path for path in tmp_path.rglob("*") if path.stat().st_size > 8000]
        assert large
        for path in filter(lambda path: path.is_file(), large):
            data = bytearray(path.read_bytes())
            data[-100] ^= 1
            path.write_bytes(data)
        return store(tmp_path)

    return write


def cached_blocks(engine):
    return sum(block.block_hash is not None for block in engine.pool.blocks)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layers", [model.FULL, model.WINDOW, model.GDN])
def test_a_failed_load_is_recomputed_and_never_cached(start, damaged_store, layers, shape):
    engine = start(layers, damaged_store(layers), **shape)
    answer = engine.add(PROMPT)
    engine.run_until(lambda: engine.scheduler.finished_recving_kv_req_ids)
    # This is where vLLM caches what a load has brought.
    assert engine.scheduler._handle_blocked_waiting_request(answer.request)
    assert cached_blocks(engine) == 0
    engine.settle()
    assert (answer.finish, answer.sources, answer.ran[0].start) == ("length", COLD, 0)
    assert engine.counted("load_failures") == 1


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layers", [model.FULL, model.WINDOW])
def test_the_fail_policy_ends_that_request_alone(start, damaged_store, layers, shape):
    engine = start(layers, damaged_store(layers), policy="fail", **shape)
    answer = engine.serve(PROMPT)
    assert (answer.finish, answer.ran, cached_blocks(engine)) == ("error", [], 0)
    assert engine.serve(text(100, seed=1)).finish == "length"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_short_load_keeps_what_arrived(start, damaged_store, shape):
    engine = start(model.FULL, multi(offload(), damaged_store(model.FULL)), **shape)
    engine.serve(PROMPT[:140], {"max_load_tokens": 0})
    engine.empty_own_cache()
    answer = engine.add(PROMPT)
    engine.run_until(lambda: engine.scheduler.finished_recving_kv_req_ids)
    assert engine.scheduler._handle_blocked_waiting_request(answer.request)
    assert cached_blocks(engine) == 128 // 16
    engine.settle()
    assert (answer.sources, answer.ran[0].start) == ((205, 0, 128), 128)


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("told", [False, True])
def test_an_abort_that_meets_a_failure_frees_the_request_once(start, damaged_store, policy, told):
    engine = start(model.FULL, damaged_store(model.FULL), policy=policy, tp=2)
    answer = engine.add(PROMPT)
    engine.run_until(lambda: engine.counted("load_failures"))
    if told:
        engine.launch()
    engine.abort(answer)
    engine.settle()
    assert (answer.finish, engine.scheduler.requests, cached_blocks(engine)) == ("abort", {}, 0)


def test_a_state_whose_load_is_aborted_is_not_cached_as_it_is_freed(start, tmp_path):
    # vLLM does that only past the prompt, so the hit must reach into generated tokens.
    start(model.GDN, store(tmp_path)).serve(PROMPT[:100] + [SAMPLED_TOKEN] * 29)
    engine = start(model.GDN, store(tmp_path))
    answer = engine.add(PROMPT[:100], {"max_offload_tokens": 0}, max_tokens=60)
    engine.run_until(lambda: answer.request.num_tokens >= 135)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.run_until(engine.used_blocks)
    assert answer.request.num_computed_tokens == 128
    engine.abort(answer)
    engine.settle()
    assert cached_blocks(engine) == 0


def test_a_load_that_passes_its_deadline_fails(start):
    prefiller = start(model.FULL, producer())
    decoder = start(model.FULL, consumer(load_timeout_s=0.05))
    params = prefiller.prefill(PROMPT, tell_workers=False)
    assert decoder.ask(PROMPT, params).sources == COLD
    assert decoder.counted("load_timeouts") == 1
    prefiller.step()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("handle", ["of a prefiller that has gone", "dropped by the router"])
def test_a_missed_remote_prefill_obeys_the_fail_policy(start, shape, handle):
    prefiller = start(model.FULL, producer())
    decoder = start(model.FULL, consumer(), policy="fail", **shape)
    params = prefiller.prefill(PROMPT)
    prefiller.stop()
    if handle == "dropped by the router":
        del params["kvrelay_handle"]
    answer = decoder.serve(PROMPT, params)
    assert (answer.finish, answer.ran, decoder.counted("remote_prefills_missed")) == (
        "error",
        [],
        1,
    )
    assert decoder.serve(PROMPT).sources == COLD


def test_the_fail_policy_spares_a_request_that_needs_no_remote_prefill(start):
    no_handle = {"do_remote_prefill": True}
    decoder = start(model.FULL, consumer(), policy="fail")
    assert decoder.serve(PROMPT, no_handle, sampling={"prompt_logprobs": 1}).sources == COLD
    assert decoder.serve(PROMPT, no_handle).sources == (13, 320, 0)
    assert decoder.serve(PROMPT + text(16), no_handle).finish == "error"
    # Its remote prefills are for a connector beside kvrelay's.
    assert start(model.FULL, offload(), policy="fail").serve(PROMPT, no_handle).sources == COLD
