"""Tiny random models, a tokenizer for them, and heads trained on the spot."""

from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from selfspec.heads.learning.recipe import load_recipe
from selfspec.training.run import TrainingJob, train

VOCABULARY = 260
PAD, BOS, EOS = 256, 257, 258
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role[0] }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
}
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": ("llama", {}),
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **MIXED}),
    "qwen2_moe": ("qwen2_moe", {**EXPERTS, "shared_expert_intermediate_size": 16}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "gemma2": ("gemma2", {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, **MIXED}),
    "gemma3": ("gemma3_text", {"head_dim": 8, **MIXED}),
    "phi3": ("phi3", {"sliding_window": 8, "original_max_position_embeddings": 512}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "granite": ("granite", {"embedding_multiplier": 2.0, "logits_scaling": 0.5}),  # not listed, but passes the probe
}


def make_model(family="llama", seed=0, attention=None, **changes):
    model_type, settings = FAMILIES.get(family, (family, {}))
    tokens = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    settings = SIZES | tokens | settings | changes
    if model_type == "gpt2":
        del settings["num_key_value_heads"], settings["intermediate_size"]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **settings), attn_implementation=attention
    )
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # norms and biases start as ones and zeros, which would hide a mistake
                weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


def make_tokenizer(chat=True):
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<pad>", "<s>", "</s>", "<other>"])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "chat_template": TEMPLATE} if chat else {}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", padding_side="left", **special)


def save_model(folder, family="llama", chat=True, dtype=torch.float32, **changes):
    make_model(family, **changes).to(dtype).save_pretrained(folder)
    make_tokenizer(chat).save_pretrained(folder)
    return folder


QUICK = {"rank": 8, "answer_tokens": 48, "prompt_tokens": 400, "step_tokens": 512}


def train_adapter(model, output, tokens=300, job=None, **settings):
    recipe = load_recipe(None, tokens=tokens, **QUICK | settings)
    with (
        # The trial's timings are of no use here.
        mock.patch.multiple("selfspec.training.trial", LEAST_PROMPTS=1, NEW_TOKENS=8),
        mock.patch("selfspec.training.finishing.LEAST_HELD_OUT", 256),
        mock.patch("selfspec.training.trainer.TOKENS_PER_ROW", 96),  # QUICK's answers are short
    ):
        train(TrainingJob(str(model), output, recipe, **job or {}))
    return output


def prompts(*lengths, seed=0, device="cpu"):
    """Left-padded random prompts."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(0, 256, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": ids.masked_fill(~mask, PAD).to(device), "attention_mask": mask.long().to(device)}
