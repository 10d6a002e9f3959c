"""With speculation, vLLM 0.32 never calls `wait_for_save` on a pipeline stage before the last."""

from configs import consumer, multi, offload, producer

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import text


def test_a_stage_that_is_never_asked_to_save_still_saves_and_loads(start):
    prefiller = start(model.FULL, multi(offload(), producer()), pp=2)
    decoder = start(model.FULL, consumer(), pp=2)
    for engine in (prefiller, decoder):
        engine.ranks[0].connector.wait_for_save = lambda: None
    prompt = text(333)
    params = prefiller.prefill(prompt)
    prefiller.step()
    assert decoder.ask(prompt, params).sources == (1, 0, 332)
    prefiller.empty_own_cache()
    assert prefiller.serve(prompt).sources == (13, 0, 320)
