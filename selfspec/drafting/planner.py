"""Chooses each round's route, and shapes its draft.

A draft comes from n-gram lookup, or from the head too. Either can go straight to the model, or through its 4-bit copy
first. With nothing worth drafting, a round is plain. Every choice goes by one rule: a cost must bring more tokens
than the same time has brought so far. Costs are in plain steps.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

from selfspec.drafting.costs import Plan, Tuning, expected_tokens
from selfspec.drafting.experience import GAIN_WEIGHT, CostModel, Experience, HeadGain, Ratio
from selfspec.drafting.ngram import Ngram
from selfspec.heads.base import HeadSpec
from selfspec.heads.copying import LONGEST_MATCH, NGRAM_PRIOR

PRIOR_WEIGHT = 8  # observations
PRIOR_SPEEDUP = 1.4  # that a call starts from
LIKELY_NGRAM = 0.35  # above this probability the head adds less
SURE_NGRAM = 0.7  # and above this one nothing
CHILDREN_WORTH = 0.8  # what expanding a node adds, for each token that the head's first choices get right
MOST_TRUST = 1.25
OWN_SHARE = 0.7  # of the tokens that a head guesses, which n-gram lookup would not have

AGREEMENT = 0.94  # how often the 4-bit copy is right, until this text shows otherwise
AGREEMENT_WEIGHT = 12  # tokens
RECOVERY = 0.01  # tokens of prior that a round without the 4-bit copy adds, so that it is tried again
# The copy's gain is estimated for chains of one length. Real ones end where it is unsure, and bring runners-up.
UNCOUNTED = 2.0  # chosen by races on SmolLM2, granite and OLMo 2
RESTRAINT = 0.8  # in giving the copy one more round; chosen by races too, where it gained 2 to 3%
SURE_GAIN = 1.5  # so much faster an n-gram must promise to be, since it speeds the 4-bit copy up too
STEP_MEMORY = 0.98  # per step


@dataclass
class Verifier:
    """This is the model or its 4-bit copy, in one call."""

    costs: CostModel
    speedup: Ratio  # of its rounds, over its own plain steps

    @property
    def rate(self) -> float:
        return max(1.0, self.speedup.value)

    @property
    def trust(self) -> float:
        return min(self.costs.record.trust.value, MOST_TRUST)


class Planner:
    """A planner serves one call or crowd. `limits` bounds every round.

    With `fixed`, a round has that shape or is plain. With `is_ragged`, each row has a size of its own.
    """

    def __init__(
        self,
        tuning: Tuning,
        spec: HeadSpec | None,
        limits: Plan,
        experience: Experience,
        fixed: bool = False,
        draft_context: float = math.inf,
        is_ragged: bool = False,
    ) -> None:
        self.spec = spec
        self.limits = limits
        self.experience = experience
        self.fixed = fixed
        self.is_ragged = is_ragged
        full = CostModel(tuning.costs, tuning.exit_layer, limits, experience.full)
        low = CostModel(tuning.costs.in_4_bits(), tuning.exit_layer, limits, experience.low, draft_context)
        self.full, self.low = (Verifier(costs, Ratio(6 * PRIOR_SPEEDUP, 6)) for costs in (full, low))
        self.ngram_hits = [Ratio(prob * PRIOR_WEIGHT, PRIOR_WEIGHT) for prob in NGRAM_PRIOR]
        self._children_worth = CHILDREN_WORTH * spec.greedy_rates[0] if spec else 0.0
        # These describe the round that is being planned.
        self.verifier = self.full
        self.levels = 0
        self._is_sure = False  # of its n-gram
        self._gain: HeadGain | None = None
        self.copied_alone: list[int] = []  # the drafts that each row has, or would have had, without the head
        self._expected = 0.0  # tokens that the head promises
        # These describe an average round, whichever model verified it.
        tokens = 1 + 1.5 * (spec.agreement or 0) if spec else 1.0
        self._tokens = Ratio(8 * tokens, 8)
        self._levels = Ratio(8 * (tokens - 1), 8)
        self._nodes = Ratio(8 * (2 * tokens - 1), 8)
        # And these the way through the 4-bit copy.
        self._agreement = Ratio(AGREEMENT * AGREEMENT_WEIGHT, AGREEMENT_WEIGHT)
        self._low_rate = 1.0
        self._low_step = 0.0
        self._low_round = 0.0
        self._low_share = 1.0
        self._low_slowness: list[float] = []

    def ngram_probs(self, ngram: Ngram) -> list[float]:
        """Returns the probability that each copied token is right, if those before it are.

        Each right one lengthens the match.
        """
        count = len(ngram.tokens)
        if not ngram.match:
            return [self.ngram_hits[0].value] * count
        return [self.ngram_hits[min(ngram.match + step, LONGEST_MATCH)].value for step in range(count)]

    # With the head or without it

    def plan(self, probs: list[list[float]], context: float, room: int) -> Plan:
        """`probs` holds each row's n-gram probabilities, and `room` how many tokens may still follow the next."""
        self.verifier.costs.update(len(probs), context)
        reached = [list(itertools.accumulate(row, operator.mul)) for row in probs]
        chain = _average(reached)
        self._is_sure = chain[0] > SURE_NGRAM
        may_use_head = self.limits.levels and not self._is_sure
        self._gain = self._head_gain(chain[0] > LIKELY_NGRAM) if may_use_head else None
        head_pays = self._gain is not None and self._gain.pays(self.verifier.rate)
        self._expected = 0.0
        if self.fixed:
            self.copied_alone = [0] * len(probs)
            drafts = self._is_sure or (head_pays if self.limits.levels else self._worth_adding(chain, 1))
            self.levels = self.limits.levels if drafts else 0
            return self.limits if drafts else Plan()
        self.copied_alone = self._share_out([row[: max(room, 0)] for row in reached], 1)
        self.levels = int(head_pays and room > 0)
        if self.levels:
            copied = min(self.limits.copied, room) if chain[0] else 0
            return replace(self.limits, levels=min(self.limits.levels, room), copied=copied)
        return Plan(size=max(self.copied_alone), copied=max(self.copied_alone))

    def go_deeper(self, prob: float, nodes: int) -> bool:
        costs = self.verifier.costs
        gain = prob * self.verifier.trust * self._children_worth
        # The node itself would mostly be verified anyway; it is its best child that needs room.
        if gain <= self.verifier.rate * (costs.level + costs.verify[nodes + 2] - costs.verify[nodes + 1]):
            return False
        self._expected += prob
        self.levels += 1
        return True

    def leaves(self, probs: list[list[float]], nodes: int) -> list[int]:
        trust = self.verifier.trust
        counts = self._share_out([[prob * trust for prob in row] for row in probs], nodes)
        if not any(counts):  # one leaf at least, or a head that has lost our trust could never win it back
            counts = [min(1, len(row)) for row in probs]
        self._expected += fmean(sum(row[:count]) for row, count in zip(probs, counts, strict=True))
        return counts

    def record(
        self, nodes: float, ngrams: list[Ngram], emitted: list[list[int]], drafting: float, seconds: float
    ) -> None:
        """Learns from a round over `nodes` nodes a row, of whose `seconds` some went into `drafting`."""
        costs = self.verifier.costs
        running = [row for row, tokens in enumerate(emitted) if tokens]
        copied = {row: self._judge(ngrams[row], emitted[row]) for row in running}  # whether or not they were drafted
        gained = sum(map(len, emitted)) / max(1, len(running))
        spent = costs.round(nodes, self.levels)
        self.verifier.speedup.add(gained, spent)
        if self._gain and self.levels:
            alone = 1 + sum(min(count, self.copied_alone[row]) for row, count in copied.items()) / max(1, len(running))
            self._gain.add(gained - alone, spent - costs.round(1 + fmean(self.copied_alone), 0))
        elif self._gain:
            self._gain.rest()
        if self._expected:
            costs.record.trust.add(gained - 1, self._expected)
        if not self._is_sure or self.verifier is self.low:  # the two ways compete only for the other rounds
            for ratio, value in ((self._tokens, gained), (self._nodes, nodes), (self._levels, self.levels)):
                ratio.add(value, 1, STEP_MEMORY)
        slowness = self._clock(int(nodes), self.levels, drafting, seconds) if nodes == int(nodes) else None
        if self.verifier is self.full:
            self._agreement.add(RECOVERY * AGREEMENT, RECOVERY, STEP_MEMORY + RECOVERY)
            self.experience.low_pass.rest()
            self.experience.low.level.rest()
        elif slowness:
            self._low_slowness.append(slowness)

    def _head_gain(self, is_likely: bool) -> HeadGain:
        gains = self.verifier.costs.record.gains
        key = (self.verifier.costs.batch, is_likely)
        if key not in gains:
            gains[key] = self._promised_gain()
        return gains[key]

    def _promised_gain(self) -> HeadGain:
        """Goes by the head's held-out scores, in the fixed shape that suits them best."""
        assert self.spec is not None
        rates = self.spec.greedy_rates
        own_share = OWN_SHARE * min(1.0, (self.spec.agreement or rates[0]) / max(rates[0], 1e-9))
        shapes = [(size, levels) for size in (1, 3, 7) for levels in (1, 2, 3) if levels <= size <= self.limits.size]
        if self.fixed:
            shapes = [(self.limits.size, self.limits.levels)]
        extras = []
        for size, levels in shapes:
            drafted = expected_tokens(tuple(rates), size, levels) - 1
            extras.append((own_share * drafted, self.verifier.costs.round(size + 1, levels) - 1))
        tokens, cost = max(extras, key=lambda extra: extra[0] - PRIOR_SPEEDUP * extra[1])
        return HeadGain(GAIN_WEIGHT * tokens, GAIN_WEIGHT * cost, GAIN_WEIGHT)

    def _judge(self, ngram: Ngram, emitted: list[int]) -> int:
        """Counts a hit for each copied token that was right, and a miss for the first that was not."""
        right = 0
        for guess, token in zip(ngram.tokens, emitted, strict=False) if ngram.match else ():
            self.ngram_hits[min(ngram.match + right, LONGEST_MATCH)].add(guess == token, 1, memory=0.99)
            if guess != token:
                break
            right += 1
        return right

    def _worth_adding(self, probs: list[float], nodes: int, rate: float | None = None, rows: int = 1) -> int:
        """Returns how many of these nodes, likeliest first, repay their verifying in so many `rows`."""
        gains = [0.0, *itertools.accumulate(probs[: rows * (self.limits.size + 1 - nodes)])]
        price = rows * (rate or self.verifier.rate)
        cost = self.verifier.costs.round
        return max(range(len(gains)), key=lambda count: gains[count] - price * cost(nodes + count / rows, 0))

    def _share_out(self, probs: list[list[float]], nodes: int) -> list[int]:
        """Does the same for each row. Where rows may differ in size, they compete for the arithmetic."""
        rows = len(probs)
        if rows == 1 or not self.is_ragged:
            return [self._worth_adding(_average(probs), nodes)] * rows
        most = self.limits.size + 1 - nodes
        offers = sorted(((prob, row) for row, own in enumerate(probs) for prob in own[:most]), reverse=True)
        best = self._worth_adding([prob for prob, _ in offers], nodes, rows=rows)
        counts = Counter(row for _, row in offers[:best])
        return [counts[row] for row in range(rows)]

    def _clock(self, nodes: int, levels: int, drafting: float, seconds: float) -> float | None:
        """Returns the pass's slowness. A pass with a prompt in it, or a coarse clock, shows no time."""
        if self.experience.follows_clock and seconds > drafting:
            return self.verifier.costs.observe(nodes, levels, drafting, seconds - drafting)
        return None

    # Through the 4-bit copy or straight to the model

    def copy_pays(self, ngram_probs: list[float], context: float, share: float) -> bool:
        """Tells whether the copy should check the guesses first. A pass reads `share` of its weights."""
        full = self.full.costs
        low = self.low.costs
        for costs in (full, low):
            costs.update(1, context)
        tokens = self._tokens.value
        shape = (self._nodes.value, self._levels.value)
        self._low_share = share
        self._low_step = share * self.experience.low_pass.value * low.step_seconds / full.step_seconds
        self._low_round = low.round(*shape) * self._low_step
        depths = range(1, self.limits.copied + 1)
        gains = list(itertools.accumulate((self._agreement.value**n for n in depths), initial=1.0))
        self._low_rate = max(gains[n] / (max(n / tokens, 1) * self._low_round + full.verify[n + 1]) for n in depths)
        direct_gain = max(tokens / full.round(*shape) - 1, 0)
        return UNCOUNTED * (self._low_rate - 1) > direct_gain and not self._ngram_is_faster(ngram_probs, 1)

    @contextmanager
    def in_4_bits(self) -> Iterator[None]:
        """Within it, the rounds that are planned are the copy's."""
        self.verifier = self.low
        self._low_slowness = []
        try:
            yield
        finally:
            self.verifier = self.full

    def copy_goes_on(self, reach: float, nodes: int, ngram_probs: list[float]) -> bool:
        """`reach` is the probability that the `nodes` drafted so far are all right."""
        full = self.full.costs
        tokens = self._tokens.value
        gain = RESTRAINT * reach * tokens * self._agreement.value ** ((tokens + 1) / 2)
        cost = self._low_round + full.round(nodes + 1 + tokens, 0) - full.verify[nodes + 1]
        return gain > self._low_rate * cost and not self._ngram_is_faster(ngram_probs, nodes + 1)

    def head_goes_on(self, reach: float, nodes: int, ngram_probs: list[float]) -> bool:
        """Tells whether the head should guess one more token after the copy's, for the model to check directly."""
        if ngram_probs[0] > LIKELY_NGRAM or nodes >= self.limits.copied:
            return False
        if not self._head_gain(is_likely=False).pays(self.low.rate):
            return False
        verify = self.full.costs.verify
        cost = (self.low.costs.level + self.low.costs.opening) * self._low_step + verify[nodes + 2] - verify[nodes + 1]
        return reach * self.low.trust * self._children_worth > self._low_rate * cost

    def worth_verifying(self, probs: list[float]) -> int:
        """Returns how many of the copy's guesses, likeliest first, the model should see."""
        return self._worth_adding(probs, 1, self._low_rate)

    def record_copy(self, nodes: int, outcomes: list[tuple[int, list[int]]], drafting: float, seconds: float) -> None:
        """Takes each emitted token with the copy's picks. A runner-up counts half, as it ends the round."""
        right = sum(1 if token == picks[0] else 0.5 * (token in picks[:2]) for token, picks in outcomes)
        self._agreement.add(right, len(outcomes), STEP_MEMORY)
        slowness = self._clock(nodes, 0, drafting, seconds)
        if slowness:
            for low_slowness in self._low_slowness:
                self.experience.low_pass.observe(low_slowness / self._low_share / slowness)

    def _ngram_is_faster(self, ngram_probs: list[float], nodes: int) -> bool:
        """A sure n-gram is not worth checking twice: the check costs more than the nodes that it would save."""
        verify = self.full.costs.verify
        reaches = list(itertools.accumulate(ngram_probs, operator.mul))
        counts = range(2, min(len(reaches), len(verify) - 1 - nodes) + 1)
        return any(1 + sum(reaches[:count]) > SURE_GAIN * self._low_rate * verify[1 + count] for count in counts)


def _average(rows: list[list[float]]) -> list[float]:
    return rows[0] if len(rows) == 1 else list(map(fmean, zip(*rows, strict=True)))
