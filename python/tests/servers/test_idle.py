"""What an operator sees of a server that has no requests."""

import pytest
from configs import multi, offload, store
from prompts import register
from server import new_salt, wait_until
from valkey_server import Valkey

import kvrelay


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path) as server:
        yield server


def test_the_log_and_the_metrics_follow_a_store_without_any_request(launch, valkey):
    server = launch(multi(offload(), store(valkey.url, retry_after_s=1)))

    def is_healthy():
        return server.metric("kvrelay_healthy", connector="StoreConnector") == 1

    def log_has(*parts):
        return any(all(it in line for it in parts) for line in server.log.read_text().splitlines())

    assert server.metric("kvrelay_prompt_tokens_total") == 0
    assert server.metric("kvrelay_offload_capacity_bytes") > 0
    assert not is_healthy()
    assert log_has("kvrelay has started", kvrelay.__version__, "StoreConnector (valkey://, chunks")

    valkey.start()
    wait_until(is_healthy, "the store is back")
    assert log_has("a connector has recovered", 'connector="StoreConnector"')
    valkey.stop()
    wait_until(lambda: not is_healthy(), "the store is down")

    answer = server.ask(register(40, "marmalade thunder violin"), new_salt())
    assert answer.sources == (answer.prompt_tokens, 0, 0)
    assert log_has(answer.body["id"], 'connector="StoreConnector"', 'operation="lookup"')
