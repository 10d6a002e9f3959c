"""Whole servers share a store only while they have the same weights."""

import torch
import transformers
from configs import store
from server import new_salt
from test_random_models import COMMON, PROMPT

COLD, WARM = (701, 0, 0), (61, 0, 640)


def mount(folder, seed):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**COMMON)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def serve(server, salt):
    sources = server.ask(PROMPT, salt, max_tokens=1).sources
    server.empty_own_cache()
    return sources


def test_a_store_follows_the_weights(launch, tmp_path):
    model, config, salt = tmp_path / "model", store(tmp_path / "store"), new_salt()
    mount(model, seed=0)
    server = launch(config, "--worker-extension-cls", "trainer.Extension", model=model)
    assert serve(server, salt) == COLD

    server.post("/pause")
    server.post("/resume")
    assert (serve(server, salt), server.metric("kvrelay_store_private")) == (WARM, 0)

    server.post("/pause")
    server.post("/collective_rpc", method="train")
    server.post("/resume")
    assert [serve(server, salt), serve(server, salt)] == [COLD, WARM]
    assert server.metric("kvrelay_store_private") == 1
    server.shut_down()

    mount(model, seed=1)
    assert serve(launch(config, model=model), salt) == COLD


def test_every_pipeline_stage_saves_with_speculation_on(launch, tmp_path):
    """vLLM then calls `wait_for_save` on the last stage only."""
    mount(tmp_path / "model", seed=0)
    server = launch(
        store(tmp_path / "store"),
        *("--pipeline-parallel-size", 2, "--worker-cls", "pipeline_worker.Worker"),
        *("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}'),
        model=tmp_path / "model",
    )
    salt = new_salt()
    assert [serve(server, salt), serve(server, salt)] == [COLD, WARM]
