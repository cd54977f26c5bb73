"""Which models the kernel can run wholly: those whose layers do nothing that it lacks."""

from typing import Any

import torch
from torch import nn

from selfspec.backends.cpu.linears import kernel_matrix
from selfspec.models.changes import is_hooked
from selfspec.models.parts import ModelParts

FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "phi3", "smollm3", "granite", "gemma", "gemma3_text")
GELU = "gelu_pytorch_tanh"
STOCK_PARTS = ("DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding", "SiLUActivation", "GELUTanh")


def fits_kernel(parts: ModelParts) -> bool:
    config = parts.config
    if config.model_type not in FAMILIES or activation(parts) not in ("silu", GELU):
        return False
    if getattr(config, "attn_logit_softcapping", None) or config.hidden_size % 8 or parts.shapes[0].key_size % 8:
        return False
    others, linears = [parts.rotary, parts.norm], list[nn.Module]()
    for layer in parts.layers:
        if not _is_stock(layer):
            return False
        others.append(layer)
        for owner in (layer, layer.self_attn, layer.mlp):
            for name, part in owner.named_children():
                (linears if name.endswith("_proj") else others).append(part)
    if not all(map(_is_stock, others)) or any(map(is_hooked, others)) or not all(map(kernel_matrix, linears)):
        return False
    norms = {(epsilon(part), part.weight.dtype) for part in others if type(part).__name__.endswith("RMSNorm")}
    return [dtype for _, dtype in norms] == [torch.float32]


def activation(parts: ModelParts) -> str:
    return getattr(parts.config, "hidden_act", None) or parts.config.hidden_activation


def epsilon(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def weight_offset(norm: nn.Module) -> float:
    """Gemma's norms scale by 1 + weight."""
    return float(type(norm).__name__.startswith("Gemma"))


def _is_stock(module: nn.Module) -> bool:
    """Whether it is a part that transformers gives these families, with the code that it came with."""
    kind = type(module)
    if kind is nn.Dropout:
        return not (module.training and module.p)
    return kind is nn.SiLU or (
        kind.__name__.endswith(STOCK_PARTS) and kind.forward.__module__.startswith("transformers.")
    )
