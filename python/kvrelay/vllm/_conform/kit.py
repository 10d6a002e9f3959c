"""Chooses the trials that a config needs for each case, and runs them."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from kvrelay import Error
from kvrelay.vllm._config import translate
from kvrelay.vllm._conform import report, setups
from kvrelay.vllm._conform.cases import CASES, Case, Needs
from kvrelay.vllm._conform.errors import describe
from kvrelay.vllm._conform.isolation import (
    HANDOFFS,
    TIERS,
    Isolated,
    Json,
    Node,
    nodes,
    without,
)
from kvrelay.vllm._conform.report import CaseReport, Failed, Passed, Skipped, rule_and_link
from kvrelay.vllm._conform.setups import Setup
from kvrelay.vllm._conform.trial import NothingToCheck, RuleBroken, Tier, Trial
from kvrelay.vllm._harness import layers
from kvrelay.vllm._harness.deployment import Deployment
from kvrelay.vllm._keys import EXTRA

_DEFAULT_CHUNK = 256
_LONGEST_CHUNK = 16384


def cases_with(text: str) -> list[Case]:
    return report.select(CASES, text)


@dataclass(frozen=True)
class _Variant:
    """The config, or what is left of it when some connectors could hide the one under test."""

    config: Json
    label: str = ""


class Kit:
    def __init__(self, config: Json, seed: int = 0, live_stores: bool = False) -> None:
        """Raises `Error` if the config is refused or cannot start."""
        self._config, self._seed, self._live_stores = config, seed, live_stores
        with ExitStack() as cleanup:
            subject = Isolated(config, live_stores, cleanup)
            self._left_out = subject.left_out
            if self._left_out and not _leaves(subject.config, (*HANDOFFS, *TIERS)):
                part, reason = self._left_out[0]
                raise Error(f"it has no connector that this command can run. {part}: {reason}")
            try:
                Trial(subject, [], setups.DENSE, seed, cleanup).start("engine", {})
            except Exception as cause:
                raise Error(describe(cause)) from cause
        # Engines share a store only if their chunks are equal.
        self._fixes_block_size = any(node.extra.get("blocks_per_chunk") for node in nodes(config))

    def left_out(self) -> list[CaseReport]:
        about = "A part of the config that is not run"
        return [CaseReport(part, about, Skipped(reason)) for part, reason in self._left_out]

    def run(self, case: Case) -> CaseReport:
        passed, skipped = [], Skipped(case.needs.value)
        for variant in self._variants(case.needs):
            for setup in case.setups:
                result = self._try(case, variant, setup)
                if isinstance(result, Failed):
                    return CaseReport(case.name, case.about, result)
                if isinstance(result, Skipped):
                    skipped = result
                else:
                    passed.append(result.bytes_verified)
        total = Passed(len(passed), sum(passed)) if passed else skipped
        return CaseReport(case.name, case.about, total)

    def _variants(self, needs: Needs) -> Iterator[_Variant]:
        tiers = _leaves(self._config, TIERS)
        if needs is Needs.HANDOFF:
            yield from self._one_at_a_time(HANDOFFS)
        elif needs is Needs.DIRECTORY or (needs is Needs.SEVERAL_TIERS and len(tiers) > 1):
            yield from self._one_at_a_time(TIERS)
        elif needs is Needs.ANYTHING:
            yield next(self._one_at_a_time(HANDOFFS), _Variant(self._config))
        elif tiers and needs is not Needs.SEVERAL_TIERS:
            yield _Variant(self._config)

    def _one_at_a_time(self, kinds: tuple[str, ...]) -> Iterator[_Variant]:
        for index in range(len(_leaves(self._config, kinds))):
            config = copy.deepcopy(self._config)
            others = _leaves(config, kinds)
            kept = others.pop(index)
            without(config, others)
            yield _Variant(config, f", {kept} without the others like it" if others else "")

    def _try(self, case: Case, variant: _Variant, setup: Setup) -> Passed | Skipped | Failed:
        if self._fixes_block_size:
            setup = replace(setup, first=_in_16s(setup.first), second=_in_16s(setup.second))
        with ExitStack() as cleanup:
            subject = Isolated(variant.config, self._live_stores, cleanup)
            tiers = [tier for node in _leaves(subject.config, TIERS) for tier in _tiers_of(node)]
            if reason := _reason_to_skip(case.needs, subject, tiers):
                return Skipped(reason)
            # The prompt's length follows the tiers' chunks only where they must serve it.
            in_use = [] if case.needs in (Needs.HANDOFF, Needs.ANYTHING) else tiers
            trial = Trial(subject, in_use, setup, self._seed, cleanup)
            try:
                case.run(trial)
                trial.check_at_rest()
            except NothingToCheck as reason:
                return Skipped(str(reason))
            except Exception as cause:
                rule, link = rule_and_link((cause if isinstance(cause, RuleBroken) else case).rule)
                where = f"{setup.cache} cache{variant.label}"
                return Failed(rule, link, describe(cause), where, self._seed, trial.events)
            return Passed(1, trial.bytes_verified)


def _leaves(config: Json, kinds: tuple[str, ...]) -> list[Node]:
    return [node for node in nodes(config) if node.is_ours and node.kind in kinds]


def _in_16s(shape: dict[str, Any]) -> dict[str, Any]:
    return shape | {"block_size": 16}


def _tiers_of(node: Node) -> list[Tier]:
    """One of vLLM's offloading configs may become several of kvrelay's tiers."""
    alone = {"kv_connector": node.kind, "kv_role": "kv_both", EXTRA: node.extra}
    stack = translate(Deployment(layers.FULL, alone).vllm_config()).stack
    return [
        Tier(int(tier.extra.get("block_size") or _DEFAULT_CHUNK), tier.kind == "StoreConnector")
        for tier in nodes(stack, within_ours=True)
        if not tier.is_multi
    ]


def _reason_to_skip(needs: Needs, subject: Isolated, tiers: list[Tier]) -> str | None:
    if needs in (Needs.HANDOFF, Needs.ANYTHING):
        return None
    if needs in (Needs.STORE, Needs.DIRECTORY) and not any(tier.is_shared for tier in tiers):
        return str(needs.value)
    if needs is Needs.DIRECTORY and subject.uses_servers:
        return str(needs.value)
    if any(tier.chunk > _LONGEST_CHUNK for tier in tiers):
        return f"a tier's chunk has more than {_LONGEST_CHUNK} tokens"
    return None
