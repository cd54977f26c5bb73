import random
from dataclasses import replace

import pytest

from selfspec.drafting.auto import HOST_LIMITS
from selfspec.drafting.costs import Costs, Tuning
from selfspec.drafting.experience import Experience
from selfspec.drafting.ngram import Ngram, NgramLookup
from selfspec.drafting.planner import Planner
from selfspec.heads.base import HeadSpec

COSTS = Costs(tokens=[1, 3, 6, 8, 16], passes=[8, 8.4, 10, 13.5, 25], reading=0, attending=0, head=0.7, layer=0.25)
PROMISING = HeadSpec(agreement=0.45, greedy_rates=[0.5, 0.12, 0.06])
HOPELESS = HeadSpec(agreement=0.05, greedy_rates=[0.3, 0.03, 0.01])
NO_COPY = Ngram([0] * HOST_LIMITS.copied, 0)


def play(planner, rounds, accepted, copy=NO_COPY, batch=1):
    """Runs rounds in which `accepted` drafts are right, and returns each round's nodes and cost in plain steps."""
    played = []
    for _ in range(rounds):
        plan = planner.plan([planner.ngram_probs(copy)] * batch, context=100, room=100)
        nodes = 1 + (planner.leaves([[0.5, 0.2, 0.1, 0.06, 0.04, 0.02]] * batch, 1)[0] if plan.levels else plan.size)
        tokens = [*copy.tokens[: min(accepted, nodes - 1)], -1]
        seconds = COSTS.verify(nodes, batch) + planner.levels * COSTS.level(2, batch)
        planner.record(nodes, [copy] * batch, [tokens] * batch, planner.levels * COSTS.level(2, batch), seconds)
        played.append((nodes, seconds / COSTS.verify(1, batch)))
    return played


def new_planner(experience=None, spec=PROMISING, limits=HOST_LIMITS):
    return Planner(Tuning(costs=COSTS, exit_layer=2), spec, limits, experience or Experience())


def pace(quality, spec, calls=12, lasts=True):
    """Tokens for each plain step, over short calls. A simulated head is right with the probability `quality`.

    It never claims less than 0.5, and None stands for no head. A quarter of the rounds find an n-gram, which is right
    half the time.
    """
    luck, experience = random.Random(0), Experience(follows_clock=False)
    limits = replace(HOST_LIMITS, levels=0) if quality is None else HOST_LIMITS
    claim = max(quality or 0, 0.5)
    tokens = spent = 0
    for _ in range(calls):
        planner = new_planner(experience if lasts else Experience(follows_clock=False), spec, limits)
        for _ in range(60):
            copy = Ngram([1] * limits.copied, 2) if luck.random() < 0.25 else NO_COPY
            copy_is_right, guesses = copy.match and luck.random() < 0.5, [luck.random() for _ in range(8)]
            plan = planner.plan([planner.ngram_probs(copy)], context=100, room=100)
            nodes, right = 1 + plan.size, 0
            if plan.levels:
                depth = 1
                while depth < plan.levels and planner.go_deeper(claim**depth, depth):
                    depth += 1
                nodes = depth + planner.leaves([[claim**depth, 0.1, 0.05]], depth)[0]
                right = next((n for n in range(depth) if guesses[n] >= quality), depth)
            emitted = [1] * bool(copy_is_right) + [2] * 8
            emitted = emitted[: 1 + max(right, bool(copy_is_right and nodes > 1))]
            planner.record(nodes, [copy], [emitted], 0, 0)
            tokens += len(emitted)
            spent += (COSTS.verify(nodes) + planner.levels * COSTS.level(2)) / COSTS.verify(1)
    return tokens / spent


@pytest.mark.parametrize(("quality", "least"), [(1.0, 2.0), (0.5, 1.15), (0.1, 0.98), (0.0, 0.98)])
def test_a_head_gains_what_it_can_and_never_loses(quality, least):
    assert pace(quality, PROMISING) > least * pace(None, None)


def test_what_a_call_learns_of_a_useless_head_serves_the_next():
    assert pace(0.0, PROMISING, lasts=False) < 0.98 * pace(0.0, PROMISING)


def test_a_head_that_scored_badly_is_not_even_tried_at_first():
    assert pace(0.0, HOPELESS, calls=1) == pace(None, None, calls=1)


def test_a_head_that_scored_badly_is_taken_up_where_it_does_well():
    """It waits for doubt to grow before it is tried at all, and these calls are few."""
    assert pace(0.7, HOPELESS) > 1.15 * pace(None, None)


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
