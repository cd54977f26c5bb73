"""Describes a packed linear layer to the kernel, with the LoRAs that peft has switched on around it."""

from typing import Any

import torch
from torch import nn

from selfspec.backends.cpu.kernel.interface import ffi, pointer
from selfspec.backends.cpu.kernel.matrices import KernelMatrix
from selfspec.backends.cpu.kernel.programs import Details
from selfspec.hf.packed import matrix_of
from selfspec.hf.parts import ModelParts
from selfspec.hf.weights import in_use


def kernel_matrix(module: Any) -> KernelMatrix | None:
    """Returns the module's weights, if the kernel can do all that the module does."""
    if _is_lora(module):
        if module.merged or module.lora_variant or not all(_is_plain(module, name) for name in _active(module)):
            return None
        module = module.base_layer
    matrix = matrix_of(module)
    return matrix if isinstance(matrix, KernelMatrix) else None


def lm_head_matrix(parts: ModelParts) -> KernelMatrix | None:
    """Returns the LM head's weights, if they are in the kernel and no LoRA lies around them."""
    matrix = matrix_of(in_use(parts.lm_head))
    return matrix if isinstance(matrix, KernelMatrix) else None


def describe_matrix(module: nn.Module) -> Details:
    matrix = kernel_matrix(module)
    assert matrix is not None
    active = _active(module) if _is_lora(module) else []
    if not active:
        return lambda in_4_bits: [matrix.described(in_4_bits), matrix]
    loras = ffi.new("Lora[]", [_describe_lora(module, name, matrix.shape) for name in active])

    def details(in_4_bits: bool) -> list[Any]:
        struct = ffi.new("Matrix *", matrix.described(in_4_bits)[0])
        struct.loras = loras
        struct.lora_count = len(loras)
        return [struct, loras, module]

    return details


def describe_matrices(matrices: list[KernelMatrix]) -> Details:
    return lambda in_4_bits: [ffi.new("Matrix[]", [matrix.described(in_4_bits)[0] for matrix in matrices]), matrices]


def _is_lora(module: nn.Module) -> bool:
    return type(module).forward.__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "Linear"


def _active(module: Any) -> list[str]:
    return [] if module.disable_adapters else [name for name in module.active_adapters if name in module.lora_A]


def _is_plain(module: Any, name: str) -> bool:
    dropout = module.lora_dropout[name]
    factors = (module.lora_A[name], module.lora_B[name])
    return not (dropout.training and getattr(dropout, "p", 0)) and all(
        type(factor) is nn.Linear
        and factor.bias is None
        and factor.weight.dtype == torch.float32
        and factor.weight.is_contiguous()
        for factor in factors
    )


def _describe_lora(module: Any, name: str, shape: torch.Size) -> list[Any]:
    outputs, inputs = shape
    down = module.lora_A[name].weight
    up = module.lora_B[name].weight
    rank = len(down)
    return [pointer(down, (rank, inputs)), pointer(up, (outputs, rank)), rank, float(module.scaling[name])]
