"""A router that gives a prompt's pictures to the prefiller only, as Dynamo does."""

from types import SimpleNamespace
from unittest import mock

import pytest
from configs import connector, consumer, offload, producer, store
from media import picture, without_encoder
from releases import TELLS_CLIENTS_WHY, needs_position_deltas
from vllm.config import ModelConfig
from vllm.v1.engine import EngineCoreOutput

from kvrelay.vllm import _refusals
from kvrelay.vllm._harness import drafter
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import text
from kvrelay.vllm._internals.scheduler import fail_waiting_request

PROMPT = text(333)
COLD = (333, 0, 0)
HANDED_OFF = (1, 0, 332)
SETTING = "media_on_prefiller_only"
ON_DECODER = {"nothing": {}, "a dummy": picture("dummy"), "a dummy of that name": picture("photo")}


@pytest.fixture(autouse=True)
def meant(monkeypatch):
    """The model checks a decoder's KV against the picture that the client sent."""
    pictures = {}

    def hashes(request, tokens):
        handle = (request.kv_transfer_params or {}).get("kvrelay_handle")
        sent = SimpleNamespace(**vars(request) | pictures.get(handle, {}))
        sent.mm_features = [it for it in sent.mm_features if it.mm_position.offset < len(tokens)]
        return model.prefix_hashes(sent, tokens)

    monkeypatch.setattr(drafter, "prefix_hashes", hashes)
    return pictures


@pytest.fixture
def prefill(start, meant):
    prefillers = {}

    def run(fields, layers=model.FULL, tell_workers=True):
        if layers not in prefillers:
            prefillers[layers] = without_encoder(start(layers, producer()))
        prefiller = run.engine = prefillers[layers]
        params = prefiller.ask(PROMPT, {"do_remote_decode": True}, max_tokens=1, **fields).params
        if tell_workers:
            prefiller.step()
        meant[params["kvrelay_handle"]] = fields
        return params

    return run


@pytest.fixture
def start_decoder(start):
    def run(*tiers, layers=model.FULL, extra=None, **options):
        extra = {SETTING: True} if extra is None else extra
        stack = connector("MultiConnector", connectors=[*tiers, consumer()], **extra)
        return without_encoder(start(layers, stack, **options))

    return run


def error_of(decoder, *args, **options):
    """The message for a request that must never run. The client gets it, if vLLM can tell it."""
    outputs = mock.patch("vllm.v1.core.sched.scheduler.EngineCoreOutput", wraps=EngineCoreOutput)
    failing = mock.patch.object(_refusals, "fail_waiting_request", wraps=fail_waiting_request)
    with outputs as output, failing as fail:
        answer = decoder.serve(*args, **options)
    assert (answer.finish, answer.ran) == ("error", [])
    return output.call_args.kwargs["error"].message if TELLS_CLIENTS_WHY else fail.call_args.args[2]


@pytest.mark.parametrize("layers", [model.FULL, model.WINDOW, model.GDN])
def test_the_decoder_loads_the_prompt_where_the_operator_says_so(prefill, start_decoder, layers):
    decoder = start_decoder(layers=layers, policy="fail")
    for fields in ON_DECODER.values():
        answer = decoder.serve(PROMPT, prefill(picture("photo"), layers), **fields)
        assert (answer.finish, answer.sources) == ("length", HANDED_OFF)
        decoder.empty_own_cache()
    assert decoder.counted("remote_prefills_missed") == 0


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_otherwise_the_error_names_the_setting(prefill, start_decoder, policy):
    decoder = start_decoder(extra={}, policy=policy, async_scheduling=policy == "fail")
    for options in ({}, picture("dummy"), {"sampling": {"prompt_logprobs": 1}}):
        assert SETTING in error_of(decoder, PROMPT, prefill(picture("photo")), **options)
    assert decoder.counted("remote_prefills_missed") == 3
    assert (
        decoder.serve(PROMPT, prefill(picture("photo")), **picture("photo")).sources == HANDED_OFF
    )
    prefill.engine.settle()
    assert prefill.engine.counted("leases_expired") == 0


@pytest.mark.parametrize("given", ["nothing", "a dummy"])
def test_the_decoders_prefix_cache_goes_by_the_prefillers_picture(prefill, start_decoder, given):
    decoder, fields = start_decoder(), ON_DECODER[given]

    def sources(name):
        return decoder.serve(PROMPT, prefill(picture(name, at=40)), **fields).sources

    assert decoder.serve(PROMPT, **fields).sources == COLD
    # The dummy lies in the first block, and no picture of the prefiller's does.
    first = (1, 32, 300) if given == "nothing" else HANDED_OFF
    assert [sources(name) for name in ("cat", "dog", "cat")] == [first, (1, 32, 300), (1, 320, 12)]
    assert decoder.serve(PROMPT, **fields).sources == (13, 320, 0)


def test_the_decoders_tiers_keep_the_kv_under_the_prefillers_picture(
    start, prefill, start_decoder, tmp_path
):
    decoder = start_decoder(store(tmp_path))
    assert (
        decoder.serve(PROMPT, prefill(picture("photo")), **picture("dummy")).sources == HANDED_OFF
    )
    reader = without_encoder(start(model.FULL, store(tmp_path), prefix_caching=False))
    sources = [reader.serve(PROMPT, **fields).sources for fields in ON_DECODER.values()]
    assert sources == [COLD, COLD, (13, 0, 320)]


def test_placeholders_are_never_recomputed(prefill, start_decoder):
    decoder = start_decoder(extra={SETTING: True, "load_timeout_s": 0.05})
    silent = prefill(picture("photo"), tell_workers=False)
    assert "load_timeout_s" in error_of(decoder, PROMPT, silent)
    logprobs = {"sampling": {"prompt_logprobs": 1}, "max_tokens": 1}
    assert "its own prompt" in error_of(decoder, PROMPT, prefill(picture("photo")), **logprobs)
    assert "end of a prompt" in error_of(decoder, PROMPT, prefill(picture("last", at=324)))
    assert "cannot tell" in error_of(decoder, PROMPT, {"do_remote_prefill": True})
    assert "streaming" in error_of(decoder, PROMPT, prefill(picture("photo")), resumable=True)


@pytest.mark.parametrize(("at", "finish"), [(3, "length"), (200, "error")])
def test_a_short_load_serves_only_if_it_holds_the_picture(prefill, start_decoder, at, finish):
    decoder, photo = start_decoder(offload()), picture("photo", at=at)
    decoder.serve(PROMPT, prefill(photo) | {"max_offload_tokens": 128})
    decoder.empty_own_cache()
    answer = decoder.add(PROMPT, prefill(photo, tell_workers=False))
    decoder.run_until(decoder.used_blocks)
    prefill.engine.stop()
    decoder.settle()
    assert answer.finish == finish
    assert [ran.start for ran in answer.ran[:1]] == ([128] if finish == "length" else [])


def test_a_text_prompt_is_still_recomputed(prefill, start_decoder):
    decoder, params = start_decoder(), prefill({})
    prefill.engine.stop()
    assert decoder.serve(PROMPT, params).sources == COLD


def test_a_preempted_request_that_has_lost_the_pictures_kv_ends(prefill, start_decoder):
    decoder = start_decoder()
    answer = decoder.add(PROMPT, prefill(picture("photo")), max_tokens=50)
    decoder.run_until(lambda: len(answer.ran) > 3)
    assert decoder.scheduler.reset_prefix_cache(reset_running_requests=True)
    decoder.settle()
    assert (answer.finish, min(ran.start for ran in answer.ran)) == ("error", 332)


def test_m_rope_needs_a_dummy(prefill, start_decoder):
    decoder = start_decoder(prefix_caching=False)
    params = [prefill(picture("photo")) for _ in range(2)]
    with mock.patch.object(ModelConfig, "uses_mrope", True):
        assert "M-RoPE" in error_of(decoder, PROMPT, params[0])
    assert decoder.serve(PROMPT, params[1], **picture("dummy")).sources == HANDED_OFF


@needs_position_deltas
def test_the_prefillers_position_delta_does_instead_of_a_dummy(prefill, start_decoder):
    params = prefill(picture("photo")) | {"mrope_position_delta": -4}
    assert start_decoder(prefix_caching=False).serve(PROMPT, params).sources == HANDED_OFF
