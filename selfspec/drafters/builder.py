"""A tree while it grows. Each node goes through the trunk exactly once."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from selfspec.engine.protocols import Heads
from selfspec.engine.tree import Tree


@dataclass(frozen=True)
class Roots:
    """Where a draft starts."""

    tokens: Tensor  # [batch, 1]: the last emitted token, not yet in the cache
    redo: int = 0  # committed tokens whose head entries are stale
    filler: Tensor | None = None  # [batch, 1]: the only token that a finished row can emit; -1 for other rows


class TreeBuilder:
    def __init__(self, heads: Heads, cache: Any, roots: Roots) -> None:
        self.heads, self.cache, self.roots = heads, cache, roots
        self.tree = Tree.of_root(roots.tokens)
        self._consulted = 0  # nodes

    @property
    def nodes_done(self) -> int:
        """How many have been through the trunk."""
        return self._consulted if self.heads.runs_trunk else 0

    def grow_to(self, tree: Tree) -> None:
        if (filler := self.roots.filler) is not None:
            drafts = torch.where(filler < 0, tree.tokens[:, 1:], filler)
            tree = replace(tree, tokens=torch.cat([self.roots.tokens, drafts], 1))
        self.tree = tree

    def consult_heads(self) -> list[Tensor]:
        """Each head's logits after the newest nodes."""
        start, self._consulted = self._consulted, self.tree.size
        return self.heads.logits(self.tree, self.cache, start, self.roots.redo)
