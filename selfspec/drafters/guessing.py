"""The acceptor of the 4-bit model's rounds. It picks as the call's own would, but emits nothing."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper

from selfspec.engine.protocols import Accepted, Acceptor, Cache, Draft, LowBit
from selfspec.engine.request import WARPERS
from selfspec.engine.text import Text

OFFERED = 3  # the pick and its runners-up
KEPT = 64  # tokens that top-k, top-p and their like get to see; sorting them all would cost as much as the step
# The model's own pick follows softmax(SHARPNESS * the 4-bit logits). Calibrated on SmolLM2-360M-Instruct.
SHARPNESS, SUREST = 2.7, 0.996


class Option(NamedTuple):
    prob: float  # that the model itself picks this token, if it agrees up to here
    token: int


class Guesser(Acceptor):
    """For one row. It follows stock's warpers and repetition penalty; other processors can only spoil a guess."""

    def __init__(self, low_bit: LowBit, text: Text) -> None:
        self.low_bit, self.ends = low_bit, text.request.plain_stops[1]
        request = text.request
        self.penalties = [step for step in request.processors if type(step) is RepetitionPenaltyLogitsProcessor]
        self.warpers = [step for step in request.processors if type(step) in WARPERS]
        self.sharpness = SHARPNESS * (request.temperature if text.noise else 1)
        if request.config.do_sample and not text.noise:  # then a guess is right only as often as it is sampled
            self.sharpness = 1.0
        self.steps: list[list[Option]] = []  # of the draft so far, likeliest first
        self.last_round = (0, 0, 0)  # its tokens, nodes and draft levels

    def accept(self, draft: Draft, logits: Tensor, text: Text, cache: Cache) -> Accepted:
        edges = zip(draft.tree.parents[0].tolist(), draft.tree.tokens[0].tolist(), strict=True)
        children = {edge: node for node, edge in enumerate(edges) if node}
        path, tokens = [0], []
        while True:
            self.steps.append(self._options(logits[0, path[-1]][None], text))
            tokens.append(token := self.steps[-1][0].token)
            text.imagine(token)
            if token in self.ends or (path[-1], token) not in children:
                break
            path.append(children[path[-1], token])
        self.last_round = len(tokens), draft.tree.size, draft.levels
        return Accepted([tokens], None if path[-1] == len(path) - 1 else torch.tensor([path[1:]], device="cpu"))

    def _options(self, logits: Tensor, text: Text) -> list[Option]:
        scores, kept = self._process(logits, text)
        probs, tokens = self.low_bit.likeliest(scores, OFFERED, self.sharpness)
        pairs = zip(probs[0].tolist(), (tokens if kept is None else kept[tokens])[0].tolist(), strict=True)
        return [Option(min(prob, SUREST) if prob > 0 else 0.0, token) for prob, token in pairs]  # NaN too

    def _process(self, scores: Tensor, text: Text) -> tuple[Tensor, Tensor | None]:
        """Scores whose largest is the pick, and their tokens unless that is all of them."""
        (row,), kept = text.rows, None
        for penalty in self.penalties:
            scores = penalty(torch.tensor([text.texts[row]], device="cpu"), scores)
        if any(type(warper) is not TemperatureLogitsWarper for warper in self.warpers):
            kept = self.low_bit.likeliest(scores, KEPT, 1.0)[1][0]
            scores = scores[:, kept]
        for warper in self.warpers:
            scores = warper(None, scores)
        if text.noise:
            noise = text.noise.peek([row], 1)[0]
            scores = scores - (noise if kept is None else noise[:, kept]).log()
        return scores, kept
