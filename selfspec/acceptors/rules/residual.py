"""What a node still owes the target once its draws have failed.

A node of weight w must yield token x with probability w p(x), and fail with probability 1 - w. The root has weight 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Residual(NamedTuple):
    """A node's weight and distribution, given that the draws tried so far have failed."""

    weight: float
    probs: Tensor


def ratio(p: Tensor, q: Tensor, token: int) -> float:
    """p / q at a token that was drawn from q."""
    drafted = q[token].item()
    if not drafted > 0:
        raise ValueError(
            f"Token {token} has probability {drafted} under the distribution it is said to be drawn from."
        )
    return p[token].item() / drafted


def residual(p: Tensor, q: Tensor, weight: float = 1.0) -> Residual:
    """The residual (w p - q)+ that one draw from q leaves."""
    # GBV's weights can pass float32's range, so a large one divides q instead. Only the direction matters then.
    owed = torch.sub(p, q, alpha=1 / weight) if weight >= 1 else (weight * p).sub_(q)
    return settle(owed, p, weight)


def settle(owed: Tensor, p: Tensor, weight: float) -> Residual:
    """Turn `owed`, the part of w p that the draws do not cover, into a residual. Overwrites `owed`."""
    mass = owed.clamp_(min=0).sum().item()
    prob = 1.0 if weight >= 1 else mass / (mass + (1 - weight))
    # An empty residual is sampled only through rounding. Unlike an epsilon, p revives no filtered token.
    return Residual(prob, owed.div_(mass) if mass > 0 else p)
