"""A real model, judged by its text and by vLLM's own count of tokens by source."""

import signal
from itertools import takewhile

import pytest
from configs import connector, multi, offload, store
from prompts import register
from server import PATIENCE_S, new_salt, wait_until

NIXL = connector("NixlConnector")
PROMPT = register(80, "marmalade thunder violin seventeen")
# Two steps of a bfloat16 logit between 16 and 32.
NEAR_TIE = 0.26


def cold_text(server, prompt=PROMPT):
    answer = server.ask(prompt, new_salt())
    assert answer.sources == (answer.prompt_tokens, 0, 0)
    assert answer.prompt_tokens > 1000
    assert "marmalade thunder" in answer.texts[0]
    return answer.texts[0]


def cold_text_before_a_tie(server):
    """Samples that run as one batch round differently, which can turn a near tie."""
    logprobs = server.ask(PROMPT, new_salt(), logprobs=2).body["choices"][0]["logprobs"]
    leads = [max(top.values()) - min(top.values()) for top in logprobs["top_logprobs"]]
    print("the cold run's tokens lead by", list(zip(logprobs["tokens"], leads, strict=True)))
    clear = len(list(takewhile(lambda lead: lead > NEAR_TIE, leads)))
    text = "".join(logprobs["tokens"][:clear])
    assert "marmalade thunder" in text
    return text


def check_handoff(prefiller, decoder):
    salt = new_salt()
    answer = decoder.ask(PROMPT, salt, prefiller.prefill(PROMPT, salt))
    assert answer.sources == (1, 0, answer.prompt_tokens - 1)
    assert answer.texts == [cold_text(decoder)]
    prefiller.wait_for_free_blocks()
    decoder.wait_for_free_blocks()
    assert prefiller.metric("kvrelay_leases_expired_total") == 0


class Handoffs:
    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls, launch):
        sizes = {"32": 32, "another 32": 32, "64": 64}
        return {name: launch(cls.config, block_size=size) for name, size in sizes.items()}

    @pytest.mark.parametrize(
        ("prefill", "decode"), [("another 32", "32"), ("64", "32"), ("32", "64")]
    )
    def test_block_sizes_pair(self, engines, prefill, decode):
        check_handoff(engines[prefill], engines[decode])


class TestInAStack(Handoffs):
    config = multi(offload(cpu_bytes_to_use=5e8, block_size=256), NIXL)

    def test_offload_serves_what_the_engine_has_forgotten(self, engines):
        engine, salt = engines["32"], new_salt()
        cold = engine.ask(PROMPT, salt)
        engine.empty_own_cache()
        warm = engine.ask(PROMPT, salt)
        rest = warm.prompt_tokens % 256
        assert (warm.texts, warm.sources) == (cold.texts, (rest, 0, warm.prompt_tokens - rest))
        loaded = engine.metric("kvrelay_loaded_tokens_total", connector="OffloadingConnector")
        assert loaded == warm.prompt_tokens - rest


class TestNixl(Handoffs):
    # On a busy machine, a stalled load must not time out before its test has acted.
    config = connector("NixlConnector", peer_timeout_s=PATIENCE_S, load_timeout_s=PATIENCE_S)

    def test_three_samples_share_one_handle(self, engines):
        prefiller, decoder, salt = engines["64"], engines["32"], new_salt()
        params = prefiller.prefill(PROMPT, salt)
        # vLLM refuses n above 1 at temperature 0.
        answer = decoder.ask(PROMPT, salt, params, n=3, temperature=0.01, top_k=1)
        cold = cold_text_before_a_tie(decoder)
        assert [text[: len(cold)] for text in answer.texts] == [cold] * 3
        computed, _, loaded = answer.sources
        # A sibling that comes after the lease has ended finds the decoder's own whole blocks.
        assert loaded >= answer.prompt_tokens - 1
        assert computed <= 1 + 2 * 32
        prefiller.wait_for_free_blocks()
        decoder.wait_for_free_blocks()

    def test_a_prompt_unlike_the_prefillers_is_computed(self, engines):
        prefiller, decoder, salt = engines["64"], engines["32"], new_salt()
        other = PROMPT.replace("marmalade thunder", "pineapple lightning")
        missed_before = decoder.metric("kvrelay_remote_prefills_missed_total")
        answer = decoder.ask(PROMPT, salt, prefiller.prefill(other, salt))
        assert (answer.texts, answer.sources) == (
            [cold_text(decoder)],
            (answer.prompt_tokens, 0, 0),
        )
        assert decoder.metric("kvrelay_remote_prefills_missed_total") == missed_before + 1
        prefiller.wait_for_free_blocks()
        decoder.wait_for_free_blocks()
        assert prefiller.metric("kvrelay_leases_expired_total") == 0

    @staticmethod
    def stall_a_load(prefiller, decoder):
        # A decoder starts no load from a prefiller that it has yet to pair with.
        check_handoff(prefiller, decoder)
        salt, before = new_salt(), decoder.sources()
        params = prefiller.prefill(PROMPT, salt)
        prefiller.signal(signal.SIGSTOP)
        connection = decoder.submit(PROMPT, salt, params)
        wait_until(lambda: decoder.metric("kvrelay_holds", kind="load") == 1, "the load has begun")
        return connection, before

    def test_a_request_is_aborted_in_mid_load(self, engines):
        prefiller, decoder = engines["64"], engines["32"]
        connection, before = self.stall_a_load(prefiller, decoder)
        connection.close()
        wait_until(lambda: decoder.metric("kvrelay_holds", kind="load") == 0, "the load has ended")
        decoder.wait_for_free_blocks()
        assert (decoder.sources(), decoder.metric("kvrelay_load_failures_total")) == (before, 0)
        prefiller.signal(signal.SIGCONT)
        check_handoff(prefiller, decoder)

    def test_the_prefiller_is_killed_in_mid_load(self, engines):
        prefiller, decoder = engines["another 32"], engines["32"]
        connection, before = self.stall_a_load(prefiller, decoder)
        prefiller.kill()
        answer = decoder.answer(connection, before)
        assert (answer.texts, answer.sources) == (
            [cold_text(decoder)],
            (answer.prompt_tokens, 0, 0),
        )
        assert decoder.metric("kvrelay_load_failures_total") == 1
        check_handoff(engines["64"], decoder)


def test_a_store_serves_a_restarted_server_with_another_block_size(launch, tmp_path):
    writer, salt = launch(store(tmp_path), block_size=32), new_salt()
    cold = writer.ask(PROMPT, salt)
    writer.wait_for_free_blocks()
    writer.kill()
    warm = launch(store(tmp_path), block_size=96).ask(PROMPT, salt)
    rest = warm.prompt_tokens % 64
    assert (warm.texts, warm.sources) == (cold.texts, (rest, 0, warm.prompt_tokens - rest))
    assert "marmalade thunder" in warm.texts[0]
