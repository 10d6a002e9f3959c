"""Prefill to decode. The model checks every loaded byte as it computes on."""

import socket
from unittest import mock

import pytest
from configs import consumer, multi, offload, producer, store
from releases import PIPELINES_ASYNCHRONOUSLY, by_source

import kvrelay
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.deployment import Deployment
from kvrelay.vllm._harness.engine import text

PROMPT = text(333)
HANDED_OFF = (1, 0, 332)


@pytest.mark.parametrize(
    ("layers", "prefill", "decode"),
    [
        (model.FULL, {"layout": "LHBNC"}, {"tp": 4, "layout": "BLNHC"}),
        (model.FULL, {"pp": 2, "block_size": 64, "kernel_block_size": 16}, {"tp": 2}),
        (model.GDN, {"prefix_caching": False}, {"tp": 2, "async_scheduling": True}),
        (
            model.GDN,
            {"pp": 2, "async_scheduling": PIPELINES_ASYNCHRONOUSLY},
            {"prefix_caching": False},
        ),
        (model.OPAQUE, {"tp": 2}, {"tp": 2}),
    ],
)
def test_unlike_engines_pair(start, layers, prefill, decode):
    """`k09_unequal_engines` in test_conform.py has the usual pairs."""
    prefiller, decoder = start(layers, producer(), **prefill), start(layers, consumer(), **decode)
    answer = decoder.ask(PROMPT, prefiller.prefill(PROMPT))
    assert (answer.sources, answer.ran[0]) == (HANDED_OFF, range(332, 333))
    assert decoder.hit_sources == by_source(p2p=332)


def test_nixl_inside_a_stack_loads_what_offload_lacks(start):
    prefiller = start(model.FULL, multi(producer("NixlConnector"), offload()), tp=2)
    decoder = start(model.FULL, multi(offload(), consumer("NixlConnector")), block_size=32)
    decoder.serve(PROMPT[:140])
    decoder.empty_own_cache()
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT)).sources == HANDED_OFF
    assert decoder.hit_sources == by_source(host=128, p2p=204)


@pytest.mark.parametrize("layers", [model.FULL, model.WINDOW, model.GDN])
def test_only_what_the_decoders_own_cache_lacks_is_loaded(start, layers):
    prefiller, decoder = start(layers, producer()), start(layers, consumer())
    prefiller.serve(PROMPT[:100])
    decoder.serve(PROMPT[:321])
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT)).sources == (1, 320, 12)


def test_a_window_loaded_from_the_middle_of_a_block_does_not_enter_the_prefix_cache(start):
    # This prefiller's pool is too small to keep more than the window, in its blocks of 4.
    prefiller = start(model.WINDOW, producer(), block_size=4, num_blocks=280)
    decoder = start(model.WINDOW, consumer())
    # The windows after 323 and after 320 tokens start in one block of 16, at 279 and at 276.
    assert decoder.ask(PROMPT[:324], prefiller.prefill(PROMPT[:324])).sources == (1, 0, 323)
    assert decoder.ask(PROMPT[:320] + text(5, seed=1)).sources == (325, 0, 0)


def test_siblings_share_a_handle(start):
    prefiller = start(model.FULL, producer())
    decoder = start(model.FULL, consumer(), prefix_caching=False)
    params = prefiller.prefill(PROMPT)
    siblings = [decoder.add(PROMPT, params) for _ in range(3)]
    decoder.settle()
    assert [answer.sources for answer in siblings] == [HANDED_OFF] * 3


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("steps", ["none", "the load's", "all of the load's"])
def test_an_aborted_request_frees_both_engines(start, steps, async_scheduling):
    prefiller = start(model.WINDOW, producer())
    decoder = start(model.WINDOW, consumer(), tp=2, async_scheduling=async_scheduling)
    answer = decoder.add(PROMPT, prefiller.prefill(PROMPT))
    if steps == "the load's":
        decoder.launch()
        # The first lookups wait for the new peer's check.
        while not decoder.used_blocks():
            decoder.land()
            decoder.launch()
    elif steps == "all of the load's":
        decoder.run_until(lambda: decoder.scheduler.finished_recving_kv_req_ids)
    assert (decoder.used_blocks() > 0) == (steps != "none")
    decoder.abort(answer)
    for engine in (decoder, prefiller):
        engine.settle()
        assert engine.used_blocks() == 0
    assert prefiller.counted("leases_expired") == 0
    assert decoder.ask(PROMPT).sources == (333, 0, 0)


def test_a_request_rejected_before_admission_ends_its_lease(start):
    prefiller, decoder = start(model.FULL, producer()), start(model.FULL, consumer())
    params = prefiller.prefill(PROMPT)
    assert prefiller.used_blocks() == 21
    decoder.abort(decoder.add([0], params))
    decoder.settle()
    prefiller.settle()
    assert (prefiller.used_blocks(), prefiller.counted("leases_expired")) == (0, 0)


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("own_prompt", ["first", "last"])
def test_the_prompts_of_one_call_leave_the_lease_to_the_handles_own(start, own_prompt, policy):
    prefiller = start(model.FULL, producer())
    decoder = start(model.FULL, consumer(), policy=policy)
    params = prefiller.prefill(PROMPT)
    own = decoder.add(PROMPT, params) if own_prompt == "first" else None
    others = [decoder.add(text(100, seed), params) for seed in (1, 2)]
    if own is None:
        decoder.run_until(lambda: all(answer.ran or answer.finish for answer in others))
        own = decoder.add(PROMPT, params)
    decoder.settle()
    assert own.sources == HANDED_OFF
    expected = ("length", (100, 0, 0)) if policy == "recompute" else ("error", None)
    assert [(answer.finish, answer.sources) for answer in others] == [expected] * 2
    assert decoder.counted("remote_prefills_missed") == 2


def prefill_together(prefiller, prompts, names=None):
    """Returns each request's params. The harness gives no way to name a request but this."""
    add = prefiller.scheduler.add_request
    answers = []
    for prompt, name in zip(prompts, names or [None] * len(prompts), strict=True):
        with mock.patch.object(prefiller.scheduler, "add_request"):
            answer = prefiller.add(prompt, {"do_remote_decode": True}, max_tokens=1)
        answer.request.request_id = name or answer.request.request_id
        prefiller.answers[answer.request.request_id] = answer
        add(answer.request)
        answers.append(answer)
    prefiller.run_until(lambda: all(answer.finish for answer in answers))
    prefiller.step()
    return [answer.params for answer in answers]


@pytest.mark.parametrize(
    ("prompts", "names"),
    [
        ([PROMPT] * 3, [f"{sample}_chatcmpl-x-0123abcd" for sample in range(3)]),
        ([PROMPT, text(50, 1)], ["cmpl-x-0-0123abcd", "cmpl-x-1-4567ef01"]),
        ([PROMPT] * 3, None),
    ],
)
def test_the_other_leases_of_a_call_end_with_the_one_that_was_read(start, prompts, names):
    decoder = start(model.FULL, consumer())
    prefiller = start(model.FULL, producer())
    params, *_ = prefill_together(prefiller, prompts, names)
    assert decoder.serve(PROMPT, params).sources == HANDED_OFF
    prefiller.settle()
    counts = [prefiller.counted(name) for name in ("leases_granted", "leases_expired")]
    assert (prefiller.used_blocks(), counts) == (0, [len(prompts), 0])


def test_another_calls_lease_for_the_same_prompt_stands(start):
    decoder = start(model.FULL, consumer(), prefix_caching=False)
    prefiller = start(model.FULL, producer(), prefix_caching=False)
    names = ["0_chatcmpl-x-0123abcd", "1_chatcmpl-x-0123abcd", "chatcmpl-x-4567ef01"]
    first, _, other = prefill_together(prefiller, [PROMPT] * 3, names)
    decoder.serve(PROMPT, first)
    prefiller.run_until(lambda: prefiller.used_blocks() <= 21)
    assert decoder.serve(PROMPT, other).sources == HANDED_OFF


@pytest.mark.parametrize("tier", ["offload", "store"])
def test_a_recurrent_prefill_that_limits_its_tiers_drops_no_save(start, tmp_path, tier):
    tier = offload() if tier == "offload" else store(tmp_path)
    prefiller, decoder = start(model.GDN, multi(producer(), tier)), start(model.GDN, consumer())
    asked = {"do_remote_decode": True, "max_offload_tokens": 0}
    params = prefiller.ask(PROMPT, asked, max_tokens=1).params
    prefiller.step()
    assert decoder.serve(PROMPT, params).sources == HANDED_OFF
    prefiller.settle()
    assert (prefiller.counted("saves_dropped"), prefiller.counted("saved_bytes")) == (0, 0)


def unused_ports(count):
    """The first of so many in a row, below those that the kernel gives out by itself."""
    for first in range(21000, 32000, count):
        try:
            for port in range(first, first + count):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
        except OSError:
            continue
        return first
    raise AssertionError("no ports are free")


def test_data_parallel_engines_share_one_config(start):
    port = unused_ports(6)
    config = producer(port=port, first_rank_port=port + 2) | {"engine_id": "p"}
    decoder = start(model.FULL, consumer(), prefix_caching=False)
    plain, names = Deployment.vllm_config, []
    for index in range(2):

        def at_index(deployment, index=index):
            vllm_config = plain(deployment)
            vllm_config.parallel_config.data_parallel_index = index
            return vllm_config

        with mock.patch.object(Deployment, "vllm_config", at_index):
            params = start(model.FULL, config, tp=2).prefill(PROMPT)
        assert decoder.serve(PROMPT, params).sources == HANDED_OFF
        names.append((params["remote_engine_id"], params["remote_port"] - port))
    assert names == [("p", 0), ("p_dp1", 1)]


def test_the_side_channel_host_may_have_brackets(start, monkeypatch):
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "[127.0.0.1]")
    prefiller, decoder = (start(model.FULL, role(engine_ttl=0)) for role in (producer, consumer))
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT)).sources == HANDED_OFF


@pytest.mark.parametrize(
    "params",
    [
        {"do_remote_prefill": True, "remote_block_ids": [[1]], "remote_host": "127.0.0.1"},
        {"do_remote_prefill": True, "kvrelay_handle": 5},
        {"do_remote_prefill": True, "kvrelay_handle": float("nan")},
        {"do_remote_prefill": True, "kvrelay_handle": b"bytes"},
    ],
)
def test_foreign_or_malformed_params_are_a_counted_miss(start, params):
    decoder = start(model.FULL, consumer())
    answer = decoder.ask(PROMPT, params)
    assert (answer.sources, decoder.counted("remote_prefills_missed")) == ((333, 0, 0), 1)


def test_prompt_logprobs_compute_the_whole_prompt_on_both_sides(start):
    prefiller, decoder = start(model.GDN, producer()), start(model.GDN, consumer())
    logprobs = {"prompt_logprobs": 1}
    whole = prefiller.ask(PROMPT, {"do_remote_decode": True}, max_tokens=1, sampling=logprobs)
    assert whole.sources == (333, 0, 0)
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT), sampling=logprobs).sources == (333, 0, 0)


def test_opaque_pages_of_another_size_are_recomputed(start):
    prefiller = start(model.OPAQUE, producer(), block_size=32)
    decoder = start(model.OPAQUE, consumer())
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT)).sources == (333, 0, 0)
    assert decoder.counted("remote_prefills_missed") == 1


def test_an_unknown_recurrent_layer_pairs_only_at_equal_tp(start):
    layers = (model.DeltaProduct(), model.Attention())
    prefiller = start(layers, producer(), tp=2)
    decoders = [start(layers, consumer(), tp=tp) for tp in (2, 1)]
    sources = [decoder.ask(PROMPT, prefiller.prefill(PROMPT)).sources for decoder in decoders]
    assert sources == [HANDED_OFF, (333, 0, 0)]


def test_a_prefill_with_prompt_logprobs_is_handed_off(start, tmp_path):
    prefiller = start(model.FULL, multi(producer(), store(tmp_path)))
    options = {"max_tokens": 1, "sampling": {"prompt_logprobs": 1}}
    params = prefiller.ask(PROMPT, {"do_remote_decode": True}, **options).params
    prefiller.step()
    assert start(model.FULL, consumer()).ask(PROMPT, params).sources == HANDED_OFF


def test_neither_a_lease_nor_a_stuck_load_stops_an_engine_that_is_short_of_blocks(start):
    prefiller = start(model.FULL, producer(kv_lease_duration=600), num_blocks=36)
    silent = start(model.FULL, producer(peer_timeout_s=600))
    decoder = start(model.FULL, consumer(load_timeout_s=600, peer_timeout_s=600), num_blocks=36)
    lease = prefiller.prefill(PROMPT[:10])
    stuck = decoder.add(PROMPT[:10], silent.prefill(PROMPT[:10], tell_workers=False))
    decoder.run_until(decoder.used_blocks)
    for engine in (prefiller, decoder):
        answers = [engine.add(text(70, seed), max_tokens=110) for seed in range(1, 7)]
        engine.run_until(lambda answers=answers: all(answer.finish for answer in answers))
        assert any(answer.request.num_preemptions for answer in answers)
    assert stuck.finish is None
    silent.step()
    decoder.serve(PROMPT[:10], lease)


def test_a_listed_peer_is_checked_at_start_up(start):
    prefiller = start(model.OPAQUE, producer(), block_size=32)
    params = prefiller.prefill(PROMPT)
    peers = [f"{params['remote_host']}:{params['remote_port']}"]
    with pytest.raises(kvrelay.Error, match=r"page packing is .* 32.* 16"):
        start(model.OPAQUE, consumer(peers=peers))
    decoder = start(model.OPAQUE, consumer(peers=peers), block_size=32)
    assert decoder.ask(PROMPT, params).sources == HANDED_OFF
