"""Builds the cache identity from everything in vLLM's config that changes a token's KV."""

from typing import Any

from kvrelay import Error
from kvrelay._checkpoint import fingerprint, local_path
from kvrelay._digests import (
    CACHE_DTYPES,
    PROCESSOR_FILES,
    digest_of,
    digest_of_json,
    tagged,
    uses_long_rope,
    without_provenance,
)
from kvrelay.engine import Identity
from kvrelay.vllm._config import Config
from kvrelay.vllm._drafter import Drafter
from kvrelay.vllm._log import logger

# The fields that go into each digest, grouped by the section of vLLM's config that has them.
MODEL_CODE = ("code_revision", "model_class_overrides")
MEDIA_SETTINGS = (
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_encoder_attn_dtype",
    "video_pruning_rate",
    "video_pruning_method",
)
LORA_SETTINGS = (
    "target_modules",
    "enable_embedding_modules",
    "enable_tower_connector_lora",
    "enable_moe_shared_loras",
)

# These load formats do not read the model's folder, or read files that are cut for one TP.
_FORMATS_WITHOUT_CHECKPOINT = ("dummy", "sharded_state", "runai_streamer_sharded", "tensorizer")


def identity(vllm_config: Any, config: Config, found: dict[str, str]) -> Identity:
    """The model's name, the weights' version, the dtype and any drafter, with the `found` digests.

    Changing how these are built would change the keys of stored data, so add any new setting to
    `digests` instead.
    """
    model = vllm_config.model_config
    cache_dtype = vllm_config.cache_config.cache_dtype
    if cache_dtype == "auto":
        cache_dtype = str(model.dtype).removeprefix("torch.")
    tags = {
        "version": config.weights_version,
        "revision": model.revision,
        "quantization": model.quantization,
        "hf_overrides": model.hf_overrides and digest_of(model.hf_overrides),
        "rope": uses_long_rope(model.hf_text_config.to_dict(), model.max_model_len) and "long",
        "kv_cache_dtype": cache_dtype not in CACHE_DTYPES and cache_dtype,
        "load_format": vllm_config.load_config.load_format == "dummy" and "dummy",
    }
    drafter = Drafter.of(vllm_config)
    return Identity(
        config.model_name,
        CACHE_DTYPES.get(cache_dtype, "u8"),
        weights_version=tagged(tags),
        digests=found,
        drafter=_name_of(drafter, vllm_config, config) if drafter else None,
        lookahead=drafter.lookahead if drafter else 0,
    )


def _name_of(drafter: Drafter, vllm_config: Any, config: Config) -> str:
    """The number of drafts is left out, since a prefiller often makes fewer than its decoders."""
    settings = vllm_config.speculative_config
    tags = {
        "method": drafter.method,
        "model": not config.fingerprint_model and _own_checkpoint(drafter, vllm_config),
        "revision": drafter.model.revision,
        "code_revision": settings.code_revision,
        "quantization": drafter.model.quantization,
        "kv_cache_dtype": vars(settings).get("kv_cache_dtype"),
    }
    return tagged(tags)


def _own_checkpoint(drafter: Drafter, vllm_config: Any) -> str | None:
    """The drafter's path or repository, unless its weights are among the model's."""
    name = str(drafter.model.model)
    return None if name == vllm_config.model_config.model else name


def digests(vllm_config: Any, config: Config) -> dict[str, str]:
    """The identity's digests, by name.

    Two engines are refused a handoff only if both have some name, with different digests.
    """
    if not config.fingerprint_model:
        return {}
    try:
        found = _of_files(vllm_config)
    except (OSError, ValueError) as cause:
        raise Error(
            f"cannot fingerprint the model's files in `{vllm_config.model_config.model}`: {cause}. "
            "To go by `model_name` and `weights_version` alone, set `fingerprint_model` to false"
        ) from cause
    if "weights" not in found and not config.weights_version:
        logger.warning(
            "kvrelay finds no checkpoint files to fingerprint for `%s`. Set `weights_version`, "
            "and change it with the weights, or other weights' KV may be served",
            vllm_config.model_config.model,
        )
    return found | _of_settings(vllm_config)


def _of_files(vllm_config: Any) -> dict[str, str]:
    model, load = vllm_config.model_config, vllm_config.load_config
    found = {}
    checkpoint = local_path(model.model_weights or model.model, model.revision, load.download_dir)
    if checkpoint and load.load_format not in _FORMATS_WITHOUT_CHECKPOINT:
        found["weights"] = fingerprint(checkpoint, load.load_format)
    if folder := local_path(model.hf_config_path or model.model, model.revision):
        found["config.json"] = digest_of_json(folder, "config.json") or digest_of_json(
            folder, "params.json"
        )
    if model.multimodal_config and (folder := local_path(model.model, model.revision)):
        found |= {name: digest_of_json(folder, name) for name in PROCESSOR_FILES}
    if drafter := Drafter.of(vllm_config):
        found |= _of_drafter(drafter, vllm_config)
    return {name: digest for name, digest in found.items() if digest}


def _of_drafter(drafter: Drafter, vllm_config: Any) -> dict[str, str | None]:
    name = _own_checkpoint(drafter, vllm_config)
    if name is None:
        return {}
    load = vllm_config.speculative_config.draft_load_config or vllm_config.load_config
    folder = local_path(name, drafter.model.revision, load.download_dir)
    is_read = load.load_format not in _FORMATS_WITHOUT_CHECKPOINT
    weights = fingerprint(folder, load.load_format) if folder and is_read else None
    return {
        "drafter's weights": weights,
        "drafter's name": None if weights else digest_of(name),
        "drafter's config.json": digest_of_json(folder, "config.json") if folder else None,
    }


def _of_settings(vllm_config: Any) -> dict[str, str]:
    """The digests of vLLM's settings.

    A setting at its default has an empty digest, which a handoff compares like any other, but which
    does not change the keys.
    """
    model = vllm_config.model_config
    indexer_dtype = vllm_config.attention_config.indexer_kv_dtype
    found = {
        "--dtype": str(model.dtype).removeprefix("torch."),
        "--model-impl": "" if model.model_impl == "auto" else model.model_impl,
        "model code": _of_fields(model, MODEL_CODE),
        "--quantization-config": _of_fields(model, ("quantization_config",)),
        "indexer_kv_dtype": "" if indexer_dtype == "auto" else indexer_dtype,
        # `src/weights.rs` sets this one when a reset finds other weights.
        "updates in memory": "",
    }
    if window_dtype := getattr(vllm_config.cache_config, "sliding_window_cache_dtype", None):
        found["sliding_window_cache_dtype"] = str(window_dtype)
    # A function's repr does not show what it has changed, so hash the config that it produced.
    if callable(model.hf_overrides):
        found["--hf-overrides"] = digest_of(without_provenance(model.hf_config.to_dict()))
    if model.multimodal_config:
        found["media settings"] = _of_fields(model.multimodal_config, MEDIA_SETTINGS)
    if vllm_config.lora_config:
        found["LoRA settings"] = _of_fields(vllm_config.lora_config, LORA_SETTINGS)
    return found


def _of_fields(section: Any, names: tuple[str, ...]) -> str:
    """A digest of those of the fields `names` that are set. A release of vLLM may lack some."""
    given = {name: value for name, value in vars(section).items() if name in names and value}
    return digest_of(given) if given else ""
