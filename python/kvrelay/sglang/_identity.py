"""Builds the cache identity from SGLang's settings, as the vLLM adapter does from vLLM's."""

import json
import logging
from typing import Any

from sglang.srt.runtime_context import get_exec, get_mm, get_model

from kvrelay import Error
from kvrelay._checkpoint import fingerprint, local_path
from kvrelay._digests import (
    CACHE_DTYPES,
    PROCESSOR_FILES,
    digest_of,
    digest_of_json,
    tagged,
    uses_long_rope,
)
from kvrelay.engine import Identity
from kvrelay.sglang._config import Config

# `python/tests/sglang` shows that both engines compute the same KV for these.
SHARED_WITH_VLLM = ("LlamaForCausalLM",)
# The model's flags that change KV and that vLLM lacks. A test makes sure that none is forgotten.
OWN_FLAGS = (
    "decrypted_config_file",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "model_config_parser",
    "model_impl",
    "modelopt_checkpoint_restore_path",
    "modelopt_quant",
    "quantization_param_path",
    "quantize_and_serve",
    "rl_quant_profile",
    "training_free_loop",
)
_FORMATS_WITHOUT_CHECKPOINT = ("dummy", "sharded_state", "remote", "remote_instance")


def identity(model: Any, cache_dtype: str, config: Config) -> Identity:
    """`model` is SGLang's `ModelConfig`, and `cache_dtype` has vLLM's spelling."""
    flags = get_model()
    overrides = json.loads(flags.json_model_override_args or "{}")
    is_long = uses_long_rope(model.hf_text_config.to_dict(), model.context_len)
    dtype = str(model.dtype).removeprefix("torch.")
    # Up to "engine", the tags and their order are vLLM's.
    tags = {
        "version": config.weights_version,
        "revision": flags.revision,
        "quantization": model.quantization,
        "hf_overrides": overrides and digest_of(overrides),
        "rope": is_long and "long",
        "kv_cache_dtype": cache_dtype not in CACHE_DTYPES and cache_dtype,
        "load_format": flags.load_format == "dummy" and "dummy",
    }
    is_plain = not (model.quantization or overrides or cache_dtype != dtype)
    is_proven = is_plain and all(it in SHARED_WITH_VLLM for it in model.hf_config.architectures)
    shares = is_proven if config.share_with_vllm is None else config.share_with_vllm
    tags |= {"engine": not shares and "sglang", "settings": _own_settings()}
    digests = _of_files(model, config) | {"--dtype": dtype} if config.fingerprint_model else {}
    return Identity(
        config.model_name or flags.model_path,
        CACHE_DTYPES.get(cache_dtype, "u8"),
        weights_version=tagged(tags),
        digests=digests,
    )


def _own_settings() -> str | None:
    """A digest of SGLang's own settings that change KV, unless all are at their defaults."""
    execution = get_exec()
    settings = {name: getattr(get_model(), name) for name in OWN_FLAGS} | {
        "dllm": execution.dllm.dllm_algorithm,
        "interpolation": execution.kernel.enable_precise_embedding_interpolation,
        "kt": execution.moe.kt_weight_path
        and (execution.moe.kt_weight_path, execution.moe.kt_method),
        "media": get_mm().mm_process_config,
    }
    given = {name: value for name, value in settings.items() if value and value != "auto"}
    return digest_of(given) if given else None


def _of_files(model: Any, config: Config) -> dict[str, str]:
    flags, found = get_model(), {}
    try:
        if folder := local_path(flags.model_path, flags.revision, flags.download_dir):
            if flags.load_format not in _FORMATS_WITHOUT_CHECKPOINT:
                found["weights"] = fingerprint(folder, flags.load_format)
            files = ("config.json", *(PROCESSOR_FILES if model.is_multimodal else ()))
            found |= {name: digest_of_json(folder, name) for name in files}
    except (OSError, ValueError) as cause:
        raise Error(
            f"cannot fingerprint the model's files in `{flags.model_path}`: {cause}. "
            "To go by `model_name` and `weights_version` alone, set `fingerprint_model` to false"
        ) from cause
    if not (found.get("weights") or config.weights_version):
        logging.getLogger(__name__).warning(
            "kvrelay finds no checkpoint files to fingerprint for `%s`. Set `weights_version`, "
            "and change it with the weights, or other weights' KV may be served",
            flags.model_path,
        )
    return {name: digest for name, digest in found.items() if digest}
