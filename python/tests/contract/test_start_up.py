"""What vLLM is told, and what is refused, before any request."""

import pytest
from configs import connector, consumer, multi, offload, producer, store
from vllm.config import kv_transfer

import kvrelay
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.deployment import Deployment
from kvrelay.vllm._harness.engine import text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (offload(cpu_bytes_to_us=1), "cpu_bytes_to_us.*cpu_bytes_to_use"),
        (offload(spec_name="MySpec"), "spec_name: .*one of CPUOffloadingSpec"),
        (offload(blocks_per_chunk=2), "blocks_per_chunk"),
        (store("memory://vendor"), "memory"),
        (offload(model_name=5), "model_name: it is 5"),
        (multi(offload(), consumer(transfer_mode="both")), r"\[1\].*transfer_m"),
        (multi(connector("ExampleConnector")), r"connectors\[0\].*ExampleConnector"),
        (multi(connector("MultiConnector", connectors=[])), "the list is empty"),
        (consumer("NixlConnector") | {"kv_buffer_device": "cuda"}, "kv_buffer_device"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(start, config, cause):
    with pytest.raises(kvrelay.Error, match=cause):
        start(model.FULL, config)


def test_a_child_from_another_module_is_refused(start):
    module = "vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector"
    with pytest.raises(kvrelay.Error, match=r"connectors\[0\].kv_connector_module_path"):
        start(model.FULL, multi(offload() | {"kv_connector_module_path": module}))


def test_a_config_written_for_vllms_connectors_works(start):
    theirs = multi(
        consumer("NixlConnector", num_threads=8, transfer_mode="pull", backends=["UCX"]),
        connector(
            "OffloadingConnector",
            spec_name="CPUOffloadingSpec",
            cpu_bytes_to_use=10_000_000,
            blocks_per_chunk=3,
            eviction_policy="arc",
        ),
    )
    engine = start(model.FULL, theirs | {"kv_port": 1, "kv_buffer_device": "cpu"})
    engine.serve(text(100))
    engine.empty_own_cache()
    assert engine.serve(text(100)).sources == (4, 0, 96)


def test_hma_stays_on_with_children_that_vllm_does_not_know(tmp_path):
    stack = multi(store(tmp_path), multi(producer()))
    config = Deployment(model.WINDOW, stack).vllm_config()
    assert not config.scheduler_config.disable_hybrid_kv_cache_manager


@pytest.mark.skipif(not hasattr(kv_transfer, "KVCacheAccess"), reason="this vLLM does not ask")
def test_vllm_is_told_whether_the_caches_memory_is_registered(tmp_path):
    def access(stack):
        return Deployment(model.WINDOW, stack).vllm_config().kv_transfer_config.kv_cache_access()

    stack = multi(store(tmp_path), multi(producer()))
    assert access(stack) == kv_transfer.KVCacheAccess.IN_PROCESS
    assert access(multi(stack, producer("NixlConnector"))) == kv_transfer.KVCacheAccess.REGISTERS
