"""Finds all of a request that affects its KV."""

import json
import uuid
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_lora

from kvrelay._digests import adapter_files, digest_of, digest_of_files
from kvrelay.engine import Prompt


class Prompts:
    def __init__(self) -> None:
        # The id of an adapter in --lora-paths follows from its name and path, so its files must go
        # into the keys too. An adapter that is loaded later has a random id.
        self._adapters = {it.lora_id: _digest(it.lora_path) for it in get_lora().lora_paths or ()}
        self._known: weakref.WeakKeyDictionary[Any, Prompt] = weakref.WeakKeyDictionary()

    def add(self, request: Any) -> None:
        """Call this as a request is queued, since SGLang drops its media before its last save."""
        has_other_inputs = (
            request.input_embeds is not None
            or request.positional_embed_overrides is not None
            or request.bidir_prefix_len >= 0
        )
        if has_other_inputs or request in self._known:
            return
        # SGLang's extra key is the client's, followed by the adapter's id.
        adapter = {"extra_key": request.extra_key, "lora_id": request.lora_id}
        if request.lora_id:
            adapter["modules"] = sorted(get_lora().lora_target_modules or ())
        self._known[request] = Prompt(
            (),
            salt=request.cache_salt or None,
            adapter=json.dumps(adapter) if request.extra_key else None,
            adapter_digest=self._adapters.get(request.lora_id),
            media=_media(request),
        )

    def of(self, request: Any, tokens: Any) -> Prompt | None:
        """None if the request must share no KV."""
        if request is None or (known := self._known.get(request)) is None:
            return None
        # SGLang fills a picture's place with numbers that may not fit. `media` covers those.
        return replace(known, tokens=[it & 0xFFFFFFFF for it in tokens] if known.media else tokens)


def _media(request: Any) -> list[tuple[int, str]]:
    """Unless SGLang knows that media change only later tokens, they count from the first token."""
    if boundaries := request.media_prefix_identity.boundaries:
        return [(start, digest.hex()) for start, digest in boundaries]
    items = request.multimodal_inputs.mm_items if request.multimodal_inputs else ()
    keys = [item.cache_key or uuid.uuid4().hex for item in items]
    return [(0, digest_of(key)) for key in keys]


def _digest(path: str) -> str:
    try:
        return digest_of_files(adapter_files(Path(path)))
    except OSError:
        # No other process can then load this adapter's KV.
        return uuid.uuid4().hex
