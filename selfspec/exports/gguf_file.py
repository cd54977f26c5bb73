"""The file that llama.cpp loads."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch

from selfspec.exports.head import StandaloneHead, Stored
from selfspec.heads.eagle3 import EPSILON

NAMES = {
    "fc": "fc",
    "midlayer.input_layernorm": "blk.0.attn_norm",
    "midlayer.hidden_norm": "blk.0.attn_norm_2",
    "midlayer.self_attn.q_proj": "blk.0.attn_q",
    "midlayer.self_attn.k_proj": "blk.0.attn_k",
    "midlayer.self_attn.v_proj": "blk.0.attn_v",
    "midlayer.self_attn.o_proj": "blk.0.attn_output",
    "midlayer.post_attention_layernorm": "blk.0.ffn_norm",
    "midlayer.mlp.gate_proj": "blk.0.ffn_gate",
    "midlayer.mlp.up_proj": "blk.0.ffn_up",
    "midlayer.mlp.down_proj": "blk.0.ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}


def write_gguf(head: StandaloneHead, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "eagle3")
    _add_sizes(writer, head)
    _add_tokens(writer, head)
    _add_tensors(writer, head)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(path: Path) -> Stored:
    reader = gguf.GGUFReader(path)
    found, head_size = {t.name: t for t in reader.tensors}, reader.fields["eagle3.attention.key_length"].contents()
    tensors = {}
    for ours, theirs in NAMES.items():
        stored = found[f"{theirs}.weight"]
        weight = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        if ours.endswith(("q_proj", "k_proj")):
            weight = weight.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        tensors[f"{ours}.weight"] = weight
    every_token = torch.arange(reader.fields["eagle3.vocab_size"].contents())
    tokens = torch.tensor(found["d2t"].data) if "d2t" in found else every_token
    return Stored(tensors, tokens, reader.fields["eagle3.target_layers"].contents())


def _add_sizes(writer: Any, head: StandaloneHead) -> None:
    design, width = head.design, head.config.hidden_size
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(1)
    writer.add_context_length(head.context)
    writer.add_vocab_size(head.config.vocab_size)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(design.intermediate_size)
    writer.add_head_count(design.heads)
    writer.add_head_count_kv(design.key_value_heads)
    writer.add_key_length(design.head_size)
    writer.add_value_length(design.head_size)
    writer.add_rope_dimension_count(design.head_size)
    writer.add_rope_freq_base(design.rope_theta)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_array("eagle3.target_layers", list(design.taps))
    writer.add_uint32("eagle3.target_hidden_size", width)
    writer.add_bool("eagle3.norm_before_residual", False)
    writer.add_bool("eagle3.norm_before_fc", False)


def _add_tokens(writer: Any, head: StandaloneHead) -> None:
    """llama.cpp names a draft's tokens in its log, but only the model's file tokenizes."""
    tokenizer = head.tokenizer
    names = {token: name for name, token in tokenizer.get_vocab().items()}
    writer.add_token_list([names.get(token, f"[PAD{token}]") for token in range(head.config.vocab_size)])
    rules = json.loads(tokenizer.backend_tokenizer.to_str())["model"] if tokenizer.is_fast else {}
    if rules.get("merges") and not rules.get("byte_fallback"):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("default")
        writer.add_token_merges([" ".join(pair) for pair in rules["merges"]])
    else:
        writer.add_tokenizer_model("llama")
    for add, token in (
        (writer.add_bos_token_id, tokenizer.bos_token_id),
        (writer.add_eos_token_id, tokenizer.eos_token_id),
    ):
        if token is not None:
            add(token)


def _add_tensors(writer: Any, head: StandaloneHead) -> None:
    """Not in float16, to which llama.cpp would round the taps too: the first token's can pass its range."""
    for ours, theirs in NAMES.items():
        weight = head.tensors[f"{ours}.weight"]
        if ours.endswith(("q_proj", "k_proj")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, head.design.head_size // 2)).transpose(1, 2).flatten(0, 2)
        if weight.ndim == 1:
            writer.add_tensor(f"{theirs}.weight", weight.float().numpy())
        else:
            raw = weight.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(f"{theirs}.weight", raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    if not head.has_every_token:
        writer.add_tensor("d2t", head.tokens.numpy())
