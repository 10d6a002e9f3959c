"""A server with the last release's wheel, beside one with today's."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from configs import connector, multi, store
from prompts import register
from server import new_salt

ROOT = Path(__file__).parents[3]
PROMPT = register(40, "marmalade thunder violin")


@pytest.fixture(scope="module")
def released_package():
    """The folder that has the package `kvrelay` of the commit in `.ci/api-baseline`."""
    commit = (ROOT / ".ci/api-baseline").read_text().strip()
    tree = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), f"release-{commit}")
    tree.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
    build = ["cargo", "build", "--locked", "--package=kvrelay-python", "--target-dir=target"]
    subprocess.run(build, cwd=tree, check=True)
    shutil.copy(tree / "target/debug/libkvrelay_native.so", tree / "python/kvrelay/_native.abi3.so")
    return tree / "python"


@pytest.mark.parametrize("handoff", ["TcpConnector", "NixlConnector"])
def test_both_hand_off_to_each_other_and_the_old_store_hits(
    launch, released_package, tmp_path, handoff
):
    config = multi(connector(handoff), store(tmp_path))
    old = launch(config, environment={"PYTHONPATH": str(released_package)})
    new = launch(config, block_size=64)
    started = ["kvrelay has started" in server.log.read_text() for server in (old, new)]
    assert started == [False, True], "each must run its own package"

    salt = new_salt()
    cold = old.ask(PROMPT, salt)
    old.wait_for_free_blocks()
    kept = (cold.prompt_tokens - 1) // 64 * 64
    warm = new.ask(PROMPT, salt)
    assert (warm.sources, warm.texts) == ((cold.prompt_tokens - kept, 0, kept), cold.texts)

    for prefiller, decoder in ((old, new), (new, old)):
        salt = new_salt()
        answer = decoder.ask(PROMPT, salt, prefiller.prefill(PROMPT, salt))
        assert (answer.sources, answer.texts) == ((1, 0, cold.prompt_tokens - 1), cold.texts)
        by_handoff = decoder.metric("kvrelay_loaded_tokens_total", connector=handoff)
        assert by_handoff == cold.prompt_tokens - 1
        prefiller.wait_for_free_blocks()

    for server in (old, new):
        server.kill()
