"""Shapes each round of `auto`: a level or a node is added only while it raises the expected tokens a second."""

import itertools
import math
import operator
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from selfspec.drafting.costs import Costs, Plan
from selfspec.drafting.ngram import LONGEST_MATCH, Ngram

FIRST_STEP = 1 / 4  # the share of an error that a size takes on at first
LEAST_STEP = 1 / 48  # and once it is well known
SURPRISE = 1.5  # a larger error means that a round was interrupted
LEAST_SLOPE = 1.02  # a node always costs something; otherwise smaller trees might never be tried again
# How often a copied token is right after a match of 0, 1, 2, ... tokens, until this text shows otherwise.
# Counted on SmolLM2-135M-Instruct's own answers.
NGRAM_PRIOR = (0.0, 0.2, 0.5, 0.62, 0.68, 0.74, 0.78, 0.81, 0.83, 0.85, 0.87, 0.89, 0.94)
PRIOR_WEIGHT = 8  # observations
SURE_NGRAM = 0.7  # above this probability the head has nothing to add
CHILDREN_WORTH = 0.5  # what expanding a node adds, as a share of its own probability
MEMORY = 0.96  # of the running averages, per round
PRIOR_SPEEDUP = 1.4  # the speed-up that a call starts from, unless the costs promise less
# Calls that share a pass still draft one by one, and a level then takes this much longer than it does alone.
COLD_LEVEL = 1.6
LEVEL_GAIN = 1.4  # what a round with one level and one leaf yields, over one with n-gram lookup alone
FIRST_PAUSE = 3  # rounds between probes while the head does not pay; each pause is twice the last
LONGEST_PAUSE = 48


class RoundTime(NamedTuple):
    nodes: int
    slowness: float  # a round's time, over what the uncorrected curve predicts


class Corrections:
    """Each size of tree has a factor. A shared machine's memory speed drifts, and that bends the curve."""

    def __init__(self) -> None:
        self._factors: defaultdict[int, float] = defaultdict(lambda: 1.0)
        self._comparisons: Counter[int] = Counter()

    def compare(self, first: RoundTime, second: RoundTime) -> None:
        """Learns from two rounds in a row, so that a slow spell is not blamed on the sizes that ran in it."""
        error = (first.slowness / self._factors[first.nodes]) / (second.slowness / self._factors[second.nodes])
        if first.nodes == second.nodes or not 1 / SURPRISE < error < SURPRISE:
            return
        for nodes, share in ((first.nodes, error), (second.nodes, 1 / error)):
            self._factors[nodes] *= share ** max(FIRST_STEP / (1 + self._comparisons[nodes] / 6), LEAST_STEP)
            self._comparisons[nodes] += 1

    def apply(self, curve: list[float]) -> list[float]:
        """`curve[n]` is the cost of verifying n nodes."""
        curve = [cost * self._factors[nodes] for nodes, cost in enumerate(curve)]
        for nodes in reversed(range(len(curve) - 1)):
            curve[nodes] = min(curve[nodes], curve[nodes + 1] / LEAST_SLOPE)
        return curve


class CostModel:
    """A cost model gives the measured costs in plain steps, corrected by the rounds that have run since.

    `corrections` holds those of each batch size. With None, the clock changes nothing.
    """

    def __init__(
        self, costs: Costs, trunk_layers: int, limits: Plan, corrections: defaultdict[int, Corrections] | None
    ) -> None:
        self.costs = costs
        self.trunk_layers = trunk_layers
        self.limits = limits
        self.corrections = corrections
        self.longest = math.inf  # context that a pass reads
        self.verify: list[float] = []  # of 0, 1, 2, ... nodes
        self.level = 0.0
        self.step_seconds = 0.0
        self._verify_seconds: list[float] = []
        self._level_seconds = 0.0
        self._batch = 0
        self._context = 0
        self._last: RoundTime | None = None

    def update(self, rows: int, context: float, sharing: int = 1) -> None:
        batch = rows * sharing
        context = min(context, self.longest)
        context_band = int(context) // 64
        if batch != self._batch or context_band != self._context:
            self._batch = batch
            self._context = context_band
            self._last = None
            self._verify_seconds = [self.costs.verify(max(n, 1), batch, context) for n in range(self.limits.size + 3)]
            self._level_seconds = self.costs.level(self.trunk_layers, rows * self.limits.width)
            if sharing > 1:
                self._level_seconds *= sharing * COLD_LEVEL
        curve = self._verify_seconds
        if self.corrections is not None:
            curve = self.corrections[batch].apply(curve)
        self.step_seconds = self._verify_seconds[1]
        self.verify = [cost / curve[1] for cost in curve]
        self.level = self._level_seconds / curve[1]

    def observe(self, nodes: int, levels: int, seconds: float) -> None:
        time_taken = RoundTime(nodes, seconds / (self._verify_seconds[nodes] + levels * self._level_seconds))
        if self.corrections is not None and self._last and seconds:  # a coarse clock may show no time
            self.corrections[self._batch].compare(self._last, time_taken)
        self._last = time_taken


@dataclass
class Ratio:
    """This is a ratio of two sums that forget."""

    top: float
    bottom: float

    @property
    def value(self) -> float:
        return self.top / self.bottom

    def add(self, top: float, bottom: float, memory: float = MEMORY) -> None:
        self.top = self.top * memory + top
        self.bottom = self.bottom * memory + bottom


class Planner:
    """A planner serves one call. `limits` bounds every round; with `fixed`, a round has that shape or is plain."""

    def __init__(self, cost_model: CostModel, limits: Plan, fixed: bool, prior_speedup: float = PRIOR_SPEEDUP) -> None:
        self.cost_model = cost_model
        self.limits = limits
        self.fixed = fixed
        self.ngram_hits = [Ratio(prob * PRIOR_WEIGHT, PRIOR_WEIGHT) for prob in NGRAM_PRIOR]
        self.speedup = Ratio(6 * prior_speedup, 6)  # over plain decoding, of all rounds
        self.head_speedup = Ratio(6 * prior_speedup, 6)  # of the rounds that used the head
        self.trust = Ratio(6, 6)  # accepted tokens for each that the head expected
        self._idle = 0
        self._expected = 0.0
        self.levels = 0
        self._pause = FIRST_PAUSE

    def ngram_probs(self, ngram: Ngram) -> list[float]:
        """Returns the probability that each copied token is right, if those before it are.

        Each right one lengthens the match.
        """
        count = len(ngram.tokens)
        if not ngram.match:
            return [self.ngram_hits[0].value] * count
        return [self.ngram_hits[min(ngram.match + step, LONGEST_MATCH)].value for step in range(count)]

    def plan(self, probs: list[list[float]], context: float, room: int, sharing: int = 1) -> Plan:
        """`probs` holds each row's n-gram probabilities, and `room` how many tokens may still follow the next."""
        self.cost_model.update(len(probs), context, sharing)
        self._expected = 0.0
        self.levels = 0
        reached = [itertools.accumulate(row, operator.mul) for row in probs]
        chain = [sum(step) / len(step) for step in zip(*reached, strict=True)]  # averaged over the rows
        self._idle += 1
        head_pays = self.head_speedup.value > 1 or self._idle > self._pause
        if sharing != 1 and self.cost_model.verify[2] + self.cost_model.level >= LEVEL_GAIN:
            head_pays = False
        if self.fixed:
            is_sure = chain[0] > SURE_NGRAM
            drafts = is_sure or (head_pays if self.limits.levels else self._worth_adding(chain, 1))
            if not drafts:
                return Plan()
            self.levels = self.limits.levels
            return self.limits
        if room < 1:
            return Plan()
        if self.limits.levels and head_pays and chain[0] < SURE_NGRAM:
            self.levels = 1
            copied = min(self.limits.copied, room) if chain[0] else 0
            return replace(self.limits, levels=min(self.limits.levels, room), copied=copied)
        size = self._worth_adding(chain[: min(room, self.limits.size)], 1)
        return Plan(size=size, copied=size)

    def go_deeper(self, prob: float, nodes: int) -> bool:
        gain = prob * self._trusted * CHILDREN_WORTH
        # The node itself would mostly be verified anyway; it is its best child that needs room.
        cost = self.cost_model.level + self.cost_model.verify[nodes + 2] - self.cost_model.verify[nodes + 1]
        if gain <= self._rate * cost:
            return False
        self._expected += prob
        self.levels += 1
        return True

    def leaves(self, probs: list[float], nodes: int) -> int:
        # One leaf at least, or a head that has lost our trust could never win it back.
        count = max(1, self._worth_adding([prob * self._trusted for prob in probs], nodes))
        self._expected += sum(probs[:count])
        return min(count, len(probs))

    def record(self, nodes: int, ngrams: list[Ngram], emitted: list[list[int]], seconds: float) -> None:
        """Learns from a round over `nodes` nodes. An n-gram is judged whether or not it was drafted."""
        for ngram, tokens in zip(ngrams, emitted, strict=True):
            if ngram.match:
                self._judge(ngram, tokens)
        running = [tokens for tokens in emitted if tokens]
        gained = sum(map(len, running)) / max(1, len(running))
        spent = self.cost_model.verify[nodes] + self.levels * self.cost_model.level
        self.cost_model.observe(nodes, self.levels, seconds)
        self.speedup.add(gained, spent)
        if self.levels:
            was_probe = self.head_speedup.value <= 1  # it follows a silence, so what went before counts for less
            self.head_speedup.add(gained, spent, 0.7 if was_probe else MEMORY)
            self._idle = 0
            self._pause = min(2 * self._pause, LONGEST_PAUSE) if was_probe else FIRST_PAUSE
        if self._expected:
            self.trust.add(gained - 1, self._expected)

    def _judge(self, ngram: Ngram, emitted: list[int]) -> None:
        """Counts a hit for each copied token that was right, and a miss for the first that was not."""
        for step, (guess, token) in enumerate(zip(ngram.tokens, emitted, strict=False)):
            hits = self.ngram_hits[min(ngram.match + step, LONGEST_MATCH)]
            if guess != token:
                hits.add(0, 1, memory=0.99)
                return
            hits.add(1, 1, memory=0.99)

    @property
    def _rate(self) -> float:
        return max(1.0, self.speedup.value)

    @property
    def _trusted(self) -> float:
        return min(self.trust.value, 1.25)

    def _worth_adding(self, probs: list[float], nodes: int) -> int:
        gains = [0.0, *itertools.accumulate(probs[: self.limits.size + 1 - nodes])]
        rate = self._rate
        verify = self.cost_model.verify
        return max(range(len(gains)), key=lambda count: gains[count] - rate * verify[nodes + count])
