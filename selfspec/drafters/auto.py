"""Drafts from the head and from copies of the text, in whatever shape the planner expects to be fastest."""

from copy import copy as shallow_copy
from dataclasses import replace

from selfspec.drafters.chains import chain_draft
from selfspec.drafters.copying import CopyDrafter
from selfspec.drafters.setup import Setup
from selfspec.drafters.tree import TreeDrafter
from selfspec.engine.protocols import Accepted, Cache, Draft, Drafter
from selfspec.engine.text import Text
from selfspec.engine.tree import bucket
from selfspec.planning.cost_model import CostModel
from selfspec.planning.costs import Costs, best_plan, predict_speedup
from selfspec.planning.plan import Plan
from selfspec.planning.planner import HOPE, Copy, Planner

HOST_LIMITS = Plan(levels=6, width=1, size=15, copied=15)
ADAPTING = 1.15  # what copies and stopping early add to the best fixed tree


class AutoDrafter(Drafter):
    def __init__(self, setup: Setup) -> None:
        self.limits, self.stops_early = _limits(setup), setup.backend.traits.free_host_reads
        self.head = TreeDrafter(setup, self.limits) if self.limits.levels else None
        self.max_nodes, self.exits = self.limits.size + 1, self.head.exits if self.head else ()
        cost_model = CostModel(setup.tuning.costs, setup.tuning.exit_layer, self.limits, setup.corrections)
        self.planner = Planner(cost_model, self.limits, not self.stops_early, _hope(setup))
        self.copiers = [CopyDrafter(tokens, setup.answers) for tokens in setup.text.texts]
        self.copies: list[Copy] = []

    def priced_at(self, costs: Costs) -> "AutoDrafter":
        """One that drafts for a cheaper model, with the same head and the same record of copies."""
        other, cost_model = shallow_copy(self), CostModel(costs, self.planner.cost_model.exit_layer, self.limits, None)
        other.planner = Planner(cost_model, self.limits, self.planner.fixed)
        other.planner.copy_hits = self.planner.copy_hits
        return other

    def find_copies(self, text: Text) -> list[Copy]:
        return [self.copiers[row].propose(self.limits.copied, text.texts[row]) for row in text.rows]

    def rewind(self, length: int) -> None:
        """What it was shown past so many tokens was only a guess."""
        if self.head:
            self.head.state.rewind(length)

    def draft(self, text: Text, cache: Cache) -> Draft:
        self.copies = self.find_copies(text)
        probs = [self.planner.copy_probs(copy) for copy in self.copies]
        plan = self.planner.plan(probs, sum(text.lengths) / len(text.rows) + 1, text.room)
        if not (self.head and plan.levels):
            return chain_draft(text, [copy.tokens[: plan.size] for copy in self.copies])
        copied = [copy.tokens[: plan.copied] for copy in self.copies] if plan.copied else []
        probs, advisor = [row[: plan.copied] for row in probs], self.planner if self.stops_early else None
        draft = self.head.draft_to(plan, text, cache, copied, probs, advisor)
        was_found = any(copy.match for copy in self.copies)
        return replace(draft, levels=self.planner.levels, copied=copied if was_found else ())

    def observe(self, draft: Draft, accepted: Accepted, seconds: float) -> None:
        self.planner.record(draft.tree.size, self.copies, accepted.tokens, seconds)


def _hope(setup: Setup) -> float:
    """On a CPU that is short of arithmetic, a short answer would be over before the planner had learnt that."""
    costs, exit = setup.tuning.costs, setup.exit
    if not (exit and setup.backend.traits.free_host_reads):
        return HOPE
    return min(HOPE, ADAPTING * predict_speedup(costs, exit, best_plan(costs, exit, max_size=7, max_levels=3)))


def _limits(setup: Setup) -> Plan:
    """Bounds on a draft that may stop early. One that may not has this very shape."""
    shape, costs, exit, texts = setup.shape, setup.tuning.costs, setup.exit, setup.text.texts
    batch, context = len(texts), bucket(max(map(len, texts)))
    if setup.backend.traits.free_host_reads:
        limits = HOST_LIMITS if exit else replace(HOST_LIMITS, levels=0)
    elif exit:
        tuned = setup.tuning.plan if batch == 1 else None
        limits = tuned or best_plan(costs, exit, batch, context, shape.size or 63, shape.length or 6)
        limits = replace(limits, copied=min(limits.size, 8))
    else:
        step = costs.verify(1, batch, context)
        cheap = [size for size in (3, 7) if costs.verify(size + 1, batch, context) < 1.3 * step]
        limits = Plan(size=max(cheap, default=1), copied=7)
    size = min(limits.size, shape.size or limits.size)
    length = min(size, shape.length or size)
    return Plan(min(limits.levels, length), min(limits.width, shape.width or size), size, min(limits.copied, length))
