"""A tiny random model of any family in transformers, made by shrinking its default config."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from tests.tiny import make_tokenizer

VOCABULARY, LAYERS = 260, 4
TOKENS = {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
LARGEST = 30_000_000  # parameters; more means that a size was missed
NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    512: "max_position_embeddings n_positions n_ctx max_seq_len original_max_position_embeddings max_target_positions",
    64: "mamba_d_ssm attention_hidden_size ngram_vocab_size_base",
    48: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size intermediate_size_mlp dff d_inner
        dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size feed_forward_size dim_ff
        shared_intermediate_size""",
    32: """hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim embedding_dim lru_width embed_dim
        input_embedding_size output_embedding_size dim_model_base ple_embed_dim""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank
        moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank o_lora_rank qk_head_dim
        mamba_d_head mamba_head_dim mamba_headdim mamba_d_state state_size ssm_state_size router_hidden_size
        linear_value_head_dim index_head_dim indexer_head_dim global_head_dim mamba_chunk_size chunk_size""",
    8: """head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim swa_head_dim kv_channels d_head dim_head
        linear_key_head_dim linear_head_dim sliding_window sliding_window_size window_size attention_window_size
        attention_chunk_size local_attention_window_len hidden_size_per_layer_input laurel_rank hc_lowrank
        adapter_rank time_step_rank mamba_dt_rank floor_scale query_pre_attn_scalar""",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers
        num_blocks num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads rotary_dim
        encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads mamba_n_heads
        mamba_num_heads index_n_heads indexer_n_heads num_experts n_routed_experts num_local_experts moe_num_experts
        zero_expert_num""",
    2: """num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok
        moe_topk moe_top_k moe_k top_k_experts num_query_groups num_kv_shared_layers attn_layer_period depth""",
    1: "n_group topk_group n_groups first_k_dense_replace attn_layer_offset",
}
SMALL = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
LINEAR = ["linear_attention", "full_attention"] * 2
QUARTER_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0]}
# What shrinking alone does not get right, by the model type of the text config.
SPECIAL = {
    "bailing_hybrid": {"head_dim": 8, "linear_head_dim": 8, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"sliding_window": 512},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 259}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 8, "num_res_blocks": 1},
    "falcon_h1": {"mamba_d_head": 16, "lm_head_multiplier": 0.7, "embedding_multiplier": 2.0},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2, "head_dim": 8},
    "rwkv": {"attention_hidden_size": 32},
    "zamba2": {"attention_head_dim": 16, "n_mamba_heads": 4, "hybrid_layer_ids": [1, 3]},
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": LINEAR, "embedding_multiplier": 2.0, "residual_multiplier": 0.7},
    "lfm2": {"layer_types": ["conv", "full_attention", "full_attention", "conv"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "full_attention", "conv"], "num_dense_layers": 1},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "qwen3_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "qwen3_5_text": {"rope_parameters": QUARTER_ROPE},
    "qwen3_5_moe_text": {"rope_parameters": QUARTER_ROPE},
}


def small_settings(default: PreTrainedConfig) -> dict:
    settings, depth = {}, getattr(default, "num_hidden_layers", None) if not default.sub_configs else None
    for name, value in vars(default).items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = small_settings(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif name in SMALL and type(value) is int and value > 0:
            settings[name] = SMALL[name] if name.endswith(("_size", "_dim")) else min(value, SMALL[name])
        elif isinstance(value, list) and len(value) == depth:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            settings[name] = [SMALL[name]] * LAYERS if name in SMALL else (kinds * LAYERS)[:LAYERS]
        elif name in TOKENS:
            settings[name] = TOKENS[name]
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings:  # latent attention has a key for every head, and derives its head size
        settings |= {"num_key_value_heads": SMALL["num_attention_heads"]}
    return settings | SPECIAL.get(default.model_type, {})


def small_config(model_type: str, outer: dict | None = None, **changes) -> PreTrainedConfig:
    """`changes` are for the text model, wherever its config lies, and `outer` for a wrapper."""
    default = AutoConfig.for_model(model_type)
    settings = small_settings(default)
    settings.get("text_config", settings).update(changes)
    for name, value in (outer or {}).items():
        settings[name] = settings[name] | value if isinstance(value, dict) else value
    return type(default)(**settings)


def small_model(model_type: str, seed: int = 0, **changes):
    """Of the class that real checkpoints are saved from: a multimodal one, where the config is."""
    config = small_config(model_type, **changes)
    is_wrapper = "text_config" in config.sub_configs and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    build = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)] if is_wrapper else AutoModelForCausalLM.from_config
    with torch.device("meta"):
        if (size := build(config).num_parameters()) > LARGEST:
            raise ValueError(f"It still has {size} parameters.")
    torch.manual_seed(seed)
    model = build(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):  # slow decay, so that an old mistake in a state still shows
                weight.normal_(-1.5, 0.5)
            elif weight.ndim > 1:
                weight.normal_(0, 0.5 if "conv" in name and weight.shape[1] == 1 else 0.15)
            else:  # norms and biases start as ones and zeros, which would hide a mistake
                weight.add_(0.1 * torch.randn_like(weight))
    return model


def save_small(folder, model_type: str, dtype=torch.float32, **changes):
    """Returns what stock transformers loads from the folder, in float32."""
    model = small_model(model_type, **changes)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype=torch.float32)
