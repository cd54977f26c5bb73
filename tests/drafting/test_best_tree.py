import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from selfspec.drafting.best_tree import best_tree, fastest_tree
from selfspec.drafting.classic.drafters import star
from selfspec.drafting.classic.rules import multi_step
from selfspec.heads.learning.scores import measure_rates
from tests.drafting.classic import toys
from tests.drafting.classic.exact import expected_accepted, shape

RATES = (0.6, 0.2, 0.1)


def score(parents, rates):
    """A shape's expected tokens a round, and its depth."""
    reach, depths, children = [1.0], [0], Counter()
    for parent in parents[1:]:
        reach.append(reach[parent] * rates[children[parent]])
        depths.append(depths[parent] + 1)
        children[parent] += 1
    return sum(reach), max(depths)


def every_shape(max_size, slots):
    for size in range(max_size + 1):
        for parents in itertools.combinations_with_replacement(range(size), size):
            if all(parent <= node and parents.count(parent) <= slots for node, parent in enumerate(parents)):
                yield (0, *parents)


@pytest.mark.parametrize(("size", "depth", "tokens"), [(3, 1, 1.9), (3, 3, 2.176), (6, 2, 2.5), (6, 4, 2.6256)])
def test_known_values(size, depth, tokens):
    assert best_tree(RATES, size, depth)[0] == pytest.approx(tokens)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    rates=st.lists(st.integers(0, 10).map(lambda n: n / 30), min_size=1, max_size=3),
    size=st.integers(0, 6),
    depth=st.integers(0, 5),
)
def test_the_best_tree_matches_brute_force(rates, size, depth):
    scores = {parents: score(parents, rates) for parents in every_shape(size, len(rates))}
    allowed = {parents: tokens for parents, (tokens, levels) in scores.items() if levels <= depth}
    tokens, parents = best_tree(rates, size, depth)
    assert tokens == pytest.approx(max(allowed.values()))
    assert tokens == pytest.approx(allowed[parents])


def test_a_large_tree_uses_its_whole_size():
    rates = [0.5**slot for slot in range(1, 9)]
    tokens, parents = best_tree(rates, 64, 8)
    assert len(parents) == 65
    assert score(parents, rates)[0] == pytest.approx(tokens)


@pytest.mark.parametrize(("per_node", "per_level"), [(0, 0), (0.02, 0.3), (0.15, 0.01), (5, 5)])
def test_the_fastest_tree_matches_brute_force(per_node, per_level):
    def cost(size, depth):
        return 1 + per_node * size + per_level * depth

    def speed(parents):
        tokens, depth = score(parents, RATES)
        return tokens / cost(len(parents) - 1, depth)

    best = max(speed(parents) for parents in every_shape(6, len(RATES)) if len(parents) > 1)
    assert speed(fastest_tree(RATES, cost, 6, 6)) == pytest.approx(best)


def test_a_useless_drafter_still_gets_one_node():
    assert fastest_tree([0.0, 0.0], lambda size, depth: 1 + size, 8, 4) == (0, 0)


def test_star():
    assert star(length=3, width=2) == (0, 0, 0, 1, 2, 3, 4)
    assert star(length=2, width=1) == (0, 0, 1)


@pytest.mark.parametrize("columns", [5, 4], ids=["whole", "trimmed"])
def test_measured_rates_match_the_rule(columns):
    p, q = toys.probs(1, 6, 2, 8, 3), toys.probs(7, 2, 5, 1, 0)
    targets, drafts = p[:columns].expand(20_000, -1), q[:columns].expand(20_000, -1)
    rates = measure_rates(targets, drafts, 4, torch.Generator().manual_seed(0))
    model = toys.contextless(p, q)
    exact = [expected_accepted(model, shape(multi_step, star(1, width))) for width in range(1, 5)]
    assert list(itertools.accumulate(rates)) == pytest.approx(exact, abs=0.005)


def test_rates_of_perfect_and_exhausted_drafts():
    generator = torch.Generator().manual_seed(0)
    p = torch.tensor([[0.25, 0.75]])
    assert measure_rates(p, p, 3, generator) == [1, 0, 0]
    assert measure_rates(p, torch.tensor([[1.0, 0.0]]), 3, generator) == [0.25, 0, 0]
