"""Candidates for the draft tree, held in tensors, so that a device drafts without waiting for the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.drafting.offers import LEAST_CHANCE, MOST_CHANCE, Hints, copy_weight
from selfspec.drafting.tree import Tree


class TensorPool:
    """The candidates form a tree of their own: the root, then the copied chain, then the head's offers."""

    def __init__(self, root: Tree, hints: Hints) -> None:
        self.candidates, self.copy_chances = root, hints.copy_chances
        self.steps = torch.zeros_like(root.tokens, dtype=torch.float32)  # log chance of each, given its parent
        self.taken = self.newest = torch.zeros_like(root.tokens)
        if hints.copied is not None and hints.copy_chances is not None:
            self.candidates = Tree.of_chain(torch.cat([root.tokens, hints.copied], 1))
            self.steps = F.pad(_log_chance(hints.copy_chances), (1, 0))
        self._rank()

    def best(self, count: int) -> list[float]:
        count = min(count, self.candidates.size - self.taken.shape[1])
        return self.untaken.topk(count).values.exp().mean(0).tolist()

    def take(self, count: int) -> Tree:
        self.newest = self.untaken.topk(min(count, self.candidates.size - self.taken.shape[1])).indices
        self.taken = torch.cat([self.taken, self.newest], 1)
        return self.candidates.select(self.taken)

    def offer(self, chances: Tensor, tokens: Tensor) -> None:
        if self.copy_chances is not None:
            chances = self._weigh_copy(chances, tokens, self.copy_chances)
        parents = self.newest[..., None].expand_as(tokens).flatten(1)
        self.candidates = self.candidates.with_children(parents, tokens.flatten(1))
        self.steps = torch.cat([self.steps, _log_chance(chances.flatten(1))], 1)
        self._rank()

    def _weigh_copy(self, chances: Tensor, tokens: Tensor, copy_chances: Tensor) -> Tensor:
        """Where a node lies on the copied chain, lets the head and the copy vote on its children."""
        on_chain = self.newest < copy_chances.shape[1]
        link = self.newest * on_chain
        prior = copy_chances.gather(1, link).clamp(max=MOST_CHANCE) * on_chain
        same = (tokens == self.candidates.tokens.gather(1, link + 1)[..., None]) & on_chain[..., None]
        by_head = (chances * same).sum(-1)
        weight = torch.maximum(by_head, copy_weight(prior, by_head))
        total = weight + (1 - by_head)
        self.steps = self.steps.scatter(1, (link + 1) * on_chain, _log_chance(weight / total) * on_chain)
        return chances.masked_fill(same, 0) / total[..., None]

    def _rank(self) -> None:
        totals = (self.candidates.ancestors * self.steps[:, None]).sum(-1)
        self.untaken = totals.scatter(1, self.taken, -torch.inf)


def _log_chance(chances: Tensor) -> Tensor:
    """Strictly negative and finite, whatever a damaged head gives."""
    return chances.nan_to_num(0).clamp(LEAST_CHANCE, MOST_CHANCE).log()
