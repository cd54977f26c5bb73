"""Shapes each round of `auto`: a level or a node is added only while it raises the expected tokens a second."""

import itertools
import operator
from dataclasses import dataclass, replace

from selfspec.planning.cost_model import CostModel
from selfspec.planning.plan import Plan

LONGEST_MATCH = 12  # tokens; beyond this, a longer match is no better a sign
# How often a copied token is right after a match of 0, 1, 2, ... tokens, until this text shows otherwise.
# Counted on SmolLM2-135M-Instruct's own answers.
COPY_PRIOR = (0.0, 0.2, 0.5, 0.62, 0.68, 0.74, 0.78, 0.81, 0.83, 0.85, 0.87, 0.89, 0.94)
PRIOR_WEIGHT = 8  # observations
SURE_COPY = 0.7  # above this probability the head has nothing to add
CHILDREN_WORTH = 0.5  # what expanding a node adds, as a share of its own probability
MEMORY = 0.96  # of the running averages, per round
HOPE = 1.4  # the speed-up that a call starts from, unless the costs promise less
FIRST_PAUSE, LONGEST_PAUSE = 3, 48  # rounds between probes while the head does not pay; each pause is twice the last


@dataclass(frozen=True)
class Copy:
    tokens: list[int]
    match: int  # how many tokens of the text's end occurred before; 0 if none did


@dataclass
class Ratio:
    """A ratio of two sums that forget."""

    top: float
    bottom: float

    @property
    def value(self) -> float:
        return self.top / self.bottom

    def add(self, top: float, bottom: float, memory: float = MEMORY) -> None:
        self.top, self.bottom = self.top * memory + top, self.bottom * memory + bottom


class Planner:
    """For one call of `generate`. `limits` bounds every round; with `fixed`, a round has that shape or is plain."""

    def __init__(self, cost_model: CostModel, limits: Plan, fixed: bool, hope: float = HOPE) -> None:
        self.cost_model, self.limits, self.fixed = cost_model, limits, fixed
        self.copy_hits = [Ratio(prob * PRIOR_WEIGHT, PRIOR_WEIGHT) for prob in COPY_PRIOR]
        self.speedup = Ratio(6 * hope, 6)  # over plain decoding, of all rounds
        self.head_speedup = Ratio(6 * hope, 6)  # of the rounds that used the head
        self.trust = Ratio(6, 6)  # accepted tokens for each that the head expected
        self._idle, self._expected, self.levels = 0, 0.0, 0
        self._pause = FIRST_PAUSE

    def copy_probs(self, copy: Copy) -> list[float]:
        """That each copied token is right, if those before it are. Each right one lengthens the match."""
        steps = range(len(copy.tokens))
        return [self.copy_hits[copy.match and min(copy.match + step, LONGEST_MATCH)].value for step in steps]

    def plan(self, probs: list[list[float]], context: float, room: int) -> Plan:
        """`probs` holds each row's copy probabilities, and `room` how many tokens may still follow the next."""
        self.cost_model.update(len(probs), context)
        self._expected, self.levels = 0.0, 0
        chain = [
            sum(step) / len(step)
            for step in zip(*(itertools.accumulate(row, operator.mul) for row in probs), strict=True)
        ]
        self._idle += 1
        head_pays = self.head_speedup.value > 1 or self._idle > self._pause
        if self.fixed:
            drafts = chain[0] > SURE_COPY or (head_pays if self.limits.levels else self._worth_adding(chain, 1))
            self.levels = self.limits.levels if drafts else 0
            return self.limits if drafts else Plan()
        if room < 1:
            return Plan()
        if self.limits.levels and head_pays and chain[0] < SURE_COPY:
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
        self._expected, self.levels = self._expected + prob, self.levels + 1
        return True

    def leaves(self, probs: list[float], nodes: int) -> int:
        # One leaf at least, or a head that has lost our trust could never win it back.
        count = max(1, self._worth_adding([prob * self._trusted for prob in probs], nodes))
        self._expected += sum(probs[:count])
        return min(count, len(probs))

    def record(self, nodes: int, copies: list[Copy], emitted: list[list[int]], seconds: float) -> None:
        """Learns from a round over `nodes` nodes. A copy is judged whether or not it was drafted."""
        for copy, tokens in zip(copies, emitted, strict=True):
            for step, (guess, token) in enumerate(zip(copy.tokens if copy.match else (), tokens, strict=False)):
                self.copy_hits[min(copy.match + step, LONGEST_MATCH)].add(guess == token, 1, memory=0.99)
                if guess != token:
                    break
        gained = sum(map(len, emitted)) / max(1, sum(map(bool, emitted)))
        spent = self.cost_model.verify[nodes] + self.levels * self.cost_model.level
        self.cost_model.observe(nodes, self.levels, seconds)
        self.speedup.add(gained, spent)
        if self.levels:
            was_probe = self.head_speedup.value <= 1  # it follows a silence, so what went before counts for less
            self.head_speedup.add(gained, spent, 0.7 if was_probe else MEMORY)
            self._idle, self._pause = 0, min(2 * self._pause, LONGEST_PAUSE) if was_probe else FIRST_PAUSE
        if self._expected:
            self.trust.add(gained - 1, self._expected)

    @property
    def _rate(self) -> float:
        return max(1.0, self.speedup.value)

    @property
    def _trusted(self) -> float:
        return min(self.trust.value, 1.25)

    def _worth_adding(self, probs: list[float], nodes: int) -> int:
        gains = [0.0, *itertools.accumulate(probs[: self.limits.size + 1 - nodes])]
        rate, verify = self._rate, self.cost_model.verify
        return max(range(len(gains)), key=lambda count: gains[count] - rate * verify[nodes + count])
