"""Later turns of a chat under vLLM's scheduler: from tiers, a decoder, and vLLM's own cache."""

import pytest
from configs import connector, consumer, multi, offload, producer, store
from vllm.v1.core.sched.interface import PauseState

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.drafter import SAMPLED_TOKEN, Speculation
from kvrelay.vllm._harness.engine import text

REPLIES = {"offload_prompt_only": False}
BOTH_WAYS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 8}
DRAFT = (model.Attention(draft=True),)
MODELS = {
    "full": (model.FULL, {}),
    "window": (model.WINDOW, {}),
    "chunked": (model.CHUNKED, {}),
    "recurrent": (model.GDN, {}),
    "recurrent, no prefix cache": (model.GDN, {"prefix_caching": False}),
    "opaque": (model.OPAQUE, {}),
    "eagle": ((*model.WINDOW, *DRAFT), {"speculation": Speculation("eagle3")}),
}
FIRST, REPLY, NEW = 100, 70, 20


def next_prompt(answer, new=NEW):
    tokens = list(answer.request.all_token_ids)
    return tokens + text(new, seed=len(tokens))


def through_both(prefiller, decoder, prompt, kept=None, **options):
    """Routes as vLLM's multi-turn proxy does. Returns both engines' answers."""
    params = (kept or {}) | {"do_remote_decode": True, "do_remote_prefill": False}
    prefill = prefiller.ask(prompt, params, max_tokens=1)
    prefiller.step()
    return prefill, decoder.serve(prompt, prefill.params, **{"max_tokens": REPLY} | options)


def pause(*engines):
    """Ends the leases that the engines keep for next turns, as `/pause` does."""
    for engine in engines:
        engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_a_tier_leaves_only_the_new_tokens_to_compute(start, kind, async_scheduling):
    layers, shape = MODELS[kind]
    engine = start(layers, offload(**REPLIES), async_scheduling=async_scheduling, **shape)
    prompt, computed = text(FIRST), []
    for _ in range(3):
        answer = engine.serve(prompt, max_tokens=REPLY)
        computed.append(answer.sources[0])
        prompt = next_prompt(answer)
        engine.empty_own_cache()
    assert computed == [FIRST, NEW + 1, NEW + 1]
    assert engine.counted("calls_refused") == engine.counted("saves_dropped") == 0


@pytest.mark.parametrize("layers", [model.WINDOW, model.GDN])
def test_another_engine_continues_from_a_store(start, tmp_path, layers):
    first = start(layers, store(tmp_path, **REPLIES), tp=2).serve(text(FIRST), max_tokens=REPLY)
    reader = start(layers, store(tmp_path, **REPLIES), block_size=32)
    assert reader.serve(next_prompt(first)).sources == (NEW + 1, 0, FIRST + REPLY - 1)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_recurrent_reply_that_ends_with_a_stop_token_is_kept(start, async_scheduling):
    engine = start(model.GDN, offload(**REPLIES), async_scheduling=async_scheduling)
    answer = engine.ask(text(FIRST), max_tokens=REPLY, sampling={"stop_token_ids": [SAMPLED_TOKEN]})
    assert answer.finish == "stop"
    engine.empty_own_cache()
    # With async scheduling, the step after the stop token was already running.
    assert engine.serve(next_prompt(answer)).sources[2] == FIRST + async_scheduling


def test_an_edited_reply_hits_at_the_prompts_end(start):
    engine = start(model.WINDOW, offload(**REPLIES))
    engine.serve(text(FIRST), max_tokens=REPLY)
    engine.empty_own_cache()
    assert engine.serve(text(FIRST + 50)).sources == (50, 0, FIRST)


@pytest.mark.parametrize("tier", ["offload", "store"])
def test_a_regenerated_turn_can_still_be_edited(start, tmp_path, tier):
    config = offload(**REPLIES) if tier == "offload" else store(tmp_path, **REPLIES)
    engine = start(model.WINDOW, config, prefix_caching=False)
    first = engine.serve(text(FIRST), max_tokens=REPLY)
    for _ in range(2):
        engine.serve(next_prompt(first), max_tokens=REPLY)
    edited = [*first.request.all_token_ids, *text(NEW, seed=999)]
    assert engine.serve(edited).sources == (NEW + 1, 0, FIRST + REPLY - 1)


def test_under_the_policy_fail_no_tail_goes_from_under_another_branch(start, tmp_path):
    one, other = (start(model.FULL, store(tmp_path, **REPLIES), policy="fail") for _ in range(2))
    first, edited = one.serve(text(FIRST), max_tokens=REPLY), other.add(text(FIRST + 50))
    while not other.connector.get_num_new_matched_tokens(edited.request, 0)[0]:
        pass
    one.serve(next_prompt(first))
    other.settle()
    assert (edited.finish, edited.sources) == ("length", (50, 0, FIRST))


def test_a_reply_is_saved_as_it_grows_and_other_steps_are_not_reported(start, monkeypatch):
    engine = start(model.WINDOW, offload(**REPLIES))
    side, reported = engine.connector._scheduler, []
    declare = side._declare

    def note(tracked, computed, *rest):
        reported.append(computed)
        return declare(tracked, computed, *rest)

    monkeypatch.setattr(side, "_declare", note)
    answer = engine.add(text(FIRST), max_tokens=400)
    engine.run_until(lambda: answer.request.num_tokens > 330)
    assert reported == [FIRST, 128, 192, 256, 320]
    prompt = list(answer.request.all_token_ids)[:325]
    engine.abort(answer)
    engine.empty_own_cache()
    assert engine.serve(prompt).sources == (5, 0, 320)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_a_prefiller_reads_the_last_turn_from_its_decoder(start, kind, async_scheduling):
    layers, shape = MODELS[kind]
    shape = shape | {"async_scheduling": async_scheduling}
    unequal = {} if kind == "opaque" else {"tp": 2, "block_size": 32}
    prefiller = start(layers, producer(**BOTH_WAYS), policy="fail", **shape | unequal)
    decoder = start(layers, consumer(**BOTH_WAYS), **shape)
    prompt, kept, computed = text(FIRST), None, []
    for _ in range(3):
        prefill, answer = through_both(prefiller, decoder, prompt, kept)
        computed.append((prefill.sources[0] + kind.startswith("recurrent"), answer.sources[0]))
        prompt, kept = next_prompt(answer), answer.params
    assert computed == [(FIRST, 1), (NEW + 1, 1), (NEW + 1, 1)]
    flags = {key: kept[key] for key in ("do_remote_prefill", "do_remote_decode")}
    assert flags == {"do_remote_prefill": False, "do_remote_decode": True}
    assert kept["remote_num_tokens"] == len(prompt) - NEW - 1
    pause(decoder)


def test_the_same_over_nixl(start):
    config = connector("NixlConnector", **BOTH_WAYS)
    prefiller, decoder = start(model.WINDOW, config, tp=2), start(model.WINDOW, config, tp=2)
    _, first = through_both(prefiller, decoder, text(FIRST))
    prefill, answer = through_both(prefiller, decoder, next_prompt(first), first.params)
    assert (prefill.sources[0], answer.sources[0], answer.finish) == (NEW + 1, 1, "length")
    pause(decoder)


def test_a_decoder_with_idle_leases_sleeps_and_gives_them_up_for_any_request(start):
    prefiller = start(model.FULL, producer(**BOTH_WAYS))
    decoder = start(model.FULL, consumer(**BOTH_WAYS), num_blocks=40)
    answers = [through_both(prefiller, decoder, text(FIRST, seed))[1] for seed in range(3)]
    assert not decoder.has_work()
    assert decoder.used_blocks() == 33
    # The first needs more blocks as it grows, and the other two to be admitted.
    answers.append(decoder.serve(text(90, 7), max_tokens=100))
    assert (decoder.counted("decoder_leases_given_up"), decoder.used_blocks()) == (1, 22)
    answers += [decoder.add(text(200, seed)) for seed in (8, 9)]
    decoder.settle()
    assert (decoder.counted("decoder_leases_given_up"), decoder.used_blocks()) == (2, 11)
    assert all(answer.finish == "length" for answer in answers)
    assert not any(answer.request.num_preemptions for answer in answers)
    pause(decoder)


def test_a_pause_can_empty_the_cache_of_a_decoder_with_leases(start):
    decoder = start(model.FULL, consumer(**BOTH_WAYS))
    through_both(start(model.FULL, producer(**BOTH_WAYS)), decoder, text(FIRST))
    pause(decoder)
    decoder.empty_own_cache()


@pytest.mark.parametrize("layers", [model.FULL, model.GDN])
@pytest.mark.parametrize("fault", ["replayed", "foreign", "forged", "ended in the read", "dead"])
def test_a_useless_handle_costs_only_a_recompute(start, layers, fault):
    prefiller = start(layers, producer(**BOTH_WAYS), policy="fail", prefix_caching=False)
    decoder = start(layers, consumer(**BOTH_WAYS), prefix_caching=False)
    _, first = through_both(prefiller, decoder, text(FIRST))
    prefiller.settle()
    prompt, params = next_prompt(first), first.params
    if fault == "replayed":
        through_both(prefiller, decoder, prompt, params)
    elif fault == "foreign":
        prompt = text(len(prompt), seed=9)
    elif fault == "forged":
        params = params | {"kvrelay_handle": params["kvrelay_handle"][:-4] + "AAAA"}
    elif fault == "dead":
        decoder.stop()
    prefill = prefiller.add(prompt, params, max_tokens=1)
    if fault == "ended in the read":
        while not prefiller.connector.get_num_new_matched_tokens(prefill.request, 0)[0]:
            pass
        pause(decoder)
        decoder.settle()
    prefiller.run_until(lambda: prefill.finish)
    prefiller.step()
    assert (prefill.finish, prefill.sources[1:]) == ("length", (0, 0))
    assert prefiller.counted("decoder_leases_missed") == 1
    assert prefiller.counted("load_failures") == (fault == "ended in the read")
    assert start(layers, consumer()).serve(prompt, prefill.params).sources[0] == 1
    if fault == "foreign":
        own, _ = through_both(prefiller, decoder, next_prompt(first), first.params)
        assert own.sources[2] == FIRST + REPLY - 1
    pause(decoder)


def test_any_other_failed_load_still_ends_its_request_under_the_policy_fail(start, tmp_path):
    engine = start(model.FULL, multi(store(tmp_path), producer(**BOTH_WAYS)), policy="fail")
    engine.serve(text(FIRST))
    engine.empty_own_cache()
    answer = engine.add(text(FIRST))
    while not engine.connector.get_num_new_matched_tokens(answer.request, 0)[0]:
        pass
    for path in tmp_path.glob("*/*"):
        path.unlink()
    engine.settle()
    assert (answer.finish, answer.ran) == ("error", [])


WINDOWS = [(45, 16, 16), (128, 128, 128), (128, 16, 16), (45, 16, 64)]


@pytest.mark.parametrize(("window", "prefill_block", "block"), WINDOWS)
def test_a_handoff_leaves_the_decoders_own_cache_as_useful(start, window, prefill_block, block):
    layers = (model.Attention(window=window), model.Attention())
    prefiller = start(layers, producer(), block_size=prefill_block)

    def local_hits(hands_off):
        decoder, prompt, hits = start(layers, consumer(), block_size=block), text(700), []
        for new in (21, 5, 7, 0):
            params = prefiller.prefill(prompt) if hands_off else None
            answer = decoder.serve(prompt, params, max_tokens=30)
            hits.append(answer.sources[1])
            prompt = next_prompt(answer, new)
        return hits

    computed, loaded = local_hits(False), local_hits(True)
    assert min(computed[1:]) >= 640
    assert loaded == computed


@pytest.mark.parametrize("replies", [False, True])
@pytest.mark.parametrize("length", [321, 335, 336])
def test_a_tier_leaves_the_engines_own_cache_as_useful(start, replies, length):
    engine, sources = start(model.WINDOW, offload(offload_prompt_only=not replies)), []
    for _ in range(2):
        engine.empty_own_cache()
        engine.serve(text(length))
        sources.append(engine.serve(text(length)).sources[1])
    assert sources == [320, 320]


STOPPING = [
    (model.GDN, {}),
    (model.GDN, {"prefix_caching": False, "async_scheduling": True}),
    ((*model.GDN, model.Attention(window=45)), {"tp": 2}),
    (model.GDN + DRAFT, {"speculation": Speculation("mtp")}),
]


@pytest.mark.parametrize("length", [60, 65])
@pytest.mark.parametrize(("layers", "shape"), STOPPING)
def test_a_recurrent_prefiller_loads_the_state_that_it_has_saved(start, layers, shape, length):
    prefiller = start(layers, multi(offload(), producer()), **shape)
    decoder, loaded = start(layers, consumer(), **shape), []
    for _ in range(3):
        prefill, answer = through_both(prefiller, decoder, text(length), max_tokens=3)
        loaded.append(sum(prefill.sources[1:]))
        assert answer.sources == (1, 0, length - 1)
        prefiller.settle()
        decoder.empty_own_cache()
    assert loaded == [0, length - 1, length - 1]


@pytest.mark.parametrize("skipped", range(3))
def test_the_state_is_never_copied_over_a_block_of_the_local_hit(start, tmp_path, skipped):
    config, decoder = multi(store(tmp_path), producer()), start(model.GDN, consumer())
    prefiller, other = start(model.GDN, config, num_blocks=80), start(model.GDN, config)
    prefiller.serve(text(96), max_tokens=1)
    through_both(other, decoder, text(100), max_tokens=2)
    other.settle()
    decoder.empty_own_cache()
    # Other traffic has used the blocks before them, so the cached ones are the next to be taken.
    queue = prefiller.pool.free_block_queue
    cached = [block.block_hash is not None for block in queue.get_all_free_blocks()]
    queue.append_n(queue.popleft_n(cached.index(True) + skipped))
    prefill, answer = through_both(prefiller, decoder, text(100), max_tokens=2)
    assert (prefill.sources, answer.sources) == ((1, 96, 3), (1, 0, 99))


@pytest.mark.parametrize("end", ["fails", "is aborted"])
def test_a_load_of_all_of_a_prefill_may_come_to_nothing(start, tmp_path, end):
    prefiller = start(model.GDN, multi(store(tmp_path), producer()))
    decoder = start(model.GDN, consumer(), prefix_caching=False)
    through_both(prefiller, decoder, text(60))
    prefiller.empty_own_cache()
    prefill = prefiller.add(text(60), {"do_remote_decode": True}, max_tokens=1)
    while not prefiller.connector.get_num_new_matched_tokens(prefill.request, 0)[0]:
        pass
    for path in tmp_path.glob("*/*"):
        path.unlink()
    prefiller.step()
    assert prefill.request.num_prompt_tokens == 60
    if end == "is aborted":
        prefiller.abort(prefill)
        return
    prefiller.run_until(lambda: prefill.finish)
    prefiller.step()
    assert prefill.ran[-1].stop == 59
    assert decoder.serve(text(60), prefill.params).sources == (1, 0, 59)
