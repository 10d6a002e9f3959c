"""Carries `kv_transfer_params` in SGLang's general fields, as JSON in a string."""

import json
import logging
from typing import Any

_KEY = "kv_transfer_params"
# Deeper JSON may parse here, and then overflow the stack where it is written out again.
_MOST_BRACKETS = 100


def asked(request: Any, flag: str) -> dict[str, Any] | None:
    """The params in the request's `custom_params`, if they have `flag`."""
    text = (request.sampling_params.custom_params or {}).get(_KEY)
    if text is None:
        return None
    try:
        if text.count("[") + text.count("{") > _MOST_BRACKETS:
            raise ValueError
        params = json.loads(text)
        return params if params.get(flag) else None
    except (TypeError, ValueError, AttributeError):
        logging.getLogger(__name__).warning(
            "kvrelay ignores the %s of %s: it must be a string with a small JSON object",
            _KEY,
            request.rid,
        )
        return None


def answer(request: Any, params: dict[str, Any]) -> None:
    """Puts `params` into the response's `meta_info`, which has one value for each output token."""
    request.customized_info = (request.customized_info or {}) | {_KEY: [json.dumps(params)]}
