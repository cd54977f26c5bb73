"""What the rest of the package may know of weights that a backend has packed into a layout of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Matrix(ABC):
    """It holds a linear layer's packed weights. Calling it multiplies by them, and takes and returns float32."""

    shape: torch.Size  # [outputs, inputs]
    bias: Tensor | None
    bits: float = 16  # of a weight, in memory
    quantized_bits: int | None = None  # what the weights were rounded to, or None if they are exact

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def dense(self) -> Tensor:
        """Returns the weights as an ordinary tensor."""

    def row_reader(self) -> Callable[[Tensor], Tensor]:
        """Returns a function that looks rows up. It holds no second copy of the weights where the layout allows."""
        return self.dense().__getitem__


class ExpertMatrices(nn.Module):
    """It holds a mixture's experts, with a packed matrix for each expert in place of each stack."""

    matrices: dict[str, list[Any]]


def matrix_of(module: nn.Module) -> Matrix | None:
    """Returns the weights of a packed linear layer or embedding, and None for any other module."""
    matrix = vars(module).get("matrix")
    return matrix if isinstance(matrix, Matrix) else None


def matrices_of(module: nn.Module) -> list[Matrix]:
    """Returns the packed matrices that the module holds itself, without those of its children."""
    if isinstance(module, ExpertMatrices):
        return [matrix for stack in module.matrices.values() for matrix in stack]
    matrix = matrix_of(module)
    return [matrix] if matrix else []
