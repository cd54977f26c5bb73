"""Picks a token after every node at once, and follows the picks down the tree."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EtaLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from selfspec.decoding.request import WARPERS, Request
from selfspec.decoding.tree import Tree
from selfspec.utils.machine import upload

NONE = -1  # in place of a token
SORTING = (TopPLogitsWarper, TypicalLogitsWarper)
TIES = 64  # top-k also keeps every token that ties with its last, as many do in half precision


@dataclass(frozen=True)
class Picker:
    """Picks tokens from logits as stock does. Those with the same settings are equal, and share a recorded graph."""

    sampling: bool
    penalty: float | None
    settings: tuple[tuple[type, tuple[Any, ...]], ...]  # of each warper
    warpers: tuple[Any, ...] = field(compare=False)

    @classmethod
    def of(cls, request: Request) -> "Picker | None":
        """Returns None if a processor must run on the host."""
        warpers = list(request.processors)
        penalty = None
        if warpers and type(warpers[0]) is RepetitionPenaltyLogitsProcessor:
            repetition = warpers.pop(0)
            penalty = repetition.penalty
            ignored = getattr(repetition, "prompt_ignore_length", None)
            if isinstance(ignored, int) and ignored > request.input_ids.shape[1]:
                return None
        if any(type(warper) not in WARPERS - {EtaLogitsWarper} for warper in warpers):  # that one reads the device
            return None
        settings = tuple((type(warper), tuple(vars(warper).values())) for warper in warpers)
        return cls(bool(request.config.do_sample), penalty, settings, tuple(warpers))

    @property
    def kind(self) -> tuple[object, ...]:
        """Its cost depends on nothing else."""
        return self.sampling, self.penalty is None, *map(type, self.warpers)

    def pick(self, tree: Tree, logits: Tensor, noise: Tensor | None, seen: Tensor | None) -> Tensor:
        """Returns the token after each node, [batch, nodes], or NONE where the host must decide."""
        if self.penalty is not None and seen is not None:
            paths = torch.where(tree.ancestors, tree.tokens[:, None], tree.tokens[:, :1, None])
            repeated = seen[:, None].expand_as(logits).scatter(2, paths, True)
            penalized = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
            logits = torch.where(repeated, penalized, logits)
        scores, tokens = self._candidates(logits.flatten(0, 1))
        lost_ties = None
        for warper in self.warpers:
            scores = warper(None, scores)
            if tokens is not None and lost_ties is None and type(warper) is TopKLogitsWarper:
                lost_ties = scores.isfinite().all(-1, keepdim=True)
        if noise is not None:
            depths = tree.depths[..., None]
            if tokens is None:
                noise = noise.gather(1, depths.expand_as(logits))
            else:
                places = depths * noise.shape[2] + tokens.view(*tree.tokens.shape, -1)
                noise = noise.flatten(1).gather(1, places.flatten(1))
            scores = scores.softmax(-1) / noise.view_as(scores)
        best, picks = scores.max(-1, keepdim=True)
        if tokens is not None and lost_ties is not None:
            picks = tokens.gather(1, picks).masked_fill(lost_ties, NONE)
        return picks.masked_fill(best.isnan(), NONE).view_as(tree.tokens)

    def _candidates(self, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """Under top-k the warpers need only the best scores, where top-p would sort the whole vocabulary."""
        first: Any = next((warper for warper in self.warpers if type(warper) is not TemperatureLogitsWarper), None)
        if type(first) is not TopKLogitsWarper or first.filter_value != -torch.inf:
            return scores, None
        count = 2 * first.top_k + TIES
        if count >= scores.shape[1]:
            return scores, None
        if not scores.is_cuda and any(type(warper) in SORTING for warper in self.warpers):
            return scores, None  # only CUDA's sort leaves ties in their order, whatever else it is given
        tokens = scores.topk(count, sorted=False).indices.sort().values  # in this order, ties fall as in stock
        return scores.gather(1, tokens), tokens


def match(
    tree: Tree, logits: Tensor, picker: Picker, noise: Tensor | None, seen: Tensor | None, depth: int
) -> tuple[Tensor, Tensor]:
    """Returns the accepted nodes, [batch, depth], and the tokens to emit, [batch, depth + 1], filled up with NONE.

    The tree is no deeper than `depth`. A row emits nothing if the host must decide a token on its path.
    """
    picks = picker.pick(tree, logits, noise, seen)
    if not depth:
        return picks[:, :0], picks
    depths = tree.depths
    wrong = (tree.tokens != picks.gather(1, tree.parents)) & (depths > 0)
    reached = ~(tree.ancestors & wrong[:, None]).any(-1)
    last = (depths * reached).argmax(1, keepdim=True)
    on_path = tree.ancestors.gather(1, last[..., None].expand(-1, 1, tree.size))
    at_depth = on_path & (depths[:, None] == torch.arange(depth + 1, device=depths.device)[:, None])
    path = at_depth.byte().argmax(-1)
    stands = at_depth.any(-1) & (picks.gather(1, last) != NONE)
    return path[:, 1:].contiguous(), torch.where(stands, picks.gather(1, path), NONE)


class SeenTokens:
    """Marks, on the device, the tokens of each row that the repetition penalty holds against it."""

    def __init__(self, request: Request, texts: list[list[int]], vocabulary: int, device: torch.device) -> None:
        self.texts = texts
        self._marked = list(map(len, texts))
        # Whether padding counts depends on transformers' version, so the processor itself is asked.
        ones = torch.ones(len(texts), vocabulary, dtype=torch.float32, device=request.input_ids.device)
        self._marks = (request.processors[0](request.input_ids.long(), ones) != 1).to(device)

    def marks(self, rows: list[int]) -> Tensor:
        """Returns the marks of these rows, [rows, vocabulary]."""
        size = self._marks.shape[1]
        device = self._marks.device
        new = [
            row * size + token
            for row, text in enumerate(self.texts)
            for token in text[self._marked[row] :]
            if 0 <= token < size
        ]
        self._marks.view(-1).index_fill_(0, upload(new, device), True)
        self._marked = list(map(len, self.texts))
        return self._marks if len(rows) == len(self.texts) else self._marks[upload(rows, device)]
