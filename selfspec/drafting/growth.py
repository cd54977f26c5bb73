"""A tree while it grows. Each node goes through the trunk exactly once, and its exit state is kept for verifying."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from selfspec.drafting.head_drafter import HeadDrafter
from selfspec.drafting.tree import Tree
from selfspec.runtime.passes import Passes
from selfspec.runtime.store import Span, Store


@dataclass(frozen=True)
class Roots:
    """Where a round starts."""

    tokens: Tensor  # [batch, 1]: the last emitted token, not yet in the cache
    lengths: Tensor  # [batch, 1]: how many tokens are
    extent: int  # a bound on the slots that this round uses
    redo: int = 0  # committed tokens whose head entries are stale
    first: Tensor | None = None  # [batch]: where the head's history starts
    filler: Tensor | None = None  # [batch, 1]: the only token that a finished row can emit; -1 for other rows


class Growth:
    def __init__(self, passes: Passes, drafter: HeadDrafter | None, store: Store, roots: Roots) -> None:
        self.passes, self.drafter, self.store, self.roots = passes, drafter, store, roots
        self.tree = Tree.of_root(roots.tokens)
        self._exit_states: list[Tensor] = []
        self._done = 0  # nodes that have been through the trunk

    def grow_to(self, tree: Tree) -> None:
        if (filler := self.roots.filler) is not None:
            drafts = torch.where(filler < 0, tree.tokens[:, 1:], filler)
            tree = replace(tree, tokens=torch.cat([self.roots.tokens, drafts], 1))
        self.tree = tree

    def consult_heads(self) -> list[Tensor]:
        """Each head's logits after the newest nodes."""
        assert self.drafter is not None
        start, roots = self._done, self.roots
        span = self._run_trunk()
        if start == 0:
            return self.drafter.at_root(self.store, roots.lengths, roots.redo, roots.extent, roots.first)
        return self.drafter.at_nodes(self.store, span, roots.lengths + self.tree.parents[:, start:], roots.first)

    def finish(self) -> tuple[Tree, Tensor]:
        """The tree, and every node's state at the end of the trunk."""
        if self._done < self.tree.size:
            self._run_trunk()
        return self.tree, torch.cat(self._exit_states, 1)

    def _run_trunk(self) -> Span:
        span = self.tree.span(self.roots.lengths, self.roots.extent, self._done)
        self._exit_states.append(self.passes.trunk(self.tree.tokens[:, self._done :], span, self.store))
        self._done = self.tree.size
        return span
