"""Configs that were written for vLLM's own connectors work, or are refused with advice."""

import copy
import json
import re
from pathlib import Path

import pytest
import vllm_source
from configs import connector, consumer, multi, offload, producer
from releases import by_source, newest_only
from vllm.config import KVTransferConfig

import kvrelay
import kvrelay.vllm
from kvrelay.vllm._config import registers_memory, translate
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.deployment import Deployment
from kvrelay.vllm._harness.engine import text

PROMPT = text(333)
COLD, HANDED_OFF, ONE_CHUNK = (333, 0, 0), (1, 0, 332), (77, 0, 256)
GIB = 1 << 30
NIXL, OFFLOADING, SIMPLE = "NixlConnector", "OffloadingConnector", "SimpleCPUOffloadConnector"
EXTRA, POLICY = "kv_connector_extra_config", "kv_load_failure_policy"
BARE_NIXL = {"kv_connector": NIXL, "kv_role": "kv_producer"}
UCX_ON_CPU = producer(NIXL, backends=["UCX"]) | {"kv_buffer_device": "cpu"}
HOST_TIER = connector(OFFLOADING, cpu_bytes_to_use=GIB)


def tiering(*tiers, **extra):
    extra = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": GIB} | extra
    return connector(OFFLOADING, secondary_tiers=list(tiers), **extra)


FS = {"type": "fs", "root_dir": "kv-store"}
TIERED_FS = tiering(FS | {"n_read_threads": 16, "n_write_threads": 16}, block_size=256)

# From the guides and recipes of llm-d, Dynamo and vLLM, and from users' reports. With each: the
# tokens by source when the engine has forgotten the prompt, and whether it can hand a prompt off.
POSTED = {
    "llm-d's prefiller": (UCX_ON_CPU, COLD, True),
    "llm-d's host tier": (HOST_TIER, ONE_CHUNK, False),
    "llm-d's file tier": (TIERED_FS, ONE_CHUNK, False),
    "Dynamo's prefiller": (
        multi(BARE_NIXL, connector(OFFLOADING, cpu_bytes_to_use=10**9)),
        ONE_CHUNK,
        True,
    ),
    "Dynamo's prefiller for Nemotron": (
        multi(UCX_ON_CPU, connector(SIMPLE, lazy_offload=False, cpu_bytes_to_use=GIB)),
        ONE_CHUNK,
        True,
    ),
    "vLLM's prefiller": (BARE_NIXL | {POLICY: "fail"}, COLD, True),
    "vLLM's host tier": (
        connector(OFFLOADING, cpu_bytes_to_use=GIB, blocks_per_chunk=4),
        (13, 0, 320),
        False,
    ),
    "fail on a child": (multi(BARE_NIXL | {POLICY: "fail"}, HOST_TIER), ONE_CHUNK, True),
    "recompute on a child": (multi(BARE_NIXL | {POLICY: "recompute"}, HOST_TIER), ONE_CHUNK, True),
    "no handshake check": (connector(NIXL, enforce_handshake_compat=False), COLD, True),
    "NixlPullConnector": (BARE_NIXL | {"kv_connector": "NixlPullConnector"}, COLD, True),
    "digits in a string": (connector(OFFLOADING, cpu_bytes_to_use="8589934592"), ONE_CHUNK, False),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_posted(config):
    """The harness's arguments for a config, with vLLM's default policy if the config has none."""
    config = {EXTRA: {}} | copy.deepcopy(config)
    policy = config.pop(POLICY, KVTransferConfig().kv_load_failure_policy)
    return {"transfer": config, "policy": policy}


def stack_of(config, **settings):
    return translate(Deployment(model.FULL, config, **settings).vllm_config()).stack


def sources_once_forgotten(engine):
    assert engine.serve(PROMPT).sources == COLD
    engine.empty_own_cache()
    return engine.serve(PROMPT).sources


@pytest.mark.parametrize("name", POSTED)
def test_a_posted_config_works(start, name):
    config, sources, hands_off = POSTED[name]
    engine = start(model.FULL, **as_posted(config))
    assert sources_once_forgotten(engine) == sources
    if hands_off:
        decoder = start(model.FULL, consumer(NIXL))
        assert decoder.serve(PROMPT, engine.prefill(PROMPT)).sources == HANDED_OFF


def test_a_posted_decoder_that_never_forgets_a_peer_works(start):
    prefiller = start(model.FULL, producer(NIXL))
    decoder = start(model.FULL, **as_posted(consumer(NIXL, kv_lease_duration=300, engine_ttl=0)))
    assert decoder.serve(PROMPT, prefiller.prefill(PROMPT)).sources == HANDED_OFF


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        # This one was posted.
        (offload(cpu_bytes_to_use="5GB"), 'cpu_bytes_to_use: it is "5GB".* 5000000000'),
        (offload(cpu_bytes_to_use=float("inf")), "cpu_bytes_to_use: .*number of bytes"),
        (offload(block_size=[16]), "block_size: .*whole number"),
        (connector(OFFLOADING, blocks_per_chunk=-1), "blocks_per_chunk: .*above 0"),
        (offload(store_threshold="2"), "store_threshold: .*Remove the key"),
        (offload(access_mode="read"), "access_mode: .*max_offload_tokens"),
        (offload(eviction_policy="Mine", cache_policy_module_path="mine"), "module_path: .*lru"),
        (offload(secondary_tiers=[FS]), 'secondary_tiers: .*"TieringOffloadingSpec"'),
        (offload(root_dir="kv"), 'root_dir: .*"FSOffloadingSpec"'),
        (offload(spec_name="SharedStorageOffloadingSpec"), 'spec_name: .*"type": "fs"'),
        (offload(spec_name="FSOffloadingSpec"), "root_dir: it is null"),
        (offload(spec_name="FSOffloadingSpec", fs_backend="mine"), "fs_backend: .*Remove the key"),
        (offload(connectors=[]), "connectors: .*--kv-offloading-size"),
        (tiering(FS, {"type": "obj"}), r"tiers\[1\].type: .*StoreConnector.*s3://BUCKET"),
        (tiering({"type": "p2p"}), "type: .*StoreConnector.*NixlConnector"),
        (tiering({"type": "kvcr"}), "type: .*StoreConnector"),
        (tiering({"type": "Mine", "module_path": "mine"}), 'type: .*"type": "fs"'),
        (tiering("fs"), r"tiers\[0\]: it must be an object"),
        (tiering({"type": "fs"}), r"tiers\[0\].root_dir: it is null"),
        (tiering(FS | {"access_mode": "write"}), r"tiers\[0\].access_mode: .*max_load_tokens"),
        (tiering(FS | {"max_byte": 1}), "max_byte.*max_bytes"),
        (tiering(FS, cpu_bytes_to_use=None), "cpu_bytes_to_use: it is missing"),
        (connector(SIMPLE, num_cpu_blocks=5), "num_cpu_blocks: .*give cpu_bytes_to_use"),
        (connector(SIMPLE, kv_offload_backend="nvme"), 'backend: .*"cpu" or "disk"'),
        (connector(SIMPLE, kv_offload_backend="disk"), "disk_path: it is null"),
        (producer(NIXL, mamba_checkpoint_backoff=True), "backoff: .*Remove the key"),
        (producer("NixlConector"), "kv_connector: .*The nearest is NixlConnector"),
        (producer("nixl"), "kv_connector: .*Write one of .*MultiConnector, Nixl"),
        (connector("LMCacheConnectorV1"), 'StoreConnector.*leave out "kvrelay.vllm"'),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_advice(start, config, advice):
    with pytest.raises(kvrelay.Error, match=advice):
        start(model.FULL, config)


def test_other_callers_than_vllms_factory_get_an_attribute_error():
    assert not hasattr(kvrelay.vllm, "NixlConector")


@pytest.mark.parametrize(
    "config",
    [
        TIERED_FS,
        multi(producer(), TIERED_FS),
        connector(OFFLOADING, spec_name="FSOffloadingSpec", root_dir="kv-store", fs_backend="gds"),
        connector(SIMPLE, kv_offload_backend="disk", disk_path="kv-store", use_page_cache=True),
    ],
)
def test_a_file_tier_becomes_a_store_that_serves_another_engine(start, config):
    assert start(model.FULL, config).serve(PROMPT).sources == COLD
    assert list(Path("kv-store").glob("*/*.kv"))
    reader = start(model.FULL, config, tp=2)
    assert reader.serve(PROMPT).sources == ONE_CHUNK
    assert reader.counted("loaded_tokens", connector="StoreConnector") == 256
    assert reader.hit_sources == by_source(disk=256)


def test_host_memory_serves_before_a_file_tier_and_both_have_the_given_chunk(start):
    config = tiering(FS, blocks_per_chunk="4")
    engine = start(model.FULL, config)
    assert sources_once_forgotten(engine) == (13, 0, 320)
    assert engine.counted("loaded_tokens", connector=OFFLOADING) == 320
    assert start(model.FULL, config).serve(PROMPT).sources == (13, 0, 320)


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (offload(cpu_bytes_to_use=" 1_000_000 "), "cpu_bytes_to_use", 1_000_000),
        (offload(block_size="32"), "block_size", 32),
        (connector(SIMPLE), "cpu_bytes_to_use", 8 * GIB),
        (
            connector(SIMPLE, cpu_bytes_to_use=5, cpu_bytes_to_use_per_rank="7"),
            "cpu_bytes_to_use",
            14,
        ),
        (connector(SIMPLE, kv_offload_backend="disk", disk_path="kv"), "max_bytes", 200 * GIB),
        (
            producer(NIXL, ucx_backend_params={"num_workers": 2}),
            "ucx_backend_params",
            {"num_workers": "2"},
        ),
    ],
)
def test_a_value_is_read_as_vllm_reads_it(config, key, value):
    assert json.dumps(stack_of(config, tp=2)[EXTRA][key]) == json.dumps(value)


def test_kv_offloading_size_needs_only_the_modules_path():
    config = Deployment(model.FULL, offload()).vllm_config()
    config.kv_transfer_config = KVTransferConfig(kv_connector_module_path="kvrelay.vllm")
    config.cache_config.kv_offloading_size = 0.1
    config._post_init_kv_transfer_config()
    stack = translate(config).stack
    assert stack["kv_connector"] == OFFLOADING
    assert stack[EXTRA] == {"cpu_bytes_to_use": 107_374_182}


def test_values_that_change_nothing_are_accepted(start):
    tier = offload(
        store_threshold="1",
        access_mode=" ReadWrite",
        offload_prompt_only=1,
        secondary_tiers=[],
        eviction_policy="lru",
        cache_policy_module_path="unused",
        sync_load_budget_bytes=1 << 20,
        max_tracker_size=None,
    )
    nixl = consumer(NIXL, bidirectional_kv_xfer=0, kv_recompute_threshold=8, num_threads=0)
    engine = start(model.FULL, multi(tier | {"kv_buffer_device": "cuda"}, nixl))
    assert sources_once_forgotten(engine) == (13, 0, 320)


def test_only_nixl_registers_memory_under_any_of_its_names():
    assert not registers_memory(KVTransferConfig(**multi(connector(SIMPLE), TIERED_FS)))
    assert registers_memory(KVTransferConfig(**producer("NixlPullConnector")))


def test_the_given_config_is_left_as_it_was():
    config = multi(producer("NixlPullConnector"), producer(), TIERED_FS, connector(SIMPLE))
    before = copy.deepcopy(config)
    assert stack_of(config)[EXTRA]["connectors"] != before[EXTRA]["connectors"]
    assert config == before


@pytest.fixture(scope="module")
def sections():
    return vllm_source.sections()


def test_every_key_in_vllms_source_is_handled(sections):
    vllm_source.check_every_key_is_handled(sections)


@newest_only
def test_every_rule_is_for_a_key_that_the_search_of_vllms_source_finds(sections):
    unfound = {key for theirs, ours in sections.values() for key in ours - theirs}
    only_in_0_31 = {"kv_buffer_size", "kv_ip", "kv_parallel_size", "kv_rank"}
    assert unfound == {"StoreConnector", "TcpConnector"} | only_in_0_31


def test_the_manual_has_every_key(sections):
    page = (Path(__file__).parents[3] / "docs/vllm-keys.md").read_text()
    keys = {key for theirs, _ in sections.values() for key in theirs}
    assert keys - set(re.findall(r"`(\w+)`", page)) == set()
