"""Carries `kv_transfer_params` in SGLang's general fields, as JSON in a string."""

import json
import logging
from typing import Any

_KEY = "kv_transfer_params"


def asked(request: Any, flag: str) -> dict[str, Any] | None:
    """The params in the request's `custom_params`, if they have `flag`."""
    text = (request.sampling_params.custom_params or {}).get(_KEY)
    if text is None:
        return None
    try:
        params = json.loads(text)
        return params if params.get(flag) else None
    except (TypeError, ValueError, AttributeError, RecursionError):
        logging.getLogger(__name__).warning(
            "kvrelay ignores the %s of %s: it must be a string with a JSON object",
            _KEY,
            request.rid,
        )
        return None


def answer(request: Any, params: dict[str, Any]) -> None:
    """Puts `params` into the response's `meta_info`, which has one value for each output token."""
    values = [*[None] * (len(request.output_ids) - 1), json.dumps(params)]
    request.customized_info = (request.customized_info or {}) | {_KEY: values}
