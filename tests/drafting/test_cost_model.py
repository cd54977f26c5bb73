"""The planner on a simulated machine, whose true costs differ from those measured at load."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest

from selfspec.backends.cpu.kernel.library import load_library
from selfspec.drafting.auto import HOST_LIMITS
from selfspec.drafting.costs import Costs, Tuning
from selfspec.drafting.experience import Experience
from selfspec.drafting.ngram import Ngram
from selfspec.drafting.planner import Planner
from selfspec.heads.base import HeadSpec
from selfspec.model import SelfSpecModel
from tests import tiny
from tests.harness import assert_same


def curve(*passes):
    return Costs(tokens=[1, 2, 3, 4, 5, 6, 7, 8, 12, 16], passes=passes, reading=0, attending=0, head=1.3, layer=0.6)


FAST_MEMORY = curve(21, 21, 21, 26, 27, 30, 35, 38, 54, 71)
SLOW_MEMORY = curve(36, 36, 36, 36, 36, 36, 37, 39, 54, 71)


def pace(measured, true, follows_clock, rounds=600):
    """Tokens for each unit of time, on a machine with jitter, interruptions and slow spells."""
    text, machine = random.Random(0), random.Random(1)
    planner = Planner(Tuning(costs=measured, exit_layer=1), HeadSpec(), HOST_LIMITS, Experience(follows_clock))
    tokens = spent = 0
    for round in range(rounds):
        copy_chance = text.uniform(0.72, 0.92) if text.random() < 0.15 else 0
        plan = planner.plan([[copy_chance] * HOST_LIMITS.copied], context=100, room=100)
        best, luck = text.uniform(0.1, 0.9), text.random()
        if plan.levels:
            probs = [0.8 * best * (1 - best) ** rank for rank in range(HOST_LIMITS.size)]
            (drafts,) = planner.leaves([probs], 1)
            accepted = int(luck < sum(probs[:drafts]))
        else:
            drafts, accepted = plan.size, sum(luck < copy_chance**step for step in range(1, plan.size + 1))
        emitted = [0] * (1 + accepted)
        seconds = true.verify(1 + drafts) + planner.levels * true.level(1)
        noise = (
            machine.uniform(0.92, 1.08) * (3 if machine.random() < 0.05 else 1) * (1.4 + 0.4 * math.sin(round / 20))
        )
        planner.record(1 + drafts, [Ngram([], 0)], [emitted], planner.levels * true.level(1) * noise, seconds * noise)
        tokens, spent = tokens + len(emitted), spent + seconds
    return tokens / spent


@pytest.mark.parametrize(("measured", "true"), [(SLOW_MEMORY, FAST_MEMORY), (FAST_MEMORY, SLOW_MEMORY)])
def test_the_clock_mends_a_wrong_curve(measured, true):
    best = pace(true, true, follows_clock=False)
    assert pace(measured, true, follows_clock=False) < 0.96 * best
    assert pace(measured, true, follows_clock=True) > 0.96 * best


@pytest.mark.parametrize("costs", [FAST_MEMORY, SLOW_MEMORY])
def test_noise_does_not_spoil_a_right_curve(costs):
    assert pace(costs, costs, follows_clock=True, rounds=3000) > 0.98 * pace(costs, costs, False, rounds=3000)


def test_the_clock_finds_that_a_level_costs_too_much():
    dear = FAST_MEMORY.model_copy(update={"head": 25})
    assert pace(FAST_MEMORY, dear, follows_clock=True) > 1.15 * pace(FAST_MEMORY, dear, follows_clock=False)


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [False, True])
@pytest.mark.parametrize("pack", [True, False])
def test_a_jittery_clock_changes_drafts_only_where_it_cannot_change_the_text(
    adapter_folder, monkeypatch, sampling, pack
):
    base, model = (
        tiny.make_model(),
        SelfSpecModel.from_pretrained(adapter_folder, device="cpu", pack=pack, remember=False),
    )
    machine = random.Random(0)
    ticks = itertools.accumulate(machine.uniform(0.8, 1.2) for _ in itertools.count())
    monkeypatch.setattr("selfspec.decoding.decoder.time", SimpleNamespace(perf_counter=ticks.__next__))
    outputs = [assert_same(base, model, tiny.prompts(9), max_new_tokens=40, do_sample=sampling) for _ in range(3)]
    assert (len({output.stats.drafted for output in outputs}) > 1) == bool(pack and load_library())
