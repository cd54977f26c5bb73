"""Shallow copies of modules that multiply in another way, over the same memory. The modules stay as they are."""

from collections.abc import Callable

from torch import nn

from selfspec.backends.cpu.kernel.matrices import KernelMatrix
from selfspec.backends.eager.layers import with_clones
from selfspec.hf.packed import ExpertMatrices, Matrix, matrices_of
from selfspec.utils.compat import set_forward


def rounded(module: nn.Module) -> nn.Module:
    """Returns a copy whose products of many rows trade their last digits for speed."""
    return with_matrices(module, KernelMatrix.rounded)


def in_4_bits(module: nn.Module) -> nn.Module:
    """Returns a copy that reads the 4-bit copies of its matrices."""
    return with_matrices(module, KernelMatrix.for_drafts)


def without_loras(module: nn.Module) -> nn.Module:
    def bypass(clone: nn.Module) -> None:
        if hasattr(clone, "lora_A"):
            set_forward(clone, lambda self, x, *args, **kwargs: self.base_layer(x))

    return with_clones(module, lambda part: hasattr(part, "lora_A"), bypass)


def with_matrices(module: nn.Module, change: Callable[[KernelMatrix], Matrix]) -> nn.Module:
    def changed(matrix: Matrix) -> Matrix:
        return change(matrix) if isinstance(matrix, KernelMatrix) else matrix

    def swap(clone: nn.Module) -> None:
        own = vars(clone)
        if isinstance(clone, ExpertMatrices):
            own["matrices"] = {name: list(map(changed, stack)) for name, stack in clone.matrices.items()}
        elif matrices_of(clone):
            own["matrix"] = changed(own["matrix"])

    return with_clones(module, lambda part: bool(matrices_of(part)), swap)
