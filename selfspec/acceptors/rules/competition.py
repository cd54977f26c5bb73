"""How k independent draws from one q share a target (SpecTr's k-Seq selection, Sun et al. 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from selfspec.acceptors.rules.residual import Residual, ratio, residual, settle

# Stopping here leaves rho a millionth too high, which costs as little acceptance and no exactness.
_BISECTIONS = 20


@dataclass(frozen=True, slots=True)
class Competition:
    """Draws are tried in turn, each with probability w p / (rho q), and `tries` of them are tried on average.

    Token x then wins with probability tries * min(q, w p / rho), which stays within w p while tries <= rho.
    """

    p: Tensor
    q: Tensor
    weight: float
    rho: float
    tries: float

    def prob(self, token: int) -> float:
        return min(1.0, self.weight * ratio(self.p, self.q, token) / self.rho)

    def residual(self) -> Residual:
        if self.rho == 1:
            return residual(self.p, self.q, self.weight)
        owed = self.weight * self.p
        return settle(owed.sub_(torch.minimum(self.q, owed / self.rho), alpha=self.tries), self.p, self.weight)


def compete(p: Tensor, q: Tensor, draws: int, weight: float = 1.0) -> Competition:
    """Find the least rho that is lossless for this many draws."""
    if draws == 1:
        return Competition(p, q, weight, rho=1.0, tries=1.0)
    support = q.nonzero().squeeze(1)
    wanted, offered = weight * p[support].double(), q[support].double()

    def tries(rho: float) -> float:
        miss = 1 - torch.minimum(offered, wanted / rho).sum().item()
        return sum(miss**earlier for earlier in range(draws))

    low, high = 1.0, float(draws)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if tries(middle) <= middle else (middle, high)
    return Competition(p, q, weight, rho=high, tries=tries(high))
