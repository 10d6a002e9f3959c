"""The fingerprint of a checkpoint's files, and the checksum of weights in memory."""

import json
import os
import struct

import pytest
import torch
from safetensors.torch import save_file

from kvrelay import _checkpoint
from kvrelay._checkpoint import fingerprint, local_path
from kvrelay.vllm._loaded_weights import _checksum


def tensors():
    return {f"layers.{index}.weight": torch.arange(20_000.0) + index for index in range(6)}


def saved(folder, *files):
    folder.mkdir()
    for index, members in enumerate(files):
        save_file(members, folder / f"model-{index}.safetensors")
    return folder


def test_the_fingerprint_never_changes(tmp_path):
    """Stored keys cover it."""
    large = {"large": torch.arange(6_000_000, dtype=torch.int32)}
    assert (
        fingerprint(saved(tmp_path / "model", tensors() | large))
        == "2745fd5275800d3527972665cf452904"
    )


def test_it_depends_on_the_tensors_and_not_on_their_files(tmp_path):
    whole = fingerprint(saved(tmp_path / "whole", tensors()))
    items = list(tensors().items())
    split = saved(tmp_path / "split", dict(items[4:]), dict(items[:4]))
    assert fingerprint(split) == whole

    listed = {name: f"model-{int(index < 4)}.safetensors" for index, (name, _) in enumerate(items)}
    (split / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    save_file({"left over": torch.ones(1)}, split / "old.safetensors")
    torch.save({}, split / "pytorch_model.bin")
    assert fingerprint(split) == whole

    for name in tensors():
        tuned = tensors()
        tuned[name][-1] += 1
        assert fingerprint(saved(tmp_path / name, tuned)) != whole


def test_other_formats_have_one_too(tmp_path):
    assert fingerprint(tmp_path) is None
    found = []
    for value in (1, 2):
        torch.save({"weight": torch.full((100,), value)}, tmp_path / "pytorch_model.bin")
        found.append(fingerprint(tmp_path))
    (tmp_path / "training_args.bin").write_bytes(b"not weights")
    assert found[0] != found[1] == fingerprint(tmp_path)


def test_a_huge_mixture_of_experts_costs_a_bounded_sample_with_every_shared_tensor(
    tmp_path, monkeypatch
):
    shared = [f"layers.{layer}.attention" for layer in range(60)]
    experts = [f"layers.{layer}.experts.{each}" for layer in range(60) for each in range(200)]
    size = 1 << 20
    spans = {
        name: {"data_offsets": [index * size, (index + 1) * size]}
        for index, name in enumerate(shared + experts)
    }
    header = json.dumps(spans).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    reads = []
    monkeypatch.setattr(os, "pread", lambda _, count, offset: reads.append((offset, count)) or b"")
    fingerprint(tmp_path)
    assert (len(reads), sum(count for _, count in reads)) == (_checkpoint._SAMPLES, 64 << 20)
    assert {(offset - 8 - len(header)) // size for offset, _ in reads} >= set(range(len(shared)))


def test_a_repository_is_found_in_the_hubs_cache(tmp_path):
    commit, repository = "a" * 40, tmp_path / "models--org--name"
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert local_path("org/name", None, str(tmp_path)) == repository / "snapshots" / commit
    assert local_path("org/other", None, str(tmp_path)) is None
    assert local_path("s3://bucket/model", None, str(tmp_path)) is None


@pytest.mark.parametrize(
    "weight",
    [
        torch.ones(4, 6, dtype=torch.bfloat16),
        torch.ones(4, 6).to(torch.float8_e4m3fn).T,
        torch.ones(9, 3, dtype=torch.float16)[1:, :1],
        torch.ones(7, dtype=torch.uint8),
        torch.ones(()),
    ],
    ids=["plain", "transposed", "strided", "odd", "scalar"],
)
def test_the_checksum_sees_one_changed_value(weight):
    weights = [torch.nn.Parameter(each, requires_grad=False) for each in (weight, torch.ones(0))]
    module = torch.nn.ParameterList(weights)
    before = _checksum(module)
    assert _checksum(module) == before
    weight[(-1,) * weight.dim()] = 2
    assert _checksum(module) != before
