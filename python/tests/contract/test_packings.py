"""Opaque pages, the names of their packings, and the descriptions of the first release."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from configs import connector, consumer, offload, producer

import kvrelay
from kvrelay.vllm import _legacy, _packings, _worker
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import text

PROMPT = text(333)
SPARSE = (model.Attention(backend="FLASHMLA_SPARSE"),) * 2


@pytest.fixture
def in_vllm(monkeypatch):
    """Makes the plugin take the installed vLLM for another release."""

    def pretend(release):
        for module in (_legacy, _packings):
            monkeypatch.setattr(module, "release", lambda: release)

    pretend("0.36")
    return pretend


@pytest.fixture
def descriptions(monkeypatch):
    """What each rank that starts has said of its cache."""
    found, describe = [], _worker.to_json

    def record(*args):
        found.append(json.loads(description := describe(*args)))
        return description

    monkeypatch.setattr(_worker, "to_json", record)
    return found


def store(path, **extra):
    return connector("StoreConnector", url=str(path), block_size=64, **extra)


def test_described_layers_reshard_beside_an_opaque_one(start, in_vllm, descriptions):
    layers = (model.Attention(backend="SECRET_MLA"), model.Attention(window=45))
    prefiller = start(layers, producer(), tp=2, layout="LBNHC")
    decoder = start(layers, consumer(), tp=4)
    assert decoder.serve(PROMPT, prefiller.prefill(PROMPT)).sources == (1, 0, 332)
    assert not any(group["opaque"] for group in descriptions[0]["cache"]["groups"])
    # The opaque layer moves in whole pages of 32 tokens, and the window token by token.
    vector = model.HEAD_SIZE * 2
    assert decoder.counted("loaded_bytes") == 4 * (352 * vector + (332 - 272) * 2 * vector)


def test_only_one_pipeline_stage_may_have_opaque_pages(start, in_vllm):
    layers = (model.Attention(), *model.OPAQUE[:1])
    prefiller, decoder = start(layers, producer(), pp=2), start(layers, consumer())
    assert decoder.ask(PROMPT, prefiller.prefill(PROMPT)).sources == (1, 0, 332)


@dataclass(frozen=True)
class Probed(model.Attention):
    """Its backend is unknown, and writes K and V in a call of its own, as most of vLLM's do."""

    backend: str = "NOVEL"
    writes: str = "k then v"

    def module(self):
        backend = SimpleNamespace(
            get_name=lambda: self.backend, forward_includes_kv_cache_update=False
        )
        impl = SimpleNamespace(do_kv_cache_update=self._write)
        return SimpleNamespace(get_attn_backend=lambda: backend, impl=impl)

    def _write(self, module, key, value, cache, slots):
        cells = {
            "k then v": lambda: torch.cat([key, value], -1),
            "v then k": lambda: torch.cat([value, key], -1),
            "noise": lambda: torch.rand_like(torch.cat([key, value], -1)),
        }[self.writes]()
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = cells


@pytest.mark.parametrize(
    ("before", "after", "loaded"),
    [
        (Probed(), Probed(), 320),
        (Probed(), Probed(writes="v then k"), 0),
        (Probed(writes="noise"), Probed(writes="noise"), 0),
        (Probed(writes="an error"), Probed(writes="an error"), 0),
        (model.OPAQUE[0], model.OPAQUE[0], 0),
    ],
)
def test_opaque_pages_outlast_an_upgrade_if_a_probe_finds_the_same_packing(
    start, tmp_path, in_vllm, before, after, loaded
):
    start((before,), store(tmp_path)).serve(PROMPT)
    reader = start((before,), store(tmp_path))
    assert not any(tensor.any() for tensor in reader.ranks[0].tensors.values())
    assert reader.serve(PROMPT).sources[2] == 320
    in_vllm("0.37")
    assert start((after,), store(tmp_path)).serve(PROMPT).sources[2] == loaded


def test_a_cache_of_the_first_release_keeps_its_description(start, in_vllm, descriptions):
    """The expected values are what that release's code gives for this cache."""
    in_vllm("0.35")
    start((model.Attention(backend="TRITON_FLASH_ATTN"), model.Attention(window=45)), offload())
    [description] = descriptions
    assert [group["opaque"] for group in description["cache"]["groups"]] == [True, True]
    [first] = [it for it in description["layers"] if it["name"] == "model.layers.0.mixer"]
    [page] = first["parts"]
    assert (page["name"], page["dtype"], page["shards"]) == ("page", "u8", [0, 2, 2])
    assert page["packing"] == "vLLM 0.35 TRITON_FLASH_ATTN auto HNC 16"


@pytest.mark.parametrize(("legacy", "loaded"), [(True, 0), (False, 320)])
def test_without_legacy_packings_it_shares_with_later_releases(
    start, tmp_path, in_vllm, legacy, loaded
):
    start(SPARSE, store(tmp_path), tp=2, block_size=32).serve(PROMPT)
    in_vllm("0.35")
    reader = start(SPARSE, store(tmp_path, legacy_packings=legacy))
    assert reader.serve(PROMPT).sources[2] == loaded


def test_legacy_opaque_pages_on_one_pipeline_stage_only_are_refused(start, in_vllm):
    in_vllm("0.35")
    with pytest.raises(kvrelay.Error, match=r"stages only \(set `legacy_packings` to false"):
        start((model.Attention(), *model.OPAQUE[:1]), offload(), pp=2)


def test_the_docs_list_the_backends_that_are_described():
    page = (Path(__file__).parents[3] / "docs/vllm-caches.md").read_text()
    section = page.partition("## Described pages")[2].partition("\n## ")[0]
    cells = " ".join(line.split("|")[2] for line in section.splitlines() if line.startswith("|"))
    described = _packings._K_THEN_V | _packings._ONE_VECTOR | _packings._DEEPSEEK_INDEXERS
    assert set(re.findall(r"`([A-Z]\w+)`", cells)) == described | {"CPU_ATTN"}
