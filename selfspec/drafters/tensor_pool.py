"""Candidates for the draft tree, held in tensors, so that a device drafts without waiting for the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.drafters.candidates import LEAST_PROB, MOST_PROB, DraftInputs, copy_weight
from selfspec.engine.tree import Tree


class TensorPool:
    """The candidates form a tree of their own: the root, then the copied chain, then the head's offers."""

    def __init__(self, root: Tree, inputs: DraftInputs) -> None:
        self.candidates, self.copy_probs = root, inputs.copy_probs
        self.steps = torch.zeros_like(root.tokens, dtype=torch.float32)  # log probability of each, given its parent
        self.taken = self.newest = torch.zeros_like(root.tokens)
        if inputs.copied is not None and inputs.copy_probs is not None:
            self.candidates = Tree.of_chain(torch.cat([root.tokens, inputs.copied], 1))
            self.steps = F.pad(_log_prob(inputs.copy_probs), (1, 0))
        self._rank()

    def best(self, count: int) -> list[float]:
        count = min(count, self.candidates.size - self.taken.shape[1])
        return self.untaken.topk(count).values.exp().mean(0).tolist()

    def take(self, count: int) -> Tree:
        self.newest = self.untaken.topk(min(count, self.candidates.size - self.taken.shape[1])).indices
        self.taken = torch.cat([self.taken, self.newest], 1)
        return self.candidates.select(self.taken)

    def add_children(self, probs: Tensor, tokens: Tensor) -> None:
        if self.copy_probs is not None:
            probs = self._weigh_copy(probs, tokens, self.copy_probs)
        parents = self.newest[..., None].expand_as(tokens).flatten(1)
        self.candidates = self.candidates.with_children(parents, tokens.flatten(1))
        self.steps = torch.cat([self.steps, _log_prob(probs.flatten(1))], 1)
        self._rank()

    def _weigh_copy(self, probs: Tensor, tokens: Tensor, copy_probs: Tensor) -> Tensor:
        """Where a node lies on the copied chain, lets the head and the copy vote on its children."""
        on_chain = self.newest < copy_probs.shape[1]
        link = self.newest * on_chain
        prior = copy_probs.gather(1, link).clamp(max=MOST_PROB) * on_chain
        same = (tokens == self.candidates.tokens.gather(1, link + 1)[..., None]) & on_chain[..., None]
        by_head = (probs * same).sum(-1)
        weight = torch.maximum(by_head, copy_weight(prior, by_head))
        total = weight + (1 - by_head)
        self.steps = self.steps.scatter(1, (link + 1) * on_chain, _log_prob(weight / total) * on_chain)
        return probs.masked_fill(same, 0) / total[..., None]

    def _rank(self) -> None:
        totals = (self.candidates.ancestors * self.steps[:, None]).sum(-1)
        self.untaken = totals.scatter(1, self.taken, -torch.inf)


def _log_prob(probs: Tensor) -> Tensor:
    """Strictly negative and finite, whatever a damaged head gives."""
    return probs.nan_to_num(0).clamp(LEAST_PROB, MOST_PROB).log()
