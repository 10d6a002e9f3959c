"""Decides the engine's `kv_load_failure_policy`. vLLM has only one, for all connectors.

vLLM fills in its default, `fail`, before a connector sees the config. So a `fail` on the outermost
connector is obeyed, although the operator may not have chosen it. The configs of a MultiConnector's
children arrive as they were written, so a policy there is known to be a choice.
"""

from collections.abc import Iterable
from typing import Any

from kvrelay.vllm._keys import refused
from kvrelay.vllm._log import logger

KEY = "kv_load_failure_policy"


def inherit(own_config: Any, engine_config: Any) -> None:
    """Adopts the engine's policy when this connector is a child of vLLM's MultiConnector.

    That gives each child a separate config, which has the default policy and not the engine's.
    """
    policy = engine_config.kv_transfer_config.kv_load_failure_policy
    own_config.kv_transfer_config.kv_load_failure_policy = policy


def resolve(kv_transfer_config: Any, on_children: dict[str, Any], tiers: Iterable[str]) -> str:
    """Returns the engine's policy, and refuses a child's policy that contradicts it.

    `on_children` maps the config path of each child's policy to its value. `tiers` names the
    stack's tiers, for the warning about `fail`.
    """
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
