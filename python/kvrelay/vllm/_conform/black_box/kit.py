"""Finds out whether a connector is a tier or a handoff, and runs the cases that apply."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvrelay import Error
from kvrelay.vllm._conform import report, stand_in
from kvrelay.vllm._conform.black_box import child, sibling
from kvrelay.vllm._conform.black_box.cases import CASES, Case
from kvrelay.vllm._conform.black_box.trial import Path, StartRefused, Subject, Trial, loaded
from kvrelay.vllm._conform.errors import describe
from kvrelay.vllm._conform.isolation import MODULE_KEY, Json
from kvrelay.vllm._conform.report import CaseReport, Failed, Passed, Skipped
from kvrelay.vllm._conform.trial import NothingToCheck, RuleBroken
from kvrelay.vllm._harness.checks import CheckFailed
from kvrelay.vllm._keys import EXTRA

# vLLM's connectors give blocks up anyway after 30 s, which must not hide a leak.
PATIENCE_S = 15
# Once an engine has started, the word "GPU" in an error says nothing, so only PyTorch's own count.
_NEEDS_A_GPU = {
    StartRefused: r"(?i)\b(cuda|gpus?|nvidia|rocm)\b",
    CheckFailed: r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|base class (Event|Stream)",
}
_Result = Passed | Skipped | Failed


def run(
    config: Json, only: str = "", seed: int = 0, patience_s: float = PATIENCE_S
) -> list[CaseReport]:
    """Raises `Error` if the config cannot start."""
    cases = report.select(CASES, only)
    # Each trial's process then finds the connector imported. A failure comes again in the first.
    with suppress(Exception):
        KVConnectorFactory.get_connector_class(KVTransferConfig(**config))
    subject = Subject(config, Path.HANDOFF, seed, patience_s)
    probe = child.run(partial(_probe, subject))
    signs = _NEEDS_A_GPU.get(type(probe.result))
    if signs and re.search(signs, str(probe.result)):
        skipped = Skipped(f"the connector needs a GPU: {probe.result}")
        return [CaseReport(case.name, case.about, skipped) for case in cases]
    if isinstance(probe.result, StartRefused):
        raise Error(str(probe.result))
    paths = probe.result if isinstance(probe.result, list) else [Path.TIER]
    return [CaseReport(case.name, case.about, _run(case, subject, paths)) for case in cases]


def _probe(subject: Subject, note: Callable[[str], None]) -> list[Path] | Exception:
    """A connector whose prefiller returns no params is held to the rules for a tier."""
    trial, params = Trial(subject, note), None
    try:
        trial.start()
        prompt = trial.new_prompt()
        if not (params := trial.ask_for_prefill(prompt)):
            return [Path.TIER]
        trial.serve(trial.loader, prompt, params)
        trial.lose_own_cache(trial.loader)
        is_tier_too = loaded(trial.serve(trial.loader, prompt))
    except StartRefused as refusal:
        return refusal
    except Exception as cause:
        return [Path.HANDOFF] if params else CheckFailed(describe(cause))
    return [Path.HANDOFF, Path.TIER] if is_tier_too else [Path.HANDOFF]


def _run(case: Case, subject: Subject, paths: list[Path]) -> _Result:
    passed, skipped = list[int](), Skipped(f"the connector is no {case.paths[0].value}")
    for path in (path for path in case.paths if path in paths):
        passed_before = len(passed)
        for name in case.siblings:
            placed = replace(subject, path=path, config=_beside(name, subject.config))
            ended = child.run(partial(_try, case, placed))
            result = ended.result or RuleBroken(int(case.name[1:3]), ended.lost)
            if isinstance(result, StartRefused):
                has_run_alone = len(passed) > passed_before
                reason = f"start-up refuses this: {result}"
                result = RuleBroken(11, reason) if has_run_alone else Skipped(reason)
            if isinstance(result, Passed):
                passed.append(result.bytes_verified)
            elif isinstance(result, Skipped):
                skipped = result
            else:
                place = f"beside {name} in vLLM's MultiConnector" if name else "alone"
                rule, link = report.rule_and_link(result.rule)
                return Failed(
                    rule,
                    link,
                    str(result),
                    f"as a {path.value}, {place}",
                    subject.seed,
                    ended.events,
                )
    return Passed(len(passed), sum(passed)) if passed else skipped


def _try(
    case: Case, subject: Subject, note: Callable[[str], None]
) -> Passed | Skipped | StartRefused | RuleBroken:
    trial, rule = Trial(subject, note), int(case.name[1:3])
    try:
        case.run(trial)
        trial.check_at_rest()
    except NothingToCheck as reason:
        return Skipped(str(reason))
    except (StartRefused, RuleBroken) as cause:
        return cause
    except CheckFailed as cause:
        return RuleBroken(rule, str(cause))
    except Exception as cause:
        return RuleBroken(rule, f"the engine dies of {describe(cause)}")
    return Passed(1, trial.bytes_verified)


def _beside(name: str | None, config: Json) -> Json:
    if name is None:
        return config
    module = sibling if name == sibling.MemoryTier.__name__ else stand_in
    first = {"kv_connector": name, "kv_role": "kv_both", MODULE_KEY: module.__name__}
    policy = {key: config[key] for key in ("kv_load_failure_policy",) if key in config}
    multi = {"kv_connector": "MultiConnector", "kv_role": config.get("kv_role")}
    return multi | policy | {EXTRA: {"connectors": [first, config]}}
