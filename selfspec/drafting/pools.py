"""A pool holds the candidates for the draft tree: the head's tokens and those that n-gram lookup copied.

There are two, which grow the same trees: one for a CPU, and one for a device that the host must not wait for.
"""

import itertools
import operator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from selfspec.decoding.tree import Tree
from selfspec.drafting.copiers import Copier

# A child is always less likely than its parent, so taking the likeliest never skips an ancestor.
LEAST_PROB = 1e-6
MOST_PROB = 0.99
Prob = TypeVar("Prob", float, Tensor)
CHAIN_END = -1  # stands for a parent that may not be in the tree yet: the copied token before


@dataclass(frozen=True)
class DraftInputs:
    """The drafter knows these besides the head's logits."""

    copied: Tensor | None = None  # [batch, count]
    ngram_probs: Tensor | None = None  # [batch, count]: that each is right, if those before it are
    noise: Tensor | None = None  # [batch, depth, vocabulary]: what sampling will divide the probabilities by
    temperature: Tensor | None = None  # [batch or 1, 1, 1]
    copier: Copier | None = None


def ngram_weight(prior: Prob, by_head: Prob) -> Prob:
    """Returns the least weight of a token of the copied chain, where every other token weighs its probability.

    The head's mixture has counted its match already, but knows nothing of how well copying has done in this text.
    """
    return prior**2 / (1 - prior**2) * (1 - by_head)


class Pool(Protocol):
    """A pool holds the candidates that are not in the tree yet. It starts with the copied chain."""

    def __init__(self, root: Tree, inputs: DraftInputs) -> None: ...

    def best(self, count: int) -> list[list[float]]:
        """Returns the probabilities of each row's next candidates."""

    def take(self, count: int) -> Tree:
        """Returns the tree with the `count` likeliest candidates added."""

    def add_children(self, probs: Tensor, tokens: Tensor) -> None:
        """Adds children, [batch, nodes, count], of the nodes taken last."""


class Candidate(NamedTuple):
    prob: float
    parent: int
    token: int


class ListPool:
    """This pool keeps lists. On a CPU, tensors this small cost more to call than to compute."""

    def __init__(self, root: Tree, inputs: DraftInputs) -> None:
        roots = root.tokens.tolist()
        nothing: list[list] = [[]] * len(roots)
        copied = nothing if inputs.copied is None else inputs.copied.tolist()
        probs = nothing if inputs.ngram_probs is None else inputs.ngram_probs.tolist()
        self.rows = list(map(_RowPool, roots, copied, probs))

    def best(self, count: int) -> list[list[float]]:
        return [[candidate.prob for candidate in row.likeliest(count)] for row in self.rows]

    def take(self, count: int) -> Tree:
        for row in self.rows:
            row.take(count)
        return Tree.of_lists([row.tokens for row in self.rows], [row.parents for row in self.rows])

    def add_children(self, probs: Tensor, tokens: Tensor) -> None:
        for row, row_probs, row_tokens in zip(self.rows, probs.tolist(), tokens.tolist(), strict=True):
            first = len(row.tokens) - len(row_tokens)
            for node, candidates in enumerate(zip(row_probs, row_tokens, strict=True), first):
                row.add_children(node, *candidates)


class _RowPool:
    def __init__(self, root: list[int], copied: list[int], ngram_probs: list[float]) -> None:
        # These three describe the nodes taken.
        self.tokens = root
        self.parents = [0]
        self.probs = [1.0]
        self.copied = copied
        self.ngram_probs = list(map(_bounded, ngram_probs))
        self.chain = [0]  # the root, and the nodes of the copied tokens taken
        self.candidates: list[Candidate] = []  # the head's, likeliest first

    def likeliest(self, count: int) -> list[Candidate]:
        taken = len(self.chain) - 1
        steps = self.ngram_probs[taken : taken + count]
        _, *probs = itertools.accumulate(steps, operator.mul, initial=self.probs[self.chain[-1]])
        copies = map(Candidate, probs, itertools.repeat(CHAIN_END), self.copied[taken:])
        return sorted([*copies, *self.candidates[:count]], reverse=True)[:count]

    def take(self, count: int) -> None:
        for prob, parent, token in self.likeliest(count):
            if parent == CHAIN_END:
                self.parents.append(self.chain[-1])
                self.chain.append(len(self.tokens))
            else:
                self.parents.append(self.candidates.pop(0).parent)
            self.tokens.append(token)
            self.probs.append(prob)

    def add_children(self, node: int, probs: list[float], tokens: list[int]) -> None:
        if node in self.chain[: len(self.copied)]:
            probs = self._weigh_ngram(self.chain.index(node), probs, tokens)
        reach = self.probs[node]
        self.candidates += [
            Candidate(reach * _bounded(c), node, token) for c, token in zip(probs, tokens, strict=True)
        ]
        self.candidates.sort(reverse=True)

    def _weigh_ngram(self, link: int, probs: list[float], tokens: list[int]) -> list[float]:
        """Lets the head and the lookup vote on the children of a node on the copied chain."""
        copied = self.copied[link]
        by_head = probs[tokens.index(copied)] if copied in tokens else 0.0
        weight = max(by_head, ngram_weight(self.ngram_probs[link], by_head))
        total = weight + (1 - by_head)
        self.ngram_probs[link] = _bounded(weight / total)
        return [0 if token == copied else prob / total for prob, token in zip(probs, tokens, strict=True)]


def _bounded(prob: float) -> float:
    """The result is in bounds even where a damaged head gives no number."""
    return min(prob, MOST_PROB) if prob > LEAST_PROB else LEAST_PROB


class TensorPool:
    """This pool keeps tensors, so that a device drafts without waiting for the host.

    The candidates form a tree of their own: the root, then the copied chain, then the head's offers.
    """

    def __init__(self, root: Tree, inputs: DraftInputs) -> None:
        self.candidates = root
        self.ngram_probs = inputs.ngram_probs
        self.steps = torch.zeros_like(root.tokens, dtype=torch.float32)  # log probability of each, given its parent
        self.taken = torch.zeros_like(root.tokens)
        self.newest = self.taken
        if inputs.copied is not None and inputs.ngram_probs is not None:
            self.candidates = Tree.of_chain(torch.cat([root.tokens, inputs.copied], 1))
            self.steps = F.pad(_log_prob(inputs.ngram_probs), (1, 0))
        self._rank()

    def best(self, count: int) -> list[list[float]]:
        count = min(count, self.candidates.size - self.taken.shape[1])
        return self.untaken.topk(count).values.exp().tolist()

    def take(self, count: int) -> Tree:
        self.newest = self.untaken.topk(min(count, self.candidates.size - self.taken.shape[1])).indices
        self.taken = torch.cat([self.taken, self.newest], 1)
        return self.candidates.select(self.taken)

    def add_children(self, probs: Tensor, tokens: Tensor) -> None:
        if self.ngram_probs is not None:
            probs = self._weigh_ngram(probs, tokens, self.ngram_probs)
        parents = self.newest[..., None].expand_as(tokens).flatten(1)
        self.candidates = self.candidates.with_children(parents, tokens.flatten(1))
        self.steps = torch.cat([self.steps, _log_prob(probs.flatten(1))], 1)
        self._rank()

    def _weigh_ngram(self, probs: Tensor, tokens: Tensor, ngram_probs: Tensor) -> Tensor:
        """Where a node lies on the copied chain, lets the head and the lookup vote on its children."""
        on_chain = self.newest < ngram_probs.shape[1]
        # Multiplying by a mask takes the place of a branch, which would have to read the device.
        link = self.newest * on_chain
        prior = ngram_probs.gather(1, link).clamp(max=MOST_PROB) * on_chain
        same = (tokens == self.candidates.tokens.gather(1, link + 1)[..., None]) & on_chain[..., None]
        by_head = (probs * same).sum(-1)
        weight = torch.maximum(by_head, ngram_weight(prior, by_head))
        total = weight + (1 - by_head)
        self.steps = self.steps.scatter(1, (link + 1) * on_chain, _log_prob(weight / total) * on_chain)
        return probs.masked_fill(same, 0) / total[..., None]

    def _rank(self) -> None:
        totals = (self.candidates.ancestors * self.steps[:, None]).sum(-1)
        self.untaken = totals.scatter(1, self.taken, -torch.inf)


def _log_prob(probs: Tensor) -> Tensor:
    """The result is strictly negative and finite, whatever a damaged head gives."""
    return probs.nan_to_num(0).clamp(LEAST_PROB, MOST_PROB).log()
