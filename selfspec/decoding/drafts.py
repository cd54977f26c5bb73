"""Turns a method into drafts: plans each round, and gathers what the drafter needs from the host."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from selfspec.decoding.engine import Engine
from selfspec.decoding.ledger import Ledger
from selfspec.decoding.methods import Method
from selfspec.decoding.noise import Noise
from selfspec.decoding.round import Round
from selfspec.drafting.copying import Copy, CopyDrafter
from selfspec.drafting.costs import Costs
from selfspec.drafting.drawing import ChainDraw, ShapeDraw
from selfspec.drafting.growth import Roots
from selfspec.drafting.likely import Plan
from selfspec.drafting.offers import Hints
from selfspec.drafting.planner import Planner
from selfspec.drafting.prices import Prices
from selfspec.drafting.sampled import Draw, draft_sampled
from selfspec.drafting.tree import Tree
from selfspec.runtime.machine import upload
from selfspec.runtime.store import Store
from selfspec.verifying import Proposal, draw

SPECINFER_MATCH = 3  # a copy with a match this long takes the place of one sampled chain


@dataclass(frozen=True)
class Draft:
    tree: Tree
    exit_states: Tensor
    copied: Sequence[Sequence[int]] = ()  # each row's copied chain, if one was on offer
    proposals: Sequence[Proposal] = ()  # of a sampled method, for each row...
    places: Sequence[list[int]] = ()  # ...with the tree's node for each of its nodes

    def count(self, rows: list[bool]) -> int:
        """Drafted tokens in the marked rows."""
        sizes = map(len, self.places) if self.places else itertools.repeat(self.tree.size)
        return sum(size - 1 for size, counts in zip(sizes, rows, strict=False) if counts)


class Drafts:
    def __init__(
        self, engine: Engine, round: Round, method: Method, ledger: Ledger, noise: Noise | None, costs: Costs
    ) -> None:
        self.engine, self.round, self.method, self.ledger, self.noise = engine, round, method, ledger, noise
        self.device, self.sampling = engine.runner.device, bool(ledger.request.config.do_sample)
        self.temperature = upload([ledger.request.temperature], self.device, torch.float32) if noise else None
        context = max(map(len, ledger.texts))
        self.limits, self.shape = engine.shape_for(method, costs, len(ledger.texts), context, self.sampling)
        self.most_nodes = self.limits.size + 1
        self.copiers = [CopyDrafter(text) for text in ledger.texts]
        self.copies: list[Copy] = []
        self.chances: list[list[float]] = []
        self.planner = None
        if method.name == "auto":
            prices = Prices(costs, engine.exit_layer, self.limits, engine.corrections)
            self.planner = Planner(prices, self.limits, engine.fixed_shapes)
        self._admitted = [0] * len(ledger.texts)  # tokens of each row that the draft vocabulary has seen

    def plan(self, rows: list[int]) -> Plan:
        if self.planner is None:
            return self.limits
        ledger = self.ledger
        self.copies = [self.copiers[row].propose(self.limits.copied) for row in rows]
        self.chances = [self.planner.copy_chances(copy) for copy in self.copies]
        context = sum(len(ledger.texts[row]) for row in rows) / len(rows)
        room = ledger.request.config.max_length - min(ledger.columns[row] for row in rows) - 1
        return self.planner.plan(self.chances, context, room)

    def draft(self, store: Store, roots: Roots, plan: Plan, rows: list[int]) -> Draft:
        if plan.levels:
            self._admit_context(rows)
        if self.method.is_sampled:
            return self._draft_sampled(store, roots, rows)
        copied = [copy.tokens[: plan.copied] for copy in self.copies] if plan.copied else []
        chances = [row[: plan.copied] for row in self.chances]
        hints = Hints(
            copied=upload(copied, self.device) if copied else None,
            copy_chances=upload(chances, self.device, torch.float32) if copied else None,
            noise=self.noise.peek(rows, self._noise_depth(plan)) if self.noise and plan.levels else None,
            temperature=self.temperature if plan.levels else None,
        )
        advisor = None if self.engine.fixed_shapes else self.planner
        tree, exit_states = self.round.draft(store, roots, plan, hints, advisor)
        return Draft(tree, exit_states, copied if any(copy.match for copy in self.copies) else ())

    def record(self, draft: Draft, emitted: list[list[int]], seconds: float) -> None:
        self.ledger.stats.draft_levels += self.planner.levels if self.planner else self.limits.levels
        if self.planner:
            self.planner.record(draft.tree.size, self.copies, emitted, seconds)

    def _noise_depth(self, plan: Plan) -> int:
        """An early stop rarely goes deeper than 4, and a deeper node only gets a worse guess."""
        return plan.depth if self.engine.fixed_shapes else min(plan.levels, 4 if self.planner else plan.levels)

    def _admit_context(self, rows: list[int]) -> None:
        assert self.round.drafter is not None
        vocabulary = self.round.drafter.vocabulary
        if not any(self._admitted):
            vocabulary.clear()
        elif self.round.drafter.prefix_only:
            return  # a growing vocabulary would change the law at a prefix from one round to the next
        vocabulary.admit(token for row in rows for token in self.ledger.texts[row][self._admitted[row] :])
        self._admitted = [len(text) for text in self.ledger.texts]

    def _draft_sampled(self, store: Store, roots: Roots, rows: list[int]) -> Draft:
        copied = [self._specinfer_copy(row) for row in rows]
        draws = [self._new_draw(chain) for chain in copied]
        tree, exit_states, places = draft_sampled(self.round.growth(store, roots), draws, self.ledger.request.warp)
        return Draft(tree, exit_states, copied, [draw.proposal for draw in draws], places)

    def _specinfer_copy(self, row: int) -> list[int]:
        if self.method.name != "specinfer" or self.limits.width == 1:
            return []
        copy = self.copiers[row].propose(self.limits.levels)
        return copy.tokens if copy.match >= SPECINFER_MATCH else []

    def _new_draw(self, copied: list[int]) -> Draw:
        choose = draw if self.sampling else _likeliest
        if self.shape:
            return ShapeDraw(self.shape, choose)
        return ChainDraw(self.limits.levels, self.limits.width - bool(copied), choose, copied)


def _likeliest(weights: Tensor) -> int:
    return int(weights.argmax())
