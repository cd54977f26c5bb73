"""Muon, which is momentum whose update is made orthogonal, and the whitening of a layer's inputs.

torch.optim.Muon orthogonalises in bfloat16, which most CPUs emulate slowly, and cannot whiten a layer's input.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

RIDGE = 0.03
MOST_DOUBLINGS = 8
QUINTIC = (3.4445, -4.7750, 2.0315)  # Newton-Schulz coefficients from Keller Jordan's Muon


@dataclass
class Learned:
    weight: Tensor
    scale: float | Tensor  # the size of a step at learning rate 1; a tensor may be fitted later
    whitener: Tensor | None = None  # learn as though the input had been multiplied by this matrix
    haste: float = 1.0  # multiplies the scale


class Muon:
    def __init__(self, matrices: list[Learned], dtype: torch.dtype, momentum: float = 0.9) -> None:
        self.momentum = momentum
        self.matrices = matrices
        self.dtype = dtype
        self.momenta = [torch.zeros_like(matrix.weight) for matrix in matrices]

    @torch.no_grad()
    def step(self, gradients: list[Tensor], rate: float) -> None:
        """The element-wise work is fused over all matrices."""
        torch._foreach_lerp_(self.momenta, gradients, 1 - self.momentum)
        directions = torch._foreach_lerp(gradients, self.momenta, self.momentum)
        updates = [self._shape(matrix, direction) for matrix, direction in zip(self.matrices, directions, strict=True)]
        torch._foreach_mul_(updates, [-rate * matrix.haste * float(matrix.scale) for matrix in self.matrices])
        torch._foreach_add_([matrix.weight for matrix in self.matrices], updates)

    def _shape(self, matrix: Learned, direction: Tensor) -> Tensor:
        if matrix.whitener is None:
            return orthogonalize(direction, self.dtype)
        whitener = matrix.whitener.to(self.dtype)
        with _tensor_float_32() if direction.is_cuda else nullcontext():
            whitened = orthogonalize(direction.to(self.dtype) @ whitener, self.dtype)
            return (whitened.to(self.dtype) @ whitener.T).float()


@contextmanager
def _tensor_float_32() -> Iterator[None]:
    """This is for the whiteners alone: rotary angles are a float32 matmul too, and need every bit."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision  # the older getter raises once anyone has set this
    matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def whiten(squares: Tensor, count: float) -> Tensor:
    """Returns the damped inverse square root of the second moments of `count` inputs, whose mean square is 1."""
    variances, directions = torch.linalg.eigh(squares)
    return directions * (variances.clamp(min=0) + usual_damping(squares, count)).rsqrt() @ directions.T


def factorable(squares: Tensor) -> Tensor:
    """MPS cannot be relied on for a Cholesky factor."""
    return squares.cpu() if squares.is_mps else squares


def whiten_into(whitener: Tensor, squares: Tensor, damping: float) -> None:
    """Writes a triangular factor that steps as `whiten` does, in a tenth of its memory.

    It reads the upper triangle of `squares`, and uses them up.
    """
    squares = factorable(squares)
    for doubling in range(MOST_DOUBLINGS):  # rounding may have left the weakest directions below zero
        squares.diagonal().add_(damping * 2**doubling)
        factor, failure = torch.linalg.cholesky_ex(squares, upper=True)
        if not failure:
            break
    whitener.copy_(torch.linalg.solve_triangular(factor, squares.zero_().fill_diagonal_(1), upper=True))


def usual_damping(squares: Tensor, count: float) -> float:
    """Few tokens say little about the weak directions."""
    return RIDGE + len(squares) / count


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Pushes all singular values towards 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = (x / x.norm().clamp(min=1e-20)).to(dtype)
    a, b, c = QUINTIC
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x).float()


def precise(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()
