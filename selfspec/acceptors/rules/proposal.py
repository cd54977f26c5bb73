"""What a rule is given and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from selfspec.acceptors.rules.randomness import Choose


class Slot(NamedTuple):
    """One draw at a node: the token, the distribution it was really drawn from, and the node it leads to."""

    token: int
    probs: Tensor
    child: int


@dataclass(slots=True)
class Proposal:
    """A drafted tree, with one node for each distinct prefix. Node 0 is the root, and parents precede children.

    A node keeps every draw as a slot, in the order drawn: sorting them or dropping repeats would bias the rules.
    `chains` holds the nodes of each chain, without the root, if the tree was drawn as chains.
    """

    tokens: list[int] = field(default_factory=lambda: [-1])
    parents: list[int] = field(default_factory=lambda: [0])
    slots: list[list[Slot]] = field(default_factory=lambda: [[]])
    chains: list[list[int]] = field(default_factory=list)

    def add(self, node: int, token: int, probs: Tensor) -> int:
        """Record a draw at `node` and return the child it leads to."""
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
        """The nodes from the root, which is left out, down to `node`."""
        path = []
        while node:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def shared_probs(self, node: int) -> Tensor:
        """The one distribution behind all of a node's slots, for the rules that need identically distributed draws."""
        first, *others = self.slots[node]
        if any(slot.probs is not first.probs for slot in others):
            raise ValueError("This rule needs chains that were all drawn from one drafter.")
        return first.probs


class Verdict(NamedTuple):
    """The accepted nodes, without the root, and the extra token that follows them."""

    path: list[int]
    extra: int


Target = Callable[[int], Tensor]
"""A node's p. It may be costly and shared, so rules ask only for the nodes they reach and never write to it."""

Rule = Callable[[Proposal, Target, Choose], Verdict]
