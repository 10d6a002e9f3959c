"""Whatever in vLLM's config changes a token's KV keeps engines apart, or is refused."""

import dataclasses
import json

import pytest
import torch
from config_fields import CLASSIFIED, REMOVED
from configs import consumer, offload, producer, store
from releases import IS_NEWEST
from safetensors.torch import save_file
from vllm import config as vllm_configs
from vllm.config import AttentionConfig, LoRAConfig, MultiModalConfig
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

import kvrelay
from kvrelay.vllm._config import translate
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.deployment import Deployment, model_config
from kvrelay.vllm._harness.engine import text
from kvrelay.vllm._identity import digests

PROMPT = text(333)
COLD, WARM, HANDED_OFF = (333, 0, 0), (13, 0, 320), (1, 0, 332)


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Puts weights and a config at the one path that every engine is given."""
    folder = tmp_path / "model"
    folder.mkdir()
    monkeypatch.setattr(model_config(), "model", str(folder))

    def mount_model(weights, **settings):
        save_file({"k_proj.weight": torch.full((8, 8), weights)}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(settings))
        return folder

    return mount_model


def by_name(config):
    """Without fingerprints, an engine has the keys and the messages of the first release."""
    config["kv_connector_extra_config"]["fingerprint_model"] = False
    return config


def test_other_weights_or_another_config_at_one_path_miss(start, mount, tmp_path):
    def serve(weights, tp=1, **settings):
        mount(weights, **settings)
        return start(model.FULL, store(tmp_path / "store"), tp=tp).serve(PROMPT).sources

    assert [serve(1), serve(2), serve(1, rope_theta=5)] == [COLD] * 3
    assert [serve(1, tp=2), serve(2, transformers_version="9")] == [WARM] * 2


def test_other_weights_at_one_path_do_not_pair(start, mount):
    mount(1)
    prefiller = start(model.FULL, producer(), tp=2)
    same = start(model.FULL, consumer())
    mount(2)
    other, unchecked = start(model.FULL, consumer()), start(model.FULL, by_name(consumer()))
    answers = [engine.ask(PROMPT, prefiller.prefill(PROMPT)) for engine in (same, other, unchecked)]
    assert [answer.sources for answer in answers] == [HANDED_OFF, COLD, HANDED_OFF]
    assert (other.counted("remote_prefills_missed"), other.counted("failed_loads")) == (1, 0)

    params = prefiller.prefill(PROMPT)
    peers = [f"{params['remote_host']}:{params['remote_port']}"]
    same.ask(PROMPT, params)
    with pytest.raises(kvrelay.Error, match=r"the digest of weights is `\w+` on the prefiller"):
        start(model.FULL, consumer(peers=peers))


@pytest.mark.parametrize("layers", [model.FULL, model.WINDOW, model.GDN])
def test_a_store_without_fingerprints_serves_its_first_reader_only(start, mount, tmp_path, layers):
    def serve(weights, config=None):
        mount(weights)
        return start(layers, config or store(tmp_path / "store")).serve(PROMPT).sources

    assert serve(1, by_name(store(tmp_path / "store"))) == COLD
    assert [serve(1), serve(2), serve(1), serve(2)] == [WARM, COLD, WARM, WARM]


def test_a_damaged_checkpoint_is_refused_with_a_way_out(start, mount):
    (mount(1) / "model.safetensors").write_bytes(b"\xff" * 20)
    with pytest.raises(kvrelay.Error, match=r"cannot fingerprint.*`fingerprint_model` to false"):
        start(model.FULL, offload())


@pytest.mark.parametrize(
    ("section", "field", "value"),
    [
        ("model_config", "dtype", torch.float16),
        ("model_config", "code_revision", "v2"),
        ("model_config", "model_class_overrides", {"LlamaForCausalLM": "other:Llama"}),
        ("model_config", "quantization_config", {"linear": "fp8"}),
        ("model_config", "model_impl", "transformers"),
        ("multimodal_config", "mm_processor_kwargs", {"do_rescale": False}),
        ("multimodal_config", "media_io_kwargs", {"video": {"num_frames": 4}}),
        ("multimodal_config", "video_pruning_rate", 0.5),
        ("multimodal_config", "mm_encoder_attn_dtype", "fp8"),
        ("lora_config", "target_modules", ["o_proj"]),
        ("attention_config", "indexer_kv_dtype", "mxfp4"),
    ],
)
def test_a_setting_that_changes_kv_changes_a_digest(section, field, value):
    config = Deployment(model.FULL, offload()).vllm_config()
    config.model_config.multimodal_config, config.lora_config = MultiModalConfig(), LoRAConfig()
    before = digests(config, translate(config))
    owner = config.model_config if section == "multimodal_config" else config
    setattr(getattr(owner, section), field, value)
    assert digests(config, translate(config)) != before


def test_what_a_function_in_hf_overrides_has_changed_is_in_a_digest(monkeypatch):
    config = Deployment(model.FULL, offload()).vllm_config()
    config.model_config.hf_overrides = lambda settings: settings
    before = digests(config, translate(config))
    monkeypatch.setattr(config.model_config.hf_config, "rms_norm_eps", 0.5)
    assert digests(config, translate(config)) != before


@pytest.mark.parametrize("name", CLASSIFIED)
def test_every_field_of_vllms_config_is_classified(name):
    fields = {field.name for field in dataclasses.fields(getattr(vllm_configs, name))}
    listed = " ".join(CLASSIFIED[name].values()).split()
    assert sorted(field for field in listed if field in fields) == sorted(fields)
    if IS_NEWEST:
        assert set(listed) - fields <= set(REMOVED.split())


class PrefixLM(model.Attention):
    def module(self):
        return PrefillPrefixLMAttention.__new__(PrefillPrefixLMAttention)


def test_attention_that_is_not_causal_is_refused(start, monkeypatch):
    with pytest.raises(kvrelay.Error, match=r"not causal \(a prefix LM: "):
        start((PrefixLM(),), offload(), prefix_caching=False)
    with pytest.raises(kvrelay.Error, match=r"not causal \(use_non_causal: "):
        start(
            model.FULL, offload(), other={"attention_config": AttentionConfig(use_non_causal=True)}
        )
    monkeypatch.setattr(model_config().hf_config, "is_causal", False, raising=False)
    with pytest.raises(kvrelay.Error, match=r"not causal \(is_causal is false"):
        start(model.FULL, offload())
