"""Push mode, with the two requests that vLLM's example proxy sends."""

import socket
import time

import pytest
from configs import consumer, producer

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.drafter import Speculation
from kvrelay.vllm._harness.engine import PATIENCE_S, text

ID = "0b2f6c1e-8d1a-4c5e-9f00-123456789012"
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}
PROMPT = text(700)


@pytest.fixture
def pair(start):
    """Starts both engines, and returns them with the decoder's `kv_transfer_params`."""

    def start_pair(layers, kind="TcpConnector", decoder=(), **shape):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        mode = {} if kind == "NixlPushConnector" else {"transfer_mode": "push"}
        prefiller = start(layers, producer(kind, port=port, **mode), step_tokens=128, **shape)
        config = consumer(kind, peers=[f"127.0.0.1:{port}"], **mode)
        params = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": port}
        params |= {"remote_engine_id": "any", "remote_request_id": ID, "tp_size": 1}
        return prefiller, start(layers, config, **shape | dict(decoder)), params

    return start_pair


def run_both(prefiller, decoder, is_done):
    deadline = time.monotonic() + PATIENCE_S
    while not is_done():
        assert time.monotonic() < deadline
        for engine in (prefiller, decoder):
            if engine.has_work():
                engine.step()


@pytest.mark.parametrize(
    ("layers", "kind", "shape"),
    [
        (model.FULL, "NixlPushConnector", {"tp": 2, "decoder": {"tp": 1}}),
        (model.WINDOW, "TcpConnector", {"async_scheduling": True}),
        (model.GDN, "TcpConnector", {}),
        (
            (*model.FULL, model.Attention(draft=True)),
            "TcpConnector",
            {"speculation": Speculation("mtp")},
        ),
    ],
)
def test_chunks_reach_the_decoder_while_the_prefiller_computes(pair, layers, kind, shape):
    prefiller, decoder, params = pair(layers, kind, **shape)
    answer = decoder.add(PROMPT, params)
    prefill = prefiller.add(PROMPT, PREFILL, max_tokens=1, name=f"cmpl-{ID}-0-01234567")
    decoder.step()
    assert decoder.used_blocks() == 0

    for _ in range(4):
        prefiller.step()
    decoder.run_until(decoder.used_blocks)
    # Time for the parts so far, since a job's counts come only with its end.
    for _ in range(300):
        decoder.step()
    assert not prefill.finish
    run_both(prefiller, decoder, lambda: answer.finish and not prefiller.has_work())
    assert answer.sources == (1, 0, 699)
    assert decoder.counted("handoff_streamed_bytes") > 0
    assert prefiller.counted("leases_expired") == 0


@pytest.mark.parametrize("name", [f"cmpl-{ID}-0-0123abcd", f"1_chatcmpl-{ID}-0123abcd", "other"])
def test_a_router_may_send_one_request_after_the_other(pair, name):
    prefiller, decoder, params = pair(model.FULL)
    shared = {"transfer_id": "given"} if name == "other" else {}
    prefiller.ask(PROMPT, PREFILL | shared, max_tokens=1, name=name)
    answer = decoder.add(PROMPT, params | shared)
    run_both(prefiller, decoder, lambda: answer.finish)
    assert answer.sources == (1, 0, 699)


def test_each_prompt_of_a_list_gets_its_own_kv_and_one_token_needs_none(pair):
    prefiller, decoder, params = pair(model.FULL, policy="fail")
    prompts = [text(200, seed=1), text(300, seed=2), text(1)]
    answers = [decoder.add(prompt, params) for prompt in prompts]
    for index, prompt in enumerate(prompts):
        prefiller.add(prompt, PREFILL, max_tokens=1, name=f"cmpl-{ID}-{index}-0123abcd")
    run_both(prefiller, decoder, lambda: all(answer.finish for answer in answers))
    assert [answer.sources for answer in answers] == [(1, 0, 199), (1, 0, 299), (1, 0, 0)]


def test_an_aborted_prefill_is_recomputed(pair):
    prefiller, decoder, params = pair(model.FULL, policy="recompute")
    prefill = prefiller.add(PROMPT, PREFILL, max_tokens=1, name=f"chatcmpl-{ID}-0123abcd")
    prefiller.step()
    answer = decoder.add(PROMPT, params)
    decoder.run_until(decoder.used_blocks)
    prefiller.abort(prefill)
    run_both(prefiller, decoder, lambda: answer.finish)
    assert answer.finish == "length" and answer.ran[0].start <= 128


def test_the_first_request_after_a_reset_is_handed_off(pair):
    prefiller, decoder, params = pair(model.FULL, policy="fail")
    for engine in (prefiller, decoder):
        assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    answer = decoder.add(PROMPT, params)
    prefiller.add(PROMPT, PREFILL, max_tokens=1, name=f"chatcmpl-{ID}-0123abcd")
    run_both(prefiller, decoder, lambda: answer.finish)
    assert answer.sources == (1, 0, 699)


def test_vllm_preempts_no_further_request_while_a_streamed_prefills_blocks_come_free(pair):
    prefiller, _, _ = pair(model.FULL)
    prefiller.add(PROMPT, PREFILL, max_tokens=1)
    prefiller.step()
    assert not prefiller.connector.has_pending_block_frees()
    prefiller.scheduler._preempt_request(prefiller.scheduler.running.pop(), time.monotonic())
    assert prefiller.used_blocks() and prefiller.connector.has_pending_block_frees()
    prefiller.run_until(lambda: not prefiller.connector.has_pending_block_frees())


def test_a_decoder_that_may_have_been_given_dummy_media_needs_a_handle(start):
    prefiller = start(model.FULL, producer(transfer_mode="push"))
    prefilled = prefiller.ask(PROMPT, PREFILL | {"transfer_id": ID}, max_tokens=1).params
    peers = [f"{prefilled['remote_host']}:{prefilled['remote_port']}"]
    config = consumer(transfer_mode="push", peers=peers, media_on_prefiller_only=True)
    decoder = start(model.FULL, config)
    by_id = {key: prefilled[key] for key in ("do_remote_prefill", "remote_host", "remote_port")}
    answers = [decoder.add(PROMPT, it) for it in (by_id | {"transfer_id": ID}, prefilled)]
    run_both(prefiller, decoder, lambda: all(answer.finish for answer in answers))
    assert [answer.finish for answer in answers] == ["error", "length"]
