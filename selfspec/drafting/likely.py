"""Drafts the likeliest prefixes, best first, from the head's tokens and copied ones."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from selfspec.drafting.growth import Growth
from selfspec.drafting.offers import Hints, head_offers
from selfspec.drafting.tree import Tree

BRANCHES = 8  # children that a node offers at least


@dataclass(frozen=True)
class Plan:
    levels: int = 0  # calls of the head
    width: int = 1  # nodes that each call after the first expands
    size: int = 0  # drafted nodes
    copied: int = 0  # the length of the copied chain on offer

    @property
    def depth(self) -> int:
        return min(self.size, self.levels + self.copied)


class Pool(Protocol):
    """Candidates that are not in the tree yet. It starts with the copied chain."""

    def __init__(self, root: Tree, hints: Hints) -> None: ...

    def best(self, count: int) -> list[float]:
        """The chances of the next candidates, averaged over the rows."""

    def take(self, count: int) -> Tree:
        """The tree with the `count` likeliest candidates added."""

    def offer(self, chances: Tensor, tokens: Tensor) -> None:
        """Adds children, [batch, nodes, count], of the nodes taken last."""


class Advisor(Protocol):
    """Stops a draft early. It is shown the best chances on offer, and so reads the device."""

    def go_deeper(self, chance: float, nodes: int) -> bool: ...

    def leaves(self, chances: list[float], nodes: int) -> int: ...


def draft_likely(
    growth: Growth, plan: Plan, hints: Hints, pool_type: type[Pool], advisor: Advisor | None = None
) -> tuple[Tree, Tensor]:
    if not plan.size:
        return growth.finish()
    pool = pool_type(growth.tree, hints)
    for level in range(plan.levels):
        if level:
            width = min(plan.width, plan.size - growth.tree.size)
            if width < 1 or (advisor and not advisor.go_deeper(pool.best(1)[0], growth.tree.size)):
                break
            growth.grow_to(pool.take(width))
        pool.offer(*head_offers(growth, hints, max(BRANCHES, plan.width, -(-plan.size // plan.levels))))
    leaves = plan.size + 1 - growth.tree.size
    if advisor and plan.levels:
        leaves = advisor.leaves(pool.best(leaves), growth.tree.size)
    if leaves:
        growth.grow_to(pool.take(leaves))
    return growth.finish()
