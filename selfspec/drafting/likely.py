"""Drafts the likeliest prefixes, best first, from the head's tokens and copied ones."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.drafting.growth import Growth
from selfspec.drafting.tree import Tree

BRANCHES = 8  # children that a node offers at least
NOISY_BRANCHES = 24  # noise can lift a lower token to the top, but top-k and top-p mostly cut those below these
# A copied token's weight is its odds times (COPY_FLOOR + COPY_GAIN * the head's chance for it), fitted by log loss.
COPY_FLOOR, COPY_GAIN = 0.5, 5.0


@dataclass(frozen=True)
class Plan:
    levels: int = 0  # calls of the head
    width: int = 1  # nodes that each call after the first expands
    size: int = 0  # drafted nodes
    copied: int = 0  # the length of the copied chain on offer

    @property
    def depth(self) -> int:
        return min(self.size, self.levels + self.copied)


@dataclass(frozen=True)
class Hints:
    """What the drafter knows besides the head's logits."""

    copied: Tensor | None = None  # [batch, count]
    copy_chances: Tensor | None = None  # [batch, count]: that each is right, if those before it are
    noise: Tensor | None = None  # [batch, depth, vocabulary]: what sampling will divide the probabilities by
    temperature: Tensor | None = None


class Advisor(Protocol):
    """Stops a draft early. It is shown the best chances on offer, and so reads the device."""

    def go_deeper(self, chance: float, nodes: int) -> bool: ...

    def leaves(self, chances: list[float], nodes: int) -> int: ...


def draft_likely(growth: Growth, plan: Plan, hints: Hints, advisor: Advisor | None = None) -> tuple[Tree, Tensor]:
    if not plan.size:
        return growth.finish()
    pool = Pool(growth.tree, hints)
    for level in range(plan.levels):
        if level:
            width = min(plan.width, plan.size - growth.tree.size)
            if width < 1 or (advisor and not advisor.go_deeper(pool.best(1)[0], growth.tree.size)):
                break
            growth.grow_to(pool.take(width))
        logits = growth.consult_heads()[0]
        assert growth.drafter is not None
        pool.offer(
            logits * growth.drafter.exit.sharpness, growth, max(BRANCHES, plan.width, -(-plan.size // plan.levels))
        )
    leaves = plan.size + 1 - growth.tree.size
    if advisor and plan.levels:
        leaves = advisor.leaves(pool.best(leaves), growth.tree.size)
    if leaves:
        growth.grow_to(pool.take(leaves))
    return growth.finish()


class Pool:
    """Candidates, as a tree of their own: the root, then the copied chain, then the head's offers.

    A child is always less likely than its parent, so taking the likeliest never skips an ancestor.
    """

    def __init__(self, root: Tree, hints: Hints) -> None:
        self.candidates, self.hints = root, hints
        self.steps = torch.zeros_like(root.tokens, dtype=torch.float32)  # log chance of each, given its parent
        self.taken = self.newest = torch.zeros_like(root.tokens)
        if hints.copied is not None and hints.copy_chances is not None:
            self.candidates = Tree.of_chain(torch.cat([root.tokens, hints.copied], 1))
            self.steps = F.pad(_log_chance(hints.copy_chances), (1, 0))
        self._rank()

    def best(self, count: int) -> list[float]:
        """The chances of the next candidates, averaged over the rows."""
        count = min(count, self.candidates.size - self.taken.shape[1])
        return self.untaken.topk(count).values.exp().mean(0).tolist()

    def take(self, count: int) -> Tree:
        """The tree with the `count` likeliest candidates added."""
        self.newest = self.untaken.topk(min(count, self.candidates.size - self.taken.shape[1])).indices
        self.taken = torch.cat([self.taken, self.newest], 1)
        return self.candidates.select(self.taken)

    def offer(self, logits: Tensor, growth: Growth, branches: int) -> None:
        """Adds children of the nodes taken last, from the head's logits after them."""
        assert growth.drafter is not None
        vocabulary, hints, home = growth.drafter.vocabulary, self.hints, self.steps.device
        wanted = branches if hints.noise is None else max(branches, NOISY_BRANCHES)
        chances, slots = logits.softmax(-1).topk(min(wanted, vocabulary.common_slots))
        chances, tokens = chances.to(home), vocabulary.tokens[slots].to(home)
        if hints.noise is not None and hints.temperature is not None:
            depths = growth.tree.depths[:, -tokens.shape[1] :, None].clamp(max=hints.noise.shape[1] - 1)
            noise = hints.noise.flatten(1).gather(1, (depths * hints.noise.shape[2] + tokens).flatten(1))
            tilted = chances.log() - noise.view_as(tokens).log() * (hints.temperature * growth.drafter.exit.sharpness)
            chances, kept = (tilted.softmax(-1) * chances.sum(-1, keepdim=True)).topk(min(branches, tokens.shape[2]))
            tokens = tokens.gather(2, kept)
        if hints.copy_chances is not None:
            chances = self._weigh_copy(chances, tokens, hints.copy_chances)
        parents = self.newest[..., None].expand_as(tokens).flatten(1)
        self.candidates = self.candidates.with_children(parents, tokens.flatten(1))
        self.steps = torch.cat([self.steps, _log_chance(chances.flatten(1))], 1)
        self._rank()

    def _weigh_copy(self, chances: Tensor, tokens: Tensor, copy_chances: Tensor) -> Tensor:
        """Where a node lies on the copied chain, lets the head and the copy vote on its children."""
        on_chain = self.newest < copy_chances.shape[1]
        link = self.newest * on_chain
        prior = copy_chances.gather(1, link) * on_chain
        same = (tokens == self.candidates.tokens.gather(1, link + 1)[..., None]) & on_chain[..., None]
        by_head = (chances * same).sum(-1)
        weight = torch.maximum(by_head, prior / (1 - prior) * (COPY_FLOOR + COPY_GAIN * by_head))
        total = weight + (1 - by_head)
        self.steps = self.steps.scatter(1, (link + 1) * on_chain, _log_chance(weight / total) * on_chain)
        return chances.masked_fill(same, 0) / total[..., None]

    def _rank(self) -> None:
        totals = (self.candidates.ancestors * self.steps[:, None]).sum(-1)
        self.untaken = totals.scatter(1, self.taken, -torch.inf)


def _log_chance(chances: Tensor) -> Tensor:
    """Strictly negative and finite, whatever a damaged head gives."""
    return chances.nan_to_num(0).clamp(1e-6, 0.99).log()
