"""Drafts with the model's own 4-bit copy.

A step of that draft is a round of its own: the head and n-gram lookup guess, and the 4-bit model verifies. What
those rounds yield becomes the tree of the real one.
"""

import itertools
import operator
import time
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper

from selfspec.backends.cpu.low_bit import ShortVocabulary
from selfspec.backends.cpu.packed import PackedBackend
from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Accepted, Acceptor, Decoder, Draft, Drafter
from selfspec.decoding.request import WARPERS
from selfspec.decoding.text import Source, Text
from selfspec.decoding.tree import Tree
from selfspec.drafting.auto import AutoDrafter
from selfspec.drafting.base import Setup
from selfspec.drafting.planner import CostModel, Ratio
from selfspec.drafting.pools import MOST_PROB

OFFERED = 3  # the pick and its runners-up
KEPT = 64  # tokens that top-k, top-p and their like get to see; sorting them all would cost as much as the step
# The model's own pick follows softmax(SHARPNESS * the 4-bit logits). Calibrated on SmolLM2-360M-Instruct.
SHARPNESS = 2.7
SUREST = 0.996
AGREEMENT = 0.92  # how often the 4-bit model is right, until this text shows otherwise
AGREEMENT_WEIGHT = 12  # tokens
RECOVERY = 0.01  # tokens of prior that a round without the 4-bit model adds, so that it is tried again
LEAST_GAIN = 1.05  # over drafting without it: a bad spell of the head's promises a smaller one, and soon passes
SURE_GAIN = 1.5  # so much faster an n-gram must promise to be, since it speeds the 4-bit model up too
STEP_MEMORY = 0.98  # per step


class Node(NamedTuple):
    is_runner_up: bool
    parent: int  # on the chain, and so also its depth less one
    token: int
    prob: float


def auto_drafter(setup: Setup) -> Drafter:
    low_bit = setup.backend.low_bit
    if low_bit is None:
        return AutoDrafter(setup)
    assert isinstance(low_bit, PackedBackend)  # no other backend has 4-bit weights
    return LowBitDrafter(setup, low_bit)


class LowBitDrafter(Drafter):
    """The 4-bit model decodes ahead in the shared cache, and verifying overwrites what it wrote there."""

    def __init__(self, setup: Setup, low_bit: PackedBackend) -> None:
        self.low_bit = low_bit
        self.direct = AutoDrafter(setup)
        self.nested = self.direct.priced_at(setup.tuning.costs.in_4_bits(), setup.backend.traits.draft_context)
        self.max_nodes = self.direct.max_nodes
        self.taps = self.direct.taps
        self.depth = self.direct.limits.copied
        tokens_a_step = 1 + 1.5 * setup.spec.greedy_rates[0] if setup.spec else 1.0
        self.planner = LowBitPlanner(self.direct.planner.cost_model, self.nested.planner.cost_model, tokens_a_step)
        self.vocabulary = low_bit.short_vocabulary()
        self.acceptor = LowBitAcceptor(self.vocabulary, setup.text)
        self._length = 0  # of the text before the last draft
        self._seconds = 0.0  # that the last draft took

    def draft(self, text: Text, cache: KVCache) -> Draft:
        self.acceptor.steps = []
        # In a batch the arithmetic is the limit, not the memory, and the rows would wait for one another.
        self.direct.sharing = self.sharing
        is_alone = len(text.rows) * self.sharing == 1
        if is_alone:
            self.planner.share = self.vocabulary.follow(text.texts[text.rows[0]])
        if not (is_alone and text.room > 0 and self.planner.pays(self._ngram(text)[1], text.lengths[0])):
            return self.direct.draft(text, cache)
        start = time.perf_counter()
        self._length = text.lengths[0]
        guess = text.scratch(self.depth)
        with self.vocabulary.narrowed(), cache.provisionally():
            self._decode_ahead(guess, cache)
        cache.reserve(text.lengths, self.max_nodes)
        tree = self._tree(text, guess)
        self._seconds = time.perf_counter() - start
        levels = guess.stats.draft_levels
        copied = [self._ngram(text)[0]]
        return Draft(tree, int(tree.depths.max()), levels=levels, copied=copied, source=Source.LOW_BIT)

    def observe(self, draft: Draft, accepted: Accepted, seconds: float) -> None:
        emitted = accepted.tokens[0]
        steps = self.acceptor.steps
        if steps:
            picks = ([option.token for option in options] for options in steps)
            self.planner.record_draft(list(zip(emitted, picks, strict=False)))
            self.planner.full.observe(draft.tree.size, 0, max(seconds - self._seconds, 0))
            self.direct.rewind(self._length + len(emitted) - 1)
        else:
            self.direct.observe(draft, accepted, seconds)
            self.planner.record_step(len(emitted), draft.tree.size, draft.levels)
            self.planner.record_pause()

    def _decode_ahead(self, guess: Text, cache: KVCache) -> None:
        decoder = Decoder(self.low_bit, cache, guess, self.nested, self.acceptor)
        steps = self.acceptor.steps
        while True:
            decoder.step()
            self.planner.record_step(*self.acceptor.last_round)
            if guess.room < 0 or steps[-1][0].token in self.acceptor.ends:
                return
            if not self.planner.goes_on(self._reaches()[-1], len(steps), self._ngram(guess)[1]):
                return

    def _reaches(self) -> list[float]:
        """Returns the probabilities that the first 0, 1, 2, ... guesses are all right."""
        return list(itertools.accumulate((step[0].prob for step in self.acceptor.steps), operator.mul, initial=1.0))

    def _ngram(self, text: Text) -> tuple[list[int], list[float]]:
        (ngram,) = self.direct.look_up(text)
        return ngram.tokens, self.direct.planner.ngram_probs(ngram)

    def _tree(self, text: Text, guess: Text) -> Tree:
        """Returns the likeliest of the guesses, an n-gram that goes on from them, and their runners-up."""
        steps = self.acceptor.steps
        reaches = self._reaches()
        chain = [step[0].token for step in steps]
        for token, prob in zip(*self._ngram(guess), strict=True):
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


class Option(NamedTuple):
    prob: float  # that the model itself picks this token, if it agrees up to here
    token: int


class LowBitAcceptor(Acceptor):
    """Picks tokens in the 4-bit model's rounds as the call's own acceptor would, but emits nothing.

    It serves one row. It follows stock's warpers and repetition penalty; other processors can only spoil a guess.
    """

    def __init__(self, vocabulary: ShortVocabulary, text: Text) -> None:
        self.vocabulary = vocabulary
        self.ends = text.request.end_tokens
        request = text.request
        self.penalties = [step for step in request.processors if type(step) is RepetitionPenaltyLogitsProcessor]
        self.warpers = [step for step in request.processors if type(step) in WARPERS]
        self.sharpness = SHARPNESS * (request.temperature if text.noise else 1)
        if request.config.do_sample and not text.noise:  # then a guess is right only as often as it is sampled
            self.sharpness = 1.0
        self.steps: list[list[Option]] = []  # of the draft so far, likeliest first
        self.last_round = (0, 0, 0)  # its tokens, nodes and draft levels

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: KVCache) -> Accepted:
        edges = zip(draft.tree.parents[0].tolist(), draft.tree.tokens[0].tolist(), strict=True)
        children = {edge: node for node, edge in enumerate(edges) if node}
        path = [0]
        tokens = []
        while True:
            self.steps.append(self._options(logits[0, path[-1]][None], text))
            token = self.steps[-1][0].token
            tokens.append(token)
            text.append_draft(token)
            if token in self.ends or (path[-1], token) not in children:
                break
            path.append(children[path[-1], token])
        self.last_round = len(tokens), draft.tree.size, draft.levels
        return Accepted([tokens], None if path[-1] == len(path) - 1 else torch.tensor([path[1:]], device="cpu"))

    def _options(self, logits: Tensor, text: Text) -> list[Option]:
        scores, kept = self._process(logits, text)
        probs, tokens = self.vocabulary.likeliest(scores, OFFERED, self.sharpness)
        pairs = zip(probs[0].tolist(), (tokens if kept is None else kept[tokens])[0].tolist(), strict=True)
        return [Option(min(prob, SUREST) if prob > 0 else 0.0, token) for prob, token in pairs]  # NaN too

    def _process(self, scores: Tensor, text: Text) -> tuple[Tensor, Tensor | None]:
        """Returns scores whose largest is the pick, and their tokens unless that is all of them."""
        (row,) = text.rows
        kept = None
        for penalty in self.penalties:
            scores = penalty(torch.tensor([text.texts[row]], device="cpu"), scores)
        if any(type(warper) is not TemperatureLogitsWarper for warper in self.warpers):
            kept = self.vocabulary.likeliest(scores, KEPT, 1.0)[1][0]
            scores = scores[:, kept]
        for warper in self.warpers:
            scores = warper(None, scores)
        if text.noise:
            noise = text.noise.peek([row], 1)[0]
            scores = scores - (noise if kept is None else noise[:, kept]).log()
        return scores, kept


class LowBitPlanner:
    """Decides whether a round drafts with the 4-bit model, and how far. Costs are in plain steps."""

    def __init__(self, full: CostModel, low: CostModel, tokens_a_step: float) -> None:
        self.full = full
        self.low = low
        self.agreement = Ratio(AGREEMENT * AGREEMENT_WEIGHT, AGREEMENT_WEIGHT)
        # Of an average step, whichever model verified it.
        self.tokens = Ratio(8 * tokens_a_step, 8)
        self.levels = Ratio(8 * (tokens_a_step - 1), 8)
        self.nodes = Ratio(8 * (2 * tokens_a_step - 1), 8)
        self.rate = 1.0  # tokens for each plain step, when drafting in 4 bits
        self.share = 1.0  # of the 4-bit model's weights that a step reads
        self._step_cost = 0.0

    def pays(self, ngram_probs: list[float], context: float) -> bool:
        """Tells whether the 4-bit model should check the guesses before the model itself does."""
        full = self.full
        low = self.low
        tokens = self.tokens.value
        for cost_model in (full, low):
            cost_model.update(1, context)
        self._step_cost = self.share * self._round_cost(low) * low.step_seconds / full.step_seconds
        depths = range(1, full.limits.copied + 1)
        gains = list(itertools.accumulate((self.agreement.value**depth for depth in depths), initial=1.0))
        self.rate = max(gains[n] / (max(n / tokens, 1) * self._step_cost + full.verify[n + 1]) for n in depths)
        direct = max(tokens / self._round_cost(full), 1)
        return self.rate > LEAST_GAIN * direct and not self._ngram_is_faster(ngram_probs, 1)

    def goes_on(self, reach: float, nodes: int, ngram_probs: list[float]) -> bool:
        """`reach` is the probability that the `nodes` drafted so far are all right."""
        tokens = self.tokens.value
        verify = self.full.verify
        gain = reach * tokens * self.agreement.value ** ((tokens + 1) / 2)
        cost = self._step_cost + _at(verify, nodes + 1 + tokens) - verify[nodes + 1]
        return gain > self.rate * cost and not self._ngram_is_faster(ngram_probs, nodes + 1)

    def worth_verifying(self, probs: list[float]) -> int:
        """Returns how many of these nodes, likeliest first, repay their verifying."""
        gains = [0.0, *itertools.accumulate(probs[: self.full.limits.size])]
        return max(range(len(gains)), key=lambda count: gains[count] - self.rate * self.full.verify[1 + count])

    def record_step(self, tokens: int, nodes: int, levels: int) -> None:
        for ratio, value in ((self.tokens, tokens), (self.nodes, nodes), (self.levels, levels)):
            ratio.add(value, 1, STEP_MEMORY)

    def record_draft(self, outcomes: list[tuple[int, list[int]]]) -> None:
        """Takes each emitted token with the 4-bit model's picks. A runner-up counts half, as it ends the round."""
        right = 0.0
        for token, picks in outcomes:
            if token == picks[0]:
                right += 1
            elif token in picks[:2]:
                right += 0.5
        self.agreement.add(right, len(outcomes), STEP_MEMORY)

    def record_pause(self) -> None:
        self.agreement.add(RECOVERY * AGREEMENT, RECOVERY, STEP_MEMORY + RECOVERY)

    def _round_cost(self, cost_model: CostModel) -> float:
        return _at(cost_model.verify, self.nodes.value) + self.levels.value * cost_model.level

    def _ngram_is_faster(self, ngram_probs: list[float], nodes: int) -> bool:
        """A sure n-gram is not worth checking twice: the check costs more than the nodes that it would save."""
        verify = self.full.verify
        reaches = list(itertools.accumulate(ngram_probs, operator.mul))
        room = min(len(reaches), len(verify) - 1 - nodes)
        return any(
            1 + sum(reaches[:count]) > SURE_GAIN * self.rate * verify[1 + count] for count in range(2, room + 1)
        )


def _at(curve: list[float], nodes: float) -> float:
    whole = min(int(nodes), len(curve) - 2)
    return curve[whole] + (nodes - whole) * (curve[whole + 1] - curve[whole])
