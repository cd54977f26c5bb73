"""Drafts from the head and from n-gram lookup, in whatever shape the planner expects to be fastest."""

import copy
import time
from dataclasses import replace
from statistics import fmean

from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Accepted, Draft, Drafter
from selfspec.decoding.text import Text
from selfspec.decoding.tree import bucket
from selfspec.drafting.base import Setup, chain_draft
from selfspec.drafting.costs import LARGEST, Plan, best_plan
from selfspec.drafting.ngram import Ngram
from selfspec.drafting.planner import Planner
from selfspec.drafting.tree import TreeDrafter
from selfspec.heads.base import REACH

HOST_LIMITS = Plan(levels=REACH, width=1, size=15, copied=15)


class AutoDrafter(Drafter):
    def __init__(self, setup: Setup) -> None:
        traits = setup.backend.traits
        self.limits = _limits(setup)
        self.stops_early = traits.free_host_reads
        self.lookups = [trail.lookup for trail in setup.trails]
        self.head = TreeDrafter(setup, self.limits) if self.limits.levels else None
        self.max_nodes = self.limits.size + 1
        self.taps = self.head.taps if self.head else ()
        self.planner = Planner(
            setup.tuning,
            setup.spec,
            self.limits,
            setup.experience,
            fixed=not self.stops_early,
            draft_context=traits.draft_context,
            is_ragged=traits.reads_rows_apart,
        )
        self.ngrams: list[Ngram] = []
        self._drafting = 0.0  # seconds, in the last round

    def in_4_bits(self) -> "AutoDrafter":
        """Returns a drafter for the low-bit backend's rounds. It shares the planner, the head and the n-grams."""
        other = copy.copy(self)
        if self.head:
            other.head = copy.copy(self.head)
            other.head.heads = self.head.heads.low_bit
        return other

    def look_up(self, text: Text) -> list[Ngram]:
        return [self.lookups[row].propose(self.limits.copied, text.texts[row]) for row in text.rows]

    def rewind(self, length: int) -> None:
        """What it was shown past so many tokens was only a guess."""
        if self.head:
            self.head.state.rewind(length)

    def draft(self, text: Text, cache: KVCache) -> Draft:
        self.ngrams = self.look_up(text)
        probs = [self.planner.ngram_probs(ngram) for ngram in self.ngrams]
        context = sum(text.lengths) / len(text.rows) + 1
        plan = self.planner.plan(probs, context, text.room)
        self._drafting = 0.0
        if not (self.head and plan.levels):
            draft = chain_draft(text, [ngram.tokens[: plan.size] for ngram in self.ngrams])
            if not self.stops_early:
                return draft
            return replace(draft, tree=draft.tree.cut_to([1 + count for count in self.planner.copied_alone]))
        start = time.perf_counter()
        copied = [ngram.tokens[: plan.copied] for ngram in self.ngrams] if plan.copied else []
        probs = [row[: plan.copied] for row in probs]
        advisor = self.planner if self.stops_early else None
        draft = self.head.draft_to(plan, text, cache, copied, probs, advisor)
        self._drafting = time.perf_counter() - start
        was_found = any(ngram.match for ngram in self.ngrams)
        return replace(draft, levels=self.planner.levels, copied=copied if was_found else ())

    def catch_up(self, text: Text, cache: KVCache) -> None:
        if self.head:
            self.head.catch_up(text, cache)

    def observe(self, draft: Draft, accepted: Accepted, seconds: float) -> None:
        self.planner.record(fmean(draft.tree.row_sizes), self.ngrams, accepted.tokens, self._drafting, seconds)


def _limits(setup: Setup) -> Plan:
    """Returns the bounds on a draft that may stop early. One that may not has this very shape."""
    shape = setup.shape
    costs = setup.tuning.costs
    spec = setup.spec
    reach = setup.heads().reach if spec else 0
    texts = setup.text.texts
    batch = len(texts)
    context = bucket(max(map(len, texts)))
    if setup.backend.traits.free_host_reads:
        limits = replace(HOST_LIMITS, levels=reach)
    elif spec:
        tuned = setup.tuning.plan if batch == 1 else None
        measured = max(1, costs.tokens[-1] // batch - 1)  # past that, arithmetic may cost more than the curve says
        largest = shape.size or (LARGEST if batch == 1 else min(LARGEST, measured))
        limits = tuned or best_plan(costs, spec, batch, context, largest, shape.length or reach)
        limits = replace(limits, copied=min(limits.size, 8))
    else:
        step = costs.verify(1, batch, context)
        cheap = [size for size in (3, 7) if costs.verify(size + 1, batch, context) < 1.3 * step]
        limits = Plan(size=max(cheap, default=1), copied=7)
    size = min(limits.size, shape.size or limits.size)
    length = min(size, shape.length or size)
    return Plan(
        levels=min(limits.levels, length),
        width=min(limits.width, shape.width or size),
        size=size,
        copied=min(limits.copied, length),
    )
