"""Drafts with the model's own 4-bit copy, for which the head and the copy drafter draft in turn."""

import itertools
import operator
import time
from typing import NamedTuple

from selfspec.drafters.auto import AutoDrafter
from selfspec.drafters.candidates import MOST_PROB
from selfspec.drafters.guessing import Guesser
from selfspec.drafters.setup import Setup
from selfspec.engine.decoder import Decoder
from selfspec.engine.protocols import Accepted, Cache, Draft, Drafter, LowBit
from selfspec.engine.text import Source, Text
from selfspec.engine.tree import Tree
from selfspec.planning.low_bit_planner import LowBitPlanner


class Node(NamedTuple):
    is_runner_up: bool
    parent: int  # on the chain, and so also its depth less one
    token: int
    prob: float


def auto_drafter(setup: Setup) -> Drafter:
    low_bit = setup.backend.low_bit
    return LowBitDrafter(setup, low_bit) if low_bit else AutoDrafter(setup)


class LowBitDrafter(Drafter):
    """The 4-bit model decodes ahead in the shared cache, and verifying overwrites what it wrote there."""

    def __init__(self, setup: Setup, low_bit: LowBit) -> None:
        self.backend, self.low_bit, self.direct = setup.backend, low_bit, AutoDrafter(setup)
        self.nested = self.direct.priced_at(setup.tuning.costs.in_4_bits())
        self.max_nodes, self.exits, self.depth = self.direct.max_nodes, self.direct.exits, self.direct.limits.copied
        tokens_a_step = 1 + 1.5 * setup.exit.greedy_rates[0] if setup.exit else 1.0
        self.planner = LowBitPlanner(self.direct.planner.cost_model, self.nested.planner.cost_model, tokens_a_step)
        self.guesser = Guesser(low_bit, setup.text)
        self._length, self._seconds = 0, 0.0  # of the text before the last draft, and what that draft took

    def draft(self, text: Text, cache: Cache) -> Draft:
        self.guesser.steps = []
        # In a batch the arithmetic is the limit, not the memory, and the rows would wait for one another.
        if len(text.rows) > 1 or text.room < 1 or not self.planner.pays(self._copy(text)[1], text.lengths[0]):
            return self.direct.draft(text, cache)
        start, self._length = time.perf_counter(), text.lengths[0]
        guess = text.scratch(self.depth)
        with self.low_bit.in_use(), cache.provisionally():
            self._decode_ahead(guess, cache)
        cache.reserve(text.lengths, self.max_nodes)
        tree = self._tree(text, guess)
        self._seconds = time.perf_counter() - start
        levels, copied = guess.stats.draft_levels, [self._copy(text)[0]]
        return Draft(tree, int(tree.depths.max()), levels=levels, copied=copied, source=Source.LOW_BIT)

    def observe(self, draft: Draft, accepted: Accepted, seconds: float) -> None:
        emitted, steps = accepted.tokens[0], self.guesser.steps
        if steps:
            picks = ([option.token for option in options] for options in steps)
            self.planner.record_draft(list(zip(emitted, picks, strict=False)))
            self.planner.full.observe(draft.tree.size, 0, max(seconds - self._seconds, 0))
            self.direct.rewind(self._length + len(emitted) - 1)
        else:
            self.direct.observe(draft, accepted, seconds)
            self.planner.record_step(len(emitted), draft.tree.size, draft.levels)
            self.planner.record_pause()

    def _decode_ahead(self, guess: Text, cache: Cache) -> None:
        decoder, steps = Decoder(self.backend, cache, guess, self.nested, self.guesser), self.guesser.steps
        while True:
            decoder.step()
            self.planner.record_step(*self.guesser.last_round)
            if guess.room < 0 or steps[-1][0].token in self.guesser.ends:
                return
            if not self.planner.goes_on(self._reaches()[-1], len(steps), self._copy(guess)[1]):
                return

    def _reaches(self) -> list[float]:
        """That the first 0, 1, 2, ... guesses are all right."""
        return list(itertools.accumulate((step[0].prob for step in self.guesser.steps), operator.mul, initial=1.0))

    def _copy(self, text: Text) -> tuple[list[int], list[float]]:
        (copy,) = self.direct.find_copies(text)
        return copy.tokens, self.direct.planner.copy_probs(copy)

    def _tree(self, text: Text, guess: Text) -> Tree:
        """The likeliest of the guesses, a copy that goes on from them, and their runners-up."""
        steps, reaches = self.guesser.steps, self._reaches()
        chain = [step[0].token for step in steps]
        for token, prob in zip(*self._copy(guess), strict=True):
            chain.append(token)
            reaches.append(reaches[-1] * min(prob, MOST_PROB))
        nodes = [Node(False, parent, token, reaches[parent + 1]) for parent, token in enumerate(chain)]
        for parent, (_, *others) in enumerate(steps):
            nodes += [Node(True, parent, token, reaches[parent] * prob) for prob, token in others]
        deepest = min(self.depth, text.room)
        nodes = sorted((node for node in nodes if node.parent < deepest), key=lambda node: -node.prob)
        # Sorted again, the chain comes first, in the slots where the head has seen it.
        nodes = sorted(nodes[: self.planner.worth_verifying([node.prob for node in nodes])])
        root = text.texts[text.rows[0]][-1]
        return Tree.of_lists([[root, *(node.token for node in nodes)]], [[0, *(node.parent for node in nodes)]])
