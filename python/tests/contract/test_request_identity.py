"""Whatever in a request changes its KV keeps it from another request's. Each engine here is a
process of its own as far as kvrelay can tell, and they share a store."""

from types import SimpleNamespace

import pytest
import torch
from configs import consumer, producer, store
from media import picture, without_encoder
from releases import content_hash, needs_position_deltas, uuid
from vllm import PoolingParams
from vllm.config import MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from kvrelay.vllm._harness import deployment, drafter
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness.engine import text
from kvrelay.vllm._requests import Prompts

PROMPT = text(333)
COLD = (333, 0, 0)
WARM = (13, 0, 320)
FIRST_PICTURE = uuid("renderer0-mm-1-image-0")


@pytest.fixture
def replica(start, tmp_path):
    def run(prefix_caching=False):
        shelf = store(tmp_path / "store")
        return without_encoder(start(model.FULL, shelf, prefix_caching=prefix_caching))

    return run


def sources_on_replicas(replica, *requests):
    return [replica().serve(PROMPT, **fields).sources for fields in requests]


@pytest.mark.parametrize("identifier", [FIRST_PICTURE, uuid("a-clients-own")])
def test_a_picture_without_a_content_hash_goes_by_its_pixels(replica, identifier):
    colours = [picture(identifier, pixel_values=colour) for colour in (1, 2, 1)]
    assert sources_on_replicas(replica, *colours) == [COLD, COLD, WARM]


@pytest.mark.parametrize("inputs", [{}, {"address": 1, "monotonic_id": 1}])
def test_without_its_pixels_it_is_a_miss(replica, inputs):
    unknown = picture(FIRST_PICTURE, **inputs)
    assert sources_on_replicas(replica, unknown, unknown) == [COLD, COLD]


def test_a_number_that_vllm_has_hashed_with_processor_kwargs_is_no_content_hash(replica):
    engines = [replica(), replica()]
    for it in engines:
        it.config.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_gb=0)
        # The model has no encoder, so vLLM would not start with that config.
        it.connector._scheduler._prompts = Prompts(it.config, fingerprint_adapters=True)
    colours = [picture(content_hash("0"), pixel_values=colour) for colour in (1, 2)]
    sources = [it.serve(PROMPT, **one).sources for it, one in zip(engines, colours, strict=True)]
    assert sources == [COLD, COLD]


@pytest.mark.parametrize("inputs", [{"pixel_values": 1}, {}])
def test_a_picture_is_handed_off_although_its_numbers_differ(start, monkeypatch, inputs):
    # The model takes a picture's identifier for its content.
    def hashes(request, tokens):
        return model.prefix_hashes(SimpleNamespace(**vars(request) | picture("green")), tokens)

    monkeypatch.setattr(drafter, "prefix_hashes", hashes)
    prefiller, decoder = (without_encoder(start(model.FULL, it)) for it in (producer(), consumer()))
    first, second = (picture(uuid(f"renderer0-mm-{n}-image-0"), **inputs) for n in (1, 2))
    params = prefiller.ask(PROMPT, {"do_remote_decode": True}, max_tokens=1, **first).params
    prefiller.step()
    assert decoder.ask(PROMPT, params, **second).sources == (1, 0, 332)


def test_a_mask_that_the_tokens_do_not_give_is_in_the_key(replica):
    tokens, reader = [5] * 333, replica()
    masks = [torch.arange(9) < embedded for embedded in (4, 5, 4)]
    sources = [reader.serve(tokens, **picture("photo", is_embed=it)).sources for it in masks]
    assert sources == [COLD, COLD, WARM]


@needs_position_deltas
def test_a_shift_of_positions_is_in_the_key(replica):
    shifts = [{"params": {"mrope_position_delta": delta}} for delta in (7, 0)]
    assert sources_on_replicas(replica, *shifts, {}) == [COLD, COLD, WARM]


@pytest.mark.parametrize(
    "requests",
    [
        [picture(uuid("a"), pixel_values=colour) for colour in (1, 2)],
        pytest.param([{"params": {"mrope_position_delta": 7}}, {}], marks=needs_position_deltas),
    ],
    ids=["uuid", "shift"],
)
def test_vllms_own_cache_gives_tiers_no_kv_of_another_key_to_save(replica, requests):
    server = replica(prefix_caching=True)
    sources = [server.serve(PROMPT, **fields).sources for fields in [*requests, requests[0]]]
    assert sources == [COLD, COLD, (13, 320, 0)]


def test_a_uuid_stays_in_the_key_since_the_encoder_cache_goes_by_it(replica):
    named = [picture(name, pixel_values=1) for name in (uuid("a"), uuid("b"))]
    assert sources_on_replicas(replica, *named) == [COLD, COLD]


def read(tokens=PROMPT, pooling=None, **fields):
    config = deployment.Deployment(model.FULL, consumer()).vllm_config()
    prompts = Prompts(config, fingerprint_adapters=True)
    return prompts.read(Request("name", tokens, None, pooling or PoolingParams(), **fields))


def test_token_types_are_in_the_key():
    types = [PoolingParams(extra_kwargs={"compressed_token_type_ids": at}) for at in (4, 5)]
    assert len({repr(read(pooling=it)) for it in [*types, None]}) == 3


def test_names_that_stand_for_their_content_keep_the_keys_that_stores_hold(monkeypatch, tmp_path):
    rows = torch.tensor([True, True, False] * 3)
    tokens = [1, 2, 3, *[8, 8, 9] * 3, 4]
    assert read(
        tokens, **picture(content_hash("1"), is_embed=rows, pixel_values=1)
    ).placeholders == [(3, 12, f"image 9 {content_hash('1')}")]
    assert read(lora_request=LoRARequest("sql", 1, "/elsewhere")).adapter == '["sql", "/elsewhere"]'

    monkeypatch.setenv("KVRELAY_TRUST_MEDIA_UUIDS", "1")
    assert read(**picture(uuid("a"), pixel_values=1)).placeholders == [
        (3, 12, f"image 9 {uuid('a')}")
    ]
    assert "renderer" not in read(**picture(FIRST_PICTURE)).placeholders[0][2]
    assert read(**adapter(tmp_path, "first")).adapter == f'["sql", "{tmp_path}"]'


def adapter(folder, weights, number=1, settings="{}"):
    (folder / "adapter_config.json").write_text(settings)
    (folder / "adapter_model.safetensors").write_text(weights)
    return {"lora_request": LoRARequest("sql", number, str(folder))}


def test_an_adapter_goes_by_its_files(replica, tmp_path):
    versions = [("first", "{}"), ("other", "{}"), ("first", '{"lora_alpha": 2}'), ("first", "{}")]
    sources = [
        replica().serve(PROMPT, **adapter(tmp_path, weights, settings=settings)).sources
        for weights, settings in versions
    ]
    assert sources == [COLD, COLD, COLD, WARM]


def test_an_adapter_that_is_reloaded_in_place_shares_nothing_until_it_has_a_new_id(
    replica, tmp_path
):
    server = replica()
    loads = [("first", 1), ("first", 1), ("second", 1), ("second", 1), ("second", 2), ("second", 2)]
    sources = [server.serve(PROMPT, **adapter(tmp_path, *load)).sources for load in loads]
    assert sources == [COLD, WARM, COLD, COLD, COLD, WARM]


def test_vllms_own_cache_gives_new_adapter_weights_no_old_kv_to_save(replica, tmp_path):
    server = replica(prefix_caching=True)
    loads = [("first", 1), ("second", 2), ("second", 2)]
    sources = [server.serve(PROMPT, **adapter(tmp_path, *load)).sources for load in loads]
    assert sources == [COLD, COLD, (13, 320, 0)]
