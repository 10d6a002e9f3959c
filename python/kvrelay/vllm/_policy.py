"""`kv_load_failure_policy`, of which vLLM has one for the whole engine.

vLLM fills in its default, `fail`, before a connector sees the config, and keeps no record of
whether the operator wrote it. So the outermost `fail` is obeyed, but is not known to be a choice.
A MultiConnector's children reach the connector as they were written.
"""

from collections.abc import Iterable
from typing import Any

from kvrelay.vllm._keys import refused
from kvrelay.vllm._versions import logger

KEY = "kv_load_failure_policy"


def inherit(own_config: Any, engine_config: Any) -> None:
    """vLLM's own MultiConnector gives each child a config of its own, with the default policy."""
    if engine_config.kv_transfer_config.kv_load_failure_policy == "recompute":
        own_config.kv_transfer_config.kv_load_failure_policy = "recompute"


def settle(kv_transfer_config: Any, on_children: dict[str, Any], tiers: Iterable[str]) -> str:
    """The engine's policy, given those on children by their paths, and the names of the tiers."""
    chosen = set(map(str, on_children.values()))
    if chosen == {"recompute"} and kv_transfer_config.kv_load_failure_policy == "fail":
        logger.info_once("%s is recompute for the whole engine, as a child connector has it", KEY)
        # vLLM's scheduler reads the policy after it has built its connector.
        kv_transfer_config.kv_load_failure_policy = "recompute"
    policy: str = kv_transfer_config.kv_load_failure_policy
    for path, own in on_children.items():
        if own != policy:
            advice = (
                f'the engine has one policy for all its connectors, which is "{policy}" here. '
                f"Remove this key, and set {KEY} on the outermost connector"
            )
            raise refused(path, own, advice)
    if policy == "fail" and not chosen and (names := " or ".join(tiers)):
        logger.warning_once(
            '%s is "fail", which is vLLM\'s default, so a fault in %s, such as a damaged object, '
            'ends the request with an error. To compute its tokens instead, add "%s": "recompute" '
            "at the top level of --kv-transfer-config",
            KEY,
            names,
            KEY,
        )
    return policy
