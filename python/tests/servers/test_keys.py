"""The contract tests make the same check of the other release of vLLM."""

from vllm_source import check_every_key_is_handled, sections


def test_every_key_in_vllms_source_is_handled():
    check_every_key_is_handled(sections())
