"""Sequoia's dynamic programme (Chen et al. 2024) finds the best static tree for given acceptance rates.

`rates[k]` is the probability that a node's k-th child is the accepted one, taken to be the same at every node.
A shape is a tuple of parents, breadth-first, with the root as its own parent. Sizes and depths leave the root out.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy


class _Spending(NamedTuple):
    """Both arrays are indexed by the number of nodes that are spent on a node's children from one slot on."""

    tokens: numpy.ndarray  # the most that can be expected
    own: numpy.ndarray  # how many of the nodes then go to that slot's subtree


_Table = list[list[_Spending]]  # by depth and slot


def best_tree(rates: Sequence[float], size: int, depth: int) -> tuple[float, tuple[int, ...]]:
    """Returns the expected tokens a round, and the shape, of the best tree within this size and depth."""
    return _best_shape(_table(tuple(rates), size, depth), size, depth)


def fastest_tree(
    rates: Sequence[float], cost: Callable[[int, int], float], max_size: int, max_depth: int
) -> tuple[int, ...]:
    """Returns the shape that yields most tokens a second, where a round takes `cost(size, depth)` seconds."""
    if not rates or max_size < 1 or max_depth < 1:
        raise ValueError(f"No tree has {len(rates)} slots a node, size {max_size} and depth {max_depth}.")
    table = _table(tuple(rates), max_size, max_depth)
    # Limits that a tree cannot fill would price it wrongly, and smaller ones give the same tree.
    room = [0, *itertools.accumulate(min(len(rates) ** depth, max_size) for depth in range(1, max_depth + 1))]
    limits = ((size, depth) for size in range(1, max_size + 1) for depth in range(1, min(size, max_depth) + 1))

    def speed(limit: tuple[int, int]) -> float:
        size, depth = limit
        return (1 + table[depth][0].tokens[size]) / cost(size, depth)

    size, depth = max(((size, depth) for size, depth in limits if size <= room[depth]), key=speed)
    return _best_shape(table, size, depth)[1]


@lru_cache(maxsize=16)
def _table(rates: tuple[float, ...], size: int, depth: int) -> _Table:
    if size < 0 or depth < 0:
        raise ValueError(f"No tree has size {size} and depth {depth}.")
    nodes = numpy.arange(size + 1)
    nothing = _Spending(numpy.zeros(size + 1), numpy.zeros_like(nodes))
    left = nodes[:, None] - nodes[1:]
    table = [[nothing]]
    for _ in range(depth if size else 0):
        subtree = 1 + table[-1][0].tokens[:-1]  # by the number of nodes under its root
        level = [nothing]
        for rate in reversed(rates[:size]):
            splits = numpy.where(left >= 0, rate * subtree + level[0].tokens[left], -1)
            own = numpy.where(nodes > 0, splits.argmax(1) + 1, 0)
            level.insert(0, _Spending(splits.max(1).clip(min=0), own))
        table.append(level)
    return table + [[nothing]] * (depth + 1 - len(table))


def _best_shape(table: _Table, size: int, depth: int) -> tuple[float, tuple[int, ...]]:
    parents = [0]
    budgets = [(size, depth)]
    for node, (nodes, levels) in enumerate(budgets):  # grows as it is read, which makes the order breadth-first
        for row in table[levels]:
            own = int(row.own[nodes])
            if not own:
                break
            parents.append(node)
            budgets.append((own - 1, levels - 1))
            nodes -= own
    return 1 + float(table[depth][0].tokens[size]), tuple(parents)
