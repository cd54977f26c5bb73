"""The one source of randomness. Replacing it lets a test sum over every outcome instead of sampling."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Choose = Callable[[Tensor], int]
"""Picks an index in proportion to non-negative 1-D weights."""


def draw(weights: Tensor) -> int:
    """The default `Choose`, on torch's global generator. Never picks an index of weight zero."""
    cumulative = weights.cumsum(0, dtype=torch.float64)
    total = cumulative[-1].item()
    if not 0 < total < math.inf:
        raise ValueError(f"Cannot draw from weights that sum to {total}.")
    # The point lies in (0, total], so the first sum to reach it has just risen.
    point = (1 - torch.rand((), dtype=torch.float64, device="cpu").item()) * total
    return int(torch.searchsorted(cumulative, point))


def coin(prob: float, choose: Choose) -> bool:
    """True with the given probability, which may exceed 1. A certain outcome uses no randomness."""
    if prob <= 0 or prob >= 1:
        return prob >= 1
    return choose(torch.tensor([prob, 1 - prob], dtype=torch.float64, device="cpu")) == 0
