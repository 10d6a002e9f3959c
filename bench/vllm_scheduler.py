"""Scheduler-side time inside a connector, under vLLM's real scheduler.

A request is a remote prefill, an offload miss and save, and 16 decode steps. vLLM's own stack has
no workers here, since its offloading needs a GPU: each of its jobs is reported done in its step.
"""

import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

TESTS = Path(__file__).parent.parent / "python" / "tests"
# The servers' tests have a `conftest` too.
sys.path[:0] = [str(TESTS / "contract"), str(TESTS)]
os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
logging.disable(logging.WARNING)

import conftest  # noqa: F401
from configs import connector, multi
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import (
    MultiKVConnectorWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingWorkerMetadata,
)
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import Engine, text

WARM_UP_ROUNDS, ROUNDS = 3, 15
DECODE_STEPS = 16
STACK = multi(connector("OffloadingConnector", cpu_bytes_to_use=10**9), connector("NixlConnector"))
HOOKS = (
    "on_new_request get_num_new_matched_tokens update_state_after_alloc build_connector_meta "
    "update_connector_output request_finished_all_groups get_external_cache_hit_sources "
    "get_kv_connector_stats take_events has_pending_push_work"
)


class ReportingRank:
    """Stands in for the workers of vLLM's own stack."""

    def __init__(self, *_):
        self.saves = 0

    def fill(self, *_):
        pass

    def execute(self, step, _batch):
        offload, nixl = step.kv_connector_metadata.metadata
        self.saves += len(offload.store_jobs)
        done = OffloadingWorkerMetadata(completed_jobs=dict.fromkeys(offload.store_jobs, 1))
        output = KVConnectorOutput(
            finished_recving=set(nixl.reqs_to_recv),
            kv_connector_worker_meta=MultiKVConnectorWorkerMetadata((done, None)),
        )
        return ModelRunnerOutput(req_ids=[], kv_connector_output=output)


class Timed(Engine):
    def __init__(self, tokens, **settings):
        sizes = {"max_tokens": 33_000, "num_blocks": 7_000, "step_tokens": 33_000}
        super().__init__((model.Attention(),), STACK, **sizes, **settings)
        self.tokens, self.spent = tokens, 0.0
        for hook in HOOKS.split():
            setattr(self.connector, hook, self._timed(getattr(self.connector, hook)))

    def _timed(self, hook):
        def call(*args):
            started = time.perf_counter()
            result = hook(*args)
            self.spent += time.perf_counter() - started
            return result

        return call

    def batch_of(self, _step):
        """No model runs."""
        return []

    def poison_free_blocks(self):
        pass

    def decode(self, prompt, params):
        self.spent = 0.0
        answer = self.serve(prompt, params, max_tokens=DECODE_STEPS)
        assert answer.sources[2] >= len(prompt) - 1, answer.sources
        return self.spent


class Theirs(Timed):
    rank_class = ReportingRank

    def __init__(self, tokens):
        super().__init__(tokens, module=None)

    def handshake(self):
        pass

    def round(self, seed):
        params = {
            "do_remote_prefill": True,
            "remote_block_ids": [list(range(1, self.tokens // 16 + 1))],
            "remote_engine_id": "prefiller",
            "remote_request_id": f"prefill-{seed}",
            "remote_host": "127.0.0.1",
            "remote_port": 1,
            "remote_num_tokens": self.tokens,
            "tp_size": 1,
        }
        saves = self.ranks[0].saves
        spent = self.decode(text(self.tokens, seed), params)
        assert self.ranks[0].saves > saves
        return spent


def in_vllm(tokens):
    prefiller, decoder = Timed(tokens), Timed(tokens)

    def one_round(seed):
        prompt, saved = text(tokens, seed), decoder.counted("saved_bytes")
        spent = decoder.decode(prompt, prefiller.prefill(prompt))
        prefiller.settle()
        assert decoder.counted("saved_bytes") > saved
        return spent

    return one_round


def in_rust(program, tokens):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([program, "scheduler", str(tokens)], **pipes)

    def one_round(_seed):
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return one_round


def main(program, row):
    tokens = {"2k": 2_000, "32k": 32_000}[row.rpartition("_")[2]]
    ours = in_vllm(tokens) if "in_vllm" in row else in_rust(program, tokens)
    theirs = Theirs(tokens).round
    rounds = [(ours(seed), theirs(seed)) for seed in range(WARM_UP_ROUNDS + ROUNDS)]
    ours, baseline = zip(*rounds[WARM_UP_ROUNDS:], strict=True)
    print(json.dumps({"ours": ours, "baseline": baseline}))


if __name__ == "__main__":
    main(*sys.argv[1:])
