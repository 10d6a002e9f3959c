"""kvrelay as a child of vLLM's own MultiConnector. Each arrangement serves for a minute.

The API server reads the connectors' stats only every few seconds, so a short run would not show
that it survives them.
"""

import importlib.util
import random
import signal
import time
import uuid
from contextlib import contextmanager

import pytest
import torch
import transformers
from configs import connector, multi, offload, ours, store
from server import QUICK_START, SOURCES, Service, free_port, new_salt, wait_until

SERVE_S = 60
PAUSE_S = 4
TOKENS = 300
# What each tier keeps of a prompt: whole blocks of 32, or whole chunks of 64.
BLOCKS, CHUNKS = 288, 256


def example(path):
    """vLLM's `ExampleConnector`, which does not support HMA and loads synchronously."""
    return connector("ExampleConnector", shared_storage_path=str(path))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.1,
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder
    )
    return folder


@pytest.fixture
def serve(launch, model):
    """Starts a server with vLLM's MultiConnector over `children`, for this test alone."""
    servers = []

    def start(*children, policy="recompute", **environment):
        environment = QUICK_START | environment
        environment["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
        environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
        config = multi(*children) | {"kv_load_failure_policy": policy}
        servers.append(launch(config, model=model, plugin=False, environment=environment))
        return servers[-1]

    yield start
    for server in servers:
        server.signal(signal.SIGCONT)
        server.shut_down()


@contextmanager
def frozen(*servers):
    """vLLM's NIXL progress thread spins on a core, and no setting stops that."""
    for server in servers:
        server.signal(signal.SIGSTOP)
    yield
    for server in servers:
        server.signal(signal.SIGCONT)


def prompts_for_a_minute(*spinning):
    deadline, seed = time.monotonic() + SERVE_S, 0
    while seed < 3 or time.monotonic() < deadline:
        with frozen(*spinning):
            time.sleep(PAUSE_S if seed else 0)
        seed += 1
        yield random.Random(seed).choices(range(100, 40000), k=TOKENS)
    print(f"{seed} prompts")


def next_token(server, prompt, salt, params=None):
    """The sources, and the logprobs of the likeliest tokens in order of size."""
    fields = {"max_tokens": 1, "logprobs": 20, "return_tokens_as_token_ids": True}
    answer = server.ask(prompt, salt, params, **fields)
    return answer.sources, answer.body["choices"][0]["logprobs"]["top_logprobs"][0]


def check_hit(server, prompt, salt, params, cold, loaded):
    sources, logprobs = next_token(server, prompt, salt, params)
    assert sources == (TOKENS - loaded, 0, loaded)
    likeliest = sorted(cold, key=cold.get)[-3:]
    assert [logprobs.get(token) for token in likeliest] == pytest.approx(
        [cold[token] for token in likeliest], abs=0.1
    )


def run_cold(server, prompt, salt):
    sources, logprobs = next_token(server, prompt, salt)
    assert sources == (TOKENS, 0, 0)
    server.empty_own_cache()
    return logprobs


def check_counts(server):
    """kvrelay's own count of tokens by source is vLLM's, and no block has leaked."""
    server.wait_for_free_blocks()
    counted = [server.metric("kvrelay_prompt_tokens_total", source=it) for it in SOURCES]
    assert counted == server.sources()
    assert server.metric("kvrelay_remote_prefills_missed_total") == 0
    assert server.metric("kvrelay_handoffs_missed_total") == 0


def abort_a_load(prefiller, decoder):
    """A decoder's first load waits for the handshake with its prefiller, which is frozen."""
    prompt, salt = list(range(100, 100 + TOKENS)), new_salt()
    params = prefiller.prefill(prompt, salt)
    with frozen(prefiller):
        connection = decoder.submit(prompt, salt, params)
        wait_until(lambda: decoder.metric("vllm:kv_cache_usage_perc") > 0, "it is loading")
        connection.close()
        wait_until(lambda: decoder.metric("vllm:num_requests_waiting") == 0, "it is aborted")
    decoder.wait_for_free_blocks()


def test_our_handoffs_beside_a_sibling_without_hma(serve, tmp_path):
    nixl = connector("NixlConnector")
    prefiller = serve(ours(nixl), example(tmp_path / "p"))
    decoder = serve(ours(multi(nixl, offload())), example(tmp_path / "d"))
    for prompt in prompts_for_a_minute():
        salt = new_salt()
        cold = run_cold(prefiller, prompt, salt)
        # The prefiller hands off what its sibling has loaded.
        before = prefiller.sources()
        params = prefiller.prefill(prompt, salt)
        assert prefiller.sources_since(before) == (TOKENS - BLOCKS, 0, BLOCKS)
        check_hit(decoder, prompt, salt, params, cold, TOKENS - 1)
    check_counts(prefiller)
    check_counts(decoder)


def test_our_store_before_and_after_vllms_nixl_connector(serve, tmp_path):
    nixl = connector("NixlConnector", num_threads=0)
    prefiller = serve(nixl | {"kv_role": "kv_producer"}, ours(store(tmp_path / "p")))
    with frozen(prefiller):
        children = ours(store(tmp_path / "d")), nixl | {"kv_role": "kv_consumer"}
        decoder = serve(*children, policy="fail")
    abort_a_load(prefiller, decoder)
    assert decoder.metric("kvrelay_saved_bytes_total") == 0
    handoffs = 0
    for prompt in prompts_for_a_minute(prefiller, decoder):
        salt = new_salt()
        cold = run_cold(prefiller, prompt, salt)
        before = prefiller.sources()
        params = prefiller.prefill(prompt, salt)
        assert prefiller.sources_since(before) == (TOKENS - CHUNKS, 0, CHUNKS)
        # vLLM's connector loads the last token too, and then computes it again.
        check_hit(decoder, prompt, salt, params, cold, TOKENS)
        handoffs += 1
        # Our store has saved what its sibling loaded.
        decoder.empty_own_cache()
        check_hit(decoder, prompt, salt, None, cold, CHUNKS)
    check_counts(prefiller)
    decoder.wait_for_free_blocks()
    computed = decoder.metric("kvrelay_prompt_tokens_total", source="local_compute")
    assert computed == handoffs * (1 + TOKENS - CHUNKS)


def test_two_of_ours(serve, tmp_path):
    # The children fetch their handshakes from the worker, so here it has a process of its own.
    server = serve(ours(offload()), ours(store(tmp_path)), VLLM_ENABLE_V1_MULTIPROCESSING="1")
    hits = 0
    for prompt in prompts_for_a_minute():
        salt = new_salt()
        cold = run_cold(server, prompt, salt)
        check_hit(server, prompt, salt, None, cold, CHUNKS)
        # This empties the host tier, and leaves the store.
        server.wait_for_free_blocks()
        server.post("/reset_prefix_cache?reset_external=true")
        check_hit(server, prompt, salt, None, cold, CHUNKS)
        hits += 1
    check_counts(server)
    for name in ("OffloadingConnector", "StoreConnector"):
        assert server.metric("kvrelay_loaded_tokens_total", connector=name) == hits * CHUNKS


def test_a_sibling_that_answers_before_our_store(serve, tmp_path):
    server = serve(example(tmp_path / "sibling"), ours(store(tmp_path / "ours")))
    for prompt in prompts_for_a_minute():
        salt = new_salt()
        check_hit(server, prompt, salt, None, run_cold(server, prompt, salt), BLOCKS)
    check_counts(server)
    assert server.metric("kvrelay_loaded_tokens_total") == 0


class LMCacheServer(Service):
    health_path = "/healthcheck"


@pytest.mark.skipif(not importlib.util.find_spec("lmcache"), reason="scripts/setup-python peers")
def test_our_prefiller_beside_lmcache(serve, tmp_path, request):
    port, http_port = free_port(), free_port()
    environment = {"LMCACHE_TRACK_USAGE": "false"}
    command = [
        *("lmcache", "server", "--host", "127.0.0.1", "--port", port),
        *("--http-host", "127.0.0.1", "--http-port", http_port, "--disable-observability"),
        *("--l1-size-gb", 0.25, "--no-l1-use-lazy", "--eviction-policy", "LRU"),
        *("--chunk-size", CHUNKS, "--worker-reap-timeout-seconds", 0),
        *("--supported-transfer-mode", "engine_driven", "--shm-name", uuid.uuid4().hex),
    ]
    cache = LMCacheServer(tmp_path / "lmcache.log", http_port, *command, environment=environment)
    request.addfinalizer(cache.shut_down)
    wait_until(cache.is_healthy, "LMCache is healthy")
    settings = {
        "lmcache.mp.host": "tcp://127.0.0.1",
        "lmcache.mp.port": port,
        "lmcache.mp.mp_transfer_mode": "engine_driven",
    }
    tcp = ours(connector("TcpConnector"))
    prefiller = serve(connector("LMCacheMPConnector", **settings), tcp, **environment)
    decoder = serve(tcp)
    for prompt in prompts_for_a_minute():
        salt = new_salt()
        cold = run_cold(prefiller, prompt, salt)
        before = prefiller.sources()
        params = prefiller.prefill(prompt, salt)
        assert prefiller.sources_since(before) == (TOKENS - CHUNKS, 0, CHUNKS)
        check_hit(decoder, prompt, salt, params, cold, TOKENS - 1)
    check_counts(prefiller)
    check_counts(decoder)
