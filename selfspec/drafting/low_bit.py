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
from selfspec.drafting.pools import MOST_PROB

OFFERED = 3  # the pick and its runners-up
KEPT = 64  # tokens that top-k, top-p and their like get to see; sorting them all would cost as much as the step
# The model's own pick follows softmax(SHARPNESS * the 4-bit logits). Fitted on SmolLM2, granite and OLMo 2.
SHARPNESS = 3.3
SUREST = 0.996


class Node(NamedTuple):
    is_runner_up: bool
    parent: int  # on the chain, and so also its depth less one
    token: int
    prob: float


def auto_drafter(setup: Setup) -> Drafter:
    low_bit = setup.backend.low_bit
    if low_bit is None or setup.text.is_crowd:
        return AutoDrafter(setup)
    assert isinstance(low_bit, PackedBackend)  # no other backend has 4-bit weights
    return LowBitDrafter(setup, low_bit)


class LowBitDrafter(Drafter):
    """The 4-bit model decodes ahead in the shared cache, and verifying overwrites what it wrote there."""

    def __init__(self, setup: Setup, low_bit: PackedBackend) -> None:
        self.low_bit = low_bit
        self.direct = AutoDrafter(setup)
        self.nested = self.direct.in_4_bits()
        self.planner = self.direct.planner
        self.max_nodes = self.direct.max_nodes
        self.taps = self.direct.taps
        self.depth = self.direct.limits.copied
        self.vocabulary = low_bit.short_vocabulary()
        self.acceptor = LowBitAcceptor(self.vocabulary, setup.text)
        self._length = 0  # of the text before the last draft
        self._seconds = 0.0  # that the last draft took

    def draft(self, text: Text, cache: KVCache) -> Draft:
        self.acceptor.steps = []
        # In a batch the arithmetic is the limit, not the memory, and the rows would wait for one another.
        if not (len(text.rows) == 1 and text.room > 0 and self._pays(text)):
            return self.direct.draft(text, cache)
        start = time.perf_counter()
        self._length = text.lengths[0]
        guess = text.scratch(self.depth)
        with self.vocabulary.narrowed(), cache.provisionally(), self.planner.in_4_bits():
            self._decode_ahead(guess, cache)
            after = self._guess_once_more(guess, cache)
        cache.reserve(text.lengths, self.max_nodes)
        tree = self._tree(text, guess, after)
        self._seconds = time.perf_counter() - start
        levels = guess.stats.draft_levels + bool(after)
        copied = [self._ngram(text)[0]]
        return Draft(tree, int(tree.depths.max()), levels=levels, copied=copied, source=Source.LOW_BIT)

    def catch_up(self, text: Text, cache: KVCache) -> None:
        self.direct.catch_up(text, cache)

    def observe(self, draft: Draft, accepted: Accepted, seconds: float) -> None:
        emitted = accepted.tokens[0]
        steps = self.acceptor.steps
        if steps:
            picks = ([option.token for option in options] for options in steps)
            self.planner.record_copy(draft.tree.size, list(zip(emitted, picks, strict=False)), self._seconds, seconds)
            self.direct.rewind(self._length + len(emitted) - 1)
        else:
            self.direct.observe(draft, accepted, seconds)

    def _pays(self, text: Text) -> bool:
        share = self.vocabulary.follow(text.texts[text.rows[0]])
        return self.planner.copy_pays(self._ngram(text)[1], text.lengths[0], share)

    def _decode_ahead(self, guess: Text, cache: KVCache) -> None:
        decoder = Decoder(self.low_bit, cache, guess, self.nested, self.acceptor)
        steps = self.acceptor.steps
        while True:
            decoder.step()
            if guess.room < 0 or steps[-1][0].token in self.acceptor.ends:
                return
            if not self.planner.copy_goes_on(self._reaches()[-1], len(steps), self._ngram(guess)[1]):
                return

    def _guess_once_more(self, guess: Text, cache: KVCache) -> dict[int, float]:
        """Where another round of the copy would not pay, a level of the head alone still may."""
        steps = self.acceptor.steps
        head = self.nested.head
        if not head or guess.room < 0 or steps[-1][0].token in self.acceptor.ends:
            return {}
        if not self.planner.head_goes_on(self._reaches()[-1], len(steps), self._ngram(guess)[1]):
            return {}
        cache.reserve(guess.lengths, self.max_nodes)
        return head.next_tokens(guess, cache)

    def _reaches(self) -> list[float]:
        """Returns the probabilities that the first 0, 1, 2, ... guesses are all right."""
        return list(itertools.accumulate((step[0].prob for step in self.acceptor.steps), operator.mul, initial=1.0))

    def _ngram(self, text: Text) -> tuple[list[int], list[float]]:
        (ngram,) = self.direct.look_up(text)
        return ngram.tokens, self.planner.ngram_probs(ngram)

    def _tree(self, text: Text, guess: Text, after: dict[int, float]) -> Tree:
        """Returns the likeliest of the guesses, what goes on from them, and their runners-up.

        `after` has the head's probabilities for the token after the guesses. Without those, an n-gram goes on.
        """
        steps = list(self.acceptor.steps)
        if after:
            steps.append(sorted((Option(min(prob, MOST_PROB), token) for token, prob in after.items()), reverse=True))
            guess.append_draft(steps[-1][0].token)
        steps += [[Option(min(prob, MOST_PROB), token)] for token, prob in zip(*self._ngram(guess), strict=True)]
        nodes = []
        reach = 1.0
        for parent, options in enumerate(steps):
            nodes += [Node(rank > 0, parent, token, reach * prob) for rank, (prob, token) in enumerate(options)]
            reach *= options[0].prob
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
