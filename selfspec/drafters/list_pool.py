"""Candidates for the draft tree, held in lists. On a CPU, tensors this small cost more to call than to compute."""

import itertools
import operator
from typing import NamedTuple

from torch import Tensor

from selfspec.drafters.candidates import LEAST_PROB, MOST_PROB, DraftInputs, copy_weight
from selfspec.engine.tree import Tree

CHAIN_END = -1  # stands for a parent that may not be in the tree yet: the copied token before


class Candidate(NamedTuple):
    prob: float
    parent: int
    token: int


class ListPool:
    def __init__(self, root: Tree, inputs: DraftInputs) -> None:
        roots = root.tokens.tolist()
        copied, probs = (
            [[]] * len(roots) if hint is None else hint.tolist() for hint in (inputs.copied, inputs.copy_probs)
        )
        self.rows = list(map(_Row, roots, copied, probs))

    def best(self, count: int) -> list[float]:
        by_rank = zip(*(row.likeliest(count) for row in self.rows), strict=True)
        return [sum(candidate.prob for candidate in rank) / len(rank) for rank in by_rank]

    def take(self, count: int) -> Tree:
        for row in self.rows:
            row.take(count)
        return Tree.of_lists([row.tokens for row in self.rows], [row.parents for row in self.rows])

    def add_children(self, probs: Tensor, tokens: Tensor) -> None:
        for row, row_probs, row_tokens in zip(self.rows, probs.tolist(), tokens.tolist(), strict=True):
            for node, candidates in enumerate(
                zip(row_probs, row_tokens, strict=True), len(row.tokens) - len(row_tokens)
            ):
                row.add_children(node, *candidates)


class _Row:
    def __init__(self, root: list[int], copied: list[int], copy_probs: list[float]) -> None:
        self.tokens, self.parents, self.probs = root, [0], [1.0]  # of the nodes taken
        self.copied, self.copy_probs = copied, list(map(_bounded, copy_probs))
        self.chain = [0]  # the root, and the nodes of the copied tokens taken
        self.candidates: list[Candidate] = []  # the head's, likeliest first

    def likeliest(self, count: int) -> list[Candidate]:
        taken = len(self.chain) - 1
        steps = self.copy_probs[taken : taken + count]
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
            probs = self._weigh_copy(self.chain.index(node), probs, tokens)
        reach = self.probs[node]
        self.candidates += [
            Candidate(reach * _bounded(c), node, token) for c, token in zip(probs, tokens, strict=True)
        ]
        self.candidates.sort(reverse=True)

    def _weigh_copy(self, link: int, probs: list[float], tokens: list[int]) -> list[float]:
        """Lets the head and the copy vote on the children of a node on the copied chain."""
        copied = self.copied[link]
        by_head = probs[tokens.index(copied)] if copied in tokens else 0.0
        weight = max(by_head, copy_weight(self.copy_probs[link], by_head))
        total = weight + (1 - by_head)
        self.copy_probs[link] = _bounded(weight / total)
        return [0 if token == copied else prob / total for prob, token in zip(probs, tokens, strict=True)]


def _bounded(prob: float) -> float:
    """Also where a damaged head gives no number."""
    return min(prob, MOST_PROB) if prob > LEAST_PROB else LEAST_PROB
