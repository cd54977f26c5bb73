"""Drafts the sampled trees of the classic methods: each row draws its own, and all go into one Tree."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from selfspec.drafting.drawing import ChainDraw, ShapeDraw
from selfspec.drafting.growth import Growth
from selfspec.drafting.tree import Tree

Draw = ChainDraw | ShapeDraw


def draft_sampled(
    growth: Growth, draws: Sequence[Draw], warp: Callable[[Tensor], Tensor]
) -> tuple[Tree, Tensor, list[list[int]]]:
    """Also returns, for each row, the tree's node for each node of its proposal.

    A row with fewer distinct prefixes than another is padded with children of the root that no slot leads to.
    """
    assert growth.drafter is not None
    places = [[0] for _ in draws]
    start = 0
    while any(draw.frontier for draw in draws):
        laws = [
            _laws(growth, logits * head.exit.sampling_sharpness, warp)
            for logits, head in zip(growth.consult_heads(), growth.drafter.heads, strict=True)
        ]
        level = []
        for row, (draw, place) in enumerate(zip(draws, places, strict=True)):
            if draw.frontier:
                draw.extend({node: [law[row, place[node] - start] for law in laws] for node in draw.frontier})
            new = range(len(place), len(draw.proposal.tokens))
            level.append([(place[draw.proposal.parents[node]], draw.proposal.tokens[node]) for node in new])
            place += range(growth.tree.size, growth.tree.size + len(new))
        start, widest = growth.tree.size, max(map(len, level))
        padded = torch.tensor([nodes + [(0, 0)] * (widest - len(nodes)) for nodes in level])
        growth.grow_to(growth.tree.with_children(*padded.to(growth.tree.tokens.device).unbind(2)))
    return *growth.finish(), places


def _laws(growth: Growth, logits: Tensor, warp: Callable[[Tensor], Tensor]) -> Tensor:
    """One float32 law over the whole vocabulary serves for drawing and for judging."""
    assert growth.drafter is not None
    vocabulary = growth.drafter.vocabulary
    finite = logits.nan_to_num(0, 0, 0) + vocabulary.bias
    trimmed = warp(finite.flatten(0, 1)).softmax(-1)
    whole = trimmed.new_zeros(len(trimmed), vocabulary.full_size).index_add_(1, vocabulary.tokens, trimmed)
    return whole.unflatten(0, logits.shape[:2]).cpu()
