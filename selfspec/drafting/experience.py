"""What the planner has learned from the rounds so far: what their parts really cost, and what they yield."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from selfspec.drafting.costs import Costs, Plan

MEMORY = 0.96  # of a running average, per round
FIRST_STEP = 1 / 4  # the share of an error that a size takes on at first
LEAST_STEP = 1 / 48  # and once it is well known
SURPRISE = 1.5  # a larger error means that a round was interrupted
LEAST_SLOPE = 1.02  # a node always costs something; otherwise smaller trees might never be tried again
FACTOR_WEIGHT = 2  # rounds that the measurement at load counts for
GAIN_WEIGHT = 8  # rounds that a head's held-out scores count for
GAIN_MEMORY = 0.99  # per round with the head
GAIN_FADING = 0.995  # per round without it
BENEFIT_OF_DOUBT = 0.25  # tokens, after one round; it shrinks with the root of their number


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


class Factor(Ratio):
    """This is how many times longer something takes than was measured at load."""

    def __init__(self) -> None:
        super().__init__(FACTOR_WEIGHT, FACTOR_WEIGHT)

    def observe(self, factor: float) -> None:
        self.add(min(max(factor, self.value / SURPRISE), self.value * SURPRISE), 1)

    def rest(self) -> None:
        """It drifts back to 1, or one slow spell could keep a route out of use for good."""
        self.add(FACTOR_WEIGHT * (1 - GAIN_MEMORY), FACTOR_WEIGHT * (1 - GAIN_MEMORY), GAIN_MEMORY)


@dataclass
class HeadGain:
    """It sums what rounds with the head yielded and cost beyond what n-gram lookup alone would have.

    Both are known for the very same round, so a hard or an easy text is never held for or against the head.
    """

    tokens: float
    cost: float
    rounds: float

    def pays(self, rate: float) -> bool:
        """Time is worth `rate` tokens a step."""
        return self.tokens - rate * self.cost + BENEFIT_OF_DOUBT * math.sqrt(self.rounds) > 0

    def add(self, tokens: float, cost: float) -> None:
        self._forget(GAIN_MEMORY)
        self.tokens += tokens
        self.cost += cost
        self.rounds += 1

    def rest(self) -> None:
        """What is known fades, until the doubt is large enough for another try."""
        self._forget(GAIN_FADING)

    def _forget(self, memory: float) -> None:
        self.tokens *= memory
        self.cost *= memory
        self.rounds *= memory


class RoundTime(NamedTuple):
    nodes: int
    slowness: float  # a round's time, over what the uncorrected curve predicts


class Corrections:
    """Each size of tree has a factor. A shared machine's memory speed drifts, and that bends the curve."""

    def __init__(self) -> None:
        self._factors: defaultdict[int, float] = defaultdict(lambda: 1.0)
        self._comparisons: Counter[int] = Counter()

    def compare(self, first: RoundTime, second: RoundTime) -> None:
        """Learns from two rounds close in time, so that a slow spell is not blamed on the sizes that ran in it."""
        error = (first.slowness / self._factors[first.nodes]) / (second.slowness / self._factors[second.nodes])
        if first.nodes == second.nodes or not 1 / SURPRISE < error < SURPRISE:
            return
        for nodes, share in ((first.nodes, error), (second.nodes, 1 / error)):
            self._factors[nodes] *= share ** max(FIRST_STEP / (1 + self._comparisons[nodes] / 6), LEAST_STEP)
            self._comparisons[nodes] += 1

    def apply(self, curve: list[float]) -> list[float]:
        """`curve[n]` is the cost of verifying n nodes."""
        if not self._comparisons:
            return curve
        curve = [cost * self._factors[nodes] for nodes, cost in enumerate(curve)]
        for nodes in reversed(range(len(curve) - 1)):
            curve[nodes] = min(curve[nodes], curve[nodes + 1] / LEAST_SLOPE)
        return curve


@dataclass
class TrackRecord:
    """This is known of the rounds that one model verifies: the model itself, or its 4-bit copy."""

    corrections: defaultdict[int, Corrections] = field(default_factory=lambda: defaultdict(Corrections))  # by batch
    level: Factor = field(default_factory=Factor)  # of a draft level, beside a pass
    gains: dict[tuple[int, bool], HeadGain] = field(default_factory=dict)  # by batch, and for a likely n-gram
    trust: Ratio = field(default_factory=lambda: Ratio(6, 6))  # accepted tokens for each that the head expected


@dataclass
class Experience:
    """It lasts from call to call only where a tree's shape cannot change a token's logits.

    Elsewhere each call starts afresh and ignores the clock, so that two equal calls always give the same text.
    """

    follows_clock: bool = True
    full: TrackRecord = field(default_factory=TrackRecord)
    low: TrackRecord = field(default_factory=TrackRecord)
    low_pass: Factor = field(default_factory=Factor)  # of a pass of the 4-bit copy, beside one of the model


class CostModel:
    """A cost model gives the measured costs in plain steps, corrected by the rounds that have run since."""

    def __init__(
        self, costs: Costs, trunk_layers: int, limits: Plan, record: TrackRecord, longest: float = math.inf
    ) -> None:
        """A pass reads at most `longest` tokens of context."""
        self.costs = costs
        self.trunk_layers = trunk_layers
        self.limits = limits
        self.record = record
        self.longest = longest
        self.verify: list[float] = []  # of 0, 1, 2, ... nodes
        self.level = 0.0
        self.opening = 0.0  # what a draft's first level costs more
        self.step_seconds = 0.0
        self.batch = 0
        self._verify_seconds: list[float] = []
        self._level_seconds = 0.0
        self._opening_seconds = 0.0
        self._context = 0
        self._last: dict[bool, RoundTime] = {}  # by whether the copy drafted

    def update(self, batch: int, context: float) -> None:
        context = min(context, self.longest)
        context_band = int(context) // 64
        if batch != self.batch or context_band != self._context:
            self.batch = batch
            self._context = context_band
            self._last = {}
            self._verify_seconds = [self.costs.verify(max(n, 1), batch, context) for n in range(self.limits.size + 3)]
            self._level_seconds = self.costs.level(self.trunk_layers, batch * self.limits.width)
            self._opening_seconds = self.costs.opening(batch)
        curve = self.record.corrections[batch].apply(self._verify_seconds)
        self.step_seconds = curve[1]
        self.verify = [cost / curve[1] for cost in curve]
        self.level = self._level_seconds * self.record.level.value / curve[1]
        self.opening = self._opening_seconds * self.record.level.value / curve[1]

    def round(self, nodes: float, levels: float) -> float:
        """Both may be averages."""
        whole = min(int(nodes), len(self.verify) - 2)
        slope = self.verify[whole + 1] - self.verify[whole]
        return self.verify[whole] + (nodes - whole) * slope + levels * self.level + min(levels, 1) * self.opening

    def observe(self, nodes: int, levels: int, drafting: float, verifying: float) -> float:
        """Takes a round's seconds, and returns how many times longer its pass took than was expected.

        A round of the 4-bit copy empties the CPU's caches, so the pass after it is compared only with its like.
        """
        route = bool(drafting and not levels)
        time_taken = RoundTime(nodes, verifying / self._verify_seconds[nodes])
        slowness = verifying / (self.verify[nodes] * self.step_seconds)
        if route in self._last:
            self.record.corrections[self.batch].compare(self._last[route], time_taken)
        self._last[route] = time_taken
        if levels and self._level_seconds:
            self.record.level.observe(drafting / (levels * self._level_seconds + self._opening_seconds) / slowness)
        return slowness
