"""The ways to draw a sampled tree, one level at a time, for one row and one round.

The caller gives `extend` each drafter's distribution at the nodes in `frontier`, until the frontier is empty.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from selfspec.acceptors.rules.proposal import Proposal
from selfspec.acceptors.rules.randomness import Choose


class ChainDraw:
    """`width` independent chains of `length` tokens, merged into a trie. The chains take the drafters in turn.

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
        proposal, chains = self.proposal, self.proposal.chains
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
    """A fixed shape whose siblings are drawn without replacement from the first drafter, as in Sequoia.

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
    """Distinct tokens, each with its distribution: q without the earlier ones, then uniform over the rest."""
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
