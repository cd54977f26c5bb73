"""The rules share these records, and this arithmetic of probabilities.

Throughout, p is the target's distribution of the next token and q the drafter's, both 1-D over the whole vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

Choose = Callable[[Tensor], int]
"""Picks an index in proportion to non-negative 1-D weights.

It is the one source of randomness, so a test can replace it and sum over every outcome.
"""
Target = Callable[[int], Tensor]
"""A node's p. It may be costly and shared, so rules ask only for the nodes they reach and never write to it."""

# Stopping here leaves rho a millionth too high, which costs as little acceptance and no exactness.
_BISECTIONS = 20


def draw(weights: Tensor) -> int:
    """This is the default `Choose`, on torch's global generator. It never picks an index of weight zero."""
    cumulative = weights.cumsum(0, dtype=torch.float64)
    total = cumulative[-1].item()
    if not 0 < total < math.inf:
        raise ValueError(f"Cannot draw from weights that sum to {total}.")
    # The point lies in (0, total], so the first sum to reach it has just risen.
    point = (1 - torch.rand((), dtype=torch.float64, device="cpu").item()) * total
    return int(torch.searchsorted(cumulative, point))


def coin(prob: float, choose: Choose) -> bool:
    """Returns True with the given probability, which may exceed 1. A certain outcome uses no randomness."""
    if prob <= 0 or prob >= 1:
        return prob >= 1
    return choose(torch.tensor([prob, 1 - prob], dtype=torch.float64, device="cpu")) == 0


class Slot(NamedTuple):
    """A slot is one draw at a node: the token, the distribution it was really drawn from, and the node it leads to."""

    token: int
    probs: Tensor
    child: int


@dataclass(slots=True)
class Proposal:
    """A proposal is a drafted tree, with one node for each distinct prefix. Parents precede children.

    A node keeps every draw as a slot, in the order drawn: sorting them or dropping repeats would bias the rules.
    Node 0 is the root. `chains` holds the nodes of each chain, without the root, if the tree was drawn as chains.
    """

    tokens: list[int] = field(default_factory=lambda: [-1])
    parents: list[int] = field(default_factory=lambda: [0])
    slots: list[list[Slot]] = field(default_factory=lambda: [[]])
    chains: list[list[int]] = field(default_factory=list)

    def add(self, node: int, token: int, probs: Tensor) -> int:
        """Records a draw at `node`, and returns the child that it leads to."""
        child = self.child(node, token)
        if child is None:
            child = len(self.tokens)
            self.tokens.append(token)
            self.parents.append(node)
            self.slots.append([])
        self.slots[node].append(Slot(token, probs, child))
        return child

    def child(self, node: int, token: int) -> int | None:
        return next((slot.child for slot in self.slots[node] if slot.token == token), None)

    def path(self, node: int) -> list[int]:
        """Returns the nodes from the root, which is left out, down to `node`."""
        path = []
        while node:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def shared_probs(self, node: int) -> Tensor:
        """Returns the one distribution behind a node's slots, for rules that need identically distributed draws."""
        first, *others = self.slots[node]
        if any(slot.probs is not first.probs for slot in others):
            raise ValueError("This rule needs chains that were all drawn from one drafter.")
        return first.probs


class Verdict(NamedTuple):
    """A verdict holds the accepted nodes, without the root, and the extra token that follows them."""

    path: list[int]
    extra: int


Rule = Callable[[Proposal, Target, Choose], Verdict]


class Residual(NamedTuple):
    """This is what a node still owes the target, given that the draws tried so far have failed.

    A node of weight w must yield token x with probability w p(x), and fail with probability 1 - w. The root has
    weight 1.
    """

    weight: float
    probs: Tensor


def ratio(p: Tensor, q: Tensor, token: int) -> float:
    """Returns p / q at a token that was drawn from q."""
    drafted = q[token].item()
    if not drafted > 0:
        raise ValueError(
            f"Token {token} has probability {drafted} under the distribution it is said to be drawn from."
        )
    return p[token].item() / drafted


def residual(p: Tensor, q: Tensor, weight: float = 1.0) -> Residual:
    """Returns the residual (w p - q)+ that one draw from q leaves."""
    # GBV's weights can pass float32's range, so a large one divides q instead. Only the direction matters then.
    owed = torch.sub(p, q, alpha=1 / weight) if weight >= 1 else (weight * p).sub_(q)
    return settle(owed, p, weight)


def settle(owed: Tensor, p: Tensor, weight: float) -> Residual:
    """Turns `owed`, the part of w p that the draws do not cover, into a residual. It overwrites `owed`."""
    mass = owed.clamp_(min=0).sum().item()
    prob = 1.0 if weight >= 1 else mass / (mass + (1 - weight))
    # An empty residual is sampled only through rounding. Unlike an epsilon, p revives no filtered token.
    return Residual(prob, owed.div_(mass) if mass > 0 else p)


@dataclass(frozen=True, slots=True)
class Competition:
    """This says how k independent draws from one q share a target (SpecTr's k-Seq selection, Sun et al. 2023).

    Draws are tried in turn, each with probability w p / (rho q), and `tries` of them are tried on average.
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
    """Finds the least rho that is lossless for this many draws."""
    if draws == 1:
        return Competition(p, q, weight, rho=1.0, tries=1.0)
    support = q.nonzero().squeeze(1)
    wanted = weight * p[support].double()
    offered = q[support].double()

    def tries(rho: float) -> float:
        miss = 1 - torch.minimum(offered, wanted / rho).sum().item()
        return sum(miss**earlier for earlier in range(draws))

    low = 1.0
    high = float(draws)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if tries(middle) <= middle:
            high = middle
        else:
            low = middle
    return Competition(p, q, weight, rho=high, tries=tries(high))
