"""Every field of vLLM's config that could change a token's KV, and what becomes of it.

A test fails when vLLM gains a field, so that someone decides where the new field belongs.
"""

IDENTITY = "is in the cache's identity, or finds the files that are"
LAYOUT = "changes the cache's description, which pairing and a store's names cover"
REQUEST = "acts through a request's fields, which keys cover"
REFUSED = "is refused at start-up where it would change KV"
ROUNDING = "changes KV by rounding only, as TP and the batch do"
NO_EFFECT = "does not change the KV of given tokens"
BY_FIELD = "is classified field by field"

# The newest release no longer has these.
REMOVED = """
    disable_cascade_attn user_specified_mamba_block_size mamba_cache_mode
    simple_cpu_offload_num_blocks indexer_tp_shard_min_rows
"""

CLASSIFIED = {
    "VllmConfig": {
        BY_FIELD: "model_config cache_config load_config attention_config lora_config",
        IDENTITY: "quant_config",
        REFUSED: """
            aux_output_config diffusion_config speculative_config num_hash_lookahead_tokens
            scheduler_config
        """,
        ROUNDING: """
            parallel_config device_config mamba_config kernel_config compilation_config
            optimization_level performance_mode additional_config
        """,
        NO_EFFECT: """
            offload_config engram_config watermark_config structured_outputs_config
            observability_config logging_config profiler_config kv_transfer_config
            kv_events_config ec_events_config ec_transfer_config ec_manager_config
            reasoning_config instance_id weight_transfer_config watchdog_config shutdown_timeout
            model_share_config
        """,
    },
    "ModelConfig": {
        BY_FIELD: "multimodal_config",
        IDENTITY: """
            model model_weights dtype hf_config hf_text_config hf_config_path revision
            code_revision max_model_len quantization quantization_config config_format
            hf_overrides model_class_overrides model_impl
        """,
        LAYOUT: "disable_sliding_window",
        ROUNDING: "enforce_eager disable_cascade_attn",
        NO_EFFECT: """
            runner convert tokenizer tokenizer_mode trust_remote_code seed is_submodel_config
            word_embeddings_untied_by_checkpoint allowed_local_media_path allowed_media_domains
            tokenizer_revision spec_target_max_model_len allow_deprecated_quantization
            return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay
            skip_tokenizer_init enable_prompt_embeds served_model_name hf_token generation_config
            override_generation_config masked_token_ids enable_sleep_mode
            sleep_preserve_parameter_names sleep_mode_backend sleep_mode_offload_cudagraph
            enable_nccl_comm_suspend checkpoint_prepare_on_startup enable_cumem_allocator
            logits_processors io_processor_plugin renderer_num_workers pooler_config
        """,
    },
    "CacheConfig": {
        IDENTITY: "cache_dtype sliding_window_cache_dtype",
        LAYOUT: """
            block_size kv_cache_layout sliding_window kv_cache_dtype_skip_layers
            mamba_page_size_padded skip_page_size_padded mamba_block_size mamba_cache_dtype
            mamba_ssm_cache_dtype
        """,
        REFUSED: """
            replayssm_buffer_len use_replayssm use_kda_recoverssm is_attention_free
            swa_bounded_replay
        """,
        NO_EFFECT: """
            user_specified_block_size prefix_match_unit gpu_memory_utilization
            num_gpu_blocks_override enable_prefix_caching prefix_caching_hash_algo
            prefix_cache_retention_interval enable_mamba_shared_prefix_checkpoint num_gpu_blocks
            num_cpu_blocks effective_attention_block_size kv_cache_size_tokens
            kv_cache_max_concurrency hash_block_size cache_hit_alignment_tokens
            kv_sharing_fast_prefill kv_cache_memory_bytes enable_extensible_kv_cache
            kv_offloading_size kv_offloading_backend _block_size_resolved
            _extensible_kv_cache_resolved user_specified_mamba_block_size mamba_cache_mode
            simple_cpu_offload_num_blocks
        """,
    },
    "LoadConfig": {
        IDENTITY: "load_format download_dir",
        NO_EFFECT: """
            safetensors_load_strategy safetensors_prefetch_num_threads
            safetensors_prefetch_block_size model_loader_extra_config device ignore_patterns
            use_tqdm_on_load pt_load_map_location shuffle_safetensors_files
            release_weight_page_cache
        """,
    },
    "AttentionConfig": {
        IDENTITY: "indexer_kv_dtype",
        LAYOUT: "backend backend_per_kind",
        REFUSED: "hisparse_config use_non_causal",
        ROUNDING: """
            minimax_m3_msa_decode_backend flash_attn_version
            flash_attn_max_num_splits_for_cuda_graph tokenspeed_mla_min_split_kv
            tq_max_kv_splits_for_cuda_graph use_trtllm_attention disable_flashinfer_q_quantization
            mla_prefill_backend use_prefill_query_quantization trtllm_ragged_backend
            indexer_decode_cp indexer_sparse_logits indexer_logits_dtype sparse_mla_shard_q
            sparse_mla_shard_q_mode sparse_mla_shard_q_min_tokens minimax_m3_indexer_cp
            sparse_mla_force_mqa sparse_mla_prefill_workspace_factor flex_attn_block_m
            flex_attn_block_n flex_attn_q_block_size flex_attn_kv_block_size
            flashinfer_paged_backend indexer_tp_shard_min_rows
        """,
    },
    "MultiModalConfig": {
        IDENTITY: """
            media_io_kwargs mm_processor_kwargs mm_encoder_attn_dtype video_pruning_rate
            video_pruning_method
        """,
        REQUEST: """
            enable_mm_embeds mm_processor_cache_gb mm_hasher_algorithm interleave_mm_strings
            allow_missing_mm_embeddings
        """,
        ROUNDING: """
            mm_device_do_normalize mm_encoder_tp_mode mm_encoder_attn_backend
            mm_encoder_fp8_scale_path
        """,
        NO_EFFECT: """
            language_model_only limit_per_prompt mm_processor_cache_type
            mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_only
            mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin skip_mm_profiling
            mm_tensor_ipc mm_ipc_gpu_memory_gb mm_encoder_fp8_scale_save_every_wrap
        """,
    },
    "LoRAConfig": {
        IDENTITY: """
            target_modules enable_embedding_modules enable_tower_connector_lora
            enable_moe_shared_loras
        """,
        REQUEST: "default_mm_loras enable_mixed_moe_lora_format",
        ROUNDING: "split_k_reduction fully_sharded_loras lora_dtype specialize_active_lora",
        NO_EFFECT: """
            max_lora_rank max_expert_lora_rank max_loras max_cpu_loras max_lora_cls_labels
        """,
    },
}
