"""Caches that no whole server can run on a CPU, on SGLang's own pools and radix tree."""

import tempfile
import time
from array import array
from types import SimpleNamespace

import pytest
import torch
from configs import consumer, offload, patient, store
from servers.server import PATIENCE_S, SMOL
from sglang.srt import runtime_context
from sglang.srt.arg_groups.fields.model import Model
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache import memory_pool, registry
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.multimodal.cache.prefix_identity import MediaPrefixIdentity
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs

from kvrelay import Error
from kvrelay.sglang import Linker, _config, _identity, _probes, _prompts

SLOTS, PROMPT = 1024, list(range(100, 400))
POOL = {"size": SLOTS, "device": "cpu", "enable_memory_saver": False}
REQUESTS = {"size": 4, "row_width": 512, "device": "cpu", "enable_memory_saver": False}


@pytest.fixture(autouse=True, scope="module")
def published_settings():
    settings = ServerArgs(
        model_path=SMOL,
        device="cpu",
        attention_backend="torch_native",
        unified_cache_external_linker_config={},
    )
    runtime_context.publish(settings, role="scheduler", ranks=runtime_context.SpawnRanks(0))


@pytest.fixture
def in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


def latent(page_size):
    shape = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "layer_num": 2}
    pool = memory_pool.MLATokenToKVPool(page_size=page_size, dtype=torch.bfloat16, **shape, **POOL)
    return pool, memory_pool.ReqToTokenPool(**REQUESTS), pool.kv_buffer


def attention(page_size, layout="nhd", dtype=torch.bfloat16):
    shape = {"head_num": 3, "head_dim": 8, "layer_num": 2, "kv_cache_layout": layout}
    pool = memory_pool.MHATokenToKVPool(page_size=page_size, dtype=dtype, **shape, **POOL)
    tensors = [*pool.k_buffer, *pool.v_buffer]
    return pool, memory_pool.ReqToTokenPool(**REQUESTS), tensors


def recurrent(page_size):
    shape = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=32,
        n_groups=1,
        num_heads=4,
        head_dim=8,
        state_size=8,
        conv_kernel=4,
    )
    requests = memory_pool.HybridReqToTokenPool(
        mamba_size=8,
        mamba_spec_state_size=4,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0, 2]),
        mamba_layer_ids=[0, 2],
        enable_mamba_extra_buffer=False,
        **REQUESTS,
    )
    pool = memory_pool.HybridLinearKVPool(
        dtype=torch.bfloat16,
        page_size=page_size,
        head_num=3,
        head_dim=8,
        full_attention_layer_ids=[1],
        mamba_pool=requests.mamba_pool,
        **POOL,
    )
    return pool, requests, [*pool.full_kv_pool.k_buffer, *pool.full_kv_pool.v_buffer]


class Engine:
    def __init__(self, config, kind, page_size, **options):
        pool, self.requests, self.tensors = kind(page_size, **options)
        self.page_size, self.is_recurrent = page_size, kind is recurrent
        if page_size == 1:
            self.slots = TokenToKVPoolAllocator(SLOTS, pool.dtype, "cpu", pool, False)
        else:
            self.slots = PagedTokenToKVPoolAllocator(
                SLOTS, page_size, pool.dtype, "cpu", pool, False
            )
        if self.is_recurrent:
            self.slots.state = self.requests.state
        params = CacheInitParams(
            False, self.requests, self.slots, page_size, enable_media_prefix=True
        )
        flags = {"is_hybrid_swa": False, "enable_hierarchical_cache": False}
        context = SimpleNamespace(
            server_args=None,
            params=params,
            model_config=None,
            is_hybrid_ssm=self.is_recurrent,
            **flags,
        )
        self.tree = registry.create_unified_radix_cache(context)
        components = set(self.tree.components)
        self.tree.init_cache_linker(
            Linker(None, params, components=components, extra_config=patient(config))
        )
        states = self.requests.mamba_pool.mamba_cache if self.is_recurrent else None
        self.states = [*states.conv, states.temporal] if states else []
        for tensor in (*self.tensors, *self.states):
            tensor.copy_(torch.rand(tensor.shape) * 100)

    def queue(self, media=None, **fields):
        request = Req("request", "", array("q", PROMPT), SamplingParams(), **fields)
        if media:
            request.media_prefix_identity = MediaPrefixIdentity(((200, media * 32),))
        self.tree.linker.prefetch(request)
        self.settle()
        request.init_next_round_input(self.tree, cow_mamba=False)
        return request

    def compute(self, tokens, **fields):
        """Puts the prompt's first tokens into the tree, and returns their KV."""
        request = self.queue(**fields)
        key = RadixKey.from_req(request, array("q", PROMPT[:tokens]))
        insert = InsertParams(key=key, value=self.slots.alloc(tokens))
        if self.is_recurrent:
            insert.mamba_value = self.tree.components[ComponentType.MAMBA]._alloc_mamba_slot()
        with self.tree._linker_offload_skip_prefix(request, key.token_ids):
            node = self.tree.insert(insert).last_device_node
        self.settle()
        return self.kv_at(node)

    def kv_at(self, node):
        slots = self.tree.path_device_indices(node)
        pages, rows = slots // self.page_size, slots % self.page_size
        kv = [it[pages, :, rows] if it.dim() == 4 else it[slots] for it in self.tensors]
        if self.is_recurrent:
            state = self.tree.tree_core.get_component_device_value(node, ComponentType.MAMBA)
            kv += [it[:, state] for it in self.states]
        return [it.view(torch.uint8).tolist() for it in kv]

    def settle(self):
        deadline = time.monotonic() + PATIENCE_S
        while self.tree.linker.prefetches or self.tree.linker.pending_offloads:
            assert time.monotonic() < deadline
            self.tree.check_hicache_events()


@pytest.mark.parametrize(
    ("kind", "writer", "reader"),
    [
        (latent, {"page_size": 32}, {"page_size": 1}),
        (attention, {"page_size": 16}, {"page_size": 32, "layout": "hnd"}),
        (
            attention,
            {"page_size": 16, "dtype": torch.float8_e4m3fn},
            {"page_size": 32, "dtype": torch.float8_e4m3fn},
        ),
        (recurrent, {"page_size": 1}, {"page_size": 1}),
    ],
)
@pytest.mark.parametrize("url", ["{}", "shm://kv?mount={}"])
def test_another_engine_loads_every_byte(in_memory, kind, writer, reader, url):
    config = store(url.format(in_memory), max_bytes=1e7, offload_prompt_only=False)
    saved = Engine(config, kind, **writer).compute(256)
    engine = Engine(config, kind, **reader)
    request = engine.queue()
    assert request.prefix_len == 256
    assert engine.kv_at(request.last_node) == saved
    assert engine.slots.available_size() == SLOTS - 256


def test_salts_adapters_and_media_keep_caches_apart():
    engine = Engine(offload(), attention, 16)
    saved = {"cache_salt": "a", "lora_id": "b", "media": b"c"}
    engine.compute(256, **saved)
    # A picture starts at token 200, so the three chunks before that one are shared.
    for other, hit in (
        ({}, 256),
        ({"cache_salt": "x"}, 0),
        ({"lora_id": "x"}, 0),
        ({"media": b"x"}, 192),
    ):
        engine.tree.reset()
        engine.slots.clear()
        assert engine.queue(**saved | other).prefix_len == hit


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (consumer(transfer_mode="push"), "does not support `push`"),
        (consumer(bidirectional_kv_xfer=True), "does not support bidirectional"),
        (offload(cpu_bytes=1), "cpu_bytes"),
        (offload() | {"share_with_vllm": "yes"}, "share_with_vllm: .* true or false"),
    ],
)
def test_a_bad_config_is_refused(config, cause):
    with pytest.raises(Error, match=cause):
        Engine(config, attention, 16)


def test_a_pool_that_may_keep_more_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            memory_pool, "MHATokenToKVPool", type("Other", (memory_pool.MHATokenToKVPool,), {})
        )
        with pytest.raises(Error, match="does not support SGLang's Other"):
            Engine(offload(), attention, 16)


def test_only_a_plain_llama_has_vllms_identity(monkeypatch):
    model = runtime_context.process_model_config()

    def version(cache_dtype="bfloat16", **keys):
        config = _config.read(offload() | keys, 0, 1)
        return _identity.identity(model, cache_dtype, config).weights_version

    assert version() == ""
    assert version("fp8_e4m3") == version(share_with_vllm=False) == "engine=sglang"
    for flag in _identity.OWN_FLAGS:
        with runtime_context.get_model().override(**{flag: "other"}):
            assert version(share_with_vllm=True).startswith("settings=")
    monkeypatch.setattr(model.hf_config, "architectures", ["Qwen3ForCausalLM"])
    assert (version(), version(share_with_vllm=True)) == ("engine=sglang", "")


def test_each_of_the_models_flags_is_in_the_identity_or_changes_no_kv():
    in_identity = """model_path load_format context_length revision json_model_override_args dtype
        quantization kv_cache_dtype"""
    of_refused_pools = "indexer_kv_cache_dtype qsa_indexer_dtype decrypted_draft_config_file"
    no_kv = """model_loader_extra_config trust_remote_code is_embedding disable_normalize_embedding
        inkling2_tool_call_author_name_mode modelopt_checkpoint_save_path modelopt_export_path
        startup_weight_load_mode custom_weight_loader engine_info_bootstrap_port modelexpress_config
        download_dir model_checksum delete_ckpt_after_loading
        checkpoint_engine_wait_weights_before_ready"""
    known = {*f"{in_identity} {of_refused_pools} {no_kv}".split(), *_identity.OWN_FLAGS}
    loaders = ("weight_loader_", "remote_instance_weight_loader_", "weight_cache_")
    assert [
        it for it in Model.__struct_fields__ if it not in known and not it.startswith(loaders)
    ] == []


def test_an_adapters_files_are_in_its_keys(tmp_path):
    def digest(weights):
        (tmp_path / "adapter_config.json").write_text("{}")
        (tmp_path / "adapter_model.bin").write_bytes(weights)
        adapters = [SimpleNamespace(lora_id="a", lora_path=tmp_path)]
        with runtime_context.get_lora().override(lora_paths=adapters):
            prompts = _prompts.Prompts()
        prompts.add(request := Req("", "", array("q", PROMPT), SamplingParams(), lora_id="a"))
        return prompts.of(request, PROMPT).adapter_digest

    assert digest(b"first") == digest(b"first") != digest(b"second")


def test_a_missing_internal_is_named(monkeypatch):
    assert _probes.failures() == []
    monkeypatch.delattr(memory_pool.MambaPool, "_slot_siblings")
    with pytest.raises(Error, match=r"MambaPool\._slot_siblings is missing"):
        _probes.check()
