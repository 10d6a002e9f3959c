"""Each name of vLLM's that the plugin relies on, for `probes.py` to check at start-up.

A key is a module below `vllm`, or `module:Class`. Its value lists names in that module or class:

- `name` is any attribute, or a field of the class's instances.
- `name(a,b)` takes exactly these parameters. vLLM calls the connector's hooks with them.
- `name(a,b,...)` takes these first, and has defaults for any others.

`tests/contract/test_probes.py` fails if the plugin uses a name that is not listed here.
"""

Names = dict[str, str]

_CONNECTORS = "distributed.kv_transfer.kv_connector"
_BASE = f"{_CONNECTORS}.v1.base"
_HOOKS = f"{_BASE}:KVConnectorBase_V1"
_CHECKSUMS = "distributed.kv_transfer.kv_checksum.checksum"
_MULTI = f"{_CONNECTORS}.v1.multi_connector:MultiConnector"
_MANAGERS = "v1.core.single_type_kv_cache_manager"
_SPECS = "v1.kv_cache_interface"

_CONNECTOR_INTERFACE: Names = {
    "distributed.kv_transfer": "get_kv_transfer_group(...)",
    f"{_CONNECTORS}.factory:KVConnectorFactory": (
        "_registry register_connector(name,module_path,class_name,...)"
    ),
    _BASE: "KVConnectorHandshakeMetadata KVConnectorMetadata KVConnectorWorkerMetadata",
    _HOOKS: """
        __init__(vllm_config,role,kv_cache_config) _vllm_config _kv_transfer_config _kv_cache_config
        get_required_kvcache_layout(vllm_config) register_kv_caches(kv_caches)
        get_handshake_metadata() set_xfer_handshake_metadata_pp_aware(metadata) shutdown()
        on_new_request(request) get_num_new_matched_tokens(request,num_computed_tokens)
        update_state_after_alloc(request,blocks,num_external_tokens)
        build_connector_meta(scheduler_output) update_connector_output(connector_output)
        request_finished(request,block_ids) has_pending_push_work() has_pending_block_frees()
        reset_cache() take_events() get_kv_connector_stats() build_kv_connector_stats(data)
        build_prom_metrics(vllm_config,metric_types,labelnames,per_engine_labelvalues)
        bind_connector_metadata(connector_metadata) has_connector_metadata(...)
        start_load_kv(forward_context,kwargs) wait_for_layer_load(layer_name)
        save_kv_layer(layer_name,kv_layer,attn_metadata,kwargs) wait_for_save()
        get_transfer_results(finished_req_ids) get_block_ids_with_load_errors()
        build_connector_worker_meta()""",
    f"{_BASE}:SupportsHMA": "request_finished_all_groups(request,block_ids)",
    f"{_BASE}:KVConnectorTransferResults": "finished_recving failed_recving",
    f"{_CONNECTORS}.v1.metrics:KVConnectorStats": (
        "data reset() is_empty() aggregate(other) reduce()"
    ),
    f"{_CONNECTORS}.v1.metrics:KVConnectorPromMetrics": (
        "_labelnames per_engine_labelvalues observe(transfer_stats_data,engine_idx)"
    ),
    _MULTI: "sub_connectors _get_connector_classes_and_configs(vllm_config,...)",
    "distributed.kv_events": "AllBlocksCleared",
    "distributed.kv_events:BlockRemoved": "block_hashes medium group_idx",
    "distributed.kv_events:BlockStored": """
        block_hashes parent_block_hash token_ids block_size lora_id lora_name medium extra_keys
        group_idx kv_cache_spec_kind kv_cache_spec_sliding_window""",
    "logger": "init_logger(name,...)",
    "logger:_VllmLogger": "info_once warning_once",
}

_SCHEDULER: Names = {
    "v1.engine:EngineCoreOutputs": "scheduler_stats",
    "v1.engine:EngineCoreRequestType": "WAKEUP",
    "v1.engine.core:EngineCore": "model_executor scheduler _idle_state_callbacks",
    "v1.engine.core:EngineCoreProc": "input_queue output_queue",
    "v1.executor.abstract:Executor": "collective_rpc(method,timeout,args,...)",
    "v1.core.sched.scheduler:Scheduler": (
        "vllm_config connector kv_cache_manager grammar_compile_error_reqs pause_state "
        "recompute_kv_load_failures make_stats(spec_decoding_stats,kv_connector_stats,...)"
    ),
    "v1.core.sched.interface:PauseState": "UNPAUSED",
    "v1.core.sched.output:SchedulerOutput": """
        num_scheduled_tokens scheduled_spec_decode_tokens preempted_req_ids
        kv_connector_block_state kv_cache_block_copies""",
    "v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads",
    "v1.outputs:KVConnectorOutput": "finished_recving invalid_block_ids kv_connector_worker_meta",
    "v1.core.kv_cache_manager:KVCacheManager": (
        "block_pool coordinator enable_caching allocate_slots get_block_ids(request_id,...)"
    ),
    "v1.core.kv_cache_coordinator:KVCacheCoordinator": "single_type_managers",
    f"{_MANAGERS}:SingleTypeKVCacheManager": "num_cached_block req_to_blocks",
    "v1.core.block_pool:BlockPool": """
        blocks null_block hash_block_size enable_kv_cache_events touch(blocks,...)
        free_blocks(ordered_blocks,...) evict_blocks(block_ids,...) get_num_free_blocks(...)
        get_new_blocks(num_blocks,...)""",
    "v1.core.kv_cache_utils:KVCacheBlock": "block_id block_hash",
    "v1.core.kv_cache_utils": """
        get_block_hash maybe_convert_block_hash to_event_extra_keys
        KVCacheBlockCopy(src_block_id,dst_block_id,...)
        generate_block_hash_extra_keys(request,start_token_idx,end_token_idx,start_mm_idx,...)""",
}

_REQUESTS: Names = {
    "v1.request:Request": """
        request_id status resumable kv_transfer_params sampling_params pooling_params max_tokens
        structured_output_request prompt_token_ids prompt_embeds prompt_is_token_ids _all_token_ids
        all_token_ids output_token_ids cache_salt lora_request mm_features num_tokens
        num_prompt_tokens num_computed_tokens num_in_flight_tokens num_preemptions prefill_stats
        block_hashes _block_hasher update_block_hashes(...)""",
    "v1.request:RequestStatus": """
        WAITING WAITING_FOR_REMOTE_KVS PREEMPTED
        FINISHED_STOPPED FINISHED_LENGTH_CAPPED FINISHED_REPETITION""",
    "v1.metrics.stats:PrefillStats": """
        num_local_cached_tokens
        set(num_prompt_tokens,num_local_cached_tokens,num_external_cached_tokens,...)""",
    "sampling_params:SamplingParams": """
        allowed_token_ids min_tokens logit_bias bad_words _bad_words_token_ids structured_outputs
        thinking_token_budget""",
    "pooling_params:PoolingParams": "extra_kwargs",
    "lora.request:LoRARequest": "lora_name lora_path lora_int_id is_3d_lora_weight adapter_id name",
    "multimodal.inputs": """
        MultiModalFeatureSpec(data,modality,identifier,mm_position,...)
        PlaceholderRange(offset,length,...)""",
    "multimodal.inputs:MultiModalFeatureSpec": "data modality identifier mm_position mm_hash",
    "multimodal.inputs:PlaceholderRange": "offset length is_embed",
    "multimodal.inputs:MultiModalKwargsItem": "get_data(...)",
    "multimodal.hasher:MultiModalHasher": "hash_kwargs(algorithm,...)",
    "multimodal.processing.inputs": "",
    "distributed.ec_transfer.ec_connector.utils:PlaceholderMetadataResolver": (
        "__init__(model_config,...) fields_for(modality,...)"
    ),
    f"{_CONNECTORS}.utils": "",
}

_CACHE: Names = {
    f"{_SPECS}:KVCacheConfig": "num_blocks kv_cache_groups",
    f"{_SPECS}:AttentionSpec": """
        num_kv_heads head_size head_size_v kv_quant_mode max_tp_shards tokens_per_state""",
    f"{_SPECS}:KVQuantMode": "NONE FP8_PER_TENSOR",
    f"{_SPECS}:MambaSpec": "shapes dtypes mamba_type tp_replicated state_content_size_bytes",
    "model_executor.layers.attention": "PrefillPrefixLMAttention",
    "model_executor.layers.attention:Attention": "impl kv_cache kv_cache_dtype",
    "model_executor.layers.attention_layer_base:AttentionLayerBase": "get_attn_backend(...)",
    "model_executor.layers.mamba.mamba_utils": "is_conv_state_dim_first(...)",
    "model_executor.parameter:SharedWeightParameter": "partitions",
    "v1.attention.backend:AttentionBackend": "get_name(...) forward_includes_kv_cache_update",
    "v1.attention.backends.cpu_attn": (
        "_get_attn_isa(dtype,block_size,head_size,kv_cache_dtype,...)"
    ),
    "utils.deep_gemm": "",
}

_CONFIG: Names = {
    "config:VllmConfig": """
        attention_config aux_output_config cache_config compilation_config device_config
        kv_transfer_config load_config lora_config model_config parallel_config scheduler_config
        speculative_config num_prefill_lookahead_tokens num_speculative_tokens""",
    "config:AttentionConfig": "indexer_kv_dtype use_non_causal",
    "config:AuxOutputConfig": "enabled",
    "config:CacheConfig": "block_size cache_dtype enable_prefix_caching",
    "config:CompilationConfig": "static_forward_context",
    "config:DeviceConfig": "device_type",
    "config.kv_transfer:KVTransferConfig": """
        kv_connector kv_connector_extra_config kv_role engine_id kv_buffer_device
        kv_load_failure_policy""",
    "config:LoadConfig": "download_dir load_format",
    "config:LoRAConfig": "target_modules enable_tower_connector_lora",
    "config:ModelConfig": """
        model model_weights model_impl revision code_revision dtype quantization quantization_config
        hf_config hf_text_config hf_config_path hf_overrides model_arch_config multimodal_config
        max_model_len enable_sleep_mode is_diffusion use_mla uses_mrope get_vocab_size(...)
        get_total_num_kv_heads(...)""",
    "config.model_arch:ModelArchitectureConfig": "total_num_kv_heads per_layer_overrides",
    "config:MultiModalConfig": """
        allow_missing_mm_embeddings mm_processor_cache_gb media_io_kwargs mm_processor_kwargs
        mm_encoder_attn_dtype video_pruning_rate""",
    "config:ParallelConfig": """
        rank world_size tensor_parallel_size pipeline_parallel_size data_parallel_index
        decode_context_parallel_size prefill_context_parallel_size cp_kv_cache_interleave_size
        distributed_executor_backend""",
    "config:SchedulerConfig": "scheduler_cls",
    "config:SpeculativeConfig": "method code_revision draft_model_config draft_load_config",
}

ALWAYS: Names = _CONNECTOR_INTERFACE | _SCHEDULER | _REQUESTS | _CACHE | _CONFIG

SINCE: dict[tuple[int, int], Names] = {
    (0, 32): {
        _HOOKS: "get_external_cache_hit_sources(request,num_external_tokens)",
        "config:LoRAConfig": "enable_moe_shared_loras",
        "config:ModelConfig": "model_class_overrides",
        "config:MultiModalConfig": "video_pruning_method",
        "config:SpeculativeConfig": "kv_cache_dtype",
        "v1.metrics.cache_hit_source:CacheHitSource": "P2P HOST DISK EXTERNAL_UNSPECIFIED",
    },
    (0, 33): {
        _HOOKS: "unregister_kv_caches()",
        "config:VllmConfig": "num_hash_lookahead_tokens",
        "distributed.kv_events:BlockStored": "lookahead_token_ids",
        "outputs:RequestError": "code message",
        "utils.deep_gemm": "mqa_logits_use_mx_scales(...)",
        "v1.core.kv_cache_utils": "generate_lookahead_block_hash_extra_keys",
    },
    (0, 34): {
        _HOOKS: """
            may_load_async(request) kv_cache_access(kv_transfer_config)
            supports_lookahead_block_hashes(kv_transfer_config)""",
        "config.kv_transfer:KVCacheAccess": "IN_PROCESS REGISTERS",
        "config:SpeculativeConfig": "custom_method speculator_config",
        "v1.request:Request": "skip_reading_external_kv prefix_cache_hit_limit",
    },
    (0, 35): {
        _HOOKS: "supports_transfer_polling",
        f"{_CONNECTORS}.utils": (
            "get_transferred_mrope_position_delta(vllm_config,sampling_params,...)"
        ),
        "config:LoRAConfig": "enable_embedding_modules",
        "multimodal.inputs:MultiModalFeatureSpec": "is_metadata_only",
        "multimodal.processing.inputs": "_MM_HASH_TAG_UUID",
        "v1.worker.gpu.spec_decode.speculator_config:SpeculatorConfig": (
            "draft_kv_depends_on_lookahead"
        ),
        f"{_SPECS}:KVCacheGroup": """
            kv_cache_specs manager_cls manager_config block_size dcp_sharded host_resident
            enable_kv_transfer prefix_cacheable prefix_replay_tokens""",
        f"{_SPECS}:ManagerConfig": "params",
        f"{_MANAGERS}:DFlashSlidingWindowManager": "tail_tokens",
        f"{_MANAGERS}:SlidingWindowManager.Params": "sliding_window extra_retained_tokens",
        f"{_MANAGERS}:ChunkedLocalAttentionManager.Params": "attention_chunk_size",
    },
    (0, 36): {
        _MULTI: "_range_load",
        "config:CacheConfig": "sliding_window_cache_dtype",
        "config.kv_transfer:KVTransferConfig": "enable_kv_checksum",
        f"{_CHECKSUMS}:KVChecksumBlocks": "groups num_tokens",
        f"{_CHECKSUMS}:KVChecksumScheduled": "reqs_to_send reqs_to_recv",
        "v1.core.sched.output:SchedulerOutput": "kv_checksum_scheduled",
        "v1.request:Request": "has_failed_kv_load",
        "model_executor.layers.mamba.mamba_utils:ConvComponentSpec": "parts",
        f"{_SPECS}:MambaSpec": "component_specs component_alignment",
    },
}
"""What the plugin does without in older releases, by the first release that has it.

The plugin looks for each of these, and takes the older way if it is missing. In a later release
that has only renamed one, the older way would be wrong, so there it is required.
"""
