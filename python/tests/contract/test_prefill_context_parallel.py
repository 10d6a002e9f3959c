"""With PCP and no DCP, several ranks hold copies, and vLLM carries only the first's handshake."""

from configs import consumer, multi, offload, producer

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import text

PROMPT = text(333)


def test_a_tier_loads_every_copy_and_a_decoder_reads_one(start):
    prefiller = start(model.FULL, multi(offload(), producer()), tp=2, pcp=2)
    decoder = start(model.FULL, consumer())
    prefiller.serve(PROMPT)
    prefiller.empty_own_cache()
    prefill = prefiller.ask(PROMPT, {"do_remote_decode": True}, max_tokens=1)
    prefiller.step()
    assert prefill.sources == (13, 0, 320)
    assert decoder.serve(PROMPT, prefill.params).sources == (1, 0, 332)
    # The decoder has loaded 332 tokens once, and the prefiller 320 twice.
    assert prefiller.counted("loaded_bytes") * 332 == decoder.counted("loaded_bytes") * 2 * 320
