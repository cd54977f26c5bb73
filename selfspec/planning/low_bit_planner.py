"""Decides whether a round drafts with the 4-bit model, and how far.

A step of that draft is a round of its own: the head and the copy drafter guess, and the 4-bit model verifies.
"""

import itertools
import operator

from selfspec.planning.cost_model import CostModel
from selfspec.planning.planner import Ratio

AGREEMENT = 0.92  # how often the 4-bit model is right, until this text shows otherwise
AGREEMENT_WEIGHT = 12  # tokens
RECOVERY = 0.01  # tokens of prior that a round without the 4-bit model adds, so that it is tried again
LEAST_GAIN = 1.15  # over drafting without it: a bad spell of the head's promises a smaller one, and soon passes
SURE_GAIN = 1.5  # so much faster a copy must promise to be, since it speeds the 4-bit model up too
MEMORY = 0.98  # per step


class LowBitPlanner:
    """Costs are in plain steps of the model itself."""

    def __init__(self, full: CostModel, low: CostModel, tokens_a_step: float) -> None:
        self.full, self.low = full, low
        self.agreement = Ratio(AGREEMENT * AGREEMENT_WEIGHT, AGREEMENT_WEIGHT)
        # Of an average step, whichever model verified it.
        self.tokens, self.levels = Ratio(8 * tokens_a_step, 8), Ratio(8 * (tokens_a_step - 1), 8)
        self.nodes = Ratio(8 * (2 * tokens_a_step - 1), 8)
        self.rate = 1.0  # tokens for each plain step, when drafting in 4 bits
        self._step_cost = 0.0

    def pays(self, copy_probs: list[float], context: float) -> bool:
        """Whether the 4-bit model should check the guesses before the model itself does."""
        full, low, tokens = self.full, self.low, self.tokens.value
        for cost_model in (full, low):
            cost_model.update(1, context)
        self._step_cost = self._round_cost(low) * low.step_seconds / full.step_seconds
        depths = range(1, full.limits.copied + 1)
        gains = list(itertools.accumulate((self.agreement.value**depth for depth in depths), initial=1.0))
        self.rate = max(gains[n] / (max(n / tokens, 1) * self._step_cost + full.verify[n + 1]) for n in depths)
        direct = max(tokens / self._round_cost(full), 1)
        return self.rate > LEAST_GAIN * direct and not self._copy_is_faster(copy_probs, 1)

    def goes_on(self, reach: float, nodes: int, copy_probs: list[float]) -> bool:
        """`reach` is the probability that the `nodes` drafted so far are all right."""
        tokens, verify = self.tokens.value, self.full.verify
        gain = reach * tokens * self.agreement.value ** ((tokens + 1) / 2)
        cost = self._step_cost + _at(verify, nodes + 1 + tokens) - verify[nodes + 1]
        return gain > self.rate * cost and not self._copy_is_faster(copy_probs, nodes + 1)

    def worth_verifying(self, probs: list[float]) -> int:
        """How many of these nodes, likeliest first."""
        gains = [0.0, *itertools.accumulate(probs[: self.full.limits.size])]
        return max(range(len(gains)), key=lambda count: gains[count] - self.rate * self.full.verify[1 + count])

    def record_step(self, tokens: int, nodes: int, levels: int) -> None:
        for ratio, value in ((self.tokens, tokens), (self.nodes, nodes), (self.levels, levels)):
            ratio.add(value, 1, MEMORY)

    def record_draft(self, outcomes: list[tuple[int, list[int]]]) -> None:
        """Each emitted token, and the 4-bit model's picks for it. A runner-up counts half, as it ends the round."""
        right = sum((token == picks[0]) + (token in picks[:2]) for token, picks in outcomes) / 2
        self.agreement.add(right, len(outcomes), MEMORY)

    def record_pause(self) -> None:
        self.agreement.add(RECOVERY * AGREEMENT, RECOVERY, MEMORY + RECOVERY)

    def _round_cost(self, cost_model: CostModel) -> float:
        return _at(cost_model.verify, self.nodes.value) + self.levels.value * cost_model.level

    def _copy_is_faster(self, copy_probs: list[float], nodes: int) -> bool:
        """A sure copy is not worth checking twice: the check costs more than the nodes that it would save."""
        verify, reaches = self.full.verify, list(itertools.accumulate(copy_probs, operator.mul))
        room = min(len(reaches), len(verify) - 1 - nodes)
        return any(
            1 + sum(reaches[:count]) > SURE_GAIN * self.rate * verify[1 + count] for count in range(2, room + 1)
        )


def _at(curve: list[float], nodes: float) -> float:
    whole = min(int(nodes), len(curve) - 2)
    return curve[whole] + (nodes - whole) * (curve[whole + 1] - curve[whole])
