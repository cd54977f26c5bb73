"""Drafts the sampled trees of the classic methods: each row draws its own, and all go into one Tree."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from selfspec.acceptors.rules import Choose, draw
from selfspec.drafters.builder import TreeBuilder
from selfspec.drafters.copying import CopyDrafter
from selfspec.drafters.drawing import ChainDraw, ShapeDraw
from selfspec.drafters.head_state import HeadState
from selfspec.drafters.setup import Setup
from selfspec.engine.protocols import Cache, Draft, Drafter, Heads
from selfspec.engine.text import Text
from selfspec.planning.costs import tree_plan
from selfspec.planning.sequoia import fastest_tree, star, tree_depth

SURE_MATCH = 3  # tokens; a copy with a match this long takes the place of one sampled chain

Draw = ChainDraw | ShapeDraw


class SampledDrafter(Drafter):
    has_few_shapes = False

    def __init__(self, heads: Heads, size: int, depth: int, new_draw: Callable[[int, Choose], Draw]) -> None:
        """`new_draw` takes a row, and the way to pick a token."""
        self.max_nodes, self.exits = size + 1, heads.taps
        self.state, self.depth, self.new_draw = HeadState(heads, None), depth, new_draw

    def draft(self, text: Text, cache: Cache) -> Draft:
        builder = TreeBuilder(self.state.heads, cache, self.state.roots(text, cache))
        draws = [self.new_draw(row, draw if text.request.config.do_sample else _likeliest) for row in text.rows]
        places = _grow(builder, draws, text.request.warp)
        copied, proposals = [draw.copied for draw in draws], [draw.proposal for draw in draws]
        return Draft(builder.tree, self.depth, builder.nodes_done, self.depth, copied, proposals, places)


def chains(setup: Setup, prefix_only: bool = False) -> Drafter:
    length, width = _sides(setup)
    heads = setup.heads(prefix_only=prefix_only)
    return SampledDrafter(heads, length * width, length, lambda row, choose: ChainDraw(length, width, choose))


def mixed_chains(setup: Setup) -> Drafter:
    """As in SpecInfer, the chains come from several drafters: each of the adapter's exits, and a copy."""
    assert setup.adapter is not None
    (length, width), copiers = _sides(setup), [CopyDrafter(tokens) for tokens in setup.text.texts]
    exits = sorted((exit.layer for exit in setup.adapter.exits), key=lambda layer: layer != setup.tuning.exit_layer)

    def new_draw(row: int, choose: Choose) -> Draw:
        copy = copiers[row].propose(length)
        copied = copy.tokens if copy.match >= SURE_MATCH and width > 1 else []
        return ChainDraw(length, width - bool(copied), choose, copied)

    return SampledDrafter(setup.heads(exits[:width]), length * width, length, new_draw)


def star_or_chain(setup: Setup) -> Drafter:
    length, width = _sides(setup)
    return _of_shape(setup, star(length, width)) if width > 1 else chains(setup)


def sequoia_tree(setup: Setup) -> Drafter:
    """The best static tree for the head's acceptance rates and this machine's costs."""
    shape, exit, text = setup.shape, setup.exit, setup.text
    assert exit is not None
    rates = (exit.sampled_rates if text.request.config.do_sample else exit.greedy_rates)[: shape.width]

    def cost(size: int, depth: int) -> float:
        if shape.size and size < shape.size:  # a size that was asked for is kept if any tree can have it
            return 1e9 / size
        return setup.tuning.costs.round(tree_plan(size, depth), exit.layer, len(text.rows))

    usual = 15 if setup.backend.traits.free_host_reads else 31
    return _of_shape(setup, fastest_tree(rates, cost, shape.size or usual, shape.length or 6))


def _of_shape(setup: Setup, parents: tuple[int, ...]) -> Drafter:
    size, depth = len(parents) - 1, tree_depth(parents)
    return SampledDrafter(setup.heads(), size, depth, lambda row, choose: ShapeDraw(parents, choose))


def _sides(setup: Setup) -> tuple[int, int]:
    return setup.shape.length or 1, setup.shape.width or 1


def _likeliest(weights: Tensor) -> int:
    return int(weights.argmax())


def _grow(builder: TreeBuilder, draws: Sequence[Draw], warp: Callable[[Tensor], Tensor]) -> list[list[int]]:
    """Returns, for each row, the tree's node for each node of its proposal.

    A row with fewer distinct prefixes than another is padded with children of the root that no slot leads to.
    """
    places = [[0] for _ in draws]
    start = 0
    while any(draw.frontier for draw in draws):
        by_head = [
            _draft_probs(builder, logits * exit.sampling_sharpness, warp)
            for logits, exit in zip(builder.consult_heads(), builder.heads.exits, strict=True)
        ]
        level = []
        for row, (drawn, place) in enumerate(zip(draws, places, strict=True)):
            if drawn.frontier:
                drawn.extend({node: [probs[row, place[node] - start] for probs in by_head] for node in drawn.frontier})
            new = range(len(place), len(drawn.proposal.tokens))
            level.append([(place[drawn.proposal.parents[node]], drawn.proposal.tokens[node]) for node in new])
            place += range(builder.tree.size, builder.tree.size + len(new))
        start, widest = builder.tree.size, max(map(len, level))
        padded = torch.tensor([nodes + [(0, 0)] * (widest - len(nodes)) for nodes in level])
        builder.grow_to(builder.tree.with_children(*padded.to(builder.tree.tokens.device).unbind(2)))
    return places


def _draft_probs(builder: TreeBuilder, logits: Tensor, warp: Callable[[Tensor], Tensor]) -> Tensor:
    """One float32 distribution over the whole vocabulary serves for drawing and for judging."""
    vocabulary = builder.heads.vocabulary
    finite = logits.nan_to_num(0, 0, 0) + vocabulary.bias
    trimmed = warp(finite.flatten(0, 1)).softmax(-1)
    whole = trimmed.new_zeros(len(trimmed), vocabulary.full_size).index_add_(1, vocabulary.tokens, trimmed)
    return whole.unflatten(0, logits.shape[:2]).cpu()
