"""The folder that vLLM and SGLang load."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from transformers import LlamaConfig

from selfspec.exports.head import StandaloneHead, Stored
from selfspec.heads.eagle3 import EPSILON


def folder_files(head: StandaloneHead) -> dict[str, bytes]:
    tensors = dict(head.tensors)
    if not head.has_every_token:
        tensors["d2t"] = head.tokens - torch.arange(len(head.tokens))
        tensors["t2d"] = torch.zeros(head.config.vocab_size, dtype=torch.bool).index_fill_(0, head.tokens, True)
    return {
        "model.safetensors": save(tensors, {"format": "pt"}),
        "config.json": (json.dumps(_config(head), indent=2) + "\n").encode(),
    }


def read_folder(folder: Path) -> Stored:
    config, tensors = LlamaConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    tokens = torch.arange(config.draft_vocab_size) + tensors.get("d2t", 0)
    return Stored({name: t.clone() for name, t in tensors.items()}, tokens, config.eagle_aux_hidden_state_layer_ids)


def _config(head: StandaloneHead) -> dict[str, object]:
    design = head.design
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": head.config.hidden_size,
        "intermediate_size": design.intermediate_size,
        "hidden_act": "silu",
        "num_attention_heads": design.heads,
        "num_key_value_heads": design.key_value_heads,
        "head_dim": design.head_size,
        "rms_norm_eps": EPSILON,
        "rope_theta": design.rope_theta,
        "max_position_embeddings": head.context,
        "vocab_size": head.config.vocab_size,
        "draft_vocab_size": len(head.tokens),
        "tie_word_embeddings": False,
        "eagle_aux_hidden_state_layer_ids": design.taps,
        # SGLang reads this one, and adds 1.
        "eagle_config": {
            "use_aux_hidden_state": True,
            "eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in design.taps],
        },
    }
