"""kvrelay as a child of vLLM's own MultiConnector."""

import inspect
from unittest import mock

import msgspec
import prometheus_client
import pytest
from configs import connector, consumer, multi, offload, ours, producer, store
from sibling import Greeting, sibling
from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

import kvrelay
from kvrelay import _metrics
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.deployment import Deployment
from kvrelay.vllm._harness.engine import text

PROMPT = text(333)
SOURCES = ("local_compute", "local_cache_hit", "external_kv_transfer")
BOTH_ORDERS = pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])


@pytest.fixture
def under_vllm(start):
    def start_engine(layers, *children, order=1, extra=(), **settings):
        config = connector("MultiConnector", connectors=list(children[::order]), **dict(extra))
        return start(layers, config, module=None, **settings)

    return start_engine


def sibling_in(connector):
    return next(it for it in connector.sub_connectors if hasattr(it, "is_stalled"))


def counted(engine):
    return tuple(engine.counted("prompt_tokens", source=source) for source in SOURCES)


@BOTH_ORDERS
def test_each_child_gets_its_own_handshake(under_vllm, order):
    engine = under_vllm(model.GDN, ours(offload()), sibling(), order=order, tp=2, pp=2)
    greetings = sibling_in(engine.connector).greetings
    assert [type(greeting) for greeting in greetings.values()] == [Greeting] * 4
    engine.serve(PROMPT)
    engine.empty_own_cache()
    assert engine.serve(PROMPT).sources == (13, 0, 320)
    # As after sleep mode.
    engine.handshake()


@BOTH_ORDERS
def test_a_sibling_without_hma_does_not_cost_a_lease(under_vllm, order):
    other = sibling("SiblingWithoutHma", params={"first_tok": 7})
    prefiller = under_vllm(model.FULL, ours(producer()), other, order=order)
    decoder = under_vllm(model.FULL, ours(consumer()), other, order=order)
    params = prefiller.prefill(PROMPT)
    assert params["first_tok"] == 7
    assert decoder.serve(PROMPT, params).sources == (1, 0, 332)
    prefiller.settle()
    assert prefiller.used_blocks() == 0
    assert prefiller.counted("leases_expired") == 0


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(
    ("layers", "tokens", "shape"),
    [
        (model.FULL, 203, {"async_scheduling": True}),
        (model.WINDOW, 203, {"tp": 2}),
        (model.GDN, 208, {}),
    ],
)
def test_a_siblings_load_is_counted_as_loaded_and_is_saved(
    start, under_vllm, tmp_path, layers, tokens, shape, sync
):
    other = sibling(tokens=tokens, sync=sync)
    engine = under_vllm(layers, other, ours(store(tmp_path)), step_tokens=64, **shape)
    assert engine.serve(PROMPT).sources == counted(engine) == (333 - tokens, 0, tokens)
    assert engine.counted("loaded_tokens") == 0
    reader = start(layers, store(tmp_path))
    assert reader.serve(PROMPT).sources == (13, 0, 320)
    # Nobody had a window or a state within what the sibling skipped.
    reader.empty_own_cache()
    assert reader.serve(PROMPT[:100]).sources[2] == (64 if layers is model.FULL else 0)


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("layers", [model.FULL, model.WINDOW])
def test_a_prefiller_hands_off_what_a_sibling_has_loaded(start, under_vllm, layers, sync):
    prefiller = under_vllm(layers, sibling(tokens=320, sync=sync), ours(producer()))
    # The window of the prompt's last token starts a block, so vLLM frees the one before it.
    prompt = text(320 + 44)
    answer = start(layers, consumer()).ask(prompt, prefiller.prefill(prompt))
    assert answer.sources == (1, 0, 363)
    assert counted(prefiller) == (44, 0, 320)


@BOTH_ORDERS
def test_nothing_is_saved_of_a_request_aborted_during_a_siblings_load(under_vllm, order):
    engine = under_vllm(model.FULL, ours(offload()), sibling(tokens=128), order=order)
    loader = sibling_in(engine.ranks[0].connector)
    loader.is_stalled = True
    answer = engine.add(PROMPT)
    engine.run_until(lambda: answer.request.num_computed_tokens == 128)
    engine.step()
    engine.abort(answer)
    engine.step()
    loader.is_stalled = False
    engine.settle()
    assert (engine.counted("saved_bytes"), counted(engine)) == (0, (0, 0, 0))


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("sync", [False, True])
def test_nothing_is_saved_from_a_siblings_failed_load(start, under_vllm, tmp_path, sync, policy):
    other = sibling(tokens=256, sync=sync, fails_from=5)
    engine = under_vllm(model.FULL, other, ours(store(tmp_path)), policy=policy)
    answer = engine.serve(PROMPT)
    assert answer.finish == ("length" if policy == "recompute" else "error")
    # The reader's model checks every byte.
    loaded = start(model.FULL, store(tmp_path)).serve(PROMPT).sources[2]
    assert loaded == (320 if policy == "recompute" else 0)
    assert counted(engine)[0] == (333 - 80 if policy == "recompute" else 0)


def test_nothing_is_saved_of_a_request_that_shares_a_failed_loads_blocks(under_vllm):
    other = sibling(tokens=256, sync=True, fails_from=5)
    engine = under_vllm(model.FULL, other, ours(offload()), policy="fail")
    loader, sharer = engine.add(PROMPT[:260]), engine.add(PROMPT[:300])
    engine.settle()
    assert (loader.finish, sharer.finish, sharer.ran) == ("error", "error", [range(256, 300)])
    assert engine.counted("saved_bytes") == 0


@pytest.mark.parametrize("ending", ["abort", "preemption"])
def test_a_failed_load_whose_request_has_gone_is_not_found_and_saved(under_vllm, ending):
    other = sibling(tokens=256, sync=True, fails_from=5)
    engine = under_vllm(model.FULL, other, ours(offload()), async_scheduling=True)
    loader = engine.add(PROMPT[:260])
    engine.launch()
    assert loader.ran == [range(256, 260)]
    # vLLM has cached the load's blocks, and has not yet heard that the load has failed.
    if ending == "preemption":
        # As on a prefiller. Otherwise vLLM waits for the step before it preempts.
        engine.scheduler.defer_block_free = False
        manager = engine.scheduler.kv_cache_manager
        with mock.patch.object(manager, "allocate_slots", return_value=None):
            engine.step()
        assert loader.request.num_preemptions == 1
    else:
        engine.abort(loader)
    engine.settle()
    assert engine.serve(PROMPT).ran[0].start == (0 if ending == "abort" else 256)
    engine.empty_own_cache()
    assert engine.serve(PROMPT).sources == (13, 0, 320)


def test_a_load_on_top_of_a_failed_loads_blocks_saves_none_of_them(under_vllm):
    tiers = multi(offload(name="large"), offload(name="small", cpu_bytes_to_use=1e5))
    engine = under_vllm(model.FULL, sibling(sync=True), ours(tiers), step_tokens=64)
    # The second prompt evicts the first from the small tier, which would so save it again.
    engine.serve(PROMPT)
    engine.serve(text(400, seed=1))
    engine.empty_own_cache()
    saved = engine.counted("saved_bytes")
    sibling_in(engine.connector).settings.update(tokens=256, fails_from=5)
    loader, sharer = engine.add(PROMPT[:260]), engine.add(PROMPT)
    engine.step()
    engine.abort(loader)
    engine.settle()
    assert sharer.ran[0] == range(80, 144)
    assert engine.counted("saved_bytes") == saved


def test_a_tier_leaves_a_remote_prefill_to_its_sibling(under_vllm):
    decoder = under_vllm(model.FULL, ours(offload()), ours(consumer()), policy="fail")
    prefiller = under_vllm(model.FULL, ours(offload()), ours(producer()))
    decoder.serve(PROMPT[:100])
    decoder.empty_own_cache()
    assert decoder.serve(PROMPT, prefiller.prefill(PROMPT)).sources == (1, 0, 332)
    assert counted(decoder) == (101, 0, 332)
    assert decoder.counted("remote_prefills_missed") == prefiller.counted("handoffs_missed") == 0
    decoder.empty_own_cache()
    assert decoder.serve(PROMPT).sources == (13, 0, 320)


def test_a_prompt_that_a_later_sibling_cuts_is_read_again(under_vllm):
    engine = under_vllm(model.GDN, ours(offload()), sibling(cuts=1))
    engine.serve(PROMPT[:200])
    engine.empty_own_cache()
    # The tier has the state at 192, which is past the last token that may be skipped.
    answer = engine.serve(PROMPT[:193])
    assert answer.sources == (192, 0, 0)
    assert counted(engine) == (199 + 192, 0, 0)


@pytest.mark.parametrize(
    ("children", "cause"),
    [
        ([ours(producer()), ours(multi(producer()))], "TcpConnector and kvrelay's MultiConnector"),
        ([ours(consumer()), ours(connector("TcpConnector"))], "would answer the same requests"),
        ([sibling("NixlLookalike"), ours(consumer())], "TcpConnector and vLLM's NixlLookalike"),
        ([sibling(), ours(consumer(media_on_prefiller_only=True))], "must be the first child"),
    ],
)
def test_children_that_cannot_work_together_are_refused(under_vllm, children, cause):
    with pytest.raises(kvrelay.Error, match=cause):
        under_vllm(model.FULL, *children)


def test_a_siblings_layout_comes_first():
    def layout(other):
        config = Deployment(model.FULL, multi(ours(offload()), other), module=None).vllm_config()
        return MultiConnector.get_required_kvcache_layout(config)

    assert (layout(sibling()), layout(sibling(layout="LBNHC"))) == ("LBHNC", "LBNHC")


def test_a_reset_reaches_each_of_ours(under_vllm, tmp_path):
    engine = under_vllm(model.FULL, ours(offload()), multi(ours(store(tmp_path))))
    engine.serve(PROMPT)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert engine.serve(PROMPT).sources == (13, 0, 320)
    assert engine.counted("loaded_tokens", connector="StoreConnector") == 320


def test_the_api_server_reads_the_stats_of_each_of_ours(under_vllm, monkeypatch):
    children = [ours(offload(cpu_bytes_to_use=1e5)), ours(multi(offload())), sibling()]
    engine = under_vllm(model.FULL, *children)
    engine.serve(PROMPT, {"max_offload_tokens": 0})
    engine.empty_own_cache()
    engine.serve(text(2000 // 3, seed=1))

    registry = prometheus_client.CollectorRegistry()
    monkeypatch.setattr(_metrics, "_families", {})
    kinds = {
        kind: lambda kind=kind, **options: kind(**options, registry=registry)
        for kind in (
            prometheus_client.Counter,
            prometheus_client.Gauge,
            prometheus_client.Histogram,
        )
    }
    exporter = MultiConnector.build_prom_metrics(engine.config, kinds, ["engine"], {0: ["0"]})
    for stats in engine.stats:
        received = msgspec.msgpack.decode(msgspec.msgpack.encode(stats))
        exporter.observe(received)
        assert MultiConnector.build_kv_connector_stats(received).reduce().keys() == stats.keys()

    def value(metric, **labels):
        return registry.get_sample_value(f"kvrelay_{metric}_total", {"engine": "0"} | labels)

    assert value("prompt_tokens", source="local_compute") == 333 + 666
    token_bytes = 2 * 2 * model.KV_HEADS * model.HEAD_SIZE * 2
    assert value("saved_bytes", connector="OffloadingConnector@1") == 640 * token_bytes
    assert 0 < value("saved_bytes", connector="OffloadingConnector") < 640 * token_bytes


@pytest.mark.skipif("range_aware" not in inspect.getsource(multi_connector), reason="from 0.36 on")
def test_a_parent_that_tracks_loads_sees_ours_end(under_vllm):
    policy = {"load_policy": "range_aware"}
    engine = under_vllm(model.WINDOW, sibling(tokens=64), ours(offload()), extra=policy, tp=2)
    engine.serve(PROMPT)
    engine.empty_own_cache()
    assert engine.serve(PROMPT).sources == (13, 0, 320)
    assert [rank.connector._async_load_progress for rank in engine.ranks] == [{}, {}]
