"""Checks that the installed SGLang has what the adapter relies on."""

import importlib.metadata
import inspect
import logging
import pkgutil

from kvrelay import Error

TESTED = "1.0.1"
_LINKER = "mem_cache.unified_cache.unified_cache_linker"
# The names in each module or class under `sglang.srt`. A function has its first parameters.
RELIED_ON = {
    f"{_LINKER}:UnifiedCacheLinker": """
        submit_lookup(self,rid,transfers) select_prefetch_path(self,result,num_pages)
        offload(self,transfers,session_id) num_completed_offloads pop_completed_offload
        prefetch_async_lookup supported_load_modes""",
    f"{_LINKER}:UnifiedCacheLinkerWrapper": """
        prefetch(self,req) check_prefetch_events(self) _offload_node(self,node_id,transfers)
        publish_inserted_kv(self,node_id)""",
    f"{_LINKER}:_PendingOffload": "lock_node_id lock_params publish_node_ids queued_at",
    "mem_cache.unified_radix_cache:UnifiedRadixCache": """
        _linker_offload_skip_prefix(self,req,token_ids) path_device_indices(self,node)
        inc_lock_ref dec_lock_ref root_node_handle""",
    "mem_cache.unified_cache.unified_tree_core_interface:UnifiedTreeCoreInterface": """
        collect_path_info get_component_device_value""",
    "mem_cache.unified_cache.component_type:ComponentType": "FULL SWA MAMBA",
    "mem_cache.hicache_storage:PoolName": "KV SWA MAMBA",
    "mem_cache.cache_init_params:CacheInitParams": """
        swa_retain_window attn_tp_cache_group is_eagle mtp_draft_device_pools
        sidecar_draft_device_pools swa_gates_prefix_match decoder_swa_bounded_replay
        request_mamba_only attn_cp_size""",
    "mem_cache.memory_pool": "MHATokenToKVPool MLATokenToKVPool HybridLinearKVPool",
    "mem_cache.memory_pool:MambaPool": "_slot_siblings",
    "mem_cache.swa_memory_pool": "SWAKVPool",
    "managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor": """
        _flush_prefill(self,batch,stream_reqs,kv_ops)""",
    "managers.scheduler_components.request_retirer": "run_release_ops",
    "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager": """
        _observe_weight_load(self,source)""",
    "model_executor.model_runner_components.weight_updater:WeightUpdater": """
        begin_weight_update(self)""",
    "runtime_context": """
        attention_backends get_disagg
        get_exec get_lora get_mm get_model get_parallel get_serving process_model_config""",
}


def failures() -> list[str]:
    found = []
    for place, entries in RELIED_ON.items():
        for entry in entries.split():
            name, _, wanted = entry.rstrip(")").partition("(")
            path = f"sglang.srt.{place}{'.' if ':' in place else ':'}{name}"
            try:
                thing = pkgutil.resolve_name(path)
            except (ImportError, AttributeError):
                found.append(f"{path} is missing")
                continue
            if wanted and not ",".join(inspect.signature(thing).parameters).startswith(wanted):
                found.append(f"{path} no longer takes ({wanted})")
    return found


def check() -> None:
    try:
        version = importlib.metadata.version("sglang")
    except importlib.metadata.PackageNotFoundError:
        raise Error("kvrelay.sglang needs SGLang, which is not installed") from None
    if found := failures():
        raise Error(f"kvrelay cannot run in SGLang {version}: {'; '.join(found)}")
    if version != TESTED:
        logging.getLogger(__name__).warning(
            "kvrelay has been tested in SGLang %s, and this is %s", TESTED, version
        )
