"""A tier and a handoff for vLLM, each of which is sound unless its config names a `flaw`."""

import os
import traceback
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, SupportsHMA

from kvrelay.vllm._conform.stand_in import WithoutHma

# Stands for a store, or for a prefiller's memory. All engines of a trial are in one process.
PAGES = {}
RELEASED = set()


@dataclass
class Work(KVConnectorMetadata):
    """By request, the name and the block of each page."""

    loads: dict = field(default_factory=dict)
    saves: dict = field(default_factory=dict)


class Small(WithoutHma):
    """It loads in the background, which takes a step."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.flaw = self._kv_transfer_config.get_from_extra_config("flaw", None)
        self.block_size = vllm_config.cache_config.block_size
        self.work, self.hits, self.loading, self.sending = Work(), {}, [], {}
        if self.flaw == "runs_only_alone" and any(
            it.filename.endswith("multi_connector.py") for it in traceback.extract_stack()
        ):
            raise RuntimeError("it is a child")
        if self.flaw == "needs_a_gpu":
            raise RuntimeError("Found no NVIDIA driver on your system")
        if len(kv_cache_config.kv_cache_groups) > 1:
            raise ValueError("it handles one cache group")

    def names(self, request, tokens):
        size, ids = self.block_size, request.all_token_ids
        adapter = request.lora_request and request.lora_request.lora_name
        salt = None if self.flaw == "ignores_the_salt" else request.cache_salt
        start = (lambda end: end - size) if self.flaw == "hashes_each_block_alone" else lambda _: 0
        return [
            (size, salt, adapter, *ids[start(end) : end]) for end in range(size, tokens + 1, size)
        ]

    def get_num_new_matched_tokens(self, request, local):
        names = self.names(request, request.num_tokens - (self.flaw != "offers_the_last_token"))
        asked_before = request.request_id in self.hits
        pages = next((n for n, name in enumerate(names) if not self.has(request, name)), len(names))
        first = local // self.block_size
        self.hits[request.request_id] = list(enumerate(names))[first:pages]
        if asked_before and self.flaw == "a_lookup_consumes":
            return 0, False
        tokens = max(0, pages - first) * self.block_size
        return tokens, tokens > 0 and self.flaw != "offers_the_last_token"

    def update_state_after_alloc(self, request, blocks, tokens, **_):
        hit = self.hits.pop(request.request_id, [])
        if tokens or (hit and self.flaw == "loads_when_a_sibling_does"):
            table = blocks.get_block_ids()[0]
            shift = hit[0][0] if self.flaw == "forgets_the_local_hit" else 0
            self.work.loads[request.request_id] = [(it, table[n - shift]) for n, it in hit if table]

    def build_connector_meta(self, *_):
        work, self.work = self.work, Work()
        return work

    def register_kv_caches(self, caches):
        self.caches = caches

    def start_load_kv(self, *_, **__):
        work = self._get_connector_metadata()
        self.loading.append(work.loads)
        self.sending |= work.saves

    def save(self, pages):
        for name, block in pages:
            PAGES[name] = {layer: cache[block].clone() for layer, cache in self.caches.items()}

    def get_finished(self, _):
        loads = self.loading.pop(0) if len(self.loading) > 1 else {}
        for name, block in (page for pages in loads.values() for page in pages):
            for layer, cache in self.caches.items():
                cache[block] = PAGES[name][layer]
        return self.sent(loads), set(loads) if self.flaw != "never_ends_a_load" else set()


class SmallTier(Small):
    """It saves a request when that has ended."""

    def has(self, _, name):
        return name in PAGES

    def request_finished(self, request, blocks):
        tokens = request.num_computed_tokens
        tokens += self.flaw == "saves_the_last_sampled_token"
        if not request.num_output_tokens:
            if self.flaw == "crashes_on_an_abort":
                os._exit(3)
            return False, None
        pages = list(zip(self.names(request, tokens), blocks, strict=False))
        self.work.saves[request.request_id] = pages
        return self.flaw != "frees_before_its_save", None

    def sent(self, _):
        sent, self.sending = self.sending, {}
        for pages in sent.values():
            self.save(pages)
        return set() if self.flaw in ("frees_before_its_save", "never_ends_a_save") else set(sent)

    def reset_cache(self):
        if self.flaw != "ignores_a_reset":
            PAGES.clear()
        return True


class SmallHandoff(Small, SupportsHMA):
    """The prefiller holds a request's blocks until the decoder has answered."""

    def has(self, request, name):
        params = request.kv_transfer_params or {}
        if self.flaw == "trusts_params" and params.get("do_remote_prefill"):
            return len(params["pages"]) > 0 and name in PAGES
        return bool(params.get("do_remote_prefill")) and name in PAGES

    def get_num_new_matched_tokens(self, request, local):
        # The prefiller publishes its pages in the step after the request's end.
        lease = self.lease_of(request)
        if lease in PAGES and PAGES[lease] is None and PAGES.setdefault("polls", 0) < 50:
            PAGES["polls"] += 1
            return None, False
        return super().get_num_new_matched_tokens(request, local)

    def lease_of(self, request):
        return (request.kv_transfer_params or {}).get("lease")

    def update_state_after_alloc(self, request, blocks, tokens, **_):
        super().update_state_after_alloc(request, blocks, tokens)
        if tokens or self.flaw != "releases_only_after_a_load":
            RELEASED.add(self.lease_of(request))

    def request_finished_all_groups(self, request, blocks):
        if self.flaw != "releases_only_after_a_load":
            RELEASED.add(self.lease_of(request))
        if not (request.kv_transfer_params or {}).get("do_remote_decode"):
            return False, None
        names = self.names(request, request.num_computed_tokens)
        self.work.saves[request.request_id] = list(zip(names, blocks[0], strict=False))
        PAGES[request.request_id], PAGES["polls"] = None, 0
        return True, {"do_remote_prefill": True, "lease": request.request_id, "pages": blocks[0]}

    def request_finished(self, request, blocks):
        if self.flaw == "vllm_36547":
            return super().request_finished(request, blocks)
        return self.request_finished_all_groups(request, (blocks,))

    def sent(self, _):
        for lease, pages in self.sending.items():
            if PAGES[lease] is None:
                self.save(pages)
                PAGES[lease] = True
        sent = self.sending.keys() & RELEASED
        self.sending = {lease: it for lease, it in self.sending.items() if lease not in sent}
        return sent
