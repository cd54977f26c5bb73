"""Writes a tiny model as llama.cpp's converter would."""

import gguf
import numpy as np

from tests import tiny

ARCHITECTURES = {"gemma3_text": "gemma3", "gemma4_text": "gemma4", "qwen3_moe": "qwen3moe", "qwen2_moe": "qwen2moe"}


def write_gguf(path, model, metadata=None, tensors=None, part_size=0, kind="F32"):
    """A tensor that is given as None is left out. `part_size` is in tensors."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=part_size)
    head_size = 16 if architecture == "gemma4" else getattr(config, "head_dim", 8)  # that of its full layers
    epsilon = config.norm_eps if architecture == "lfm2" else config.rms_norm_eps
    sizes = {"block_count": 4, "context_length": config.max_position_embeddings, "embedding_length": 32}
    sizes |= {"feed_forward_length": config.intermediate_size, "head_count": 4, "head_count_kv": 2}
    sizes |= {"rope_dimension_count": head_size, "key_length": head_size, "layer_norm_rms_eps": epsilon}
    ends = {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.PAD}
    tokens = tiny.make_tokenizer().convert_ids_to_tokens(range(tiny.VOCABULARY))
    tokens[-1] = tokens[0] + tokens[1]
    words = {"tokenizer_model": "gpt2", "token_list": tokens, "token_merges": [f"{tokens[0]} {tokens[1]}"] * 2}
    words |= {"token_types": [1] * 256 + [3, 3, 3, 1], "chat_template": tiny.TEMPLATE, "vocab_size": tiny.VOCABULARY}
    for name, value in (sizes | ends | words | {"name": "tiny"} | (metadata or {})).items():
        getattr(writer, f"add_{name}")(value)
    for name, weight in (_tensors(model, architecture) | (tensors or {})).items():
        if weight is not None:
            weight = np.asarray(weight, dtype=np.float32)
            is_matrix = weight.ndim == 2 and "conv.conv" not in name
            stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
            writer.add_tensor(name, gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(model, architecture):
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, 4), {}
    for name, weight in model.named_parameters():
        weight = weight.detach()
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):  # it rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if architecture in ("gemma2", "gemma3") and name.endswith("norm.weight"):
            weight = weight + 1
        if "conv.conv" in name:
            weight = weight.squeeze(1)
        if ".experts." in name:
            roles = ["down"] if "down" in name else ["gate", "up"]
            for role, part in zip(roles, weight.chunk(len(roles), 1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight"] = part.contiguous()
        else:
            tensors[names.get_name(name, (".weight", ".bias"))] = weight
    return tensors
