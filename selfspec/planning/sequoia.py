"""The best static tree for given acceptance rates, by Sequoia's dynamic programme (Chen et al. 2024).

`rates[k]` is the probability that a node's k-th child is the accepted one, taken to be the same at every node.
A shape is a tuple of parents, breadth-first, with the root as its own parent. Sizes and depths leave the root out.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy
import torch
from torch import Tensor


class _Row(NamedTuple):
    """By the number of nodes that are spent on a node's children from one slot on."""

    tokens: numpy.ndarray  # the most that can be expected
    own: numpy.ndarray  # how many of the nodes then go to that slot's subtree


_Plan = list[list[_Row]]  # by depth and slot


def best_tree(rates: Sequence[float], size: int, depth: int) -> tuple[float, tuple[int, ...]]:
    """The expected tokens a round, and the shape, of the best tree within this size and depth."""
    return _read(_plan(tuple(rates), size, depth), size, depth)


def fastest_tree(
    rates: Sequence[float], cost: Callable[[int, int], float], max_size: int, max_depth: int
) -> tuple[int, ...]:
    """The shape that yields most tokens a second, where a round takes `cost(size, depth)` seconds."""
    if not rates or max_size < 1 or max_depth < 1:
        raise ValueError(f"No tree has {len(rates)} slots a node, size {max_size} and depth {max_depth}.")
    plan = _plan(tuple(rates), max_size, max_depth)
    # Limits that a tree cannot fill would price it wrongly, and smaller ones give the same tree.
    room = [0, *itertools.accumulate(min(len(rates) ** depth, max_size) for depth in range(1, max_depth + 1))]
    limits = ((size, depth) for size in range(1, max_size + 1) for depth in range(1, min(size, max_depth) + 1))
    best = max(
        (limit for limit in limits if limit[0] <= room[limit[1]]),
        key=lambda limit: (1 + plan[limit[1]][0].tokens[limit[0]]) / cost(*limit),
    )
    return _read(plan, *best)[1]


def star(length: int, width: int) -> tuple[int, ...]:
    """The shape of `width` chains of `length` tokens that share only the root."""
    return tuple(max(0, node - width) for node in range(length * width + 1))


def measure_rates(targets: Tensor, drafts: Tensor, slots: int, generator: torch.Generator) -> list[float]:
    """Estimate the rates of the first `slots` children from [positions, tokens] rows of p and q.

    Rows of p may sum to under 1, where the rest lies on tokens that q never drafts. Draws after q is used up count
    as misses, since they are uniform over a whole vocabulary.
    """
    owed, q = targets.to(generator.device, torch.float32), drafts.to(generator.device, torch.float32)
    reached = owed.new_ones(len(owed), 1)
    tiny = torch.finfo(q.dtype).tiny
    rates = []
    for _ in range(slots):
        # The probability of acceptance is summed exactly. Only the token that was rejected is sampled.
        offered = reached * q
        taken = torch.minimum(owed, offered)
        accepted = taken.sum(1, keepdim=True)
        rates.append(accepted.mean().item())
        owed, reached = owed - taken, (reached - accepted).clamp_(min=0)
        noise = torch.empty_like(q).exponential_(generator=generator).clamp_(min=tiny)
        q = q.scatter(1, ((offered - taken) / noise).argmax(1, keepdim=True), 0.0)
        q /= q.sum(1, keepdim=True).clamp_(min=tiny)
    return rates


@lru_cache(maxsize=16)
def _plan(rates: tuple[float, ...], size: int, depth: int) -> _Plan:
    if size < 0 or depth < 0:
        raise ValueError(f"No tree has size {size} and depth {depth}.")
    nodes = numpy.arange(size + 1)
    nothing, left = _Row(numpy.zeros(size + 1), numpy.zeros_like(nodes)), nodes[:, None] - nodes[1:]
    plan = [[nothing]]
    for _ in range(depth if size else 0):
        subtree = 1 + plan[-1][0].tokens[:-1]  # by the number of nodes under its root
        level = [nothing]
        for rate in reversed(rates[:size]):
            splits = numpy.where(left >= 0, rate * subtree + level[0].tokens[left], -1)
            level.insert(0, _Row(splits.max(1).clip(min=0), (splits.argmax(1) + 1) * (nodes > 0)))
        plan.append(level)
    return plan + [[nothing]] * (depth + 1 - len(plan))


def _read(plan: _Plan, size: int, depth: int) -> tuple[float, tuple[int, ...]]:
    parents, budgets = [0], [(size, depth)]
    for node, (nodes, levels) in enumerate(budgets):  # grows as it is read, which makes the order breadth-first
        for row in plan[levels]:
            own = int(row.own[nodes])
            if not own:
                break
            parents.append(node)
            budgets.append((own - 1, levels - 1))
            nodes -= own
    return 1 + float(plan[depth][0].tokens[size]), tuple(parents)


def tree_depth(parents: Sequence[int]) -> int:
    node, depth = len(parents) - 1, 0
    while node:
        node, depth = parents[node], depth + 1
    return depth
