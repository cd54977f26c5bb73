"""Describes a packed linear layer to the kernel, with the LoRAs that peft has switched on around it."""

from typing import Any

import torch
from torch import nn

from selfspec.kernel.library import ffi, pointer
from selfspec.kernel.matrices import KernelMatrix
from selfspec.models.changes import is_hooked
from selfspec.models.weights import in_use


def kernel_matrix(module: Any) -> KernelMatrix | None:
    """The module's weights, if the kernel can do all that the module does."""
    if any(map(is_hooked, module.modules())):
        return None
    if _is_lora(module := in_use(module)):
        if module.merged or module.lora_variant or not all(_is_plain(module, name) for name in _active(module)):
            return None
        module = module.base_layer
    matrix = vars(module).get("matrix")
    return matrix if isinstance(matrix, KernelMatrix) else None


class Linears:
    """Keeps alive what its descriptions point to."""

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def describe(self, module: nn.Module, is_lookup: bool = False) -> Any:
        """While drafting, a product reads the 4-bit copy."""
        matrix, tuned = kernel_matrix(module), in_use(module)
        assert matrix is not None
        struct = ffi.new("Matrix *", (matrix if is_lookup else matrix.in_use).struct[0])
        if _is_lora(tuned):
            loras = ffi.new("Lora[]", [_describe_lora(tuned, name, matrix.shape) for name in _active(tuned)])
            struct.loras, struct.lora_count = loras, len(loras)
            self._kept.append(loras)
        self._kept.append((matrix, struct))
        return struct[0]


def _is_lora(module: nn.Module) -> bool:
    return type(module).forward.__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "Linear"


def _active(module: Any) -> list[str]:
    return [] if module.disable_adapters else [name for name in module.active_adapters if name in module.lora_A]


def _is_plain(module: Any, name: str) -> bool:
    dropout, factors = module.lora_dropout[name], (module.lora_A[name], module.lora_B[name])
    return not (dropout.training and getattr(dropout, "p", 0)) and all(
        type(factor) is nn.Linear
        and factor.bias is None
        and factor.weight.dtype == torch.float32
        and factor.weight.is_contiguous()
        for factor in factors
    )


def _describe_lora(module: Any, name: str, shape: torch.Size) -> list[Any]:
    (outputs, inputs), down, up = shape, module.lora_A[name].weight, module.lora_B[name].weight
    rank = len(down)
    return [pointer(down, (rank, inputs)), pointer(up, (outputs, rank)), rank, float(module.scaling[name])]
