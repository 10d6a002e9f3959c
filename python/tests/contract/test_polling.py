"""From 0.35 on, vLLM's workers poll for finished transfers while a step's kernels run."""

import time

import pytest
from configs import offload
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import PATIENCE_S, text

pytestmark = pytest.mark.skipif(not hasattr(ActiveKVConnector, "poll"), reason="vLLM does not poll")


@pytest.mark.parametrize("tp", [1, 2])
def test_a_load_that_ends_during_a_step_is_reported_with_that_step(start, tp):
    engine = start(model.FULL, offload(), tp=tp)
    engine.serve(text(333))
    engine.empty_own_cache()
    running = engine.add(text(20, seed=1), max_tokens=100)
    engine.run_until(lambda: running.sources)

    for rank in engine.ranks:
        worker = rank.connector._worker
        collect = worker._collect_report

        def poll_until_all_jobs_end(rank=rank):
            deadline = time.monotonic() + PATIENCE_S
            while not polled[rank] and time.monotonic() < deadline:
                rank.calls.poll()

        # Only a poll finds a report, as if the load always outlasted the step's own hooks.
        def collect_in_polls(rank=rank, collect=collect):
            found = not rank.connector.has_connector_metadata() and collect()
            polled[rank] |= found
            return found

        rank.while_kernels_run, worker._collect_report = poll_until_all_jobs_end, collect_in_polls
    polled = dict.fromkeys(engine.ranks, False)
    answer = engine.add(text(333))
    engine.step()
    assert engine.scheduler.finished_recving_kv_req_ids == {answer.request.request_id}

    for rank in engine.ranks:
        del rank.while_kernels_run, rank.connector._worker._collect_report
    engine.settle()
    assert answer.sources == (13, 0, 320)
