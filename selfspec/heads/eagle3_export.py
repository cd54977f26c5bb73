"""An EAGLE-3 head is written for vLLM, SGLang or llama.cpp here, and read back as they would read it."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from transformers import LlamaConfig, PreTrainedTokenizerBase

from selfspec.heads.base import ExportSource, Tensors
from selfspec.heads.eagle3_module import Eagle3Design
from selfspec.heads.engines import converted_for_llama_cpp, llama_cpp_command, sglang_command, vllm_command
from selfspec.hf.gguf_writing import gguf_writer, interleave_rotary, token_settings
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import head_like, row_reader
from selfspec.utils.files import Mismatch, json_bytes, reading_back
from selfspec.utils.quoting import shell

TAPPED_EVERYWHERE = "llama mistral qwen3 qwen3_moe qwen3_next qwen3_5_text qwen3_5_moe_text gemma4_text gpt_oss"
VLLM_THROUGH_TRANSFORMERS = "qwen2 phi3 smollm3"
# Each engine's format, the further families whose layers it taps, and those that it cannot tap.
# Read from the source of vLLM 0.36.0, SGLang 1.0.1 and llama.cpp f5e6915c2.
ENGINES = {
    "vLLM": ("eagle3", f"granite {VLLM_THROUGH_TRANSFORMERS}", "gemma3_text lfm2 granitemoehybrid"),
    "SGLang": ("eagle3", "qwen2 gemma3_text", "lfm2 granite granitemoe granitemoehybrid"),
    "llama.cpp": ("gguf", "lfm2 granite granitemoehybrid", "qwen2 gemma3_text phi3 smollm3 ministral3"),
}
GGUF_NAMES = {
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


def write_head(
    format: str, path: Path, design: Eagle3Design, parts: ModelParts, source: ExportSource, tokens: Tensor
) -> None:
    """Writes the head with the LM head's rows for `tokens`, and with no embedding, since engines take the model's."""
    like = head_like(parts)
    lm_rows = row_reader(parts.lm_head, like)(tokens.to(like.device))
    tensors = source.tensors | {"lm_head.weight": lm_rows}
    tensors = {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}
    if format == "gguf":
        _write_gguf(path, design, parts, tensors, tokens, source.tokenizer)
    else:
        _write_folder(path, design, parts, tensors, tokens)
    # An engine given a wrong head still writes the right text, only slower, so no one else would notice.
    with reading_back():
        stored, stored_tokens, taps = _read_gguf(path) if format == "gguf" else _read_folder(path)
        for name, tensor in tensors.items():
            found = stored.get(name)
            if found is None or not (found.isfinite().all() and torch.equal(found.float(), tensor.float())):
                raise Mismatch(f"its tensor {name} is not the head's")
        if not torch.equal(stored_tokens, tokens) or taps != list(design.taps):
            raise Mismatch("its tokens or taps are not the head's")


def _write_folder(path: Path, design: Eagle3Design, parts: ModelParts, tensors: Tensors, tokens: Tensor) -> None:
    """vLLM and SGLang load this folder. `tokens` are those that the LM head's rows stand for."""
    size = parts.vocabulary_size
    if len(tokens) < size:
        offered = torch.zeros(size, dtype=torch.bool).index_fill_(0, tokens, True)
        tensors = tensors | {"d2t": tokens - torch.arange(len(tokens)), "t2d": offered}
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": parts.config.hidden_size,
        "intermediate_size": design.intermediate_size,
        "hidden_act": "silu",
        "num_attention_heads": design.heads,
        "num_key_value_heads": design.key_value_heads,
        "head_dim": design.head_size,
        "rms_norm_eps": design.epsilon,
        "rope_theta": design.rope_theta,
        "max_position_embeddings": _context(parts),
        "vocab_size": size,
        "draft_vocab_size": len(tokens),
        "tie_word_embeddings": False,
        "eagle_aux_hidden_state_layer_ids": design.taps,
        # SGLang reads this one, and adds 1.
        "eagle_config": {
            "use_aux_hidden_state": True,
            "eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in design.taps],
        },
    }
    path.mkdir()
    (path / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    (path / "config.json").write_bytes(json_bytes(config))


def _write_gguf(
    path: Path,
    design: Eagle3Design,
    parts: ModelParts,
    tensors: Tensors,
    tokens: Tensor,
    tokenizer: PreTrainedTokenizerBase,
) -> None:
    """It avoids float16, to which llama.cpp would round the taps too: the first token's can pass its range."""
    import gguf

    width = parts.config.hidden_size
    size = parts.vocabulary_size
    settings = {
        "file_type": gguf.LlamaFileType.MOSTLY_BF16,
        "block_count": 1,
        "context_length": _context(parts),
        "vocab_size": size,
        "embedding_length": width,
        "feed_forward_length": design.intermediate_size,
        "head_count": design.heads,
        "head_count_kv": design.key_value_heads,
        "key_length": design.head_size,
        "value_length": design.head_size,
        "rope_dimension_count": design.head_size,
        "rope_freq_base": design.rope_theta,
        "layer_norm_rms_eps": design.epsilon,
    }
    with gguf_writer(path, "eagle3", settings | token_settings(tokenizer, size)) as writer:
        writer.add_array("eagle3.target_layers", list(design.taps))
        writer.add_uint32("eagle3.target_hidden_size", width)
        writer.add_bool("eagle3.norm_before_residual", False)
        writer.add_bool("eagle3.norm_before_fc", False)
        for ours, theirs in GGUF_NAMES.items():
            weight = tensors[f"{ours}.weight"]
            if ours.endswith(("q_proj", "k_proj")):
                weight = interleave_rotary(weight, design.head_size)
            if weight.ndim == 1:
                writer.add_tensor(f"{theirs}.weight", weight.float().numpy())
            else:
                raw = weight.contiguous().view(torch.uint8).numpy()
                writer.add_tensor(f"{theirs}.weight", raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        if len(tokens) < size:
            writer.add_tensor("d2t", tokens.numpy())


def _context(parts: ModelParts) -> int:
    return getattr(parts.config, "max_position_embeddings", None) or 2048


def engine_commands(format: str, family: str, model: str, export: str, converts: bool = False) -> str:
    """With `converts`, llama.cpp's converter makes its file from the folder."""
    through = " --model-impl transformers" if family in VLLM_THROUGH_TRANSFORMERS.split() else ""
    llama_cpp = converted_for_llama_cpp("eagle3", export) if converts else llama_cpp_command("eagle3", export)
    commands = {
        "vLLM": vllm_command(model, "eagle3", export, flags=through),
        "SGLang": f"{sglang_command(model, 'EAGLE3')} --speculative-draft-model-path {shell(export)}",
        "llama.cpp": llama_cpp,
    }
    lines = []
    for name, (loads, taps, cannot_tap) in ENGINES.items():
        if loads != format and not converts:
            continue
        if family in cannot_tap.split():
            lines.append(f"# {name} cannot tap the layers of {family}, so it cannot use this head.")
        else:
            is_known = family in f"{TAPPED_EVERYWHERE} {taps}".split()
            doubt = "" if is_known else " is not known to tap this family's layers. If yours does:"
            lines += [f"# {name}{doubt}", commands[name]]
    return "\n".join(lines)


def _read_folder(folder: Path) -> tuple[Tensors, Tensor, list[int]]:
    """Returns the tensors, tokens and taps that an engine finds in an export."""
    config = LlamaConfig.from_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tokens = torch.arange(config.draft_vocab_size) + tensors.get("d2t", 0)
    return {name: t.clone() for name, t in tensors.items()}, tokens, config.eagle_aux_hidden_state_layer_ids


def _read_gguf(path: Path) -> tuple[Tensors, Tensor, list[int]]:
    import gguf

    reader = gguf.GGUFReader(path)
    found = {t.name: t for t in reader.tensors}
    head_size = reader.fields["eagle3.attention.key_length"].contents()
    tensors = {}
    for ours, theirs in GGUF_NAMES.items():
        stored = found[f"{theirs}.weight"]
        weight = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        if ours.endswith(("q_proj", "k_proj")):
            weight = weight.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        tensors[f"{ours}.weight"] = weight
    every_token = torch.arange(reader.fields["eagle3.vocab_size"].contents())
    tokens = torch.tensor(found["d2t"].data) if "d2t" in found else every_token
    return tensors, tokens, reader.fields["eagle3.target_layers"].contents()
