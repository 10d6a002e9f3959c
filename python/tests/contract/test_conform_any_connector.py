"""`python -m kvrelay.vllm conform` passes others' sound connectors, and fails each flaw."""

from pathlib import Path

import pytest
from configs import connector

from kvrelay.vllm._conform.black_box import kit
from kvrelay.vllm._conform.black_box.cases import CASES
from kvrelay.vllm._conform.report import Failed, Passed, Skipped

ROOT = Path(__file__).parents[3]
# The small connectors have no threads, so all that they do happens within a number of steps.
PATIENCE_S = 0.1


def results(name, flaw=None, only=""):
    config = connector(name, flaw=flaw) | {"kv_connector_module_path": "small_connectors"}
    return {case.name: case.result for case in kit.run(config, only, patience_s=PATIENCE_S)}


@pytest.mark.parametrize(("name", "other"), [("SmallTier", "handoff"), ("SmallHandoff", "tier")])
def test_a_sound_connector_passes(name, other):
    found = results(name)
    assert found["k07_a_prompt_is_loaded"] == Passed(setups=2, bytes_verified=2 * 576 * 4 * 128)
    not_passed = {case: it for case, it in found.items() if not isinstance(it, Passed)}
    if name == "SmallHandoff":
        assert "one cache group" in not_passed.pop("k08_a_sliding_window").reason
    assert set(map(str, not_passed.values())) == {str(Skipped(f"the connector is no {other}"))}


@pytest.mark.parametrize(
    ("name", "flaw", "case", "rule", "seen"),
    [
        ("SmallHandoff", "vllm_36547", "k11_vllm_36547", 11, "returned no kv_transfer_params"),
        (
            "SmallHandoff",
            "releases_only_after_a_load",
            "k02_the_decoder_has",
            2,
            "the prefiller has 17 blocks in use",
        ),
        ("SmallHandoff", "trusts_params", "k17", 17, "the engine dies of KeyError"),
        ("SmallTier", "crashes_on_an_abort", "k02_an_abort", 2, "has ended with status 3"),
        ("SmallTier", "runs_only_alone", "k07_a_prompt", 11, "start-up refuses this"),
        ("SmallTier", "never_ends_a_save", "k07_a_prompt", 2, "blocks in use"),
        ("SmallTier", "never_ends_a_load", "k07_a_prompt", 12, "WAITING_FOR_REMOTE_KVS"),
        ("SmallTier", "frees_before_its_save", "k03_blocks", 3, "has wrong KV"),
        ("SmallTier", "offers_the_last_token", "k06_a_prompt", 6, "the engine dies of Assertion"),
        ("SmallTier", "forgets_the_local_hit", "k06_a_partial", 6, "has wrong KV"),
        ("SmallTier", "a_lookup_consumes", "k06_a_hit_is_asked", 6, "nothing was loaded"),
        (
            "SmallTier",
            "saves_the_last_sampled_token",
            "k07_a_reply",
            7,
            "for 1 tokens, first at [511]",
        ),
        ("SmallTier", "hashes_each_block_alone", "k10_a_changed", 10, "has wrong KV"),
        ("SmallTier", "ignores_the_salt", "k10_another_salt", 10, "has wrong KV"),
        ("SmallTier", "ignores_a_reset", "k10_a_reset", 10, "576 tokens from before the reset"),
        ("SmallTier", "loads_when_a_sibling_does", "k11_a_sibling", 11, "the engine dies of"),
    ],
)
def test_a_flaw_fails_its_case(name, flaw, case, rule, seen):
    [failure] = results(name, flaw, case).values()
    assert isinstance(failure, Failed), failure
    assert (failure.rule.split()[0], seen in failure.seen) == (f"K{rule}", True), failure


def test_a_connector_that_needs_a_gpu_is_skipped_with_that_reason():
    reasons = {result.reason for result in results("SmallTier", "needs_a_gpu").values()}
    assert [it.startswith("the connector needs a GPU: ") for it in reasons] == [True]


def test_the_manual_has_each_case():
    page = (ROOT / "docs/vllm-conformance.md").read_text()
    assert [case.name for case in CASES if f"| `{case.name}` | {case.about} |" not in page] == []
