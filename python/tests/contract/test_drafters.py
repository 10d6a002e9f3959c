"""Speculative decoding. The drafter's layer checks which next tokens its KV was made with."""

from dataclasses import replace

import pytest
import releases
from configs import consumer, multi, offload, producer, store
from safetensors.torch import save_file
from torch import full
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core import single_type_kv_cache_manager as managers

import kvrelay
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.drafter import SAMPLED_TOKEN, Speculation
from kvrelay.vllm._harness.engine import text

DRAFT = (model.Attention(draft=True),)
FULL, GDN = model.FULL + DRAFT, model.GDN + DRAFT
WINDOW = (*model.WINDOW, model.Attention(window=45, draft=True))
MTP, THREE_MODULES = Speculation("mtp"), Speculation("mtp", modules=3)
# Older releases run DSpark only with Triton. DFlash's KV is of the same kind.
DSPARK = Speculation("dspark" if releases.HASHES_LOOKAHEAD else "dflash")
PROMPT = text(333)


@pytest.mark.parametrize(
    ("layers", "speculation", "computed"),
    [
        (GDN, Speculation("eagle"), 1),
        (WINDOW, Speculation("eagle3"), 1),
        (GDN, MTP, 1),
        (model.MAMBA2 + DRAFT, DSPARK, 1),
        (GDN, Speculation("draft_model"), 1),
        (WINDOW, THREE_MODULES, 3),
        (model.GDN, Speculation("ngram"), 1),
    ],
)
def test_a_handoff_carries_the_drafters_kv(start, layers, speculation, computed):
    prefiller = start(layers, producer(), speculation=speculation, tp=2)
    decoder = start(layers, consumer(), speculation=speculation, block_size=32)
    params = prefiller.prefill(PROMPT)
    assert params["remote_num_tokens"] == 333 - computed
    answer = decoder.ask(PROMPT, params, max_tokens=40)
    assert answer.sources == (computed, 0, 333 - computed)
    assert 0 < answer.accepted < answer.drafted
    assert decoder.counted("prompt_tokens", source="local_compute") == computed


@pytest.mark.parametrize("caching", [True, False])
def test_a_prefiller_may_draft_fewer_tokens_than_its_decoder(start, caching):
    shape = {"prefix_caching": caching, "async_scheduling": True}
    prefiller = start(GDN, producer(), speculation=Speculation("mtp", tokens=1), **shape)
    decoder = start(GDN, consumer(), speculation=MTP, **shape)
    for length in (64, 65, 66):
        prompt = text(length, seed=length)
        answer = decoder.ask(prompt, prefiller.prefill(prompt), max_tokens=40)
        assert answer.sources == (1, 0, length - 1)


def test_a_prefiller_that_stops_early_lifts_rules_that_forbid_the_next_token(start):
    prefiller = start(GDN, producer(), speculation=MTP)
    rules = {
        "allowed_token_ids": [SAMPLED_TOKEN],
        "min_tokens": 1,
        "structured_outputs": StructuredOutputsParams(json_object=True),
    }
    prefill = prefiller.ask(PROMPT, {"do_remote_decode": True}, max_tokens=1, sampling=rules)
    assert list(prefill.request.output_token_ids) == PROMPT[-1:]
    assert prefill.request.sampling_params.min_tokens == 0
    prefiller.step()
    decoder = start(GDN, consumer(), speculation=MTP)
    assert decoder.ask(PROMPT, prefill.params).sources == (1, 0, 332)


def test_a_prefiller_that_cannot_sample_the_next_token_hands_nothing_off(start):
    prefiller = start(GDN, producer(), speculation=MTP)
    beyond_the_vocabulary = prefiller.config.model_config.get_vocab_size()
    assert prefiller.prefill([*PROMPT, beyond_the_vocabulary]) is None
    assert prefiller.counted("handoffs_missed") == 1


def test_a_state_is_found_after_a_step_that_vllm_has_padded_with_drafts(start):
    prefiller = start(GDN, multi(offload(), producer()), speculation=MTP)
    decoder = start(GDN, consumer(), speculation=MTP)
    decoder.ask(text(69), prefiller.prefill(text(69)))
    prefiller.empty_own_cache()
    running = prefiller.add(text(20, seed=1), max_tokens=200)
    prefiller.run_until(lambda: running.sources)
    # The tier has the state at 68, so one token is left, which vLLM pads like the running request.
    prefill = prefiller.ask(text(70), {"do_remote_decode": True}, max_tokens=1)
    assert prefill.ran == [range(68, 72)]
    prefiller.step()
    decoder.empty_own_cache()
    assert decoder.ask(text(70), prefill.params).sources == (1, 0, 69)


@pytest.mark.parametrize(
    ("layers", "speculation", "async_scheduling"),
    [
        (FULL, MTP, True),
        (WINDOW, THREE_MODULES, False),
        (WINDOW, THREE_MODULES, True),
        (GDN, MTP, True),
        (GDN, Speculation("eagle3"), False),
        (GDN, Speculation("draft_model"), False),
        (GDN, DSPARK, True),
    ],
)
def test_a_tier_serves_the_drafters_kv(start, tmp_path, layers, speculation, async_scheduling):
    shape = {"speculation": speculation, "async_scheduling": async_scheduling}
    writer = start(layers, store(tmp_path), **shape)
    writer.serve(PROMPT, max_tokens=40)
    # Where vLLM drops a block from each hit, it keeps a recurrent state a block earlier too.
    drops = getattr(writer.scheduler, "use_eagle_block_drop", False)
    loaded = 304 if layers is GDN and drops else 320
    answer = start(layers, store(tmp_path), tp=2, **shape).serve(PROMPT, max_tokens=20)
    assert answer.sources == (333 - loaded, 0, loaded)


@pytest.mark.parametrize(
    ("speculation", "shared", "loaded"),
    [
        (MTP, 128, 64),
        (MTP, 129, 128),
        (THREE_MODULES, 130, 64),
        (THREE_MODULES, 131, 128),
        (DSPARK, 128, 128),
        (Speculation("draft_model"), 128, 128),
    ],
)
def test_a_hit_needs_the_lookahead_to_match_too(start, speculation, shared, loaded):
    engine = start(FULL, offload(), speculation=speculation)
    engine.serve(PROMPT)
    engine.empty_own_cache()
    answer = engine.serve(PROMPT[:shared] + text(200 - shared, seed=1))
    assert answer.sources == (200 - loaded, 0, loaded)


class DFlashWindow(model.Attention):
    """From 0.35 on, vLLM keeps only what such a layer reads: the window after the step's end."""

    def config(self, place, block_size, caching):
        spec = super().config(place, block_size, caching).spec
        return managers.DFlashSlidingWindowManager.layer_config(
            spec, sliding_window=self.window, num_speculative_tokens=place.drafts
        )

    def forward(self, name, tensor, place, table, block_size, hashes, start):
        layer = replace(self, window=max(1, self.window - (len(hashes) - start)))
        model.Attention.forward(layer, name, tensor, place, table, block_size, hashes, start)


needs_dflash_windows = pytest.mark.skipif(
    not hasattr(managers, "DFlashSlidingWindowManager"), reason="such a window is an ordinary one"
)
DFLASH_WINDOW = (*model.FULL, DFlashWindow(window=45, draft=True))


@needs_dflash_windows
def test_a_tier_has_a_dspark_drafters_window(start):
    engine = start(DFLASH_WINDOW, offload(), speculation=DSPARK, step_tokens=512)
    engine.serve(PROMPT)
    engine.empty_own_cache()
    assert engine.serve(PROMPT, max_tokens=20).sources == (13, 0, 320)


@needs_dflash_windows
def test_a_dspark_drafters_window_is_handed_off_after_a_local_hit(start):
    shape = {"speculation": DSPARK, "step_tokens": 512}
    prefiller = start(DFLASH_WINDOW, producer(), **shape)
    decoder = start(DFLASH_WINDOW, consumer(), **shape)
    # The drafter's first query reads from token 288 on, so the local hit lacks the block before.
    prompt = text(288 + 44)
    prefiller.serve(prompt)
    assert decoder.serve(prompt, prefiller.prefill(prompt)).sources == (1, 0, 331)
    assert prefiller.answers["request-1"].sources == (12, 320, 0)
    # This one reads from token 277 on, which the decoder has not loaded.
    assert decoder.serve(prompt[:321]).sources[1] < 288


def test_kv_that_was_made_with_drafts_is_not_saved(start):
    """The last chunk's lookahead is the reply, which the later modules have only guessed."""
    engine = start(FULL, offload(), speculation=THREE_MODULES)
    engine.serve(PROMPT[:129], max_tokens=1)
    engine.empty_own_cache()
    assert engine.serve(PROMPT[:129] + [SAMPLED_TOKEN] * 21).sources == (86, 0, 64)


def test_a_tier_adds_to_a_local_hit_of_any_release(start):
    engine = start(FULL, offload(), speculation=MTP)
    engine.serve(PROMPT)
    engine.empty_own_cache()
    engine.serve(PROMPT[:100], {"max_load_tokens": 0})
    local = 80 if getattr(engine.scheduler, "use_eagle_block_drop", False) else 96
    assert engine.serve(PROMPT).sources == (13, local, 320 - local)


def test_only_engines_with_the_same_drafter_share_kv(start, tmp_path):
    def eagle(folder, weight):
        (tmp_path / folder).mkdir()
        save_file({"fc.weight": full((4, 4), weight)}, tmp_path / folder / "model.safetensors")
        return Speculation("eagle", checkpoint=str(tmp_path / folder))

    def loaded(layers, speculation):
        engine = start(layers, store(tmp_path / "store"), speculation=speculation)
        return engine.serve(PROMPT).sources[2]

    assert loaded(FULL, eagle("first", 1.0)) == 0
    assert loaded(FULL, eagle("its copy", 1.0)) == 320
    assert loaded(FULL, eagle("retrained", 2.0)) == 0
    assert loaded(FULL, MTP) == 0
    assert loaded(model.FULL, None) == 0
    assert loaded(model.FULL, Speculation("ngram")) == 320


def test_a_decoder_with_another_drafter_recomputes(start):
    prefiller = start(FULL, producer(), speculation=Speculation("eagle"))
    decoder = start(FULL, consumer(), speculation=Speculation("eagle3"))
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT)).sources == (333, 0, 0)
    assert decoder.counted("remote_prefills_missed") == 1
    prefiller.stop()


def test_several_mtp_modules_with_recurrent_layers_are_refused_only_for_handoffs(start):
    with pytest.raises(kvrelay.Error, match=r"3 MTP modules \(set num_speculative_tokens to 1"):
        start(GDN, multi(offload(), consumer()), speculation=THREE_MODULES)
    engine = start(GDN, offload(), speculation=THREE_MODULES)
    engine.serve(PROMPT)
    engine.empty_own_cache()
    assert engine.serve(PROMPT).sources[2] >= 304
