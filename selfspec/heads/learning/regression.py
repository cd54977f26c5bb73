"""A ridge regression needs only sums of products, gathered a chunk at a time and shared between processes."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from selfspec.heads.learning.optimizer import whiten_into

BLOCK = 1024  # inputs; of a symmetric matrix, only the blocks from the diagonal on are computed
RIDGE = 0.01
DOUBT = 0.2  # more ridge, for each input that a token has to account for


def regress(
    chunks: Iterable[tuple[Tensor, Tensor]],
    whitener: Tensor,
    outputs: int,
    dtype: torch.dtype,
    total: Callable[[Tensor], Tensor],
) -> Tensor:
    """Returns the weights, [outputs, inputs], and writes the inputs' whitener. A chunk is some inputs and targets.

    The products are taken in `dtype`, and `total` sums over the processes.
    """
    size = len(whitener)
    sums = whitener.new_zeros(size, size + outputs)
    count = 0
    for inputs, targets in chunks:
        both = torch.cat([inputs, targets], 1).float()
        # Without their mean, the products lose next to nothing in 16 bits.
        mean = both.mean(0)
        centred = (both - mean).to(dtype)
        for first in range(0, size, BLOCK):
            end = min(first + BLOCK, size)
            block = sums[first:end, first:]
            block.add_(centred[:, first:end].T @ centred[:, first:])
            block.addr_(mean[first:end], mean[first:], alpha=len(both))
        count += len(both)
    tokens = max(float(total(torch.tensor(float(count)))), 1)
    squares, products = total(sums).div_(tokens).tensor_split([size], 1)
    whiten_into(whitener, squares, RIDGE + DOUBT * size / tokens)
    return products.T @ whitener @ whitener.T
