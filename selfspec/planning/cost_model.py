"""What the planner takes a round's parts to cost: the measured curve, corrected by the rounds that have run since."""

from collections import Counter, defaultdict
from typing import NamedTuple

from selfspec.planning.costs import Costs
from selfspec.planning.plan import Plan

FIRST_STEP, LEAST_STEP = 1 / 4, 1 / 48  # the share of an error that a size takes on, at first and once well known
SURPRISE = 1.5  # a larger error means that a round was interrupted
LEAST_SLOPE = 1.02  # a node always costs something; otherwise smaller trees might never be tried again


class RoundTime(NamedTuple):
    nodes: int
    slowness: float  # a round's time, over what the uncorrected curve predicts


class Corrections:
    """A factor for each size of tree. A shared machine's memory speed drifts, and that bends the curve."""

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
    """In plain steps. `corrections` holds those of each batch size; with None, the clock changes nothing."""

    def __init__(
        self, costs: Costs, exit_layer: int, limits: Plan, corrections: defaultdict[int, Corrections] | None
    ) -> None:
        self.costs, self.exit_layer, self.limits, self.corrections = costs, exit_layer, limits, corrections
        self.verify: list[float] = []  # of 0, 1, 2, ... nodes
        self.level = self.step_seconds = 0.0
        self._verify_seconds: list[float] = []
        self._level_seconds, self._batch, self._context = 0.0, 0, 0
        self._last: RoundTime | None = None

    def update(self, batch: int, context: float) -> None:
        if (self._batch, self._context) != (key := (batch, int(context) // 64)):
            (self._batch, self._context), self._last = key, None
            self._verify_seconds = [self.costs.verify(max(n, 1), batch, context) for n in range(self.limits.size + 3)]
            self._level_seconds = self.costs.level(self.exit_layer, batch * self.limits.width)
        curve = self._verify_seconds
        if self.corrections is not None:
            curve = self.corrections[batch].apply(curve)
        self.step_seconds = self._verify_seconds[1]
        self.verify, self.level = [cost / curve[1] for cost in curve], self._level_seconds / curve[1]

    def observe(self, nodes: int, levels: int, seconds: float) -> None:
        time_taken = RoundTime(nodes, seconds / (self._verify_seconds[nodes] + levels * self._level_seconds))
        if self.corrections is not None and self._last and seconds:  # a coarse clock may show no time
            self.corrections[self._batch].compare(self._last, time_taken)
        self._last = time_taken
