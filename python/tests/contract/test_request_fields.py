"""Every field of a vLLM request, by what it does to the KV of a token.

A field that a new release of vLLM adds fails this test. Find out whether it can change the KV of
the same tokens. If so, put it in the key (`kvrelay/vllm/_requests.py`) or refuse it. Then list it.
"""

import dataclasses

import pytest
from vllm import PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request

_REQUESTS = {
    "in the key": """
        prompt_token_ids _all_token_ids _output_token_ids all_token_ids output_token_ids
        num_prompt_tokens prompt_embeds prompt_is_token_ids cache_salt""",
    "in the key: its mrope_position_delta": "kv_transfer_params",
    "listed by their own fields": "sampling_params pooling_params lora_request mm_features",
    "neither loaded nor saved": "resumable streaming_queue",
    "never saved": "spec_token_ids",
    "only for auxiliary outputs, which are refused at start-up": "aux_objects",
    "only for caches that are refused at start-up": "replay_start",
    "where embeddings come from, and not what they are": "ec_transfer_params",
    "derived from fields in the key": """
        block_hashes _block_hasher _prompt_embeds_per_block_hashes mrope_position_delta""",
    "whether a cache is read": """
        prefix_cache_hit_limit skip_reading_prefix_cache has_failed_kv_load kv_hints""",
    "which tokens are generated": """
        max_tokens structured_output_request reasoning_ended reasoning_parser_kwargs""",
    "routing and scheduling": """
        request_id external_req_id client_index session_id priority arrival_time current_wave
        data_parallel_rank abort_immediately status stop_reason num_computed_tokens
        num_output_placeholders num_output_placeholder_steps num_stale_output_tokens
        drop_stale_output num_in_flight_tokens next_decode_eligible_step last_sched_seq
        is_prefill_chunk shared_prefix_boundary num_preemptions""",
    "telemetry": """
        events trace_headers kv_cache_report_mode num_nans_in_logits prefill_stats
        spec_decode_metrics""",
}
CLASSIFIED = {
    Request: _REQUESTS,
    EngineCoreRequest: _REQUESTS,
    SamplingParams: {
        # Its prefix_lm_len and its diffusion settings are for models that are refused at start-up.
        "holds kv_transfer_params": "extra_args",
        "whether a cache is read": """
            skip_reading_prefix_cache prompt_logprobs prompt_logprob_token_ids
            prompt_logprob_start""",
        "which tokens are generated": """
            n presence_penalty frequency_penalty repetition_penalty temperature watermarking
            _watermarking_skipped top_p top_k min_p seed stop stop_token_ids ignore_eos max_tokens
            min_tokens _eos_token_id _all_stop_token_ids _stop_token_ids_set structured_outputs
            logit_bias allowed_token_ids bad_words _bad_words_token_ids thinking_token_budget
            repetition_detection trace_decode_token_ids""",
        "what is returned": """
            logprobs logprob_token_ids flat_logprobs detokenize _detokenize_logprobs
            skip_special_tokens spaces_between_special_tokens include_stop_str_in_output
            output_kind stream_interval skip_clone output_text_buffer_length
            routed_experts_prompt_start""",
    },
    PoolingParams: {
        "in the key: its compressed_token_type_ids": "extra_kwargs",
        "whether a cache is read": "skip_reading_prefix_cache",
        "what the pooler makes of the hidden states": """
            use_activation dimensions step_tag_id returned_token_ids task requires_token_ids
            late_interaction_params late_chunking_params output_kind""",
    },
    LoRARequest: {
        "in the key": "lora_name lora_path is_3d_lora_weight tensorizer_config_dict",
        "covered by the digest of the adapter's files": "lora_int_id load_inplace",
        "a label": "base_model_name",
    },
    MultiModalFeatureSpec: {
        "in the key": "modality mm_position",
        "in the key: the identifier if it names the content, or else the data": """
            identifier mm_hash data is_metadata_only""",
        "whether a cache is read": "skip_mm_cache",
        "where a worker finds the same item's inputs": """
            encoder_input_is_fallback shm_encoder_input_source""",
    },
    PlaceholderRange: {"in the key": "offset length is_embed"},
}


def fields_of(kind):
    if kind is Request:
        return set(vars(Request("name", [1], SamplingParams(), None)))
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    return set(kind.__struct_fields__)


@pytest.mark.parametrize("kind", CLASSIFIED)
def test_every_field_is_classified(kind):
    assert fields_of(kind) - set(" ".join(CLASSIFIED[kind].values()).split()) == set()
