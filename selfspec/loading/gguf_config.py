"""Completes the config of a GGUF file.

transformers reads a file's sizes, and leaves most else at a class's defaults. The keys are llama.cpp's.
"""

import copy
import math
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from selfspec.loading.gguf import ROPE_TENSORS, Header

# A key of the file, and the setting that it gives in the families that have it.
SETTINGS = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
BIASES = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
YARN = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
NEUTRAL = {"alpha": (0, 1), "yarn_log_multiplier": (0,), "yarn_ext_factor": (-1, 1)}  # transformers has no others
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}  # these alone do not scale queries by their head's size


def complete_config(header: Header) -> Any:
    settings = {key: value for key, value in copy.deepcopy(header.settings).items() if key != "rope_scaling"}
    usual = AutoConfig.for_model(settings["model_type"])
    config = AutoConfig.for_model(**settings | _dropped_settings(header, usual))
    ropes = getattr(config, "rope_parameters", None) or {}
    sliding = ropes.get("sliding_attention")
    if sliding:
        sliding["rope_theta"] = header.get("rope.freq_base_swa", sliding["rope_theta"])
    rope = ropes.get("full_attention", ropes)  # a sliding layer's rope is never scaled
    if rope:
        rope["rope_theta"] = header.get("rope.freq_base", rope["rope_theta"])
        if rope["rope_type"] != "proportional":  # Gemma 4's `rope_freqs` only spell that out
            _complete_rope(header, config, rope)
    return config


def _dropped_settings(header: Header, usual: Any) -> dict[str, Any]:
    kind = usual.model_type
    depth = header.get("block_count")
    found = {name: header.get(key) for key, name in SETTINGS.items()}
    found |= {name: tensor in header.sizes for name, tensor in BIASES.items()}
    pattern = header.get("attention.sliding_window_pattern")
    if pattern and isinstance(pattern, int):
        pattern = [(layer + 1) % pattern != 0 for layer in range(depth)]
    if pattern:
        found["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    settings = {name: value for name, value in found.items() if value is not None and hasattr(usual, name)}
    head_size = header.get("attention.key_length_swa") or header.get("attention.key_length")
    if head_size:
        settings["head_dim"] = head_size
    if kind in GEMMA_27B_LAYERS and head_size:
        share = header.get("embedding_length") // header.get("attention.head_count")
        settings["query_pre_attn_scalar"] = share if depth == GEMMA_27B_LAYERS[kind] else head_size
    window = header.get("attention.sliding_window")
    if window is not None and hasattr(usual, "sliding_window"):
        settings["sliding_window"] = window or None
    if "falcon" not in kind:  # the first of several parts need not hold the LM head
        settings["tie_word_embeddings"] = "output.weight" not in header.sizes
    ends = [header.metadata.get(f"tokenizer.ggml.{end}") for end in ("eos_token_id", "eot_token_id", "eom_token_id")]
    stops = [*dict.fromkeys(end for end in ends if end is not None)]
    if len(stops) > 1 and kind != "gemma4_text":
        settings["eos_token_id"] = stops
    return settings


def _complete_rope(header: Header, config: Any, rope: dict[str, Any]) -> None:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotated = header.get("rope.dimension_count")
    if rotated and (rotated < head_size or "partial_rotary_factor" in rope):
        rope["partial_rotary_factor"] = rotated / head_size
    for key, neutral in NEUTRAL.items():
        if header.get(f"rope.scaling.{key}", neutral[0]) not in neutral:
            raise _unsupported(f"rope.scaling.{key}")
    kind = header.get("rope.scaling.type", "linear")
    factor = 1.0 if kind == "none" else header.get("rope.scaling.factor") or header.get("rope.scale_linear") or 1.0
    context = config.max_position_embeddings
    strength = header.get("rope.scaling.attn_factor", 1.0)
    original = {"original_max_position_embeddings": header.get("rope.scaling.original_context_length", context)}
    divisors, short, long = (header.ropes.get(name) for name in ROPE_TENSORS)
    if short and long:
        rope |= _by_divisors(short, long, header.get("rope.scaling.attn_factor")) | original
        rope["factor"] = context / rope["original_max_position_embeddings"]
    elif kind == "yarn" and not divisors:
        rope |= {"rope_type": "yarn", "factor": factor, **original}
        for key, name in YARN.items():
            value = header.get(f"rope.scaling.{key}")
            if value:
                rope[name] = value
        if strength != 1:
            rope["attention_factor"] = strength * rope.get("attention_factor", 1 + 0.1 * math.log(factor))
    elif kind not in ("linear", "none") or short or long:
        raise _unsupported(f"rope scaling of the kind {kind}")
    elif divisors or strength != 1:
        divisors = [factor * divisor for divisor in divisors or [1.0] * ((rotated or head_size) // 2)]
        general = _by_divisors(divisors, divisors, strength) | {"original_max_position_embeddings": context}
        llama3 = _as_llama3(config, rope, divisors) if strength == 1 else None
        rope |= llama3 or general
    elif factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}


def _by_divisors(short: list[float], long: list[float], strength: float | None) -> dict[str, Any]:
    """LongRoPE divides each frequency by a number of its own, so it can express any fixed scaling."""
    scaling = {"rope_type": "longrope", "short_factor": short, "long_factor": long}
    return scaling | {"factor": 1.0, "attention_factor": strength}


def _as_llama3(config: Any, rope: dict[str, Any], divisors: list[float]) -> dict[str, Any] | None:
    """Returns the settings of Llama 3.1 and 3.2, if they give these divisors.

    Unlike LongRoPE they suit every fast path.
    """
    if "full_attention" in config.rope_parameters:
        return None
    scaling = LLAMA3 | {"factor": max(divisors), "original_max_position_embeddings": 8192}
    trial = copy.copy(config)
    trial.rope_parameters = rope | scaling
    scaled = ROPE_INIT_FUNCTIONS["llama3"](trial, "cpu")[0]
    wanted = rope["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors)) / torch.tensor(divisors)
    return scaling if scaled.shape == wanted.shape and torch.allclose(scaled, wanted, rtol=1e-5, atol=0) else None


def _unsupported(what: str) -> ValueError:
    return ValueError(f"it has {what}, which transformers cannot apply. Load the safetensors from which it was made.")
