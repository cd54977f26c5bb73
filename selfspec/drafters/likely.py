"""Drafts the likeliest prefixes, best first, from the head's tokens and copied ones."""

from typing import Any, Protocol

from torch import Tensor

from selfspec.drafters.builder import Roots, TreeBuilder
from selfspec.drafters.candidates import DraftInputs, head_candidates
from selfspec.engine.protocols import Heads
from selfspec.engine.tree import Tree
from selfspec.planning.plan import Plan

BRANCHES = 8  # children that a node offers at least


class Pool(Protocol):
    """Candidates that are not in the tree yet. It starts with the copied chain."""

    def __init__(self, root: Tree, inputs: DraftInputs) -> None: ...

    def best(self, count: int) -> list[float]:
        """The probabilities of the next candidates, averaged over the rows."""

    def take(self, count: int) -> Tree:
        """The tree with the `count` likeliest candidates added."""

    def add_children(self, probs: Tensor, tokens: Tensor) -> None:
        """Adds children, [batch, nodes, count], of the nodes taken last."""


class Advisor(Protocol):
    """Stops a draft early. It is shown the best probabilities on offer, and so reads the device."""

    def go_deeper(self, prob: float, nodes: int) -> bool: ...

    def leaves(self, probs: list[float], nodes: int) -> int: ...


def draft_likely(
    cache: Any,
    heads: Heads,
    roots: Roots,
    plan: Plan,
    inputs: DraftInputs,
    pool_type: type[Pool],
    advisor: Advisor | None = None,
) -> tuple[Tree, int]:
    """The tree, and how many of its nodes have been through the trunk. Without an advisor it reads no value."""
    builder = TreeBuilder(heads, cache, roots)
    pool = pool_type(builder.tree, inputs)
    for level in range(plan.levels):
        if level:
            width = min(plan.width, plan.size - builder.tree.size)
            if width < 1 or (advisor and not advisor.go_deeper(pool.best(1)[0], builder.tree.size)):
                break
            builder.grow_to(pool.take(width))
        pool.add_children(*head_candidates(builder, inputs, max(BRANCHES, plan.width, -(-plan.size // plan.levels))))
    leaves = plan.size + 1 - builder.tree.size
    if advisor:
        leaves = advisor.leaves(pool.best(leaves), builder.tree.size)
    if leaves:
        builder.grow_to(pool.take(leaves))
    return builder.tree, builder.nodes_done
