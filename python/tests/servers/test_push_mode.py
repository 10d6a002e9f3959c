"""Push mode between two whole servers, with the requests that vLLM's example proxy sends."""

import json
import uuid

from configs import consumer, producer
from prompts import register
from server import QUICK_START, free_port, new_salt

PASSWORD = "marmalade"


def test_chunks_move_during_the_prefill_and_the_decoder_computes_one_token(launch):
    port, options = free_port(), ("--dtype", "float32", "--max-num-batched-tokens", 128)
    prefiller = launch(producer("NixlPushConnector", port=port), *options, environment=QUICK_START)
    config = consumer("NixlPushConnector", peers=[f"127.0.0.1:{port}"], load_timeout_s=300)
    decoder = launch(config, *options, environment=QUICK_START)
    prompt = register(40, PASSWORD)

    for shared in ({}, {"transfer_id": "xfer-1"}):
        name, salt, before = str(uuid.uuid4()), new_salt(), decoder.sources()
        headers = {"X-Request-Id": name}
        params = {"do_remote_prefill": True, "remote_request_id": name, "remote_engine_id": "any"}
        params |= {"remote_host": "127.0.0.1", "remote_port": port, "tp_size": 1}
        decode = decoder.submit(prompt, salt, params | shared, headers)
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        prefill = prefiller.submit(prompt, salt, params | shared, headers, max_tokens=1)

        answer = decoder.answer(decode, before)
        assert answer.sources == (1, 0, answer.prompt_tokens - 1)
        assert answer.texts[0].split()[0].startswith(PASSWORD)
        assert json.load(prefill.getresponse())["usage"]["prompt_tokens"] == answer.prompt_tokens
        prefiller.wait_for_free_blocks()
    assert decoder.metric("kvrelay_handoff_streamed_bytes_total") > 0
