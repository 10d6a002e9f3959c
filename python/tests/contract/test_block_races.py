"""vLLM zeroes and copies blocks on the GPU's stream, while a load writes on a stream of its own."""

import time

import pytest
from configs import offload

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.checks import CheckFailed
from kvrelay.vllm._harness.engine import PATIENCE_S, Engine, text


def zero(step, block):
    step.new_block_ids_to_zero = [block]


def copy_on_write(step, block):
    step.kv_cache_block_copies = [(0, block)]


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("queue", [zero, copy_on_write])
def test_the_harness_notices_work_on_a_block_that_the_step_loads(monkeypatch, queue, is_loaded):
    engine = Engine(model.FULL, offload())
    engine.serve(text(333))
    engine.empty_own_cache()
    answer, schedule, (rank,) = engine.add(text(333)), engine.scheduler.schedule, engine.ranks

    def schedule_with_the_work():
        step = schedule()
        (table,) = engine.scheduler.kv_cache_manager.get_block_ids(answer.request.request_id)
        queue(step, table[5] if is_loaded else max({*range(rank.num_blocks)} - {*table}))
        return step

    def until_the_load_has_ended():
        deadline = time.monotonic() + PATIENCE_S
        while not rank.connector._worker._collect_report():
            assert time.monotonic() < deadline

    try:
        with monkeypatch.context() as patch:
            patch.setattr(engine.scheduler, "schedule", schedule_with_the_work)
            patch.setattr(rank, "let_loads_run", until_the_load_has_ended)
            engine.step()
        if is_loaded:
            with pytest.raises(CheckFailed, match=r"wrong KV for 16 tokens, first at \[80,"):
                engine.settle()
        else:
            engine.settle()
            assert answer.sources == (13, 0, 320)
    finally:
        engine.stop()
