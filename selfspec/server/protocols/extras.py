"""Fields that other servers take, and that clients send to any: OpenAI's, Anthropic's, llama.cpp's and the like."""

# Whatever their value, these cannot make an answer wrong.
IDLE = {
    # What the provider keeps, and for how long.
    *("store", "keep_alive", "ttl", "cache_prompt", "n_cache_reuse", "id_slot", "slot_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "storage_routing", "resumption"),
    # Where and how soon a request runs, and who pays.
    *("service_tier", "priority", "speed", "inference_geo", "server_timeout_minutes", "background_options"),
    *("provider", "route", "models", "fallbacks", "fallback_credit_token", "billing_policy", "access_programs"),
    *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "use_mlock", "numa", "low_vram"),
    # Labels.
    *("request_id", "session_id", "trace", "client_metadata", "user_profile_id", "workspace_id"),
    *("betas", "anthropic_beta", "anthropic_version"),
    # Reports beside the answer, and hints at its style.
    *("usage", "diagnostics", "timings_per_token", "return_progress", "include_reasoning", "verbosity"),
    # Leave to shorten a long conversation. Here it is read whole, or refused.
    *("truncation", "context_management", "transforms", "n_keep", "num_keep"),
    # Settings of the samplers that NEUTRAL holds switched off.
    *("mirostat_tau", "mirostat_eta", "repeat_last_n", "xtc_threshold", "dynatemp_exponent", "min_keep"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "early_stopping"),
}
# These would change the answer, unless they have this value.
NEUTRAL = {
    **dict.fromkeys(("best_of", "typical_p", "tfs_z", "repeat_penalty", "length_penalty"), 1),
    **dict.fromkeys(("mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs"), 0),
    **dict.fromkeys(("n_predict", "num_predict", "top_n_sigma"), -1),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "safe_prompt", "background"), False),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "post_sampling_probs"), False),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True),
    **{name: [] for name in ("stop_token_ids", "bad_words", "functions", "plugins", "mcp_servers", "lora")},
    "grammar": "",
    "extra_body": {},
}
