"""The servers of one machine share a host tier, which outlives them."""

import uuid
from pathlib import Path

import pytest
from configs import store
from prompts import register
from server import new_salt

MAX_BYTES = 1 << 28
# SmolLM2-135M has 30 layers with 3 heads of 64, in bfloat16.
TOKEN_BYTES = 30 * 3 * 2 * 64 * 2


@pytest.fixture
def segment():
    path = Path("/dev/shm", f"kvrelay-test-{uuid.uuid4().hex}")
    yield path
    path.unlink(missing_ok=True)


def test_two_servers_share_one_copy_and_a_restarted_one_hits_at_once(launch, segment):
    config = store(f"shm://{segment.name}", max_bytes=MAX_BYTES)
    first, second = (launch(config, block_size=size) for size in (32, 64))
    prompt, salt = register(40, "marmalade thunder violin"), new_salt()
    cold = first.ask(prompt, salt)
    first.wait_for_free_blocks()
    kept = (cold.prompt_tokens - 1) // 64 * 64
    warm = (cold.prompt_tokens - kept, 0, kept)

    shared = second.ask(prompt, salt)
    assert (cold.sources[1:], shared.sources, shared.texts) == ((0, 0), warm, cold.texts)
    assert second.metric("kvrelay_store_written_bytes_total") == 0
    assert first.metric("kvrelay_saved_bytes_total") == cold.prompt_tokens // 64 * 64 * TOKEN_BYTES
    assert (segment.stat().st_blocks * 512, segment.stat().st_mode & 0o777) == (MAX_BYTES, 0o600)

    first.kill()
    second.kill()
    restarted = launch(config).ask(prompt, salt)
    assert (restarted.sources, restarted.texts) == (warm, cold.texts)
