"""What is run for each recipe, in the process in which vLLM believes that it has a GPU."""

import json
import tempfile
from contextlib import ExitStack
from unittest import mock

from configs import connector, consumer, multi, producer

from kvrelay.vllm import _worker
from kvrelay.vllm._harness.engine import text
from recipes import gpu
from recipes.served import ServedEngine
from recipes.table import PROMPT, RECIPES


def run(name):
    """Hands a prompt off. Then the decoder loads it from the prefiller's store, and the prefiller
    from its own host tier. A wrong byte raises `CheckFailed`."""
    recipe, prompt = RECIPES[name], text(PROMPT)
    gpu.use_conv_layout(recipe.conv_layout)
    with ExitStack() as running:
        folder = running.enter_context(tempfile.TemporaryDirectory())
        store = connector("StoreConnector", url=folder)
        offload = connector("OffloadingConnector", cpu_bytes_to_use=1e8)
        workers = running.enter_context(
            mock.patch.object(_worker._native, "Worker", wraps=_worker._native.Worker)
        )

        def start(flags, *connectors):
            engine = ServedEngine(recipe.model, multi(*connectors), **recipe.flags | flags)
            running.callback(engine.stop)
            return engine

        prefiller = start(recipe.prefiller, producer(), offload, store)
        params = prefiller.prefill(prompt)
        decoder = start(recipe.decoder, consumer(), store)
        # The decoder saves nothing, so the store has only what the prefiller's topology wrote.
        loads = [_load(decoder, prompt, params | {"max_offload_tokens": 0})]
        assert decoder.counted("saved_bytes") == 0
        [handed_off] = decoder.answers.values()
        assert params["remote_num_tokens"] == handed_off.ran[0].start
        prefiller.settle()
        loads += [_load(decoder, prompt), _load(prefiller, prompt)]
        engines = (prefiller, decoder)
        layers = (it for engine in engines for rank in engine.ranks for it in rank.layers.values())
        return {
            "loads": loads,
            "backends": sorted({layer.real.get_attn_backend().get_name() for layer in layers}),
            "opaque": [it for call in workers.call_args_list for it in _packings(call.args[1])],
            "blocks in use": sum(engine.used_blocks() for engine in engines),
        }


def _load(engine, prompt, params=None):
    """The prompt's tokens that are computed and found locally, and those loaded by source."""
    engine.empty_own_cache()
    engine.hit_sources.clear()
    computed, local, loaded = engine.serve(prompt, params, max_tokens=12).sources
    assert loaded == engine.hit_sources.total()
    return computed, local, {source.value: it for source, it in engine.hit_sources.items()}


def _packings(description):
    parts = (part for layer in json.loads(description)["layers"] for part in layer["parts"])
    return [part["packing"] for part in parts if part["packing"]]
