"""Each row of the table of recipes in docs/vllm.md does what the row says."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import releases
from recipes import gpu
from recipes.table import PROMPT, RECIPES


def documented_rows():
    page = (Path(__file__).parents[3] / "docs/vllm.md").read_text()
    section = page.partition("\n## vLLM's official recipes\n")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")][2:]
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {name: cells for name, *cells in rows}


@pytest.fixture(scope="module")
def gpu_process():
    """vLLM picks its platform once, and this process has picked the CPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), gpu.install) as process:
        yield process


def test_the_table_has_the_rows_that_are_tested():
    documented = [(name, cells[:3]) for name, cells in documented_rows().items()]
    assert documented == [(name, recipe.in_words()) for name, recipe in RECIPES.items()]


@pytest.mark.skipif(
    not releases.IS_NEWEST, reason="an older vLLM lacks the newest's models and GPU model runner"
)
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_handed_off_and_hits_in_both_tiers(gpu_process, name):
    *_, backends, handoff, store, offload = documented_rows()[name]
    loaded = {"p2p": int(handoff), "disk": int(store), "host": int(offload)}
    assert gpu_process.submit(gpu.run_recipe, name).result() == {
        "loads": [(PROMPT - tokens, 0, {source: tokens}) for source, tokens in loaded.items()],
        "backends": backends.replace("`", "").split(", "),
        "opaque": [],
        "blocks in use": 0,
    }
