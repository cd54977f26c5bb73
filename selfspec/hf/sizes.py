"""Counts packed weights. They are no parameters, so transformers misses them."""

from torch import nn

from selfspec.hf.packed import Matrix, matrices_of, matrix_of


def count_packed(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """As in transformers, tied ends count once, and as an embedding."""
    matrices = _all_matrices(model)
    biases = sum(len(matrix.bias) for matrix in matrices if matrix.bias is not None)
    if exclude_embeddings:
        matrices -= {matrix_of(module) for module in model.modules() if isinstance(module, nn.Embedding)}
    return biases + sum(matrix.shape.numel() for matrix in matrices)


def packed_bytes(model: nn.Module) -> int:
    return round(sum(matrix.shape.numel() * matrix.bits / 8 for matrix in _all_matrices(model)))


def _all_matrices(model: nn.Module) -> set[Matrix]:
    return {matrix for module in model.modules() for matrix in matrices_of(module)}
