"""Small random models whose drafters have KV of their own.

A drafter with random weights is never right, whatever its KV. So each drafter here is a copy of
the model's last layer, and is often right as long as its own KV of the prompt is.
"""

import json
import random

import pytest
import torch
import transformers
from configs import connector, multi, offload
from safetensors.torch import load_file, save_file
from server import new_salt

STACK = multi(offload(cpu_bytes_to_use=1e8), connector("NixlConnector"))
PROMPT = random.Random(0).choices(range(100, 4000), k=701)
REPLY_TOKENS = 24
HIDDEN = 256
COMMON = {
    "vocab_size": 49152,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
}
# It passes on the next token's embedding, and ignores the model's hidden state.
EMBEDDING_ONLY = torch.eye(HIDDEN, 2 * HIDDEN, dtype=torch.bfloat16)


@torch.no_grad()
def save_model(config, folder):
    """Saves a model whose reply depends on the whole prompt, and returns its weights."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            # EAGLE's first layer has no norm, so it needs embeddings that a norm leaves alone.
            weight.copy_(weight.sign())
        elif "lm_head" in name:
            # With few likely tokens there are few near-ties, which rounding could turn.
            weight[:100], weight[108:] = 0, 0
        elif name.endswith(("q_proj.weight", "q_norm.weight")):
            weight.add_(1.5 if "norm" in name else weight * 1.5)
        elif name.endswith("self_attn.o_proj.weight"):
            weight.mul_(8)
        elif name.endswith("A_log"):
            weight.fill_(-6)
        elif name.endswith("linear_attn.out_proj.weight") or (
            config.num_hidden_layers > 1 and ".0.mlp.down_proj" in name
        ):
            weight.mul_(0.15)
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def copy_of_layer(weights, index, prefix):
    return {
        prefix + name.partition(f"layers.{index}.")[2]: weight.clone()
        for name, weight in weights.items()
        if f"layers.{index}." in name
    }


def reply(server, prompt, salt, params=None):
    """The reply's sources, tokens and logprobs, and how many drafts were made and accepted."""
    names = [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
    before = [server.metric(name) for name in names]
    fields = {"max_tokens": REPLY_TOKENS, "logprobs": 1, "return_tokens_as_token_ids": True}
    answer = server.ask(prompt, salt, params, **fields)
    drafts = tuple(server.metric(name) - then for name, then in zip(names, before, strict=True))
    logprobs = answer.body["choices"][0]["logprobs"]
    return answer.sources, logprobs["tokens"], logprobs["token_logprobs"], drafts


def check_like_cold(server, tokens, logprobs, drafts):
    sources, cold_tokens, cold_logprobs, cold_drafts = reply(server, PROMPT, new_salt())
    _, other_tokens, _, _ = reply(server, [*reversed(PROMPT[:-1]), PROMPT[-1]], new_salt())
    print(f"drafts made and accepted: {drafts}; cold: {cold_drafts}")
    assert sources == (len(PROMPT), 0, 0)
    assert tokens == cold_tokens != other_tokens
    assert logprobs == pytest.approx(cold_logprobs, abs=0.1)
    assert drafts == cold_drafts
    assert drafts[1] >= REPLY_TOKENS // 3


class Pair:
    """A prefiller that drafts one token, as vLLM's recipes have it, and a decoder that drafts 2."""

    options = ()
    environment = ()

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls, launch, tmp_path_factory):
        model = tmp_path_factory.mktemp("model")
        drafter = cls.save(model, tmp_path_factory.mktemp("drafter"))
        return [
            launch(
                STACK,
                *("--speculative-config", json.dumps(drafter | {"num_speculative_tokens": drafts})),
                *cls.options,
                model=model,
                block_size=size,
                environment=cls.environment,
            )
            for size, drafts in ((32, 1), (64, 2))
        ]

    def test_handoff(self, engines):
        prefiller, decoder = engines
        salt = new_salt()
        sources, *outcome = reply(decoder, PROMPT, salt, prefiller.prefill(PROMPT, salt))
        assert sources == (1, 0, 700)
        check_like_cold(decoder, *outcome)
        prefiller.wait_for_free_blocks()
        decoder.wait_for_free_blocks()

    def test_offload(self, engines):
        engine, salt = engines[1], new_salt()
        engine.ask(PROMPT, salt)
        engine.empty_own_cache()
        (_, own, loaded), *outcome = reply(engine, PROMPT, salt)
        assert own == 0
        assert loaded >= self.least_loaded
        check_like_cold(engine, *outcome)


class TestEagle(Pair):
    least_loaded = 640

    @staticmethod
    def save(model, drafter):
        config = transformers.LlamaConfig(**COMMON, num_hidden_layers=1)
        layer = copy_of_layer(save_model(config, model), 0, "layers.0.")
        del layer["layers.0.input_layernorm.weight"]
        save_file(layer | {"fc.weight": EMBEDDING_ONLY}, drafter / "model.safetensors")
        (drafter / "config.json").write_bytes((model / "config.json").read_bytes())
        return {"method": "eagle", "model": str(drafter)}


class TestMtpWithRecurrentLayers(Pair):
    options = ("--enable-prefix-caching",)
    # vLLM 0.32 keeps the state a block earlier than it would without a drafter.
    least_loaded = 256

    @staticmethod
    def save(model, _drafter):
        config = transformers.Qwen3_5TextConfig(
            **COMMON,
            num_hidden_layers=2,
            mtp_num_hidden_layers=1,
            layer_types=["linear_attention", "full_attention"],
            linear_num_key_heads=2,
            linear_num_value_heads=2,
            linear_key_head_dim=64,
            linear_value_head_dim=64,
        )
        weights = save_model(config, model)
        weights |= copy_of_layer(weights, 1, "mtp.layers.0.") | {"mtp.fc.weight": EMBEDDING_ONLY}
        for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
            weights[f"mtp.{norm}.weight"] = torch.zeros(HIDDEN, dtype=torch.bfloat16)
        save_file(weights, model / "model.safetensors", {"format": "pt"})
        return {"method": "mtp"}
