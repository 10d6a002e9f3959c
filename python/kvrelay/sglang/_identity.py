"""Builds the cache identity from SGLang's settings, as the vLLM adapter does from vLLM's."""

import json
import logging
from typing import Any

from sglang.srt.runtime_context import get_mm, get_model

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
_FORMATS_WITHOUT_CHECKPOINT = ("dummy", "sharded_state", "remote", "remote_instance")


def identity(model: Any, cache_dtype: str, config: Config, reads_files: bool) -> Identity:
    """`model` is SGLang's `ModelConfig`, and `cache_dtype` has vLLM's spelling."""
    flags = get_model()
    overrides = json.loads(flags.json_model_override_args or "{}")
    implementation = str(flags.model_impl).lower()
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
    tags |= {
        "engine": not shares and "sglang",
        "model_impl": implementation != "auto" and implementation,
        "kv_scales": flags.quantization_param_path,
        "media": get_mm().mm_process_config and digest_of(get_mm().mm_process_config),
    }
    digests = {}
    if config.fingerprint_model and reads_files:
        digests = _of_files(model, config) | {"--dtype": dtype}
    return Identity(
        config.model_name or flags.model_path,
        CACHE_DTYPES.get(cache_dtype, "u8"),
        weights_version=tagged(tags),
        digests=digests,
    )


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
