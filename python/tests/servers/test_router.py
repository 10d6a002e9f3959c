"""Streamed chats through `vllm-router`, to a prefiller and two decoders with offload and NIXL."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice, takewhile

import pytest
from configs import connector, multi, offload
from prompts import register
from server import Router, Server, new_salt, wait_until

PASSWORDS = ("marmalade", "pineapple", "thunder", "violin")
REPLY_TOKENS = 8
ENDLESS_TOKENS = 3000
CHUNK = 64
# So small a model gives the password only if its reply has been begun for it.
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
# A logit's rounding depends on its batch. In float32 that is far below this lead.
NEAR_TIE = 0.01


def messages(password):
    """Their lengths differ, and each reply needs a word from the middle of its prompt."""
    facts = register(6 + PASSWORDS.index(password), password).rpartition("\n")[0]
    return [
        {"role": "user", "content": f"{facts}\nWhat is the password?"},
        {"role": "assistant", "content": "The password of the warehouse is"},
    ]


def stack(role):
    # A slow machine must not lose a lease, or a peer, between the prefill and its decode.
    nixl = connector("NixlConnector", role, kv_lease_duration=60, peer_timeout_s=60)
    return multi(offload(cpu_bytes_to_use=3e8, block_size=CHUNK), nixl)


@dataclass
class Cold:
    text: str
    """The reply up to its first near tie."""
    is_whole: bool
    prompt_tokens: int


def ask_cold(server, password):
    options = CONTINUE | {"max_tokens": REPLY_TOKENS, "logprobs": True, "top_logprobs": 2}
    before = server.sources()
    answer = server.answer(server.chat(messages(password), new_salt(), **options), before)
    assert answer.sources == (answer.prompt_tokens, 0, 0)
    [choice] = answer.body["choices"]
    tokens = choice["logprobs"]["content"]

    def is_clear(token):
        first, second = token["top_logprobs"]
        return first["logprob"] - second["logprob"] > NEAR_TIE

    clear = [token["token"] for token in takewhile(is_clear, tokens)]
    is_whole = len(clear) == len(tokens)
    text = choice["message"]["content"] if is_whole else "".join(clear)
    assert password in text.lower(), "the cold reply does not tell the prompts apart"
    return Cold(text, is_whole, answer.prompt_tokens)


def texts_of(connection):
    response = connection.getresponse()
    assert response.status == 200, response.read()
    for line in filter(bytes.strip, response):
        if line.strip() == b"data: [DONE]":
            return
        event = json.loads(line.removeprefix(b"data: "))
        assert "choices" in event, f"the request has failed: {event}"
        yield from filter(None, (choice["delta"].get("content") for choice in event["choices"]))
    pytest.fail("the stream has ended early")


@dataclass
class Site:
    router: Router
    prefiller: Server
    decoders: list
    cold: dict

    @property
    def engines(self):
        return [self.prefiller, *self.decoders]

    def open(self, password, salt, endless=False):
        max_tokens = ENDLESS_TOKENS if endless else REPLY_TOKENS
        options = CONTINUE | {"stream": True, "max_tokens": max_tokens, "ignore_eos": endless}
        return self.router.chat(messages(password), salt, **options)

    def open_and_prefill(self):
        def answered():
            return self.prefiller.metric("http_requests_total", handler="/v1/chat/completions")

        before = answered()
        connection = self.open(PASSWORDS[0], new_salt(), endless=True)
        wait_until(lambda: answered() > before, "the prefiller has answered the router")
        return connection

    def read_to_the_end(self, password, salt):
        with closing(self.open(password, salt)) as connection:
            text, cold = "".join(texts_of(connection)), self.cold[password]
        assert (text if cold.is_whole else text[: len(cold.text)]) == cold.text

    def leave_in_mid_stream(self, password, salt):
        with closing(self.open(password, salt, endless=True)) as connection:
            text, cold = "".join(islice(texts_of(connection), 2)), self.cold[password]
        assert text and text[: len(cold.text)] == cold.text[: len(text)]

    def decoded(self, metric, **labels):
        return sum(decoder.metric(metric, **labels) for decoder in self.decoders)

    def check_at_rest(self):
        """No block is pinned, and no request has cost a decoder more than one prompt token."""
        for engine in self.engines:
            wait_until(lambda it=engine: it.metric("kvrelay_holds") == 0, "no hold is left")
            engine.wait_for_free_blocks()
            assert engine.metric("vllm:num_requests_running") == 0
            assert engine.metric("kvrelay_quarantined_jobs") == 0
            assert engine.metric("kvrelay_load_failures_total") == 0
        for decoder in self.decoders:
            started = decoder.metric("vllm:time_to_first_token_seconds_count")
            assert decoder.sources()[0] == started
            assert decoder.metric("kvrelay_remote_prefills_missed_total") == 0


def at_once(*clients):
    with ThreadPoolExecutor(len(clients)) as pool:
        for running in [pool.submit(*client) for client in clients]:
            running.result()


@contextmanager
def frozen(*servers):
    for server in servers:
        server.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for server in servers:
            server.signal(signal.SIGCONT)


def before_the_prefill(site):
    with frozen(site.prefiller), closing(site.open(PASSWORDS[0], new_salt(), endless=True)):
        # The router gives no sign of having passed a request on. This gives it time to.
        assert site.decoded("vllm:num_requests_running") == 0


def before_the_claim(site):
    with frozen(*site.decoders):
        site.open_and_prefill().close()


def in_mid_load(site):
    with frozen(*site.decoders):
        connection = site.open_and_prefill()
        site.prefiller.signal(signal.SIGSTOP)
    with frozen(site.prefiller):
        wait_until(lambda: site.decoded("kvrelay_holds", kind="load") == 1, "the load has begun")
        connection.close()
        wait_until(lambda: site.decoded("kvrelay_holds", kind="load") == 0, "the load has ended")


class TestBehindTheRouter:
    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, launch, tmp_path_factory):
        prefiller, *decoders = (
            launch(stack(role), "--dtype", "float32")
            for role in ("kv_producer", "kv_consumer", "kv_consumer")
        )
        # Asked directly and with a new salt, an engine computes the whole prompt.
        cold = {password: ask_cold(prefiller, password) for password in PASSWORDS}
        router = Router(tmp_path_factory.mktemp("router") / "log", [prefiller], decoders)
        try:
            wait_until(router.is_healthy, "the router is healthy")
            yield Site(router, prefiller, decoders, cold)
        finally:
            router.kill()

    def test_chats_are_served_while_other_clients_leave_in_mid_stream(self, site):
        prompts = sum(cold.prompt_tokens for cold in site.cold.values())
        before = [decoder.sources() for decoder in site.decoders]
        generated = site.decoded("vllm:generation_tokens_total")
        at_once(
            *[(site.read_to_the_end, password, new_salt()) for password in PASSWORDS],
            *[(site.leave_in_mid_stream, password, new_salt()) for password in PASSWORDS],
        )
        site.check_at_rest()
        each = [it.sources_since(then) for it, then in zip(site.decoders, before, strict=True)]
        assert [sources[:2] for sources in each] == [(4, 0), (4, 0)]
        assert sum(loaded for _, _, loaded in each) == 2 * prompts - 8
        assert site.decoded("vllm:generation_tokens_total") - generated < ENDLESS_TOKENS

    def test_offload_serves_the_prefiller_when_the_chats_come_again(self, site):
        clients = [(site.read_to_the_end, password, new_salt()) for password in PASSWORDS]
        at_once(*clients)
        for engine in site.engines:
            engine.empty_own_cache()
        before = site.prefiller.sources()
        at_once(*clients)
        site.check_at_rest()
        lengths = [cold.prompt_tokens for cold in site.cold.values()]
        kept = sum((length - 1) // CHUNK * CHUNK for length in lengths)
        assert site.prefiller.sources_since(before) == (sum(lengths) - kept, 0, kept)

    @pytest.mark.parametrize("leave", [before_the_prefill, before_the_claim, in_mid_load])
    def test_a_client_that_leaves_before_its_first_token_pins_nothing(self, site, leave):
        leave(site)
        at_once(*[(site.read_to_the_end, password, new_salt()) for password in PASSWORDS[:2]])
        site.check_at_rest()
