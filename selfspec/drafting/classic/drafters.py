"""Draws sampled drafts. Each row draws its own a level at a time, and all go into one Tree.

A draw's `extend` is given each head's distribution at the nodes in its `frontier`, until the frontier is empty.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Draft, Drafter
from selfspec.decoding.text import Text
from selfspec.drafting.base import Setup
from selfspec.drafting.best_tree import fastest_tree
from selfspec.drafting.classic.proposal import Choose, Proposal, draw
from selfspec.drafting.costs import tree_plan
from selfspec.drafting.ngram import NgramLookup
from selfspec.drafting.tree import HeadState, TreeBuilder
from selfspec.heads.drafting import DraftHeads

SURE_MATCH = 3  # tokens; an n-gram with a match this long takes the place of one sampled chain


class ChainDraw:
    """Draws `width` independent chains of `length` tokens, merged into a trie. The chains take the drafters in turn.

    `copied` is one more chain, of fixed tokens. Its own nodes need no drafter, so they stay out of the frontier.
    """

    def __init__(self, length: int, width: int, choose: Choose, copied: Sequence[int] = ()) -> None:
        if length < 0 or width < 1:
            raise ValueError(f"Cannot draw {width} chains of length {length}.")
        self.proposal = Proposal(chains=[[] for _ in range(width)])
        self.frontier = [0] if length else []
        self._length = length
        self._choose = choose
        self.copied = copied
        self._copied_tip = 0

    def extend(self, probs_by_node: Mapping[int, Sequence[Tensor]]) -> None:
        proposal = self.proposal
        chains = self.proposal.chains
        # Listed once, so that draws from one distribution hold the same tensor even if that is a row of a matrix.
        drafters = {node: list(probs_by_node[node]) for node in self.frontier}
        depth = len(chains[0])
        for index, chain in enumerate(chains):
            node = chain[-1] if chain else 0
            q = drafters[node][index % len(drafters[node])]
            chain.append(proposal.add(node, self._choose(q), q))
        if depth < len(self.copied):
            # Last among its siblings: there it takes what the sampled slots left of its token, and costs them nothing.
            certain = torch.zeros_like(q)
            certain[self.copied[depth]] = 1
            self._copied_tip = proposal.add(self._copied_tip, self.copied[depth], certain)
        self.frontier = sorted({chain[-1] for chain in chains}) if depth + 1 < self._length else []


class ShapeDraw:
    """Draws a fixed shape, whose siblings come without replacement from the first drafter, as in Sequoia.

    `parents` lists the nodes breadth-first, with the root first as its own parent and siblings in slot order. The
    proposal has the same numbering, unless a node has more children than there are tokens: the excess is left out.
    """

    copied: Sequence[int] = ()

    def __init__(self, parents: Sequence[int], choose: Choose) -> None:
        if not parents or parents[0] != 0 or any(not parents[n - 1] <= parents[n] < n for n in range(1, len(parents))):
            raise ValueError(f"{tuple(parents)} does not list a tree's parents breadth-first.")
        self._children: list[list[int]] = [[] for _ in parents]
        for place, parent in enumerate(parents[1:], start=1):
            self._children[parent].append(place)
        self._places = [0]  # each proposal node's index in the shape
        self._choose = choose
        self.proposal = Proposal()
        self.frontier = [0] if self._children[0] else []

    def extend(self, probs_by_node: Mapping[int, Sequence[Tensor]]) -> None:
        first = len(self._places)
        for node in self.frontier:
            draws = _without_replacement(probs_by_node[node][0], self._choose)
            for place, (token, probs) in zip(self._children[self._places[node]], draws, strict=False):
                self.proposal.add(node, token, probs)
                self._places.append(place)
        self.frontier = [node for node in range(first, len(self._places)) if self._children[self._places[node]]]


def _without_replacement(q: Tensor, choose: Choose) -> Iterator[tuple[int, Tensor]]:
    """Yields distinct tokens, each with its distribution: q without the earlier ones, then uniform over the rest."""
    first = choose(q)
    yield first, q

    # After top-k the support is tiny, so later draws work on it alone.
    support = q.nonzero().squeeze(1)
    weights = q[support].masked_fill_(support == first, 0)
    for _ in range(len(support) - 1):
        index = choose(weights)
        yield int(support[index]), torch.zeros_like(q).index_copy_(0, support, weights / weights.sum())
        weights[index] = 0

    unused = (q == 0).to(q.dtype)
    for left in range(len(q) - len(support), 0, -1):
        token = choose(unused)
        yield token, unused / left
        unused[token] = 0


Draw = ChainDraw | ShapeDraw


@dataclass(frozen=True)
class SampledDraft(Draft):
    proposals: Sequence[Proposal] = ()  # of each row
    places: Sequence[list[int]] = ()  # the tree's node for each node of a row's proposal


class SampledDrafter(Drafter):
    has_few_shapes = False

    def __init__(
        self, setup: Setup, heads: DraftHeads, size: int, depth: int, new_draw: Callable[[int, Choose], Draw]
    ) -> None:
        """`new_draw` takes a row, and the way to pick a token."""
        self.max_nodes = size + 1
        self.taps = heads.taps
        self.state = HeadState(heads, setup.trails)
        self.depth = depth
        self.new_draw = new_draw

    def draft(self, text: Text, cache: KVCache) -> Draft:
        builder = TreeBuilder(self.state.heads, cache, self.state.roots(text, cache))
        choose = draw if text.request.config.do_sample else _likeliest
        draws = [self.new_draw(row, choose) for row in text.rows]
        places = _grow(builder, draws, text.request.warp)
        copied = [draw.copied for draw in draws]
        proposals = [draw.proposal for draw in draws]
        sizes = list(map(len, places))
        depth = self.depth
        return SampledDraft(
            builder.tree, depth, builder.exited, depth, copied, sizes=sizes, proposals=proposals, places=places
        )


def chains(setup: Setup, prefix_only: bool = False) -> Drafter:
    length, width = _sides(setup)
    heads = setup.heads(prefix_only=prefix_only)
    return SampledDrafter(setup, heads, length * width, length, lambda row, choose: ChainDraw(length, width, choose))


def mixed_chains(setup: Setup) -> Drafter:
    """As in SpecInfer, the chains come from several drafters: each of the model's heads, and n-gram lookup."""
    assert setup.loader is not None
    length, width = _sides(setup)
    # The trails' lookups know earlier answers, and here another draft would give a seed another text.
    lookups = [NgramLookup(tokens) for tokens in setup.text.texts]
    layers = [spec.layer for spec in setup.loader.heads.default_first]
    layers.sort(key=lambda layer: layer != setup.tuning.exit_layer)

    def new_draw(row: int, choose: Choose) -> Draw:
        ngram = lookups[row].propose(length)
        if ngram.match >= SURE_MATCH and width > 1:
            return ChainDraw(length, width - 1, choose, ngram.tokens)
        return ChainDraw(length, width, choose, [])

    return SampledDrafter(setup, setup.heads(layers[:width]), length * width, length, new_draw)


def star_or_chain(setup: Setup) -> Drafter:
    length, width = _sides(setup)
    return _of_shape(setup, star(length, width)) if width > 1 else chains(setup)


def sequoia_tree(setup: Setup) -> Drafter:
    """Drafts the best static tree for the head's acceptance rates and this machine's costs."""
    shape = setup.shape
    spec = setup.spec
    text = setup.text
    assert spec is not None
    rates = (spec.sampled_rates if text.request.config.do_sample else spec.greedy_rates)[: shape.width]

    def cost(size: int, depth: int) -> float:
        if shape.size and size < shape.size:  # a size that was asked for is kept if any tree can have it
            return 1e9 / size
        return setup.tuning.costs.round(tree_plan(size, depth), spec.layer, len(text.rows))

    usual = 15 if setup.backend.traits.free_host_reads else 31
    return _of_shape(setup, fastest_tree(rates, cost, shape.size or usual, shape.length or 6))


def _of_shape(setup: Setup, parents: tuple[int, ...]) -> Drafter:
    size = len(parents) - 1
    depth = tree_depth(parents)
    return SampledDrafter(setup, setup.heads(), size, depth, lambda row, choose: ShapeDraw(parents, choose))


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
            _draft_probs(builder, logits * spec.sampling_sharpness, warp)
            for logits, spec in zip(builder.consult_heads(), builder.heads.specs, strict=True)
        ]
        level = []
        for row, (drawn, place) in enumerate(zip(draws, places, strict=True)):
            if drawn.frontier:
                drawn.extend({node: [probs[row, place[node] - start] for probs in by_head] for node in drawn.frontier})
            new = range(len(place), len(drawn.proposal.tokens))
            level.append([(place[drawn.proposal.parents[node]], drawn.proposal.tokens[node]) for node in new])
            place += range(builder.tree.size, builder.tree.size + len(new))
        start = builder.tree.size
        widest = max(map(len, level))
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


def star(length: int, width: int) -> tuple[int, ...]:
    """Returns the shape of `width` chains of `length` tokens that share only the root."""
    return tuple(max(0, node - width) for node in range(length * width + 1))


def tree_depth(parents: Sequence[int]) -> int:
    node = len(parents) - 1
    depth = 0
    while node:
        node = parents[node]
        depth += 1
    return depth
