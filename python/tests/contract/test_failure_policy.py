"""Which `kv_load_failure_policy` holds, shown by one flipped bit in a stored object."""

import logging

import pytest
from configs import consumer, multi, store
from vllm import logger as vllm_logger
from vllm.config import KVTransferConfig

import kvrelay
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import text

PROMPT = text(333)
POLICY = "kv_load_failure_policy"
DEFAULT = KVTransferConfig().kv_load_failure_policy


@pytest.fixture
def damaged(start, tmp_path):
    start(model.FULL, store(tmp_path)).serve(PROMPT[:65])
    [path] = tmp_path.glob("*/*.kv")
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    return store(tmp_path)


@pytest.fixture
def warnings(caplog):
    """Returns the warnings about the policy so far."""
    # vLLM remembers what it has logged once, and keeps its records from the root logger.
    vllm_logger._print_warning_once.cache_clear()
    logger = logging.getLogger("vllm.kvrelay")
    logger.addHandler(caplog.handler)
    yield lambda: {
        record.getMessage()
        for record in caplog.records
        if record.levelno == logging.WARNING and POLICY in record.getMessage()
    }
    logger.removeHandler(caplog.handler)


def test_vllm_keeps_no_record_of_a_written_fail():
    """Once it does, a tier's fault should cost a recompute by default."""
    written = KVTransferConfig(engine_id="one", kv_load_failure_policy="fail")
    assert vars(written) == vars(KVTransferConfig(engine_id="one"))


def test_start_up_warns_that_the_default_ends_a_request_on_a_tiers_fault(start, damaged, warnings):
    engine = start(model.FULL, multi(consumer(), damaged), policy=DEFAULT)
    [warning] = warnings()
    assert "a fault in StoreConnector," in warning and f'"{POLICY}": "recompute"' in warning
    assert engine.serve(PROMPT).finish == "error"


@pytest.mark.parametrize(
    ("outermost", "child"), [("recompute", None), (DEFAULT, "recompute"), ("recompute",) * 2]
)
def test_recompute_on_any_connector_holds_for_the_engine(
    start, damaged, warnings, outermost, child
):
    handoff = consumer() | ({POLICY: child} if child else {})
    engine = start(model.FULL, multi(multi(handoff), damaged), policy=outermost)
    answer = engine.serve(PROMPT)
    assert (answer.finish, answer.sources) == ("length", (333, 0, 0))
    assert (engine.counted("load_failures"), warnings()) == (1, set())


def test_fail_on_a_child_is_a_choice_and_gets_no_warning(start, damaged, warnings):
    engine = start(model.FULL, multi(damaged | {POLICY: "fail"}), policy=DEFAULT)
    assert (engine.serve(PROMPT).finish, warnings()) == ("error", set())


def test_a_handoff_alone_gets_no_warning(start, warnings):
    start(model.FULL, multi(consumer()), policy=DEFAULT)
    assert not warnings()


@pytest.mark.parametrize(
    ("outermost", "children"), [("recompute", ["fail"]), (DEFAULT, ["fail", "recompute"])]
)
def test_policies_that_differ_are_refused(start, outermost, children):
    stack = multi(*(consumer() | {POLICY: policy} for policy in children))
    with pytest.raises(kvrelay.Error, match=rf"\].{POLICY}: .*one policy.*on the outermost"):
        start(model.FULL, stack, policy=outermost)


def test_a_child_of_vllms_own_multi_connector_has_the_engines_policy(start):
    child = consumer() | {"kv_connector_module_path": "kvrelay.vllm"}
    decoder = start(model.FULL, multi(child), module=None, policy="recompute")
    assert decoder.ask(text(333), {"do_remote_prefill": True}).sources == (333, 0, 0)


@pytest.mark.parametrize(("outermost", "child"), [("recompute", DEFAULT), (DEFAULT, "recompute")])
def test_such_a_child_warns_of_the_engines_policy_and_not_its_own(
    start, damaged, warnings, outermost, child
):
    tier = damaged | {"kv_connector_module_path": "kvrelay.vllm", POLICY: child}
    start(model.FULL, multi(tier), module=None, policy=outermost)
    assert len(warnings()) == (outermost == "fail")
