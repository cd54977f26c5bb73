"""Candidates for the draft tree, held in lists. On a CPU, tensors this small cost more to call than to compute."""

import itertools
import operator
from typing import NamedTuple

from torch import Tensor

from selfspec.drafting.offers import LEAST_CHANCE, MOST_CHANCE, Hints, copy_weight
from selfspec.drafting.tree import Tree

CHAIN_END = -1  # stands for a parent that may not be in the tree yet: the copied token before


class Candidate(NamedTuple):
    chance: float
    parent: int
    token: int


class ListPool:
    def __init__(self, root: Tree, hints: Hints) -> None:
        roots = root.tokens.tolist()
        copied, chances = (
            [[]] * len(roots) if hint is None else hint.tolist() for hint in (hints.copied, hints.copy_chances)
        )
        self.rows = list(map(_Row, roots, copied, chances))

    def best(self, count: int) -> list[float]:
        by_rank = zip(*(row.likeliest(count) for row in self.rows), strict=True)
        return [sum(candidate.chance for candidate in rank) / len(rank) for rank in by_rank]

    def take(self, count: int) -> Tree:
        for row in self.rows:
            row.take(count)
        return Tree.of_lists([row.tokens for row in self.rows], [row.parents for row in self.rows])

    def offer(self, chances: Tensor, tokens: Tensor) -> None:
        for row, row_chances, row_tokens in zip(self.rows, chances.tolist(), tokens.tolist(), strict=True):
            for node, offers in enumerate(
                zip(row_chances, row_tokens, strict=True), len(row.tokens) - len(row_tokens)
            ):
                row.offer(node, *offers)


class _Row:
    def __init__(self, root: list[int], copied: list[int], copy_chances: list[float]) -> None:
        self.tokens, self.parents, self.chances = root, [0], [1.0]  # of the nodes taken
        self.copied, self.copy_chances = copied, list(map(_bounded, copy_chances))
        self.chain = [0]  # the root, and the nodes of the copied tokens taken
        self.offers: list[Candidate] = []  # the head's, likeliest first

    def likeliest(self, count: int) -> list[Candidate]:
        taken = len(self.chain) - 1
        steps = self.copy_chances[taken : taken + count]
        _, *chances = itertools.accumulate(steps, operator.mul, initial=self.chances[self.chain[-1]])
        copies = map(Candidate, chances, itertools.repeat(CHAIN_END), self.copied[taken:])
        return sorted([*copies, *self.offers[:count]], reverse=True)[:count]

    def take(self, count: int) -> None:
        for chance, parent, token in self.likeliest(count):
            if parent == CHAIN_END:
                self.parents.append(self.chain[-1])
                self.chain.append(len(self.tokens))
            else:
                self.parents.append(self.offers.pop(0).parent)
            self.tokens.append(token)
            self.chances.append(chance)

    def offer(self, node: int, chances: list[float], tokens: list[int]) -> None:
        if node in self.chain[: len(self.copied)]:
            chances = self._weigh_copy(self.chain.index(node), chances, tokens)
        reach = self.chances[node]
        self.offers += [Candidate(reach * _bounded(c), node, token) for c, token in zip(chances, tokens, strict=True)]
        self.offers.sort(reverse=True)

    def _weigh_copy(self, link: int, chances: list[float], tokens: list[int]) -> list[float]:
        """Lets the head and the copy vote on the children of a node on the copied chain."""
        copied = self.copied[link]
        by_head = chances[tokens.index(copied)] if copied in tokens else 0.0
        weight = max(by_head, copy_weight(self.copy_chances[link], by_head))
        total = weight + (1 - by_head)
        self.copy_chances[link] = _bounded(weight / total)
        return [0 if token == copied else chance / total for chance, token in zip(chances, tokens, strict=True)]


def _bounded(chance: float) -> float:
    """Also where a damaged head gives no number."""
    return min(chance, MOST_CHANCE) if chance > LEAST_CHANCE else LEAST_CHANCE
