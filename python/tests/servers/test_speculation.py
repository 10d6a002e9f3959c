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
from server import QUICK_START, new_salt

STACK = multi(offload(cpu_bytes_to_use=1e8), connector("NixlConnector"))
PROMPT_TOKENS, REPLY_TOKENS = 701, 12
LOGPROBS = {"logprobs": 2, "return_tokens_as_token_ids": True}
# In bfloat16, the points at which a prefill is cut change a logprob by less than this.
ROUNDING = 0.1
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


def prompt_without_near_ties(server):
    """A random prompt whose reply rounding cannot change, up to the last step's two drafts."""
    for seed in range(200):
        prompt = random.Random(seed).choices(range(100, 4000), k=PROMPT_TOKENS)
        response = server.submit(prompt, new_salt(), max_tokens=REPLY_TOKENS + 2, **LOGPROBS)
        choices = json.load(response.getresponse())["choices"]
        top = [sorted(step.values()) for step in choices[0]["logprobs"]["top_logprobs"]]
        if all(step[-1] - step[-2] > ROUNDING for step in top):
            return prompt
    pytest.fail("every reply has a near-tie")


def reply(server, prompt, salt, params=None):
    """The reply's sources, tokens and logprobs, and how many drafts were made and accepted."""
    names = [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
    before = [server.metric(name) for name in names]
    answer = server.ask(prompt, salt, params, max_tokens=REPLY_TOKENS, **LOGPROBS)
    drafts = tuple(server.metric(name) - then for name, then in zip(names, before, strict=True))
    logprobs = answer.body["choices"][0]["logprobs"]
    return answer.sources, logprobs["tokens"], logprobs["token_logprobs"], drafts


def check_like_cold(server, prompt, salt, params, loaded):
    sources, tokens, logprobs, drafts = reply(server, prompt, salt, params)
    assert sources == (PROMPT_TOKENS - loaded, 0, loaded)
    sources, cold_tokens, cold_logprobs, cold_drafts = reply(server, prompt, new_salt())
    _, other_tokens, _, _ = reply(server, [*reversed(prompt[:-1]), prompt[-1]], new_salt())
    distance = max(abs(own - cold) for own, cold in zip(logprobs, cold_logprobs, strict=True))
    print(f"drafts made and accepted: {drafts}; cold: {cold_drafts}; logprobs: {distance:.5f}")
    assert sources == (PROMPT_TOKENS, 0, 0)
    assert tokens == cold_tokens != other_tokens
    assert distance < ROUNDING
    # After a load that leaves one token, vLLM pads the step with two drafts, and counts them.
    padding = 2 if loaded == PROMPT_TOKENS - 1 else 0
    assert (drafts[0] - padding, drafts[1]) == cold_drafts
    assert drafts[1] >= REPLY_TOKENS // 3


class Pair:
    """A prefiller that drafts one token, as vLLM's recipes have it, and a decoder that drafts 2."""

    options = ()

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
                environment=QUICK_START,
            )
            for size, drafts in ((32, 1), (64, 2))
        ]

    @pytest.fixture(scope="class")
    @classmethod
    def prompt(cls, engines):
        return prompt_without_near_ties(engines[1])

    def test_handoff(self, engines, prompt):
        prefiller, decoder = engines
        salt = new_salt()
        check_like_cold(decoder, prompt, salt, prefiller.prefill(prompt, salt), 700)
        prefiller.wait_for_free_blocks()
        decoder.wait_for_free_blocks()

    def test_offload(self, engines, prompt):
        engine, salt = engines[1], new_salt()
        # An earlier turn, whose reply of one token is in this turn's prompt.
        engine.ask(prompt[:690], salt, max_tokens=1, allowed_token_ids=[prompt[690]])
        engine.empty_own_cache()
        check_like_cold(engine, prompt, salt, None, self.in_tier)


class TestEagle(Pair):
    options = ("--dtype", "float32")
    in_tier = 640

    @staticmethod
    def save(model, drafter):
        config = transformers.LlamaConfig(**COMMON, num_hidden_layers=1)
        layer = copy_of_layer(save_model(config, model), 0, "layers.0.")
        del layer["layers.0.input_layernorm.weight"]
        save_file(layer | {"fc.weight": EMBEDDING_ONLY}, drafter / "model.safetensors")
        (drafter / "config.json").write_bytes((model / "config.json").read_bytes())
        return {"method": "eagle", "model": str(drafter)}


class TestMtpWithRecurrentLayers(Pair):
    # With a drafter, prefix caching of recurrent states needs Triton, which this build lacks.
    options = ("--no-enable-prefix-caching",)
    in_tier = 690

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
