"""These are the shapes of a draft, what they cost on this machine, and which fixed one is fastest."""

import bisect
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache
from statistics import median

from pydantic import Field, model_validator

from selfspec.drafting.best_tree import best_tree
from selfspec.heads.base import HeadSpec
from selfspec.utils.files import Record

MAX_DRAFT_SIZE = 256
LARGEST = 63  # drafts of a fixed shape that nobody has asked for
LOW_BIT_SHARE = 0.45  # of a pass, for a tuning that was stored without the 4-bit model
TUNING_FORMAT = 1


@dataclass(frozen=True)
class Shape:
    """This holds `draft_length`, `draft_width` and `draft_size`. None leaves the choice to the method."""

    length: int | None = None
    width: int | None = None
    size: int | None = None


@dataclass(frozen=True)
class Plan:
    levels: int = 0  # calls of the head
    width: int = 1  # nodes that each call after the first expands
    size: int = 0  # drafted nodes
    copied: int = 0  # the length of the copied chain on offer

    @property
    def depth(self) -> int:
        return min(self.size, self.levels + self.copied)


class Costs(Record):
    """All costs are in seconds."""

    tokens: list[int] = Field(min_length=2)
    passes: list[float] = Field(min_length=2)  # a full pass over so many tokens, with a short context
    reading: float  # more for each token of context in a row
    attending: float  # and more again for each further token that reads it
    head: float  # a draft level, without its trunk
    layer: float  # one layer of the trunk
    block: float = 0  # once more in each draft, for a head that guesses a whole block at its first level
    low_bit: "Costs | None" = None  # of the 4-bit model

    @model_validator(mode="after")
    def _is_a_curve(self) -> "Costs":
        if self.tokens != sorted(set(self.tokens)) or len(self.passes) != len(self.tokens) or min(self.passes) <= 0:
            raise ValueError("tokens and passes do not form a curve")
        return self

    def verify(self, nodes: float, batch: int = 1, context: float = 0) -> float:
        """Returns the cost of a round with no draft level. `nodes` counts the root."""
        count = nodes * batch
        upper = min(max(bisect.bisect_left(self.tokens, count), 1), len(self.tokens) - 1)
        x0, x1 = self.tokens[upper - 1 : upper + 1]
        y0, y1 = self.passes[upper - 1 : upper + 1]
        attention = batch * context * (self.reading + (nodes - 1) * self.attending)
        return y0 + (y1 - y0) * (count - x0) / (x1 - x0) + attention

    def plus(self, one: float, each: float) -> "Costs":
        """Adds work to every round: `one` for the root, and `each` for every other token."""
        passes = [seconds + one + (count - 1) * each for count, seconds in zip(self.tokens, self.passes, strict=True)]
        return self.model_copy(update={"passes": passes})

    def in_4_bits(self) -> "Costs":
        if self.low_bit:
            return self.low_bit
        passes = [seconds - (1 - LOW_BIT_SHARE) * self.passes[0] for seconds in self.passes]
        return self.model_copy(update={"passes": passes, "layer": self.layer * LOW_BIT_SHARE})

    def level(self, trunk_layers: int, rows: int = 1) -> float:
        return (self.head + trunk_layers * self.layer) * self.verify(rows) / self.passes[0]

    def opening(self, rows: int = 1) -> float:
        return self.block * self.verify(rows) / self.passes[0]

    def round(self, plan: Plan, trunk_layers: int, batch: int = 1, context: float = 0) -> float:
        drafting = plan.levels * self.level(trunk_layers, batch * plan.width) + bool(plan.levels) * self.opening(batch)
        return self.verify(plan.size + 1, batch, context) + drafting


def typical_costs(samples: Sequence[Costs]) -> Costs:
    """Takes the median of each cost."""
    tokens = samples[0].tokens
    parts = ("reading", "attending", "head", "layer", "block")
    passes = [median(costs.verify(count) for costs in samples) for count in tokens]
    low = [costs.low_bit for costs in samples if costs.low_bit]
    others = {part: median(getattr(costs, part) for costs in samples) for part in parts}
    return Costs(tokens=tokens, passes=passes, low_bit=typical_costs(low) if low else None, **others)


def tree_plan(size: int, levels: int, width: int | None = None, copied: int = 0) -> Plan:
    """By default the expanded nodes leave room for two levels' worth of leaves."""
    return Plan(levels, width or max(1, size // (levels + 1)), size, copied)


def predict_speedup(costs: Costs, spec: HeadSpec, plan: Plan, batch: int = 1, context: float = 0) -> float:
    """Predicts the speed over plain decoding, from the head's held-out acceptance rates alone."""
    tokens = expected_tokens(tuple(spec.greedy_rates), plan.size, plan.levels)
    return tokens * costs.verify(1, batch, context) / costs.round(plan, spec.layer, batch, context)


@lru_cache(maxsize=1024)
def expected_tokens(rates: tuple[float, ...], size: int, levels: int) -> float:
    """Every call of `generate` weighs the same fifty shapes."""
    return best_tree(rates, size, levels)[0]


def best_plan(
    costs: Costs, spec: HeadSpec, batch: int = 1, context: float = 0, max_size: int = LARGEST, max_levels: int = 6
) -> Plan:
    sizes = {min(size, max_size) for size in (1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63)}
    plans = [tree_plan(size, levels) for size in sorted(sizes) for levels in range(1, min(size, max_levels) + 1)]
    return max(plans, key=lambda plan: predict_speedup(costs, spec, plan, batch, context))


def best_exit(costs: Costs, specs: Sequence[HeadSpec]) -> HeadSpec:
    """The first stands unless another is clearly faster here."""

    def speedup(spec: HeadSpec) -> float:
        predicted = predict_speedup(costs, spec, best_plan(costs, spec))
        return 1.03 * predicted if spec is specs[0] else predicted

    return max(specs, key=speedup)


class Tuning(Record):
    """A tuning is what `auto` knows of one model on this machine."""

    format_version: int = TUNING_FORMAT
    costs: Costs
    exit_layer: int  # 0 without a head
    plan: Plan | None = None  # the fastest fixed shape at batch 1, where one was measured

    @model_validator(mode="after")
    def _is_sound(self) -> "Tuning":
        if any(
            min(c.reading, c.attending, c.head, c.layer, c.block) < 0 for c in (self.costs, self.costs.low_bit) if c
        ):
            raise ValueError("a cost is negative")
        if self.plan and not 1 <= min(self.plan.width, self.plan.size) <= max(astuple(self.plan)) <= MAX_DRAFT_SIZE:
            raise ValueError("the plan is out of range")
        return self
