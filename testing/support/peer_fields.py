"""The names of the request fields in vLLM 0.36.0 and SGLang 1.0.1, which are too large to install for tests."""

PEER_FIELDS = {
    "chat": """
        add_generation_prompt add_special_tokens allowed_token_ids bad_words bootstrap_host bootstrap_port
        bootstrap_room cache_salt chat_template chat_template_kwargs continue_final_message custom_logit_processor
        custom_params disagg_prefill_dp_rank doc_split_options documents ebnf ec_transfer_params echo extra_key
        frequency_penalty ignore_eos images_config include_reasoning include_stop_str_in_output input_ids
        kv_transfer_params length_penalty logit_bias logprob_token_ids logprobs lora_path max_completion_tokens
        max_dynamic_patch max_tokens media_io_kwargs messages min_dynamic_patch min_p min_tokens mm_payload
        mm_processor_kwargs model n no_stop_trim parallel_tool_calls presence_penalty priority prompt_logprobs
        reasoning_effort regex repetition_detection repetition_penalty request_id response_format
        return_cached_tokens_details return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask
        return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs_b64 return_hidden_states
        return_input_ids_in_sglext return_meta_info return_mm_kwargs return_output_ids_in_sglext return_prompt_text
        return_prompt_token_ids return_routed_experts return_sampling_mask return_spec_tokens_details return_token_ids
        return_token_offsets return_tokens_as_token_ids return_weight_versions rid routed_dp_rank
        routed_experts_prompt_start routed_experts_start_len sampling_logprobs_mode seed separate_reasoning session_id
        session_params skip_special_tokens spaces_between_special_tokens stop stop_regex stop_token_ids stream
        stream_interval stream_options stream_reasoning structured_outputs task temperature thinking
        thinking_token_budget tool_choice tools top_k top_logprobs top_p truncate_prompt_tokens truncation_side
        use_audio_in_video use_beam_search user video_config vllm_xargs watermark watermarking
    """,
    "completions": """
        add_special_tokens allowed_token_ids bad_words best_of bootstrap_host bootstrap_port bootstrap_room cache_salt
        custom_labels custom_logit_processor custom_params disagg_prefill_dp_rank ebnf ec_transfer_params echo
        extra_key frequency_penalty ignore_eos images_config include_stop_str_in_output json_schema kv_transfer_params
        length_penalty logit_bias logprob_token_ids logprobs lora_path max_tokens min_p min_tokens mm_payload
        mm_processor_kwargs model n no_stop_trim presence_penalty priority prompt prompt_embeds prompt_logprobs regex
        repetition_detection repetition_penalty request_id response_format return_cached_tokens_details
        return_hidden_states return_mm_kwargs return_routed_experts return_spec_tokens_details return_token_ids
        return_token_offsets return_tokens_as_token_ids return_weight_versions rid routed_dp_rank
        routed_experts_prompt_start routed_experts_start_len seed session_id session_params skip_special_tokens
        spaces_between_special_tokens stop stop_regex stop_token_ids stream stream_interval stream_options
        structured_outputs suffix temperature thinking_token_budget top_k top_p truncate_prompt_tokens truncation_side
        use_beam_search user vllm_xargs watermark watermarking
    """,
    "responses": """
        background bootstrap_host bootstrap_port bootstrap_room cache_salt chat_template_kwargs disagg_prefill_dp_rank
        ec_transfer_params enable_response_messages extra_key frequency_penalty ignore_eos include include_reasoning
        include_stop_str_in_output input instructions kv_transfer_params logit_bias max_output_tokens max_tool_calls
        media_io_kwargs metadata min_p min_tokens mm_payload mm_processor_kwargs model parallel_tool_calls
        presence_penalty previous_input_messages previous_response_id priority prompt prompt_cache_key
        prompt_cache_options prompt_cache_retention reasoning repetition_penalty request_id return_mm_kwargs
        routed_dp_rank safety_identifier seed service_tier session_id skip_special_tokens
        spaces_between_special_tokens stop stop_token_ids store stream structured_outputs temperature text
        thinking_token_budget tool_choice tools top_k top_logprobs top_p truncation user vllm_xargs watermarking
    """,
    "messages": """
        betas bootstrap_host bootstrap_port bootstrap_room cache_salt chat_template_kwargs disagg_prefill_dp_rank
        ec_transfer_params kv_transfer_params max_tokens messages metadata min_tokens mm_payload model output_config
        return_mm_kwargs routed_dp_rank stop_sequences stream system temperature thinking tool_choice tools top_k
        top_p vllm_xargs watermarking
    """,
    "tokenize": """
        add_generation_prompt add_special_tokens chat_template chat_template_kwargs continue_final_message documents
        media_io_kwargs messages mm_processor_kwargs model prompt reasoning_effort response_format return_token_strs
        tool_choice tools
    """,
    "detokenize": """
        model skip_special_tokens tokens
    """,
    "generate": """
        audio_data background bidir_prefix_len bootstrap_host bootstrap_pair_key bootstrap_port bootstrap_room
        cache_salt conversation_id custom_labels custom_logit_processor decision_layout decode_tp_size
        disagg_prefill_dp_rank encoder_handoff encoder_urls external_trace_header extra_key http_worker_ipc image_data
        image_max_dynamic_patch images_config input_embeds input_ids kv_hints log_metrics logprob_start_len lora_id
        lora_path max_dynamic_patch max_thinking_tokens min_dynamic_patch mm_content_hashes mm_hashes
        mm_processor_kwargs mm_routing_labels modalities multi_item_delimiter_indices need_wait_for_mm_inputs no_logs
        num_items_assigned positional_embed_overrides priority received_time require_reasoning return_bytes
        return_entropy return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask
        return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs return_flat_raw_top_logprobs_b64
        return_hidden_states return_indexer_topk return_logprob return_prompt_token_ids return_routed_experts
        return_sampling_mask return_text_in_logprobs rid routed_dp_rank routed_experts_start_len routing_key
        sampling_logprobs_mode sampling_params session_id session_params stream text token_ids_logprob
        token_ids_logprob_rows token_indices_to_pool top_logprobs_num use_audio_in_video video_config video_data
        video_max_dynamic_patch watermark
    """,
    "sampling_params": """
        beam_width custom_params ebnf ebnf_full_assistant frequency_penalty ignore_eos is_normalized json_schema
        logit_bias max_new_tokens min_new_tokens min_p n no_stop_trim presence_penalty regex repetition_penalty
        sampling_seed skip_special_tokens spaces_between_special_tokens stop stop_regex stop_regex_max_len
        stop_regex_strs stop_str_max_len stop_strs stop_token_ids stream_interval structural_tag temperature top_k
        top_p watermark
    """,
    "session_params": """
        drop_previous_output id offset replace rid share_history
    """,
    "stream_options": """
        continuous_usage_stats include_internal_content include_usage
    """,
    "open_session": """
        capacity_of_str_len http_worker_ipc rid session_id streaming timeout
    """,
    "close_session": """
        http_worker_ipc rid session_id
    """,
    "abort_request": """
        abort_all abort_message finished_reason from_non_owner http_worker_ipc prefill_weight_versions rid
        weight_versions
    """,
}
