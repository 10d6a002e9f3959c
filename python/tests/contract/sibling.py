"""Another project's connector, to stand beside kvrelay's under vLLM's own MultiConnector.

It has every prompt up to `tokens`, since it makes the KV with the model's own layers.
"""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvrelay.vllm._harness.layers import prefix_hashes
from kvrelay.vllm._internals.callers import calling_model_runner


def sibling(kind="Sibling", **settings):
    """Its settings, each of which may be left out:

    - `tokens`: how many of each prompt it has.
    - `sync`: it loads in the request's first step.
    - `fails_from`: the index of the first block that its first load spoils.
    - `cuts`: the tokens that it takes off the end of a prompt that is to be handed off.
    - `layout`: the layout that it requires.
    - `params`: its `kv_transfer_params` for each finished request.
    """
    return {
        "kv_connector": kind,
        "kv_connector_module_path": __name__,
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    }


class Greeting(KVConnectorHandshakeMetadata):
    pass


@dataclass
class Loads(KVConnectorMetadata):
    loads: list = field(default_factory=list)


class SiblingWithoutHma(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.settings = dict(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self.is_stalled = False
        self.greetings = None
        self._next, self._ends, self._loads, self._spoilt = Loads(), {}, [], set()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config):
        return vllm_config.kv_transfer_config.kv_connector_extra_config.get("layout")

    def get_handshake_metadata(self):
        return Greeting()

    def set_xfer_handshake_metadata_pp_aware(self, metadata):
        self.greetings = metadata

    def on_new_request(self, request):
        if cuts := self.settings.get("cuts"):
            del request.prompt_token_ids[-cuts:], request._all_token_ids[-cuts:]
            request.num_prompt_tokens -= cuts
            request.block_hashes.clear()
            request.update_block_hashes()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        end = self._ends[request.request_id] = min(
            self.settings.get("tokens", 0), request.num_tokens - 1
        )
        external = max(0, end - num_computed_tokens)
        return external, external > 0 and not self.settings.get("sync")

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            name = request.request_id
            hashes = prefix_hashes(request, request.all_token_ids[: self._ends[name]])
            fails_from = self.settings.get("fails_from")
            self._next.loads.append((name, blocks.get_block_ids(), hashes, fails_from))
            if fails_from is not None:
                self.settings["tokens"] = 0

    def build_connector_meta(self, scheduler_output):
        loads, self._next = self._next, Loads()
        return loads

    def request_finished(self, request, block_ids):
        return False, self.settings.get("params")

    def register_kv_caches(self, kv_caches):
        self._rank = calling_model_runner()

    def start_load_kv(self, forward_context, **kwargs):
        self._loads += self._get_connector_metadata().loads
        rank = self._rank
        for _, tables, hashes, _ in [] if self.is_stalled else self._loads:
            for group, table in zip(rank.groups, tables, strict=True):
                for name in group.specs:
                    rank.layers[name].forward(
                        name, rank.tensors[name], rank.place, table, group.block_size, hashes, 0
                    )
        if not self.settings.get("sync"):
            self._spoil()

    def finish_forward(self):
        # Only now, since the harness's model, unlike a real one, stops at wrong KV.
        self._spoil()

    def _spoil(self):
        for _, tables, _, fails_from in self._loads:
            if fails_from is not None:
                self._spoilt.update(tables[0][fails_from:])
        self._rank.fill(self._spoilt, 1)

    def get_transfer_results(self, finished_req_ids):
        results = KVConnectorTransferResults()
        if not self.is_stalled:
            if not self.settings.get("sync"):
                results.finished_recving.update(name for name, *_ in self._loads)
            self._loads = []
        return results

    def get_block_ids_with_load_errors(self):
        spoilt, self._spoilt = self._spoilt, set()
        return spoilt

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def wait_for_save(self):
        pass


class Sibling(SiblingWithoutHma, SupportsHMA):
    def request_finished_all_groups(self, request, block_ids):
        return self.request_finished(request, block_ids)


class NixlLookalike(Sibling):
    """vLLM's `NixlConnector` needs a library that these tests do not have."""
