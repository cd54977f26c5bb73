"""The size of the weights that are packed for the CPU kernel. They are no parameters, so transformers misses them."""

from torch import nn

from selfspec.backends.cpu.kernel.matrices import Matrix
from selfspec.backends.cpu.packing import PackedEmbedding, packed_matrices, packed_modules


def count_packed(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """As in transformers, tied ends count once, and as an embedding."""
    matrices = _all_matrices(model)
    biases = sum(len(matrix.bias) for matrix in matrices if matrix.bias is not None)
    if exclude_embeddings:
        matrices -= {module.matrix for module in packed_modules(model) if isinstance(module, PackedEmbedding)}
    return biases + sum(matrix.shape.numel() for matrix in matrices)


def packed_bytes(model: nn.Module) -> int:
    return round(sum(matrix.shape.numel() * matrix.bits / 8 for matrix in _all_matrices(model)))


def _all_matrices(model: nn.Module) -> set[Matrix]:
    return {*packed_matrices(model), *(module.matrix for module in packed_modules(model))}
