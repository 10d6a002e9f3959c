"""The other children of vLLM's own `MultiConnector`, when this connector is one of them."""

from dataclasses import dataclass
from typing import Any

from kvrelay import Error
from kvrelay._metrics import Sample
from kvrelay.vllm._config import Config, hands_off, kinds_by_name, takes_handoffs

# vLLM's connectors that return the same keys in `kv_transfer_params` as a kvrelay prefiller does,
# and that take any request with `do_remote_prefill` for their own.
_VLLM_HANDOFFS = ("Nixl", "MoRIIO", "MooncakeConnector")
_TWO_HANDOFFS = (
    "under vLLM's MultiConnector, {} would answer the same requests. Keep one of them, or put "
    'kvrelay\'s handoffs in one MultiConnector with "kv_connector_module_path": "kvrelay.vllm"'
)


@dataclass(frozen=True)
class Child:
    name: str
    config: Config | None
    """None unless it is one of kvrelay's."""


class Siblings:
    """What this connector leaves to the others. It is false if there are none."""

    def __init__(self, children: list[Child], position: int) -> None:
        config = children[position].config
        if config is None:
            raise Error("kvrelay's connector is not among the children of vLLM's MultiConnector")
        self._config = config
        self._position = position
        self._others = children[:position] + children[position + 1 :]
        self._ours_before = [child.config for child in children[:position] if child.config]
        self._names_taken = {
            name for other in self._ours_before for name, _ in kinds_by_name(other.stack)
        }
        self._hands_off, self._takes_handoffs = hands_off(config), takes_handoffs(config)
        self._check(children[position].name)

    def __bool__(self) -> bool:
        return bool(self._others)

    def take_remote_prefills(self) -> bool:
        """Whether it is for a sibling to load a request that has `do_remote_prefill`."""
        return bool(self._others) and not self._takes_handoffs

    def flags_left_to_them(self) -> list[str]:
        """The keys of `kv_transfer_params` that this connector must not count as missed."""
        served = {"do_remote_decode": self._hands_off, "do_remote_prefill": self._takes_handoffs}
        return [flag for flag, by_us in served.items() if self._others and not by_us]

    def distinguish(self, samples: list[Sample]) -> list[Sample]:
        """Keeps this connector's metrics apart from those of kvrelay's earlier children.

        Each child counts every prompt, so only the first reports that count. A connector whose
        name is taken gets its child's position: `StoreConnector@1`.
        """
        if not self._ours_before:
            return samples
        return [
            (name, kind, help_text, self._own_labels(labels), values)
            for name, kind, help_text, labels, values in samples
            if name != "kvrelay_prompt_tokens_total"
        ]

    def _own_labels(self, labels: dict[str, str]) -> dict[str, str]:
        name = labels.get("connector", "")
        taken = name.partition("#")[0] in self._names_taken
        return labels | {"connector": f"{name}@{self._position}"} if taken else labels

    def _check(self, name: str) -> None:
        for other in filter(self._competes, self._others):
            raise Error(_TWO_HANDOFFS.format(f"kvrelay's {name} and {_whose(other)} {other.name}"))
        extra: Any = self._config.stack["kv_connector_extra_config"]
        if self._position and extra.get("media_on_prefiller_only"):
            raise Error(
                "media_on_prefiller_only is set, so this connector must be the first child of "
                "vLLM's MultiConnector. An earlier child's shorter hit would leave the decoder to "
                "compute media that it does not have"
            )

    def _competes(self, other: Child) -> bool:
        if other.config is None:
            is_handoff = other.name.startswith(_VLLM_HANDOFFS)
            return is_handoff and (self._hands_off or self._takes_handoffs)
        return (self._hands_off and hands_off(other.config)) or (
            self._takes_handoffs and takes_handoffs(other.config)
        )


def _whose(child: Child) -> str:
    return "kvrelay's" if child.config else "vLLM's"
