"""Whole SGLang servers."""

import functools
import random

import packages
import pytest
import torch
import transformers
from configs import connector, multi, offload, store
from servers.server import QUICK_START, SMOL, wait_until
from sglang_server import SGLang, Vllm

TOKENIZER = transformers.AutoTokenizer.from_pretrained(SMOL)


def story(seed, tokens=700):
    """Text, since random tokens leave the model so unsure that rounding decides its answer."""
    chance = random.Random(seed)
    names = chance.sample(["Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hal"], 5)
    lines = [f"On day {day}, {names[day % 5]} watered the garden." for day in range(1, 200)]
    return TOKENIZER.encode(f"Diary {seed}. " + " ".join(lines))[:tokens]


def test_offload_hits_after_a_flush_and_a_store_after_a_restart(running, tmp_path):
    prompt, kept = story(0), store(tmp_path / "kv", offload_prompt_only=False)
    tiers = multi(offload(cpu_bytes_to_use=2e8), kept)
    server = running(SGLang(tmp_path / "first.log", tiers)).started()
    cold = server.ask(prompt, max_tokens=50)
    server.forget()
    warm = server.ask(prompt, max_tokens=50)
    assert (cold.cached, warm.cached, warm.tokens, server.loaded()) == (0, 672, cold.tokens, 672)
    by_connector = "kvrelay_loaded_tokens_total"
    assert server.metric(by_connector, connector="OffloadingConnector") == 640

    server.flush()
    assert server.ask(prompt, cache_salt="tenant").cached == 0
    assert server.ask(prompt, extra_key="other").cached == 0
    server.flush()
    # SGLang's own cache has the start, and the tiers the rest.
    assert server.ask(prompt[:130]).cached == 128
    assert server.ask(prompt).cached == 672
    server.flush()
    server.kill()

    server = running(SGLang(tmp_path / "second.log", kept, "--admin-api-key", "test", page_size=16))
    server.started()
    again = server.ask(prompt, max_tokens=50)
    assert (again.cached, again.tokens) == (672, cold.tokens)
    server.flush()
    next_turn = [*prompt, *cold.tokens, *story(1, 20)]
    assert server.ask(next_turn).cached == 736

    server.flush()
    server.post("/update_weights_from_disk", model_path=SMOL)
    assert server.ask(prompt).cached == 0
    server.flush()


def test_vllm_and_sglang_load_each_others_kv(running, tmp_path):
    shared = store(tmp_path / "kv")
    vllm = running(Vllm(tmp_path / "vllm.log", shared, block_size=64, environment=QUICK_START))
    sglang = running(SGLang(tmp_path / "sglang.log", shared, page_size=16)).started()
    wait_until(vllm.is_healthy, "vLLM is healthy")

    def on_vllm(prompt, salt):
        answer = vllm.ask(prompt, salt, max_tokens=8, logprobs=0, return_token_ids=True)
        vllm.wait_for_free_blocks()
        [choice] = answer.body["choices"]
        return answer.sources[2], choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def on_sglang(prompt, salt):
        answer = sglang.ask(prompt, cache_salt=salt)
        sglang.flush()
        return answer.cached, answer.tokens, answer.logprobs

    def gap(first, second):
        return max(abs(a - b) for a, b in zip(first[2], second[2], strict=True))

    between_engines, after_a_load = [], []
    for seed, (writer, reader) in enumerate([(on_vllm, on_sglang), (on_sglang, on_vllm)] * 3):
        prompt = story(seed)
        written, loaded, cold = writer(prompt, None), reader(prompt, None), reader(prompt, "cold")
        assert (written[0], loaded[0], cold[0], loaded[1]) == (0, 640, 0, cold[1])
        between_engines.append(gap(written, cold))
        after_a_load.append(gap(loaded, cold))
    print(f"{between_engines=} {after_a_load=}")
    assert max(after_a_load) <= max(between_engines)


def test_a_handoff_goes_into_and_out_of_sglang(running, tmp_path):
    handoff = connector("TcpConnector", kv_lease_duration=600)
    vllm = running(Vllm(tmp_path / "vllm.log", handoff, block_size=64, environment=QUICK_START))
    sglang = running(SGLang(tmp_path / "sglang.log", handoff)).started()
    wait_until(vllm.is_healthy, "vLLM is healthy")

    prompt = story(0)
    loaded = sglang.ask(prompt, params=vllm.prefill(prompt, None))
    assert (loaded.cached, loaded.tokens) == (672, sglang.ask(prompt, cache_salt="cold").tokens)
    vllm.wait_for_free_blocks()
    # SGLang now has the prompt, and must release the prefiller all the same.
    sglang.ask(prompt, params=vllm.prefill(prompt, None))
    vllm.wait_for_free_blocks()
    assert sglang.loaded() == 672

    for prompt, tokens in ((story(1), 672), (story(2, 640), 639)):
        answer = vllm.ask(prompt, None, sglang.prefill(prompt, None))
        assert (answer.sources[2], answer.texts) == (tokens, vllm.ask(prompt, "cold").texts)
        sglang.flush()
    assert sglang.ask(story(4), max_tokens=4, params={"do_remote_decode": True}).params is None
    sglang.flush()
    assert sglang.metric("kvrelay_leases_granted_total") == 2
    assert sglang.metric("kvrelay_leases_expired_total") == 0
    nested = functools.reduce(lambda inner, _: [inner], range(200), [])
    for params in (["malformed"], {"do_remote_prefill": True, "x": nested}):
        assert sglang.ask(story(3, 4), params=params).cached == 0
    assert sglang.log.read_text().count("kvrelay ignores the kv_transfer_params") >= 2
    assert sglang.metric("kvrelay_remote_prefills_missed_total") == 0


@pytest.fixture
def windowed_model(tmp_path):
    torch.manual_seed(0)
    config = transformers.Gemma3TextConfig(
        vocab_size=TOKENIZER.vocab_size,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        sliding_window=100,
        layer_types=["sliding_attention", "full_attention"] * 2,
        # With larger weights than the default, wrong KV changes the logprobs a lot.
        initializer_range=0.2,
    )
    model = transformers.Gemma3ForCausalLM(config).to(torch.float32)
    # Otherwise the tied embeddings make the model repeat its last token, whatever its KV.
    model.model.embed_tokens.weight.data *= 0.2
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_model_with_windows_moves_from_one_rank_to_two(running, tmp_path, windowed_model):
    prompt, kept = story(0), store(tmp_path / "kv", offload_prompt_only=False)

    def start(name, *options, **shape):
        options = ("--dtype", "float32", *options)
        tiers = multi(kept, connector("TcpConnector"))
        shape |= {"model": windowed_model, "module": "mended_windows"}
        server = SGLang(tmp_path / f"{name}.log", tiers, *options, **shape)
        return running(server).started()

    def assert_hits(server, prompt, cold, tokens):
        server.forget()
        warm = server.ask(prompt)
        assert (cold.cached, warm.cached, warm.tokens) == (0, tokens, cold.tokens)
        assert warm.logprobs == pytest.approx(cold.logprobs, abs=1e-3)

    one = start("one")
    cold = one.ask(prompt)
    assert_hits(one, prompt, cold, 672)
    changed = one.ask([*prompt[:600], 7, *prompt[601:]], cache_salt="other")
    assert changed.logprobs != pytest.approx(cold.logprobs, abs=1e-2)
    # Two full layers load every token, and two windows four pages. A token has 512 bytes in each.
    assert one.metric("kvrelay_loaded_bytes_total") == 2 * 512 * (672 + 128)

    # With the CUDA build of PyTorch, SGLang would find NCCL and use it for the CPU.
    on_cpus = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "SGLANG_NCCL_SO_PATH": "absent"}
    two = start("two", "--tp-size", 2, page_size=16, environment=on_cpus)
    assert_hits(two, prompt, cold, 672)
    assert_hits(two, story(1), two.ask(story(1)), 688)

    # Only a handoff can serve this, since the decoder asks no tier for a token.
    params = one.prefill(story(2), None) | {"max_load_tokens": 0}
    loaded, cold = two.ask(story(2), params=params), two.ask(story(2), cache_salt="cold")
    assert (loaded.cached, loaded.tokens) == (672, cold.tokens)
    assert loaded.logprobs == pytest.approx(cold.logprobs, abs=1e-3)
    one.flush()


GATED_STORE = """
import time
from kvrelay_example_store import FolderStore

class Gated(FolderStore):
    def get(self, names):
        if (self.folder / "dead").exists():
            raise ConnectionError("the store is down")
        # A lookup here reads three objects at most, and a load more.
        while len(names) > 3 and (self.folder / "slow").exists():
            (self.folder / "loading").touch()
            time.sleep(0.01)
        return super().get(names)
"""


def test_an_abort_a_retraction_and_a_dead_store_leak_no_slot(running, tmp_path):
    site, folder = tmp_path / "site", tmp_path / "kv"
    packages.install(site, "gated", {"folder": "gated:Gated"}, GATED_STORE)
    config = store(f"folder://{folder}", retry_after_s=0.2, io_timeout_s=60)
    retracting = {"SGLANG_TEST_RETRACT": "1"}
    server = SGLang(
        tmp_path / "log", config, sites=[site, packages.EXAMPLE], environment=retracting
    )
    running(server).started()
    prompts = [story(seed) for seed in range(3)]
    cold = [server.ask(prompt).tokens for prompt in prompts]
    server.forget()

    (folder / "slow").touch()
    aborted = server.submit(prompts[0], rid="aborted")
    wait_until((folder / "loading").exists, "the load has begun")
    server.post("/abort_request", rid="aborted")
    assert b'"abort"' in aborted.getresponse().read()
    (folder / "slow").unlink()
    server.flush()

    answers = [server.answer(it) for it in [server.submit(prompt) for prompt in prompts]]
    assert [(it.cached, it.tokens) for it in answers] == [(640, tokens) for tokens in cold]
    assert any(answer.retractions for answer in answers)
    server.flush()

    (folder / "dead").touch()
    missed = server.ask(prompts[0])
    assert (missed.cached, missed.tokens) == (0, cold[0])
    server.flush()
    (folder / "dead").unlink()
    wait_until(lambda: server.metric("kvrelay_healthy") == 1, "the store is back")
    assert server.ask(prompts[0]).cached == 640
    server.flush()
