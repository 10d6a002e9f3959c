"""The results of cases, in the two forms that `kvrelay conform` prints."""

import json
from dataclasses import asdict, dataclass
from typing import ClassVar, Protocol, TypeVar

from kvrelay import Error

RULES = {
    1: "Exactly-once completion",
    2: "No leaks",
    3: "Exclusive blocks",
    4: "Stale handles fail closed",
    6: "Honest lookup",
    7: "Faithful saves",
    8: "One hybrid boundary",
    9: "Exact geometry or refusal",
    10: "Complete and stable keys",
    11: "Transparent composition",
    12: "Bounded progress",
    13: "Peer churn",
    14: "Store faults are misses",
    16: "Truthful telemetry",
    17: "Early rejection",
}
"""The rules of `docs/contract.md` that a case may find broken."""


@dataclass(frozen=True)
class Passed:
    outcome: ClassVar[str] = "passed"
    setups: int
    bytes_verified: int


@dataclass(frozen=True)
class Skipped:
    outcome: ClassVar[str] = "skipped"
    reason: str


@dataclass(frozen=True)
class Failed:
    outcome: ClassVar[str] = "failed"
    rule: str
    link: str
    seen: str
    setup: str
    seed: int
    events: list[str]


@dataclass(frozen=True)
class CaseReport:
    name: str
    about: str
    result: Passed | Skipped | Failed


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Case = TypeVar("_Case", bound=_Named)


def select(cases: list[_Case], text: str) -> list[_Case]:
    if selected := [case for case in cases if text in case.name]:
        return selected
    raise Error(f"--only: no case has `{text}` in its name")


def rule_and_link(number: int) -> tuple[str, str]:
    rule = f"K{number} {RULES[number]}"
    return rule, f"docs/contract.md#{rule.lower().replace(' ', '-')}"


def counts(cases: list[CaseReport]) -> dict[str, int]:
    outcomes = [case.result.outcome for case in cases]
    return {outcome: outcomes.count(outcome) for outcome in ("passed", "failed", "skipped")}


def as_json(cases: list[CaseReport]) -> str:
    listed = [
        {"name": case.name, "about": case.about, "outcome": case.result.outcome}
        | asdict(case.result)
        for case in cases
    ]
    return json.dumps({**counts(cases), "cases": listed}, indent=2)


def as_text(cases: list[CaseReport]) -> str:
    width = max(len(case.name) for case in cases)
    lines = [f"{case.name:{width}}  {_outcome_of(case)}" for case in cases]
    total = ", ".join(f"{count} {outcome}" for outcome, count in counts(cases).items())
    return "\n".join([*lines, "", total])


def _outcome_of(case: CaseReport) -> str:
    result = case.result
    if isinstance(result, Passed):
        return "passed"
    if isinstance(result, Skipped):
        return f"skipped: {result.reason}"
    lines = [
        f"FAILED: {case.about}",
        f"  rule:   {result.rule} ({result.link})",
        f"  seen:   {result.seen}",
        f"  setup:  {result.setup}",
        f"  seed:   {result.seed}",
        "  events:",
        *(f"  {number:>6}. {event}" for number, event in enumerate(result.events, 1)),
    ]
    return "\n".join(lines)
