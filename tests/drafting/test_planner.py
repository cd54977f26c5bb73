from collections import defaultdict

import pytest

from selfspec.drafting.auto import HOST_LIMITS
from selfspec.drafting.costs import Costs
from selfspec.drafting.ngram import Ngram, NgramLookup
from selfspec.drafting.planner import Corrections, CostModel, Planner

COSTS = Costs(tokens=[1, 3, 6, 8, 16], passes=[8, 8.4, 10, 13.5, 25], reading=0, attending=0, head=0.7, layer=0.25)
NO_COPY = Ngram([0] * HOST_LIMITS.copied, 0)


def play(planner, rounds, accepted, copy=NO_COPY, batch=1):
    """Runs rounds in which `accepted` drafts are right, and returns each round's nodes and cost in plain steps."""
    played = []
    for _ in range(rounds):
        plan = planner.plan([planner.ngram_probs(copy)] * batch, context=100, room=100)
        nodes = 1 + (planner.leaves([0.5, 0.2, 0.1, 0.06, 0.04, 0.02], 1) if plan.levels else plan.size)
        tokens = [*copy.tokens[: min(accepted, nodes - 1)], -1]
        seconds = COSTS.verify(nodes, batch) + planner.levels * COSTS.level(2, batch)
        planner.record(nodes, [copy] * batch, [tokens] * batch, seconds)
        played.append((nodes, seconds / COSTS.verify(1, batch)))
    return played


def new_planner():
    return Planner(CostModel(COSTS, 2, HOST_LIMITS, defaultdict(Corrections)), HOST_LIMITS, fixed=False)


@pytest.mark.parametrize("copy", [NO_COPY, Ngram([1] * HOST_LIMITS.copied, 12)])
def test_useless_drafts_cost_under_five_percent(copy):
    assert sum(cost for _, cost in play(new_planner(), 256, accepted=0, copy=copy)) < 1.05 * 256


def test_drafting_comes_back_when_it_pays_again():
    planner = new_planner()
    assert min(play(planner, 100, accepted=0)[-5:])[0] == 1
    assert min(play(planner, 100, accepted=1)[-20:])[0] > 1


def test_a_larger_batch_drafts_less():
    sizes = [play(new_planner(), 1, accepted=1, batch=batch)[0][0] for batch in (1, 2, 8)]
    assert sizes[0] > sizes[1] > sizes[2]


def test_a_long_match_is_copied_far_without_the_head():
    planner = new_planner()
    plan = planner.plan([planner.ngram_probs(Ngram([1] * 15, 12))], context=100, room=100)
    assert plan.levels == 0
    assert plan.size >= 5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 9, 3, 5, 1, 2, 3], Ngram([4, 9, 3], 3)),  # the longest match wins over the latest
        ([7, 1, 7, 2, 7], Ngram([2, 7, 2], 1)),  # the latest of equals, running on past the end
        ([1, 2, 3], Ngram([3, 3, 3], 0)),
        ([5], Ngram([5, 5, 5], 0)),
    ],
)
def test_the_copy_drafter(text, expected):
    assert NgramLookup(text).propose(3) == expected
