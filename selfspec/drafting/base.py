"""A method pairs a drafter with an acceptor. The drafts that need no model are here too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from selfspec.decoding.backend import Backend
from selfspec.decoding.cache import KVCache
from selfspec.decoding.decoder import Acceptor, Draft, Drafter
from selfspec.decoding.matching import matching
from selfspec.decoding.text import Text
from selfspec.decoding.tree import Tree
from selfspec.drafting.costs import Shape, Tuning
from selfspec.drafting.experience import Experience
from selfspec.drafting.ngram import NgramLookup
from selfspec.heads.base import HeadSpec
from selfspec.heads.drafting import DraftHeads, HeadLoader
from selfspec.utils.machine import upload


@dataclass
class Trail:
    """This is what drafters know of one row's text. It outlasts a drafter, when the row joins a crowd or leaves it."""

    lookup: NgramLookup
    synced: int | None = None  # how many of the head's entries were made from true states


@dataclass(frozen=True)
class Setup:
    """A drafter is made from this, for one call."""

    backend: Backend
    loader: HeadLoader | None  # None for a model with no head
    tuning: Tuning  # its costs include this call's matching
    experience: Experience
    text: Text
    shape: Shape
    trails: Sequence[Trail]  # of each row

    @property
    def spec(self) -> HeadSpec | None:
        """This describes the head that this machine favours."""
        return self.loader.heads.at(self.tuning.exit_layer) if self.loader else None

    def heads(self, layers: Sequence[int] = (), prefix_only: bool = False) -> DraftHeads:
        assert self.loader is not None
        return self.loader.load(layers or [self.tuning.exit_layer], prefix_only)


def as_limits(shape: Shape) -> Shape:
    return shape


@dataclass(frozen=True)
class Method:
    """A method is what a `speculation=` name stands for."""

    drafter: Callable[[Setup], Drafter]
    acceptor: Callable[[Text, Backend], Acceptor] = matching
    shape: Callable[[Shape], Shape] = as_limits  # checks what was asked for, and fills in the defaults
    needs_head: bool = True


class PlainDrafter(Drafter):
    max_nodes = 1

    def draft(self, text: Text, cache: KVCache) -> Draft:
        return chain_draft(text, [[]] * len(text.rows))


def chain_draft(text: Text, chains: Sequence[Sequence[int]]) -> Draft:
    """`chains` has equally many tokens for each of `text.rows`."""
    depth = len(chains[0])
    fillers = text.fillers or [-1] * len(chains)
    tokens = []
    for row, chain, filler in zip(text.rows, chains, fillers, strict=True):
        root = text.texts[row][-1]
        drafted = chain if filler < 0 else [filler] * depth
        tokens.append([root, *drafted])
    parents, ancestors = _links(len(tokens), depth + 1, text.device)
    tree = Tree(upload(tokens, text.device), parents, ancestors)
    return Draft(tree, depth, copied=chains)


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def _links(rows: int, nodes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    chain = Tree.of_chain(torch.zeros(rows, nodes, dtype=torch.long, device=device))
    return chain.parents.contiguous(), chain.ancestors.contiguous()
