"""What is run for each recipe, in the process in which vLLM believes that it has a GPU."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass

from configs import connector, consumer, multi, producer

from kvrelay.vllm._harness.engine import text
from recipes.served import ServedEngine
from recipes.table import PROMPT, RECIPES


@dataclass
class Outcome:
    loads: dict
    """For each way of loading: the tokens computed, found locally and loaded, and their source."""
    backends: set
    blocks_in_use: int


def run(name):
    """Hands a prompt off. Then the decoder loads it from the prefiller's store, and the prefiller
    from its own host tier. A wrong byte raises `CheckFailed`."""
    recipe, prompt = RECIPES[name], text(PROMPT)
    with ExitStack() as running:
        store = connector("StoreConnector", url=running.enter_context(tempfile.TemporaryDirectory()))
        offload = connector("OffloadingConnector", cpu_bytes_to_use=1e8)

        def start(flags, *connectors):
            engine = ServedEngine(recipe.model, multi(*connectors), **recipe.flags | flags)
            running.callback(engine.stop)
            return engine

        prefiller = start(recipe.prefiller, producer(), offload, store)
        params = prefiller.prefill(prompt)
        decoder = start(recipe.decoder, consumer(), store)
        loads = {"handoff": _load(decoder, prompt, params)}
        prefiller.settle()
        loads |= {"store": _load(decoder, prompt), "offload": _load(prefiller, prompt)}
        engines = (prefiller, decoder)
        layers = (it for engine in engines for rank in engine.ranks for it in rank.layers.values())
        return Outcome(
            loads,
            {layer.real.get_attn_backend().get_name() for layer in layers},
            sum(engine.used_blocks() for engine in engines),
        )


def _load(engine, prompt, params=None):
    engine.empty_own_cache()
    engine.hit_sources.clear()
    answer = engine.serve(prompt, params, max_tokens=4)
    return (*answer.sources, *engine.hit_sources)
