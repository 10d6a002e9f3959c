"""Says what an engine's speculative decoding means for its KV, and what of it is refused.

A drafter's layers are ordinary members of vLLM's cache groups, so their KV moves with the model's.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvrelay.vllm._config import Config, hands_off, takes_handoffs
from kvrelay.vllm._internals import speculation
from kvrelay.vllm._internals.groups import Group

# These add no layer to the cache, so an engine with one shares KV with an engine without.
_WITHOUT_KV = (
    "custom_class",
    "double_forward",
    "medusa",
    "mlp_speculator",
    "ngram",
    "ngram_gpu",
    "single_forward",
    "suffix",
)


@dataclass(frozen=True)
class Drafter:
    """A drafter that has KV of its own."""

    method: str
    lookahead: int
    """How many later tokens its KV at a token depends on: 1 for EAGLE, 0 for a separate model."""
    model: Any
    """Its vLLM `ModelConfig`. For MTP, that names the main model's checkpoint."""

    @classmethod
    def of(cls, vllm_config: Any) -> "Drafter | None":
        settings = vllm_config.speculative_config
        if settings is None or (method := speculation.method(settings)) in _WITHOUT_KV:
            return None
        model = settings.draft_model_config or vllm_config.model_config
        return cls(method, speculation.kv_lookahead(vllm_config), model)


def unsupported(vllm_config: Any, groups: list[Group], config: Config) -> Iterator[str]:
    drafter = Drafter.of(vllm_config)
    if drafter is None:
        return
    if drafter.lookahead and speculation.keeps_last_block(vllm_config.speculative_config):
        yield (
            "disable_eagle_block_drop, with which vLLM's prefix cache serves a drafter's KV for "
            "another prompt (remove it from --speculative-config)"
        )
    has_handoff = hands_off(config) or takes_handoffs(config)
    # Such a prefiller stops before the prompt's end, and only one of the later tokens can be given
    # to its drafter: see `TrackedRequest.stop_after`.
    if drafter.lookahead > 1 and has_handoff and any(group.recurrent for group in groups):
        yield (
            f"a handoff of recurrent layers with {drafter.lookahead} MTP modules "
            "(set num_speculative_tokens to 1 in --speculative-config)"
        )
