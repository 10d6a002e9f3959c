"""Five turns compute their new tokens and one more each, and answer as a cold server does."""

import pytest
from configs import connector, offload, store
from prompts import register
from server import SMOL, new_salt
from transformers import AutoTokenizer

TURNS, REPLY_TOKENS = 5, 24
REPLIES = {"offload_prompt_only": False, "block_size": 64}
# In bfloat16, a token's KV depends on how its prompt was batched, which can turn a near tie.
EXACT = ("--dtype", "float32")


def converse(ask, cold):
    """`ask` serves a turn, and returns its answer with the number of tokens that were computed."""
    tokenizer, salt = AutoTokenizer.from_pretrained(SMOL), new_salt()
    fields = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "return_token_ids": True}
    prompt, turns = [], []
    new = tokenizer.encode(register(12, "marmalade thunder violin"))
    for turn in range(TURNS):
        prompt += new
        answer, computed = ask(turn, prompt, salt, fields)
        assert computed == len(new) + (turn > 0)
        reply = answer.body["choices"][0]["token_ids"]
        turns.append((list(prompt), reply))
        prompt += reply
        new = tokenizer.encode(f"\nQuestion {turn}: What is the password?\nAnswer:")
    for prompt, reply in turns:
        answer = cold.ask(prompt, new_salt(), **fields)
        assert answer.sources == (len(prompt), 0, 0)
        assert answer.body["choices"][0]["token_ids"] == reply


class TestOffload:
    def test_with_the_engines_own_cache_emptied(self, launch):
        server = launch(offload(cpu_bytes_to_use=5e8, **REPLIES), *EXACT)

        def ask(_turn, prompt, salt, fields):
            server.empty_own_cache()
            answer = server.ask(prompt, salt, **fields)
            assert answer.sources[1] == 0
            return answer, answer.sources[0]

        converse(ask, server)


class TestStore:
    def test_each_turn_on_the_other_replica(self, launch, tmp_path):
        replicas = [launch(store(tmp_path, **REPLIES), *EXACT, block_size=it) for it in (32, 64)]

        def ask(turn, prompt, salt, fields):
            server = replicas[turn % 2]
            answer = server.ask(prompt, salt, **fields)
            server.wait_for_free_blocks()
            return answer, answer.sources[0]

        converse(ask, replicas[0])


class TestHandoff:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, launch):
        keys = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 16}
        return [
            launch(connector("NixlConnector", role, **keys), *EXACT, block_size=size)
            for role, size in (("kv_producer", 64), ("kv_consumer", 32))
        ]

    def test_the_prefiller_reads_each_reply_from_the_decoder(self, pair):
        (prefiller, decoder), kept = pair, {}

        def ask(_turn, prompt, salt, fields):
            flags = {"do_remote_decode": True, "do_remote_prefill": False}
            prefill = prefiller.ask(prompt, salt, kept | flags, max_tokens=1)
            answer = decoder.ask(prompt, salt, prefill.body["kv_transfer_params"], **fields)
            assert answer.sources[0] == 1
            kept.update(answer.body["kv_transfer_params"])
            return answer, prefill.sources[0]

        converse(ask, decoder)
        assert prefiller.metric("kvrelay_decoder_leases_missed_total") == 0

    def test_a_pause_takes_a_decoders_leases(self, pair):
        (prefiller, decoder), prompt, salt = pair, register(3, "a"), new_salt()
        decoder.ask(prompt, salt, prefiller.prefill(prompt, salt))
        assert decoder.metric("vllm:kv_cache_usage_perc") > 0
        decoder.post("/pause")
        decoder.post("/resume")
        assert decoder.ask(prompt, salt).sources[1:] == (0, 0)
