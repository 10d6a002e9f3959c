"""vLLM's `enable_kv_checksum`. Its comparison is real, and plain sums stand in for its kernel."""

import numpy as np
import pytest
import torch
from configs import consumer, multi, offload, producer
from vllm.v1.worker.gpu import kv_connector as runner_calls

from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import Engine, text
from kvrelay.vllm._harness.rank import Rank

checksum = pytest.importorskip("vllm.distributed.kv_transfer.kv_checksum.checksum")
ENABLED = {"enable_kv_checksum": True}
PROMPT = text(333)


class SummingRank(Rank):
    """As vLLM's worker does, it sums a load's blocks when its connector reports the load's end."""

    spoils_loads = False

    def __init__(self, *args):
        super().__init__(*args)
        self.loads, self.checked = {}, []

    def execute(self, step, batch):
        scheduled = step.kv_checksum_scheduled or checksum.KVChecksumScheduled()
        self.loads |= scheduled.reqs_to_recv
        output = super().execute(step, batch)
        results = output.kv_connector_output
        ended = {
            name: self.loads.pop(name)
            for name in {*self.loads} & {*(results.finished_recving or ())}
        }
        self.checked += ended
        for blocks in ended.values() if self.spoils_loads else ():
            self.fill(blocks.groups[0][1][-1:], 1)
        sums = {
            name: self._sums(blocks) for name, blocks in (scheduled.reqs_to_send | ended).items()
        }
        rank = (0, 0, self.place.tp_rank)
        results.kv_checksums = [checksum.KVChecksumRecord(rank, sums, frozenset(), {}, {})]
        return output

    def _sums(self, blocks):
        sums = {}
        for index, (start, ids) in blocks.groups.items():
            group, values = self.groups[index], []
            for place, block in enumerate(ids, start):
                valid = blocks.num_tokens - place * group.block_size
                pages = [
                    self.tensors[name].view(torch.int16)[block, :, :valid] for name in group.specs
                ]
                values.append([sum(int(page.sum()) for page in pages) % 2**64])
            sums[index] = checksum.KVChecksumGroup(start, [(1, 0)], np.array(values, np.uint64))
        return sums


@pytest.fixture(autouse=True)
def _without_triton(monkeypatch):
    monkeypatch.setattr(checksum, "kv_checksum_platform_supported", lambda: True)
    monkeypatch.setattr(runner_calls, "create_kv_checksum_worker", lambda *_: None)
    monkeypatch.setattr(Engine, "rank_class", SummingRank)


@pytest.mark.parametrize("layers", [model.FULL, model.WINDOW, model.GDN])
def test_each_handoff_is_verified(start, layers):
    prefiller = start(layers, producer() | ENABLED)
    decoder = start(layers, consumer() | ENABLED, tp=1 if layers is model.GDN else 2, policy="fail")
    for length in (333, 321, 9):
        prompt = text(length, seed=length)
        assert decoder.serve(prompt, prefiller.prefill(prompt)).sources == (1, 0, length - 1)
    assert decoder.ranks[0].checked == list(decoder.answers)


@pytest.mark.parametrize(("policy", "finish"), [("recompute", "length"), ("fail", "error")])
def test_kv_that_fails_the_checksum_is_neither_used_nor_saved(start, policy, finish):
    prefiller = start(model.FULL, producer() | ENABLED)
    decoder = start(model.FULL, multi(consumer(), offload()) | ENABLED, policy=policy)
    decoder.ranks[0].spoils_loads = True
    answer = decoder.serve(PROMPT[:321], prefiller.prefill(PROMPT[:321]))
    assert (answer.finish, answer.sources) == (finish, (321, 0, 0) if answer.ran else None)
    decoder.empty_own_cache()
    assert decoder.serve(PROMPT).sources[2] == (320 if policy == "recompute" else 0)


def test_a_tiers_load_is_not_taken_for_the_handoff_before_it(start):
    prefiller = start(model.FULL, producer() | ENABLED)
    decoder = start(model.FULL, multi(consumer(), offload()) | ENABLED)
    decoder.serve(PROMPT, prefiller.prefill(PROMPT))
    decoder.empty_own_cache()
    assert decoder.serve(PROMPT, {"do_remote_prefill": True}).sources == (13, 0, 320)
    assert decoder.ranks[0].checked == ["request-0"]
